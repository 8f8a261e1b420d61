"""What kiln makes of a failed step's log, and of a full disk."""

import errno
import json
import runpy
import shlex
import shutil
import tracemalloc
from pathlib import Path
from urllib.parse import quote

import pytest

from kiln import resources
from kiln.builders.protocol import clean_log
from kiln.errors import KilnError
from kiln.files import writing_to
from kiln.report import failure
from kiln.settings import Settings

RETRY = (
    "WARNING: Retrying (Retry(total={}, connect=None)) after connection broken by "
    "'NewConnectionError(...)': /simple/idna/\n"
)
NO_VERSION = "ERROR: Could not find a version that satisfies the requirement idna\n"
TAG = "0123456789abcdef"


def printed(kind, message, tag=TAG, **fields):
    """The last lines of a step that fails."""
    result = {"kind": kind, "message": message, "offline": False, "log": "0" * 32, **fields}
    return f"{message}\nkiln-failure {tag} {json.dumps(result)}\n"


ENDED = printed("command_failed", "kiln: sh ended with exit code 1")
ENDED_OFFLINE = printed("command_failed", "kiln: sh ended with exit code 1", offline=True)
TRACEBACK = "Traceback (most recent call last):\n" + '  File "setup.py", line 1\n' * 30
CALLED = "subprocess.CalledProcessError: Command 'git' returned non-zero exit status 128.\n"


def explain(tmp_path, log):
    (tmp_path / "log").write_text(log)
    clean_log(tmp_path / "log", Settings(), TAG)
    return failure.explain("step", tmp_path / "log")


@pytest.mark.parametrize(
    ("log", "code", "shown"),
    [
        (RETRY.format(4) + "Installed idna\nValueError: no\n" + ENDED, 1, "ValueError: no"),
        (RETRY.format(4) + NO_VERSION + ENDED, 1, "Could not find a version"),
        (RETRY.format(4) + "oops\n" + ENDED, 1, "oops"),
        (RETRY.format(1) + RETRY.format(0) + NO_VERSION + ENDED, 75, "Could not find a version"),
        ("curl: (6) Could not resolve host: x\nValueError: no\n" + ENDED, 1, "ValueError: no"),
        ("curl: (6) Could not resolve host: x\n" + ENDED, 75, "curl: (6)"),
        ("fatal: Could not resolve host: x\n" + TRACEBACK + CALLED + ENDED, 75, "fatal: Could"),
        ("no such tag\n" + TRACEBACK + CALLED + ENDED, 1, "no such tag"),
        ("curl: (6) Could not resolve host: x\n" + ENDED_OFFLINE, 1, "tried to use the network"),
        (
            "a.c:1:1: error: a probe\nERROR: failed to receive status: EOF\n",
            75,
            "failed to receive",
        ),
        ("sh: syntax error: unexpected EOF\nERROR: process x did not complete: EOF\n", 1, "syntax"),
        ("cp: writing 'a.o': No space left on device\n" + ENDED, 1, "ran out of disk space"),
        ("error[E0425]: cannot find value `x`\nerror: could not compile\n", 1, "E0425"),
    ],
)
def test_the_error_itself_decides_whether_to_retry(tmp_path, log, code, shown):
    error = explain(tmp_path, log)
    assert (error.exit_code, shown in error.cause) == (code, True), error


URL_ERROR = (
    "urllib.error.URLError: <urlopen error [Errno -3] Temporary failure in name resolution>\n"
)
CURL = "curl: (6) Could not resolve host: x\n"
FETCH_CONTENT = """\
[1/9] Performing download step (download, verify and extract) for 'far_lib-populate'
-- Using src='https://far.example/lib.tar.gz'
CMake Error at far_lib-subbuild/download-far_lib-populate.cmake:170 (message):
  Each download failed!

    error: downloading 'https://far.example/lib.tar.gz' failed
          status_string: "Could not resolve hostname"
ninja: build stopped: subcommand failed.
CMake Error at /usr/share/cmake-3.31/Modules/FetchContent.cmake:1918 (message):
  Build step for far_lib failed: 1
Call Stack (most recent call first):
-- Configuring incomplete, errors occurred!
*** CMake configuration failed
"""
COMPILE_ERROR = "a.c:3:1: error: expected ';'\n"


