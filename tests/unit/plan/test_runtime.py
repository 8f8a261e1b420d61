"""An image's variables, and what its packages need at run time."""

import json

import pytest
from support import python_project, write

from kiln.errors import InputError
from kiln.plan.planner import Request, make_plan
from kiln.stack import variables
from kiln.stack.load import load
from kiln.stack.lock import read_locks

BASE = {"PATH": "/bin", "FROM_IMAGE": "image"}
DRIVER = "/usr/local/nvidia/lib:/usr/local/nvidia/lib64"
STACK = {"name": "case", "variants": {"cpu": {"toolchain": "debian-cpu"}}}


def planned(folder, target=None, **stack):
    write(folder, {"kiln.yaml": json.dumps(STACK | stack)})
    loaded = load(None, folder)
    return make_plan(loaded, read_locks(loaded), Request(loaded.variant, target=target), {})


def env_of(plan, step="runtime"):
    return variables.applied(plan.steps[step].env, BASE)


def installs_compiler(plan, step="system"):
    setup = "".join(plan.steps[step].image.layers[-1].setup)
    return "echo g++" in setup and "echo python3.13-dev" in setup


def adding(word):
    return {"env": {"TRAIL": f"$TRAIL {word}"}}


def test_each_layer_of_a_stack_sees_the_values_beneath_it(tmp_path):
    toolchain = {"extends": "debian-cpu", "runtime": {"env": {"TRAIL": "$FROM_IMAGE toolchain"}}}
    parent = STACK | {"variants": {"cpu": {"toolchain": toolchain}}, "runtime": adding("parent")}
    recipe = {"build": "true", "runtime": adding("recipe")}
    write(tmp_path, {"parent.yaml": json.dumps(parent), "recipe.yaml": json.dumps(recipe)})
    write(tmp_path, python_project("motor"))
    own = adding("stack")
    own["env"]["when"] = {"cpu": adding("inner")["env"], "linux/arm64": adding("never")["env"]}
    plan = planned(
        tmp_path,
        extends="parent.yaml",
        variants={},
        components={
            "alpha": {"recipe": "recipe.yaml", "needs": ["zeta"], "runtime": adding("alpha")},
            "zeta": {"build": "true", "runtime": adding("zeta")},
        },
        engine={"source": {"path": "motor"}, "runtime": adding("engine")},
        runtime=own | {"when": {"cpu": adding("when")}},
        when={"cpu": {"runtime": adding("outer")}},
    )
    trail = "image toolchain zeta recipe alpha engine parent stack inner when outer"
    assert env_of(plan)["TRAIL"] == trail

    # A receipt holds the stack in this form.
    resolved = plan.resolved_stack.stack
    resolved["engine"]["source"]["path"] = "motor"
    assert env_of(planned(tmp_path, **resolved)) == env_of(plan)


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({"A": None, "C": "${A:-gone} $B"}, {"B": "b", "C": "gone b"}),
        ({"C": "$A", "A": "new"}, {"A": "new", "B": "b", "C": "a"}),
        ({"A": None}, {"B": "b"}),
        (None, {}),
    ],
)
def test_a_stack_changes_the_variables_that_it_extends(tmp_path, env, expected):
    first = STACK | {"runtime": {"env": {"A": "a"}}}
    second = {"extends": "first.yaml", "runtime": {"env": {"B": "${UNSET-b}"}}}
    write(tmp_path, {"first.yaml": json.dumps(first), "second.yaml": json.dumps(second)})
    found = env_of(planned(tmp_path, extends="second.yaml", runtime={"env": env}))
    assert {name: found[name] for name in "ABC" if name in found} == expected


def test_the_order_of_variables_is_in_the_key_only_where_it_matters(tmp_path):
    def key(**env):
        return planned(tmp_path, runtime={"env": env}).steps["runtime"].key

    assert key(A="a", B="$PATH") == key(B="$PATH", A="a")
    assert key(A="a", B="$A") != key(B="$A", A="a")


@pytest.mark.parametrize("value", ["${A", "${}", "${A:=b}", "${A:-'b}", "${A/b}", r"${A#\b}"])
def test_a_malformed_reference_is_refused_with_its_line(tmp_path, value):
    with pytest.raises(InputError, match=r"kiln.yaml:1: runtime.env.X: .* has a"):
        planned(tmp_path, runtime={"env": {"X": value}})


