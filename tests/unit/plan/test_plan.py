import os
import shutil

import pytest
import yaml
from support import ROOT, write

from kiln.errors import InputError
from kiln.plan.planner import Request, make_plan
from kiln.stack.load import load
from kiln.stack.lock import read_locks

DEBIAN = "docker.io/library/debian:13-slim"
OVERRIDES = {DEBIAN: f"127.0.0.1:5000/debian@sha256:{'0' * 64}"}


def plan(folder, variant="cpu", stack=None, overrides=OVERRIDES, **request):
    loaded = load(stack, folder)
    return make_plan(loaded, read_locks(loaded), Request(variant, **request), overrides)


def keys(folder, *arguments, **options):
    return {name: step.key for name, step in plan(folder, *arguments, **options).steps.items()}


def changed(before, after):
    return {name for name in before if before[name] != after[name]}


def edit(project, old, new):
    text = (project / "kiln.yaml").read_text()
    assert old in text
    (project / "kiln.yaml").write_text(text.replace(old, new))


@pytest.mark.parametrize(
    ("file", "rebuilt"),
    [
        ("alpha/alpha.c", {"alpha", "beta", "base", "engine", "runtime"}),
        ("gamma/gamma/__init__.py", {"gamma", "base", "engine", "runtime"}),
        ("csrc/half.c", {"kernels", "engine", "runtime"}),
        ("engine/motor/__init__.py", {"engine", "runtime"}),
    ],
)
def test_an_edit_changes_the_keys_of_what_depends_on_it(project, file, rebuilt):
    before = keys(project)
    write(project, {file: "changed"})
    assert changed(before, keys(project)) == rebuilt


def test_comments_order_memory_and_the_checkouts_place_change_no_key(project, tmp_path_factory):
    # The engine's source now holds the stack file and the output folder.
    shutil.copytree(project / "engine", project, dirs_exist_ok=True)
    edit(project, "{path: engine,", "{path: .,")
    before = keys(project)

    elsewhere = shutil.copytree(project, tmp_path_factory.mktemp("other") / "checkout")
    stack = yaml.safe_load((elsewhere / "kiln.yaml").read_text())
    stack["components"]["alpha"]["memory_per_job"] = "2GiB"
    files = {
        "kiln.yaml": "# A comment\n" + yaml.safe_dump(stack, sort_keys=True),
        "kiln.lock": "{}",
        "out/.kiln-output": "wheels/a.whl\nreceipt.json\n",
        "out/wheels/a.whl": "",
        "out/receipt.json": "",
        ".git/HEAD": "",
        "env/pyvenv.cfg": "",
    }
    write(elsewhere, files)
    os.utime(elsewhere / "alpha/alpha.c", (0, 0))
    (elsewhere / "alpha/alpha.c").chmod(0o600)
    moved = {DEBIAN: OVERRIDES[DEBIAN].replace("5000", "5001")}
    assert keys(elsewhere, overrides=moved) == before


def test_the_base_images_digest_is_in_every_key(project):
    other = {DEBIAN: OVERRIDES[DEBIAN][:-1] + "1"}
    assert changed(keys(project), keys(project, overrides=other)) == set(keys(project))


def test_the_gpu_list_counts_but_not_its_spelling():
    def of(listing):
        return keys(ROOT, "rocm", "debian", gpu_archs=listing)

    assert of("gfx942;gfx90a") == of("gfx90a gfx942 gfx942")
    different = changed(of("gfx942"), of("gfx90a"))
    assert "kernels" in different
    assert not different & {"toolchain", "system"}


def test_gitignore_and_exclude_decide_what_is_source(project):
    edit(project, "{path: gamma}", "{path: gamma, exclude: [/docs, '!kept.log']}")
    files = {".gitignore": "*.log\n", "gamma/gamma/.gitignore": "/local/\n"}
    files |= {f"gamma/{n}": "" for n in ("a.log", "kept.log", "docs/a", "gamma/local/a", "local/a")}
    write(project, files)
    assert set(plan(project).steps["gamma"].source.tree.files) == {
        "pyproject.toml",
        "gamma/__init__.py",
        "gamma/.gitignore",
        "kept.log",
        "local/a",
    }


def test_a_copy_keeps_links_and_programs_and_refuses_a_changed_file(project):
    (project / "alpha/link").symlink_to("alpha.c")
    (project / "alpha/setup.py").chmod(0o700)
    tree = plan(project).steps["alpha"].source.tree
    tree.copy_to(project / "copy")
    assert str((project / "copy/link").readlink()) == "alpha.c"
    assert (project / "copy/setup.py").stat().st_mode & 0o777 == 0o755
    write(project, {"alpha/alpha.c": "edited"})
    with pytest.raises(InputError, match="changed after the build was planned"):
        tree.copy_to(project / "second")


def test_a_step_sees_what_its_needs_need(project):
    assert list(plan(project).steps["engine"].dependencies) == ["alpha", "beta", "kernels"]


@pytest.mark.parametrize(
    ("target", "steps"),
    [
        ("base", "toolchain system alpha gamma beta base"),
        ("beta", "toolchain alpha beta"),
        ("system", "system"),
        ("wheels", "toolchain alpha gamma beta kernels engine"),
    ],
)
def test_a_target_keeps_only_the_steps_on_its_way(project, target, steps):
    assert list(plan(project, target=target).steps) == steps.split()


def test_a_need_of_another_variants_component_is_dropped(project):
    edit(project, "variants:\n", "variants:\n  other: {toolchain: debian-cpu}\n")
    edit(project, "{path: alpha}", "{path: alpha}, variants: [other]")
    assert plan(project).steps["beta"].needs == ("toolchain",)
    assert plan(project, "other").steps["beta"].needs == ("toolchain", "alpha")


def test_a_folder_that_is_no_project_is_refused(project):
    (project / "gamma/pyproject.toml").unlink()
    with pytest.raises(InputError, match=r'kiln.yaml:6: the source of "gamma" has no pyproject'):
        plan(project)


@pytest.mark.parametrize("variant", ["rocm", "cuda", "cpu"])
def test_the_shipped_lock_pins_all_but_the_base_image(variant):
    assert plan(ROOT, variant, "debian").unlocked == []
    assert "://" not in (ROOT / "ci/stacks/debian.lock").read_text()