@pytest.mark.parametrize(
    ("log", "is_download"),
    [
        (FETCH_CONTENT, True),
        (FETCH_CONTENT + TRACEBACK + "RuntimeError: CMake build failed\n", True),
        (CURL + "CMake Error at CMakeLists.txt:9 (message):\n  Cannot fetch it\n-- Stop\n", True),
        ("fatal: unable to access 'x': Could not resolve host: x\n" + TRACEBACK + CALLED, True),
        ("meson.build:4:0: ERROR: could not get https://x; is the internet available?\n", True),
        ("wget: unable to resolve host address 'x'\nmake: *** [Makefile:2: a] Error 4\n", True),
        (CURL + "gzip: stdin: unexpected end of file\ntar: Child returned status 1\n", True),
        (RETRY.format(0) + NO_VERSION + TRACEBACK + CALLED, True),
        (COMPILE_ERROR + "no such flag\n" + TRACEBACK + URL_ERROR, True),
        (
            f"{URL_ERROR}\nThe above exception was the direct cause of the following exception:\n"
            f"{TRACEBACK}RuntimeError: no weights\n",
            True,
        ),
        (
            "error: failed to run custom build command for `far-sys v1.0.0`\nCaused by:\n"
            "  Dns Failed: failed to lookup address information\n💥 maturin failed\n",
            True,
        ),
        (TRACEBACK + URL_ERROR + "building from source\n" + COMPILE_ERROR, False),
        (TRACEBACK + URL_ERROR + TRACEBACK + "ValueError: no\n", False),
        (CURL + "nvcc is missing\n", False),
        (CURL + "CMake Error at CMakeLists.txt:9 (message):\n  No compiler\n", False),
        (FETCH_CONTENT + "trying make\n" + COMPILE_ERROR, False),
        (COMPILE_ERROR + "skipped: <urlopen error timed out>\n" + TRACEBACK + CALLED, False),
        (COMPILE_ERROR + '    3 | puts("Could not resolve host")\n', False),
        ("download.c:3:1: error: 'EAI_AGAIN' undeclared\n", False),
        ("urllib.error.URLError: <urlopen error [Errno 2] No such file>\n", False),
        (RETRY.format(4), False),
    ],
)
def test_only_a_download_that_ends_an_offline_step_is_named(tmp_path, log, is_download):
    error = explain(tmp_path, log + ENDED_OFFLINE)
    assert ("network" in str(error).replace(str(tmp_path), "")) == is_download, error
    assert error.exit_code == 1


@pytest.mark.parametrize("folder", ["far_lib-subbuild", "CMakeFiles/fc-stamp/far_lib"])
def test_a_download_of_cmakes_is_shown_with_the_input_that_replaces_it(tmp_path, folder):
    log = FETCH_CONTENT[FETCH_CONTENT.index("CMake Error") :].replace("far_lib-subbuild", folder)
    error = explain(tmp_path, log + ENDED_OFFLINE)
    assert "https://far.example/lib.tar.gz" in error.cause
    assert "-DFETCHCONTENT_SOURCE_DIR_FAR_LIB=/build/inputs/FAR_LIB" in error.next_step


def test_an_error_of_no_known_form_is_shown_without_a_word_on_the_network(tmp_path):
    log = "[1/2] a\n" * 99 + "FAILED: a.o\nsccache: Compiler not supported\n"
    error = explain(tmp_path, f"{log}ninja: build stopped: subcommand failed.\n{ENDED_OFFLINE}")
    assert "Compiler not supported" in error.cause
    assert "network" not in error.cause


