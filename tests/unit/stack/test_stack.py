import codecs
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, python_project, write

from kiln.binaries import archs
from kiln.errors import InputError
from kiln.stack import document, schema
from kiln.stack.load import load

HEAD = "name: demo\nvariants:\n  cpu: {toolchain: debian-cpu}\n"
ROCM = "name: demo\nvariants:\n  rocm:\n    toolchain: debian-rocm\n"
ALPHA = HEAD + "components:\n  alpha:\n    source: {path: alpha}\n"

# The stack, the line at fault, words of the cause, and words of the next step.
BAD = [
    (HEAD + "componets: {}", 4, 'unknown key "componets"', 'Did you mean "components"?'),
    (ALPHA + "    neds: [beta]", 7, 'unknown key "neds" in components.alpha', '"needs"'),
    (ALPHA + "    source: {path: beta}", 7, '"source" is already on line 6', "Remove one"),
    (ALPHA + "    needs: [alpha]", 7, "cycle: alpha -> alpha", "Remove one"),
    (ALPHA + "    needs: [b]\n  b: {source: {path: beta}, needs: [alpha]}", 7,
     "alpha -> b -> alpha", "Remove"),
    (ALPHA + "    needs:\n      - alpah", 8, 'needs "alpah"', 'Did you mean "alpha"?'),
    (ALPHA + "    variants: [cpus]", 7, 'unknown variant "cpus"', '"cpu"'),
    (ALPHA.replace("path: alpha", "path: gone"), 6, "gone is not a folder", "relative to"),
    (HEAD + "components:\n  alpha: {needs: []}", 5, 'has no "source"', "Add it"),
    (HEAD + "components:\n  alpha:", 5, "components.alpha is empty", "Fill it in"),
    (ALPHA.replace("{path: alpha}", "alpha"), 6, "must be a mapping", "reference"),
    (ALPHA.replace("path: alpha", "path: alpha, sdist: a==1"), 6, "exactly one of", "Write"),
    (ALPHA.replace("path: alpha", "sdist: a>=1"), 6, "does not name one release", "NAME==VERSION"),
    (ALPHA.replace("path: alpha", "git: --upload-pack=x"), 6, "not a git URL", "git clone"),
    (ALPHA.replace("path: alpha", "git: 'ext::sh'"), 6, "not a git URL", "git clone"),
    (ALPHA.replace("path: alpha", "git: 'https://me:pw@host.invalid/r'"), 6, "password", "helper"),
    (ALPHA.replace("path: alpha", "git: x, ref: --force"), 6, "not a git ref", "branch"),
    (ALPHA.replace("path: alpha", "wheel: a==1") + "    build: make", 6, "prebuilt wheel", "Use a"),
    (ALPHA + "    packages: ['gcc$(id)']", 7, "not a system package", "NAME=VERSION"),
    (ALPHA + "    packages: [-oX]", 7, "not a system package", "NAME=VERSION"),
    (ALPHA + "    python_packages: ['--pre']", 7, "not a Python requirement", "NAME=="),
    (ALPHA + "    env: {'A;B': x}", 7, "not a variable's name", "letters"),
    (ALPHA + "    env: {A: [x]}", 7, "must be one value", "reference"),
    (ALPHA + "    memory_per_job: lots", 7, "not a size", "2GiB"),
    (ALPHA + "    memory_per_job: 2", 7, "too little memory", "unit"),
    (ALPHA.replace("alpha:", "../up:"), 5, "is not a name", "lower-case"),
    (ALPHA.replace("alpha:", "base:"), 5, 'cannot be named "base"', "Rename"),
    (ROCM + "    gpu_archs: [gfx942, gfx950]", 5,
     'gfx950, which toolchain "debian-rocm" (ROCm 5.7) cannot', "Remove it"),
    (ROCM + "    gpu_archs: [9.0]", 5, "asks for 9.0", "gfx942"),
    (ROCM + "    gpu_archs: native", 5, "not a GPU architecture", "gfx942"),
    (ROCM, 3, "names no GPU architecture", "Set gpu_archs"),
    (ROCM + "    gpu_archs: gfx942\n    platforms: [linux/arm64]", 6, "platforms", "linux/amd64"),
    (HEAD.replace("debian-cpu", "debian-cpux"), 3, "no shipped toolchain", '"debian-cpu"'),
    (HEAD.replace("debian-cpu", "{image: x, python: 3.12}"), 3, 'has no "backend"', "extend"),
    (HEAD + "extends: kiln.yaml", 4, "extends itself", "Remove"),
    (HEAD + "extends: debain", 4, "no stack debain", '"debian"'),
    (HEAD + "format: 2", 4, "cannot read format 2", "Upgrade"),
    (HEAD + "engine:\n\tsource: x", 5, "not valid YAML", "spaces"),
    (HEAD + "---\nname: other", 5, "second YAML document", "Keep one"),
    (HEAD + "engine: !!python/object/apply:os.system [id]", 4, "tag", "Quote"),
    (HEAD + "engine: &a [*a]", 4, "no finished anchor", "Define"),
    (HEAD + "engine: \x01", 4, "control character", "Remove"),
    ("", 1, "no mapping", "name"),
]  # fmt: skip


