"""Recipes, `when`, `matrix`, `KEY+` and `--use`."""

import pytest
from support import python_project, write

from kiln.errors import InputError
from kiln.plan.planner import Request, make_plan
from kiln.stack.load import load
from kiln.stack.lock import Lock

FILES = {
    "recipes/tool.yaml": """
        source: {git: "https://git.example/tool.git", ref: v1.0}
        patches: [one.patch]
        packages: [libone]
        build: make
        env: {FROM: recipe, KEPT: recipe}
        when:
          rocm:
            source: {git: "https://git.example/amd.git", ref: v2.0}
            supported_gpu_archs: gfx9*
          cpu linux/arm64: {packages+: [libarm]}
        """,
    "recipes/one.patch": "one",
    "two.patch": "two",
    "base.yaml": """
        name: base
        variants:
          cpu: {toolchain: debian-cpu, platforms: [linux/amd64, linux/arm64]}
          mi300: {toolchain: debian-rocm, gpu_archs: gfx942 gfx1100}
        components:
          tool: {recipe: recipes/tool.yaml, env: {FROM: base}}
          user: {source: {path: user}, needs: [tool]}
          extra: {source: {path: user}, optional: true, backends: rocm}
        """,
    **python_project("user"),
}


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, FILES))

    def make(text="", variant="cpu", use=(), **request):
        write(tmp_path, {"kiln.yaml": f"extends: base.yaml\n{text}"})
        loaded = load(None, tmp_path, use, variant, request.get("platform"))
        return make_plan(loaded, Lock(), Request(variant, **request), {})

    return make


def packages(step):
    return step.image.layers[-1].packages


def test_a_component_lies_over_its_recipe(plan):
    tool = plan().steps["tool"]
    assert (tool.env["FROM"], tool.env["KEPT"], tool.env["KILN_VERSION"]) == (
        "base",
        "recipe",
        "1.0",
    )
    assert tool.patches == (("one.patch", b"one"),)


def test_when_holds_for_a_back_end_and_a_platform(plan):
    assert plan(variant="mi300").steps["tool"].source.name.endswith("amd.git@v2.0")
    assert packages(plan().steps["tool"]) == ("libone",)
    assert packages(plan(platform="linux/arm64").steps["tool"]) == ("libarm", "libone")


def test_a_forks_plain_key_wins_over_a_recipes_when(plan):
    fork = "components: {tool: {source: {git: 'https://git.example/fork.git'}}}"
    assert plan(fork, "mi300").steps["tool"].source.name.endswith("fork.git@HEAD")


def test_plus_appends_and_null_removes_through_every_layer(plan):
    tool = plan("components: {tool: {patches+: [two.patch], env: null}}").steps["tool"]
    assert tool.patches == (("one.patch", b"one"), ("two.patch", b"two"))
    assert not {"FROM", "KEPT"} & tool.env.keys()
    replaced = plan("components: {tool: {packages: [libtwo]}}", platform="linux/arm64")
    assert packages(replaced.steps["tool"]) == ("libtwo",)


@pytest.mark.parametrize(
    ("line", "flag", "source"),
    [
        ("{ref: v3}", "ref:v3", "git https://git.example/amd.git@v3"),
        ("{git: 'ssh://git@h/r', ref: x}", "git:ssh://git@h/r#x", "git ssh://git@h/r@x"),
        ("{path: user}", "path:user", "path user"),
        ("{sdist: tool==2}", "sdist:tool==2", "sdist tool==2"),
        ("{wheel: tool==2, index: amd}", "wheel:tool==2@amd", "wheel tool==2"),
    ],
)
def test_one_line_or_one_flag_switches_a_source(plan, line, flag, source):
    by_line = plan(f"components: {{tool: {{source: {line}}}}}", "mi300").steps["tool"]
    by_flag = plan("", "mi300", [f"tool={flag}"]).steps["tool"]
    assert str(by_flag.source) == source
    assert by_flag == by_line
    assert by_flag.command == (None if "wheel" in flag else "make")


def test_a_component_builds_the_gpus_that_it_supports_or_is_skipped(plan):
    steps = plan(variant="mi300").steps
    assert steps["tool"].env["GPU_ARCHS"] == "gfx942"
    assert steps["user"].env["GPU_ARCHS"] == "gfx942;gfx1100"
    assert plan("", "mi300", gpu_archs="gfx942 gfx1101").steps["tool"].key == steps["tool"].key
    none = plan("", "mi300", gpu_archs="gfx1100")
    assert none.skipped == {"tool": "it supports gfx9*, and so none of gfx1100"}
    assert none.steps["user"].needs == ("toolchain",)
    with pytest.raises(InputError, match='"tool" is skipped: it supports'):
        plan("", "mi300", gpu_archs="gfx1100", target="tool")