@pytest.mark.parametrize(
    ("kind", "fields", "code", "shown"),
    [
        ("timeout", {"seconds": 90}, 1, "within its timeout of 1m 30s"),
        ("out_of_memory", {}, 1, "killed for memory, even with one job"),
        ("sccache_unavailable", {}, 75, "sccache could not open its cache"),
        ("missing_requirements", {"requirements": ["a", "b<2"]}, 1, "asks for a, b<2"),
        ("missing_requirements", {"requirements": ["puccinialin"], "offline": True}, 1, "Rust"),
        ("other", {}, 1, "step failed:\n    any words"),
    ],
)
def test_a_steps_result_decides_and_not_its_words(tmp_path, kind, fields, code, shown):
    output = "".join(
        f"#9 1.5 {line}\n" for line in printed(kind, "any words", **fields).splitlines()
    )
    error = explain(tmp_path, "noise\n" + output)
    assert (error.exit_code, shown in error.cause) == (code, True), error
    assert (tmp_path / "log").read_text() == "noise\nany words\n"


def test_a_missing_requirement_may_hold_a_comma(tmp_path):
    asked = ['a; python_version in "3.12, 3.13"', "b"]
    error = explain(tmp_path, printed("missing_requirements", "x", requirements=asked))
    assert error.requirements == tuple(asked)


@pytest.mark.parametrize(
    "output",
    [
        "kiln: timed out after 3 s\n",
        "kiln: a compiler was killed for memory, even with one job\n",
        "kiln: sccache could not open its cache\n",
        "kiln: the project asks for evil: add that to python_packages\n",
        "note: this step has no network\ncargo: not found\n",
        printed("timeout", "kiln: timed out after 3 s", tag="f" * 16, seconds=3),
        f'kiln-failure {TAG} {{"kind": "timeout", "mess\n',
    ],
)
@pytest.mark.parametrize("end", ["", ENDED])
def test_a_builds_output_is_not_taken_for_the_steps_result(tmp_path, output, end):
    error = explain(tmp_path, f"started\n{output}{end}")
    assert (type(error), error.cause.splitlines()[0]) == (KilnError, "step failed:")


def test_a_second_run_does_not_inherit_the_firsts_result(tmp_path):
    explain(tmp_path, printed("out_of_memory", "x"))
    assert explain(tmp_path, "ERROR: failed to receive status: EOF\n").exit_code == 75


@pytest.mark.parametrize("line", ["x" * 999 + "\n", "x" * 1000])
def test_a_log_is_not_held_in_memory(tmp_path, line):
    with (tmp_path / "log").open("w") as log:
        log.writelines([line] * 10_000)
        log.write("\nValueError: at the end\n")
    tracemalloc.start()
    cause = failure.explain("step", tmp_path / "log").cause
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "ValueError: at the end" in cause
    assert peak < 2 << 20


@pytest.mark.parametrize("secret", ['canary"1', "canary'\\2 é", "canary\n<canary&3>"])
def test_a_secret_is_masked_however_it_is_quoted(secret):
    spellings = runpy.run_path(str(resources.DOCKER / "masking.py"))["spellings"]([secret])
    twice = json.dumps(json.dumps(secret))
    for text in (json.dumps(secret), repr(secret), shlex.quote(secret), quote(secret), twice):
        masked = text.encode()
        for each in spellings:
            masked = masked.replace(each, b"***")
        assert masked.strip(b"\"'\\") in (b"***", b"***\n***"), text


def test_a_full_disk_is_named(tmp_path):
    with pytest.raises(KilnError, match="no room for /somewhere: No space"):  # noqa: SIM117
        with writing_to(Path("/elsewhere")), writing_to(Path("/somewhere")):
            Path("/dev/full").write_text("x")
    copying = OSError(errno.ENOSPC, "No space left on device", "source", None, "target")
    with pytest.raises(KilnError, match="no room for target"), writing_to(tmp_path):
        raise ExceptionGroup("", [copying])
    with pytest.raises(FileNotFoundError), writing_to(tmp_path):
        shutil.copyfile(tmp_path / "absent", tmp_path / "copy")


def test_a_linkers_cause_comes_before_the_compilers_echo_of_it():
    log = ["ld: b.o: multiple definition of `x'\n", "clang++-21: error: linker command failed\n"]
    assert "multiple definition" in failure.find_excerpt(log).lines[0]
