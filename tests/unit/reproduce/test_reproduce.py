"""What a receipt may ask for, and what is said of two files or builds that differ."""

import json
import subprocess

import pytest
from support import ROOT, commit, kiln, kiln_json, python_project, write

from kiln.execute.output import make_receipt
from kiln.execute.results import Results
from kiln.host.checkout import revision_of
from kiln.plan.planner import Request, make_plan
from kiln.plan.revision import public_url
from kiln.reproduce import comparison
from kiln.stack.load import load
from kiln.stack.lock import read_locks


def receipt_of(project, stack=None, variant="cpu"):
    """Of a build that has planned, but run nothing."""
    loaded = load(stack, project, (), variant)
    request = Request(variant, revision=revision_of(loaded, "1.0"))
    plan = make_plan(loaded, read_locks(loaded), request, {})
    return json.loads(make_receipt(Results(plan, "bake"), {}, {}).text())


def saved(receipt, path):
    path.write_text(json.dumps(receipt))
    return path


@pytest.mark.parametrize("stack", ["debian", "release"])
@pytest.mark.parametrize("variant", ["cpu", "cuda", "rocm"])
def test_a_receipt_alone_gives_every_step_its_key(stack, variant, tmp_path):
    receipt = receipt_of(ROOT, stack, variant)
    assert str(ROOT) not in json.dumps(receipt["blueprint"])
    file = saved(receipt, tmp_path / "receipt.json")
    kiln("reproduce", file, "--source", ROOT, "--edit", tmp_path / "again")
    again = receipt_of(tmp_path / "again", None, variant)
    assert [s["key"] for s in again["steps"]] == [s["key"] for s in receipt["steps"]]


@pytest.mark.parametrize(
    "change",
    [
        {"source": {"path": "HOME"}},
        {"source": {"path": "sources/../../../home"}},
        {"source": {"git": "HOME"}},
        {"source": {"git": "file://HOME"}},
        {"when": {"cpu": {"source": {"path": "HOME"}}}},
        {"inputs": {"MINE": {"source": {"path": "HOME"}}}},
        {"patches": "HOME/mine.patch"},
        {"recipe": "HOME/recipe.yaml"},
    ],
)
def test_a_receipt_cannot_name_the_host(project, tmp_path_factory, change):
    root = tmp_path_factory.mktemp("host")
    files = {"mine.patch": "", "recipe.yaml": "network: true"} | python_project("x", folder=".")
    commit(home := root / "home", files)
    receipt = receipt_of(project)
    gamma = receipt["blueprint"]["stack"]["components"]["gamma"]
    gamma |= json.loads(json.dumps(change).replace("HOME", str(home)))
    file = saved(receipt, root / "receipt.json")
    said = kiln("reproduce", file, "--source", project, "--edit", root / "out", code=2).stderr
    assert "takes nothing from this machine" in said
    assert sorted(path.name for path in root.iterdir()) == ["home", "receipt.json"]


def test_nor_can_the_files_of_its_image(project, tmp_path_factory):
    root = write(tmp_path_factory.mktemp("host"), {"private.txt": "mine"})
    stack = (project / "kiln.yaml").read_text() + "  files: {/etc/motd: csrc/half.c}\n"
    receipt = receipt_of(write(project, {"kiln.yaml": stack}))
    command = ["reproduce", root / "receipt.json", "--source", project, "--edit"]
    saved(receipt, root / "receipt.json")
    kiln(*command, root / "sound")
    assert receipt_of(root / "sound")["steps"][-1]["key"] == receipt["steps"][-1]["key"]
    receipt["blueprint"]["stack"]["runtime"]["files"]["/etc/motd"] = str(root / "private.txt")
    saved(receipt, root / "receipt.json")
    assert "private.txt in runtime.files" in kiln(*command, root / "out", code=2).stderr


