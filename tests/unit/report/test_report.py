import io
import re

import pytest
from rich.console import Console

from kiln.report import failure
from kiln.report.progress import Progress

NOISE = "-- Performing Test HAS_WERROR - Failed\na.c:1:1: warning: -Werror is off\n"
AFTERMATH = "\nninja: build stopped\nRuntimeError: Error compiling objects\nkiln: sh ended\n"


@pytest.mark.parametrize(
    "line",
    [
        "gpu/rope.cu:12:5: error: use of undeclared identifier 'x'",
        "a.c:1:10: fatal error: b.h: No such file or directory",
        'rope.cu(12): error: identifier "x" is undefined',
        "nvcc fatal   : Unsupported gpu architecture 'compute_70'",
        "clang++-17: error: invalid target ID 'gfx950'",
        "c++: fatal error: Killed signal terminated program cc1plus",
        "a.c:(.text+0x5): undefined reference to `f'",
        "CMake Error at CMakeLists.txt:3 (find_package):",
        "ModuleNotFoundError: No module named 'torch'",
        "E: Unable to locate package x",
    ],
)
def test_the_first_error_is_found_among_what_surrounds_it(line):
    assert failure.first_error(f"{NOISE}\x1b[1m{line}\x1b[0m{AFTERMATH}")[1].startswith(
        f"    {line}"
    )


@pytest.mark.parametrize(
    ("log", "code"),
    [
        ("E: Failed to fetch http://127.0.0.1:9/InRelease", 75),
        ("WARNING: Retrying after NewConnectionError\na.c:1:1: error: x", 1),
    ],
)
def test_only_an_outage_invites_a_retry(tmp_path, log, code):
    (tmp_path / "log").write_text(log)
    assert failure.explain("step", tmp_path / "log").exit_code == code


def show(console):
    progress = Progress(console)
    with progress.showing(["alpha", "beta", "gamma"]):
        with progress.running("alpha"):
            progress.describe("alpha", "[red]a.whl")
        with pytest.raises(ZeroDivisionError), progress.running("beta"):
            raise ZeroDivisionError
    return console.file.getvalue()


def test_a_log_gets_plain_lines():
    text = re.sub(r"\d+\.\ds", "T", show(Console(file=io.StringIO(), force_terminal=False)))
    assert text.splitlines() == [
        "[alpha] running",
        "[alpha] done in T: [red]a.whl",
        "[beta] running",
        "[beta] failed in T",
    ]


def test_a_terminal_gets_a_table_of_every_step():
    text = show(
        Console(file=io.StringIO(), force_terminal=True, force_interactive=True, color_system=None)
    )
    assert re.search(
        r"alpha +done +\d+\.\ds +\[red]a.whl *\nbeta +failed +\d+\.\ds *\ngamma +waiting", text
    )
