"""A stack's `args`, `early_files`, `volumes` and `stop_signal`, as far as a plan shows them."""

import json
import subprocess

import pytest
from fake_builder import TOOLCHAIN
from support import commit, git, kiln, kiln_json, python_project, write

from kiln import load_stack
from kiln.errors import InputError
from kiln.plan.planner import Request, make_plan
from kiln.stack import variables
from kiln.stack.lock import Lock

TEXT = "a 'b' \"c\" $(id) `id` \\ ${B} $PATH }"


def loaded(folder, given=None, **stack):
    whole = {"name": "case", "variants": {"cpu": {"toolchain": TOOLCHAIN}}} | stack
    write(folder, {"kiln.yaml": json.dumps(whole), **python_project("a"), **python_project("b")})
    return load_stack(source=folder, build_args=given)


def plan(folder, given=None, **stack):
    return make_plan(loaded(folder, given, **stack), Lock(), Request("cpu"), {})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("$A ${A}x $Ax", "1 1x $Ax"),
        ("$B", "1-b"),
        (r"\$A \$ORIGIN $ORIGIN ${ORIGIN:-x} $$ a$", r"$A \$ORIGIN $ORIGIN ${ORIGIN:-x} $$ a$"),
        ("[$NONE] ${NONE:-$A} ${A:+y} ${B%-*}", "[] 1 y 1"),
        ("$TARGETARCH $GIVEN", f"amd64 {TEXT}"),
    ],
)
def test_values_get_the_declared_arguments(tmp_path, text, expected):
    args = {"A": "1", "B": "$A-b", "NONE": None, "TARGETARCH": None, "GIVEN": "unused"}
    runtime = {"labels": {"x": text}, "entrypoint": ["$A"], "cmd": ["$A"]}
    found = loaded(tmp_path, {"GIVEN": TEXT}, args=args, runtime=runtime).stack.runtime
    assert found.labels == {"x": expected}
    assert found.entrypoint == found.cmd == ("$A",)


@pytest.mark.parametrize(
    "value",
    [
        "$A:$PATH",
        "${A:+$PATH:/x}",
        "${UNSET:-$A/x}",
        "${PATH:+${A}}",
        r"\$A \\$A a\b",
        "${NONE:-$B}",
    ],
)
def test_env_is_expanded_as_if_the_image_had_the_arguments(tmp_path, value):
    stack = {"args": {"A": None, "NONE": None}, "runtime": {"env": {"X": value}}}
    assignments = loaded(tmp_path, {"A": TEXT}, **stack).stack.runtime.assignments
    image = {"PATH": "/bin", "B": "b"}
    expected = variables.applied([("X", value)], image | {"A": TEXT})["X"]
    assert variables.applied(assignments, image)["X"] == expected


def test_env_hides_an_argument_from_what_follows_it(tmp_path):
    runtime = {"env": {"BEFORE": "$A", "A": "${A}2", "AFTER": "$A"}}
    assignments = loaded(tmp_path, args={"A": "1"}, runtime=runtime).stack.runtime.assignments
    assert variables.applied(assignments, {}) == {"BEFORE": "1", "A": "12", "AFTER": "12"}


def test_a_command_gets_as_variables_those_that_it_or_its_section_names(tmp_path):
    runtime = {"args": "LISTED", "setup": 'printf "%s|" "$A" \'$A\'; env | grep ^[LO][IT]'}
    args = {"A": None, "LISTED": "yes", "OTHER": "no"}
    (command,) = loaded(tmp_path, {"A": TEXT}, args=args, runtime=runtime).stack.runtime.setup
    done = subprocess.run(["/bin/sh", "-ec", command], env={}, capture_output=True, text=True)
    assert done.stdout == f"{TEXT}|$A|LISTED=yes\n"


def test_lists_the_toolchain_and_a_build_take_arguments(tmp_path):
    stack = {
        "args": {"MORE": "x11 zip", "NONE": "", "PYTHON": "3.11", "FAST": "1"},
        "variants": {"cpu": {"toolchain": TOOLCHAIN | {"python": "$PYTHON"}}},
        "components": {
            "a": {"source": {"path": "a"}, "args": ["FAST"], "packages": ["$MORE", "$NONE"]}
        },
    }
    found = loaded(tmp_path, **stack)
    assert found.toolchain.python == "3.11"
    assert found.stack.components["a"].packages == ("x11", "zip")
    assert found.stack.components["a"].env == {"FAST": "1"}