@pytest.mark.parametrize(("text", "line", "cause", "next_step"), BAD, ids=[case[2] for case in BAD])
def test_a_bad_stack_is_refused_with_place_cause_and_next_step(
    project, text, line, cause, next_step
):
    (project / "kiln.yaml").write_text(text)
    with pytest.raises(InputError) as refusal:
        load(None, project)
    assert refusal.value.cause.startswith(f"kiln.yaml:{line}: ")
    assert cause in refusal.value.cause
    assert next_step in refusal.value.next_step


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    ],
    ids=["bom", "crlf", "utf-16"],
)
def test_a_stack_saved_on_windows_reads_the_same(project, save):
    text = ALPHA + "    build: |\n      make\n      make install\n"
    (project / "kiln.yaml").write_text(text)
    expected = load(None, project).stack
    (project / "kiln.yaml").write_bytes(save(text))
    assert load(None, project).stack == expected


def test_unquoted_values_are_read_as_typed(project):
    stack = """
        name: 1.10
        variants:
          cuda:
            toolchain: {backend: cuda, image: ubuntu:22.04, python: 3.10}
            gpu_archs: [9.0, 10.0]
        components:
          alpha: {source: {git: repo, ref: 1.20}, env: {A: no, B: 010, C: 1e3, D: ""}}
        """
    loaded = load(None, write(project, {"kiln.yaml": stack}))
    assert loaded.stack.name == "1.10"
    assert loaded.toolchains["cuda"].python == "3.10"
    assert loaded.stack.variants["cuda"].gpu_archs == ("9.0", "10.0")
    alpha = loaded.stack.components["alpha"]
    assert alpha.source.ref == "1.20"
    assert alpha.env == {"A": "no", "B": "010", "C": "1e3", "D": ""}


def test_anchors_and_merge_keys_work(project):
    text = (
        HEAD + "components:\n  a: &a {source: {path: alpha}, env: {X: x}}\n  b: {<<: *a, needs: a}"
    )
    second = load(None, write(project, {"kiln.yaml": text})).stack.components["b"]
    assert (second.env, second.needs) == ({"X": "x"}, ("a",))


BOMBS = {
    "aliases": "a0: &a0 x\n"
    + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(20)),
    "long alias": f"a: &a {'x' * 100_000}\nb: [{'*a,' * 1000}]",
    "chained aliases": "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)),
    "nesting": "a: " + "[" * 200,
    "size": "#" * (document.MAX_BYTES + 1),
}


@pytest.mark.parametrize("text", BOMBS.values(), ids=BOMBS)
def test_a_file_past_a_limit_is_refused_quickly(project, text):
    (project / "kiln.yaml").write_text(text)
    started = time.process_time()
    with pytest.raises(InputError, match="limit of"):
        load(None, project)
    assert time.process_time() - started < 2


def test_a_stack_is_laid_over_the_one_that_it_extends(project):
    fork = """
        extends: ../kiln.yaml
        components:
          gamma: null
          beta: {env: {MORE: "1"}, source: {path: mine}}
        """
    write(project / "fork", {"fork.yaml": fork, **python_project("mine")})
    loaded = load("fork/fork.yaml", project)
    folders = {part.name: loaded.source_folder(part) for part in loaded.parts()}
    assert "gamma" not in folders
    assert (folders["alpha"], folders["beta"]) == (project / "alpha", project / "fork/mine")
    assert loaded.stack.components["beta"].env.keys() == {"BETA_TEXT", "MORE"}
    assert loaded.lock_file == project / "fork/fork.lock"


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return write(tmp_path_factory.mktemp("fuzz"), python_project("alpha"))


@given(
    st.integers(0, len(ALPHA)),
    st.integers(0, 8),
    st.text("{}[]:,&*!|>-'\"\n \t#~<?%a0\0é", max_size=6),
)
def test_a_damaged_stack_loads_or_is_refused_but_never_crashes(scratch, start, length, noise):
    (scratch / "kiln.yaml").write_text(ALPHA[:start] + noise + ALPHA[start + length :])
    try:
        outcome = load(None, scratch).stack.name
    except InputError as error:
        outcome = error.next_step
    assert outcome


@given(
    st.permutations(["9.0a", "8.0", "sm_80", "10.0+PTX", "100", "8.9"]),
    st.sampled_from([";", " ", ", "]),
)
def test_a_gpu_list_has_one_form(words, separator):
    assert archs.normalise(separator.join(words)) == ("8.0", "8.9", "9.0a", "10.0+PTX")


def test_build_systems_are_told_the_gpu_list():
    assert archs.environment("cuda", ["9.0a", "10.0+PTX"])["CUDAARCHS"] == "90a-real;100"
    amd = archs.normalise("gfx1100 GFX90A:xnack+ gfx942")
    assert archs.environment("rocm", amd)["PYTORCH_ROCM_ARCH"] == "gfx90a:xnack+;gfx942;gfx1100"


def test_the_reference_page_is_current():
    assert (ROOT / "docs/stack-reference.md").read_text() == schema.render_reference(), (
        "make reference"
    )