def test_nor_can_its_checkouts_links_or_patches(project, tmp_path_factory):
    root = write(tmp_path_factory.mktemp("host"), {"private.txt": "mine"})
    sha, sound = commit(project, {}), receipt_of(project)

    def refusal(*options, **blueprint):
        file = saved(sound | {"blueprint": sound["blueprint"] | blueprint}, root / "receipt.json")
        return kiln("reproduce", file, "--edit", root / "out", *options, code=2).stderr

    assert "on this machine" in refusal(checkouts={"project": {"url": str(project), "commit": sha}})
    assert "not a receipt" in refusal(checkouts={"../up": {}})
    assert "not a receipt" in refusal(patches={"patches/0/../../../planted": ""})
    assert "--source project=DIR" in refusal()
    (project / "gamma/link").symlink_to(root / "private.txt")
    sound["blueprint"]["checkouts"]["project"]["dirty"] = True
    assert "a link to" in refusal("--source", project)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "not a receipt"), ("[]", "not a receipt"), ('{"format": 2}', "Upgrade kiln")],
)
def test_a_file_that_is_no_receipt(tmp_path, text, cause):
    write(tmp_path, {"receipt.json": text})
    assert cause in kiln("reproduce", tmp_path, code=2).stderr
    assert cause in kiln("diff", tmp_path, tmp_path, code=2).stderr


def test_a_receipt_without_a_resolved_stack_can_still_be_compared(project):
    new = receipt_of(project)
    saved({key: new[key] for key in new if key != "blueprint"}, project / "old.json")
    assert "run kiln diff" in kiln("reproduce", "old.json", cwd=project, code=2).stderr
    assert (
        kiln_json("diff", "old.json", saved(new, project / "new.json"), cwd=project)["pins"] == []
    )


def test_diff_shows_lost_gpu_code_and_a_newer_abi(project):
    def build(name, code, glibc, size):
        wheel = {"step": "engine", "filename": "", "name": "motor", "version": name, "sha256": ""}
        facts = {"wheels": [wheel | {"size": size, "abi": {"GLIBC": glibc}}]}
        facts["gpu_code"] = {"engine": code}
        return saved(receipt_of(project) | facts, project / f"{name}.json")

    old = build("1", {"gfx90a": 5, "gfx942": 5}, "2.34", 2_000_000)
    lines = kiln("diff", old, build("2", {"gfx942": 3}, "2.38", 1_500_000)).stdout.splitlines()
    assert [line.strip() for line in lines if line.startswith(" ")] == [
        "motor 1 -> 2",
        "engine gfx90a 5 -> none (LOST 5 of 5)",
        "engine gfx942 5 -> 3 (LOST 2 of 5)",
        "engine GLIBC 2.34 -> 2.38",
        "engine 2.0 MB -> 1.5 MB (-500.0 KB)",
    ]


@pytest.mark.parametrize(
    ("remote", "public"),
    [
        ("https://me:sesame@git.example/a.git?token=x", "https://git.example/a.git"),
        ("ssh://git:sesame@git.example/a", "ssh://git@git.example/a"),
        ("git@git.example:team/a.git", "git@git.example:team/a.git"),
        ("/home/me/a", None),
        ("file:///home/me/a", None),
        ("ext::sh -c id", None),
    ],
)
def test_a_receipt_holds_a_remote_without_its_login(remote, public):
    assert public_url(remote) == public


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"\0Dec 24 2026\0", b"\0Dec 25 2026\0", "it holds the time of the build"),
        (b"\0/tmp/a1/x.c\0", b"\0/tmp/b2/x.c\0", "it holds a path that changed"),
        (b"A = 1\n", b"A = 2\n", "'A = 1' became 'A = 2'"),
        (b"\0\1", b"\0\1\2", "it differs from byte 2, and 2 bytes became 3"),
    ],
)
def test_the_cause_of_a_difference(tmp_path, old, new, cause):
    (tmp_path / "old").write_bytes(old)
    (tmp_path / "new").write_bytes(new)
    assert comparison.explain_difference(tmp_path / "old", tmp_path / "new").startswith(cause)


def test_a_random_build_id_is_told_from_a_change_of_code(tmp_path):
    write(tmp_path, {"a.c": "int f(void) { return 1; }"})
    for name in ("old", "new"):
        command = ["cc", "-shared", "-Wl,--build-id=uuid", "a.c", "-o", name]
        subprocess.run(command, cwd=tmp_path, check=True)
    assert comparison.explain_difference(tmp_path / "old", tmp_path / "new").startswith(
        "only its build id"
    )