def test_a_value_is_in_the_keys_of_the_steps_that_use_it_and_no_others(tmp_path):
    components = {name: {"source": {"path": name}} for name in "ab"}
    components["a"]["build"] = "make FAST=$FAST"
    stack = {"args": {"FAST": "0", "SHA": None}, "components": components}
    stack["runtime"] = {"labels": {"revision": "$SHA"}}

    def changed(**given):
        old, new = (plan(tmp_path, each, **stack).steps for each in ({}, given))
        return {name for name in old if old[name].key != new[name].key}

    assert changed(FAST="0") == set()
    assert changed(SHA="abc") == {"base", "runtime"}
    assert changed(FAST="1") == {"a", "base", "runtime"}


def test_the_command_line_takes_a_value_or_a_variable_and_warns_of_an_undeclared_name(tmp_path):
    loaded(tmp_path, args={"A": "0"}, runtime={"labels": {"a": "$A"}})

    def key(*options, **env):
        return kiln_json("plan", "cpu", *options, cwd=tmp_path, env=env)["steps"][-1]["key"]

    assert key("--build-arg", "A=1") == key("--build-arg", "A", A="1") != key()
    assert key("--build-arg", "A") == key(A="1")
    assert '"B" is not used' in kiln("plan", "cpu", "--build-arg=B=1", cwd=tmp_path).stderr


def test_the_lock_gains_the_pins_of_a_given_value_and_keeps_those_of_the_default(tmp_path):
    upstream, project = write(tmp_path / "up", python_project("a")), tmp_path / "project"
    for tag in ("v1", "v2"):
        commit(upstream, {"version": tag})
        git(upstream, "tag", tag)
    source = {"git": upstream.as_uri(), "ref": "$REF"}
    stack = {"args": {"REF": "v1"}, "components": {"a": {"source": source}}}
    loaded(project, **stack)
    kiln("lock", cwd=project)
    kiln("lock", "--check", "--build-arg=REF=v2", cwd=project, code=1)
    kiln("lock", "--build-arg=REF=v2", cwd=project)
    for given in ({}, {"REF": "v2"}):
        found, lock = loaded(project, given, **stack), Lock.read(project / "kiln.lock")
        assert not make_plan(found, lock, Request("cpu"), {}).unlocked


def test_early_files_start_from_the_file_that_names_them_and_are_in_the_key(tmp_path):
    write(tmp_path, {"recipes/a.yaml": "early_files: {/etc/key: key}", "recipes/key": "one"})
    components = {"a": {"source": {"path": "a"}, "recipe": "recipes/a.yaml"}}
    first = plan(tmp_path, components=components)
    resolved = first.resolved_stack.stack["components"]["a"]["early_files"]
    assert resolved == {"/etc/key": "sources/project/recipes/key"}
    write(tmp_path, {"recipes/key": "two"})
    assert plan(tmp_path, components=components).steps["a"].key != first.steps["a"].key


def test_a_step_gets_the_apt_source_of_the_packages_that_its_dependency_needs(tmp_path):
    runtime = {"early_files": {"/key": "a/pyproject.toml"}, "before_packages": "add-source"}
    components = {name: {"source": {"path": name}} for name in "ab"}
    components["a"]["runtime"], components["b"]["needs"] = runtime | {"packages": "vendors"}, "a"
    layers = plan(tmp_path, components=components).steps["b"].image.layers
    (layer,) = (each for each in layers if "vendors" in each.packages)
    assert (layer.early_files[0].target, layer.before_packages) == ("/key", ("add-source",))


@pytest.mark.parametrize(
    ("stack", "message"),
    [
        ({"args": {"A": None}, "runtime": {"user": "${A:?who?}"}}, "A: who?"),
        ({"args": {"A": "1"}, "runtime": {"user": "${A"}}, "Docker would not take"),
        ({"args": {"A-B": "1"}}, "a variable's name"),
        ({"args": ["A"]}, "args must be a mapping"),
        ({"args": {"A": "1"}, "runtime": {"args": ["B"]}}, 'has no "B"'),
        ({"runtime": {"args": {"A": "1"}}}, "a list of names"),
        ({"runtime": {"stop_signal": "SIGNOPE"}}, "is not a signal"),
        ({"runtime": {"volumes": "data"}}, "a path in the image"),
        ({"runtime": {"volumes": "/"}}, "is not a volume"),
        ({"runtime": {"early_files": {"/a": "absent"}}}, "absent, which does not exist"),
    ],
)
def test_a_mistake_is_refused_with_its_line(tmp_path, stack, message):
    with pytest.raises(InputError) as raised:
        plan(tmp_path, **stack)
    assert "kiln.yaml:1: " in str(raised.value)
    assert message in str(raised.value)