def test_an_optional_component_is_built_when_it_is_asked_for(plan):
    assert "extra" not in plan(variant="mi300").steps
    assert "extra" in plan("", "mi300", ["extra"]).steps
    assert "extra" in plan("components: {extra: {optional: false}}", "mi300").steps


@pytest.mark.parametrize(
    "change",
    ["patches+: [two.patch]", "subdirectory: lib", "submodules: []", "network: true",
     "prefix: /opt/tool", "inputs: {MORE: {source: {path: user}}}"],
)  # fmt: skip
def test_what_can_change_an_output_changes_its_key(plan, change):
    before, after = plan().steps, plan(f"components: {{tool: {{{change}}}}}").steps
    assert after["tool"].key != before["tool"].key
    assert after["user"].key != before["user"].key


def test_a_matrix_gives_a_variant_for_each_combination(plan, tmp_path):
    text = """
variants:
  "{gpu}-py{python}":
    matrix: {gpu: [gfx90a, gfx942], python: [3.10, 3.12]}
    toolchain: {extends: debian-rocm, python: "{python}", setup: "echo ${gpu} {other}"}
    gpu_archs: ["{gpu}"]
"""
    made = plan(text, "gfx90a-py3.10")
    layer = made.steps["toolchain"].image.layers[-1]
    assert (made.gpu_archs, layer.python) == (("gfx90a",), "3.10")
    assert layer.setup == ("echo ${gpu} {other}",)
    assert len(load(None, tmp_path).stack.variants) == 2 + 4


@pytest.mark.parametrize(
    ("text", "use", "message"),
    [
        (
            "components: {tool: {when: {rcom: {}}}}",
            [],
            r'kiln.yaml:2: when: "rcom" is no.*\n.*"rocm"',
        ),
        (
            "components: {tool: {recipe: tocrh}}",
            [],
            r'kiln.yaml:2: there is no recipe.*\n.*"torch"',
        ),
        ("components: {tool: {recipe: kiln.yaml}}", [], 'unknown key "extends"'),
        ("components: {tool: {patches: gone}}", [], "kiln.yaml:2: the patch gone cannot be read"),
        ("components: {tool: {subdirectory: ../x}}", [], "not a path inside the source"),
        ("components: {user: {prefix: /opt/x}}", [], "needs a `build` command"),
        ("components: {new: {env: {A: b}}}", [], 'kiln.yaml:2: "new" has no "source"'),
        ("variants: {x: {matrix: {a: [1, 2]}}}", [], 'kiln.yaml:2: two variants are named "x"'),
        ("variants: {x: {matrix: {a: 1}}}", [], "maps names to lists"),
        ("indexes: {x: 'https://me:hunter2@h/'}", [], r"\A(?!.*hunter2).*without a login"),
        ("", ["tol"], r'no component "tol"\n.*"tool"'),
        ("", ["tool=v3"], "is no source"),
        ("", ["tool=ref:--upload-pack=x"], "--use: .* is not a git ref"),
        ("", ["user=ref:v3"], "--use: .*only a git source has a ref"),
        ("", ["extra"], 'variant "cpu" does not have "extra"'),
    ],
)
def test_a_mistake_is_refused_with_its_place(plan, text, use, message):
    with pytest.raises(InputError, match=message):
        plan(text, use=use)


MATRIX = "cuda{cuda}-ubuntu{ubuntu}"


def fork(folder, variants, extends="release", name="kiln.yaml"):
    write(folder, {"csrc/CMakeLists.txt": "", "engine/setup.py": ""})
    write(folder, {name: f"extends: {extends}\nvariants:\n  {variants}\n"})
    return load(name, folder).stack.variants


def test_a_fork_removes_a_matrix_by_its_name(tmp_path):
    assert [*fork(tmp_path, f"{MATRIX}: null")] == ["rocm", "cuda", "cpu"]
    kept = fork(tmp_path, f"{MATRIX}: null\n  cuda12.9.1-ubuntu24.04: {{gpu_archs: 9.0}}")
    assert [*kept] == ["rocm", "cuda", "cuda12.9.1-ubuntu24.04", "cpu"]
    with pytest.raises(InputError, match=r'kiln.yaml:3: there is no matrix .*\n.*"cuda\{cuda\}-ub'):
        fork(tmp_path, "cuda{cuda}-ubuntu{os}: null")


def test_a_fork_changes_each_variant_of_a_matrix(tmp_path):
    changed = fork(tmp_path, f"{MATRIX}: {{gpu_archs: 9.0}}", name="middle.yaml")
    assert [v.gpu_archs for name, v in changed.items() if "ubuntu" in name] == [("9.0",)] * 4
    assert len(changed["cuda"].gpu_archs) > 1
    assert [*fork(tmp_path, f"{MATRIX}: null", "middle.yaml")] == ["rocm", "cuda", "cpu"]