def test_a_steps_variables_are_not_expanded(tmp_path):
    component = {"build": "true", "env": {"LDFLAGS": "-Wl,-rpath,$ORIGIN ${"}}
    step = planned(tmp_path, components={"alpha": component}).steps["alpha"]
    assert step.env["LDFLAGS"] == "-Wl,-rpath,$ORIGIN ${"


def test_only_a_plain_reference_to_another_unset_variable_is_reported():
    env = {"A": r"/usr/$LIB \$ORIGIN ${B:-b} $PATH", "B": "$A:$B"}
    assert list(variables.undefined(list(env.items()), BASE)) == [("A", "$LIB")]


@pytest.mark.parametrize(
    "stack",
    [
        {"components": {"triton": {"build": "true"}}},
        {"components": {"jit": {"build": "true", "provides": "Triton_ROCm"}}},
        {"components": {"jit": {"source": {"wheel": "pytorch-triton-rocm==3.5.0"}}}},
        {"components": {"jit": {"source": {"git": "https://example.invalid/triton.git"}}}},
        {"components": {"jit": {"source": {"path": "fork"}}}},
        {"engine": {"build": "true", "source": {"path": "fork"}}},
        {"runtime": {"python_packages": ["triton>=3; sys_platform == 'linux'"]}},
        {"runtime": {"conda_environments": {"jit": ["triton=3"]}}},
        {"variants": {"cpu": {"toolchain": {"extends": "debian-cpu", "provides": "triton"}}}},
    ],
)
def test_triton_brings_a_compiler_however_it_gets_into_the_image(tmp_path, stack):
    write(tmp_path, python_project("triton", folder="fork"))
    assert installs_compiler(planned(tmp_path, **stack))


def test_a_dependency_in_the_lock_counts_too(tmp_path):
    stack = {"runtime": {"python_packages": ["torch"]}}
    plan = planned(tmp_path, **stack)
    assert not installs_compiler(plan)
    (query,) = (each for each in plan.unlocked if each.key.endswith(": torch"))
    pins = {f"{name}==1": ["0" * 64] for name in ("torch", "triton", "nvidia-cuda-runtime-cu12")}
    write(tmp_path, {"kiln.lock": json.dumps({"format": 1, "python": {query.key: pins}})})
    plan = planned(tmp_path, **stack)
    assert installs_compiler(plan)
    assert env_of(plan)["LD_LIBRARY_PATH"] == DRIVER


def test_the_tests_packages_bring_their_needs_to_the_test_image_alone(tmp_path):
    write(tmp_path, {"tests/test_it.py": ""})
    plan = planned(tmp_path, "test", tests={"python_packages": ["triton", "cupy-cuda13x"]})
    assert installs_compiler(plan, "test-tools")
    assert not installs_compiler(plan)
    assert env_of(plan, "test")["LD_LIBRARY_PATH"] == DRIVER


def test_other_packages_bring_nothing(tmp_path):
    packages = ["tritonclient", "triton; sys_platform == 'win32'"]
    plan = planned(tmp_path, runtime={"python_packages": packages})
    assert not installs_compiler(plan)
    assert env_of(plan) == BASE | {"PATH": "/opt/venv/bin:/bin", "VIRTUAL_ENV": "/opt/venv"}


@pytest.mark.parametrize(
    ("own", "expected"),
    [("/efa:$LD_LIBRARY_PATH", f"/efa:{DRIVER}"), ("/efa", f"/efa:{DRIVER}"), ("", DRIVER)],
)
def test_a_cuda_image_looks_for_the_driver_whatever_the_stack_sets(tmp_path, own, expected):
    variants = {"gpu": {"toolchain": "debian-cuda", "gpu_archs": "9.0"}}
    env = {"LD_LIBRARY_PATH": own, "NVIDIA_DRIVER_CAPABILITIES": "all"}
    found = env_of(planned(tmp_path, variants=variants, runtime={"env": env}))
    assert found["LD_LIBRARY_PATH"] == expected
    assert found["PATH"] == "/opt/venv/bin:/bin:/usr/local/nvidia/bin"
    assert (found["NVIDIA_VISIBLE_DEVICES"], found["NVIDIA_DRIVER_CAPABILITIES"]) == ("all", "all")
