"""A pattern that matches nothing that it could be meant for is reported."""

import pytest
from fake_builder import Project
from support import commit, write


def planned(folder, part=(), source=(), **stack):
    project = Project.of(folder, {"alpha": []}, **stack)
    write(folder, {"alpha/tests/test_a.py": "", "alpha/pkg/a.py": ""})
    project.stack["components"]["alpha"] |= dict(part)
    project.stack["components"]["alpha"]["source"] |= dict(source)
    return project.plan().warnings


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"source": {"exclude": ["./tests"]}}, 'nothing in alpha: write "/tests"'),
        ({"source": {"exclude": ["alpha/tests"]}}, 'nothing in alpha: write "/tests"'),
        ({"source": {"exclude": ["tests\\test_a.py"]}}, 'write "tests/test_a.py"'),
        ({"source": {"exclude": "tests, docs"}}, 'write "[tests, docs]"'),
        ({"source": {"verbatim": "src/**/*.py"}}, "in verbatim matches no file of alpha"),
        ({"part": {"unchecked": "third_party"}}, "in unchecked matches no file"),
        ({"part": {"supported_gpu_archs": "sm_9*"}}, "matches no GPU"),
        ({"part": {"missing_gpu_archs": {"/pkg/a.so": "*"}}}, "a path in a wheel is written"),
        ({"checks": {"foreign_binaries": "/opt/tools/"}}, "end it with *"),
    ],
)
def test_a_mistaken_pattern(tmp_path, keys, said):
    (warning,) = planned(tmp_path, **keys)
    assert "kiln.yaml:1: " in warning
    assert said in warning


def test_sound_patterns_get_no_warning(tmp_path):
    source = {"exclude": ["/tests", "build/", "*.log", "!keep.log"], "verbatim": "*.py"}
    assert planned(tmp_path, {"supported_gpu_archs": ["gfx9*", "9.0a", "10.*"]}, source) == ()


def test_a_test_area_that_no_change_would_ever_run(tmp_path):
    commit(tmp_path, {"csrc/k.c": ""})
    areas = {"kernels": {"paths": ["csrc/**", "scrc/**"], "command": "true"}}
    (warning,) = planned(tmp_path, tests={"areas": areas})
    assert '"scrc/**" in paths matches no file that git tracks' in warning


def test_the_files_of_a_copied_folder_that_git_ignores_are_named(tmp_path):
    commit(tmp_path, {".gitignore": "*.bin\n__pycache__\n", "deploy/config.json": "{}"})
    write(tmp_path, {"deploy/models/tokenizer.bin": "", "deploy/__pycache__/a.pyc": ""})
    files = {"/srv/deploy": "deploy"}
    project = Project.of(tmp_path, {"alpha": []}, runtime={"files": files})
    (warning,) = project.plan().warnings
    assert "which the image does not get: models/tokenizer.bin. Commit" in warning
    files["/srv/deploy/models/"] = "deploy/models/tokenizer.bin"
    assert project.plan().warnings == ()
