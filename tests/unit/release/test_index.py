"""`kiln publish wheels` to a folder: the views, and what is refused."""

import json
import shlex
import shutil
import zipfile

import pytest
from indices import install, listed, publish_command, put, sha, snapshot, wheels, with_receipt
from support import commit, git, kiln, kiln_json, make_wheel, write

from kiln.errors import KilnError
from kiln.files import sha256_file
from kiln.release.channel import Channel

X86, ARM = (f"py3-none-manylinux_2_28_{machine}" for machine in ("x86_64", "aarch64"))
BOTH = ["linux/amd64", "linux/arm64"]
pytestmark = pytest.mark.usefixtures("public")


@pytest.fixture
def index(tmp_path):
    return tmp_path / "the index"


def release(root, index, version, number=None, **options):
    folder = wheels(
        root, version, note=options.pop("note", ""), local=options.pop("local", "+rocm7")
    )
    return put(folder, index, number or version, Channel.release, tags=[f"v{version}"], **options)


def as_output(folder, out, **fields):
    """The wheels as `kiln build` leaves them."""
    shutil.copytree(folder, out / "wheels")
    return with_receipt(out, **fields)


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_the_printed_command_wins_beside_a_public_index(tmp_path, index, public, installer):
    for name in ("motor-1.0", "motor-9.0", "base-2.0", "base-9.0"):
        make_wheel(public / f"{name}-py3-none-any.whl", {f"{name.partition('-')[0]}.py": "1 / 0"})
    done = publish_command(wheels(tmp_path, "1.0", local=""), index, 1, "--channel", "nightly")
    assert done["rehearsed"]
    (command,) = done["commands"].values()
    assert install(installer, tmp_path / "site", *shlex.split(command)[2:]) == ["1.0", "1.0"]


def test_the_printed_command_fails_on_another_python(tmp_path, index, public):
    make_wheel(public / "motor-1.0-py3-none-any.whl", {"motor.py": ""})
    done = publish_command(wheels(tmp_path, "1.0", "cp310-cp310-manylinux_2_28_x86_64"), index, 1)
    arguments = shlex.split(done["commands"]["Python 3.10 on x86_64"])[2:]
    for installer in ("pip", "uv"):
        with pytest.raises(
            AssertionError, match=r"not a supported wheel|incompatible|no wheels with"
        ):
            install(installer, tmp_path / "site", *arguments)


def test_a_failed_rehearsal_moves_no_channel(tmp_path, index):
    make_wheel(tmp_path / "w/motor-1.0-py3-none-any.whl", {}, ["absent==1"])
    options = ["--to", index, "--variant=rocm", f"--commit={sha(1)}", "--channel=nightly"]
    message = kiln("publish", "wheels", tmp_path / "w", *options, code=1).stderr
    assert "pip cannot install" in message
    assert "absent==1" in message
    assert not (index / "nightly").exists()


def test_a_base_wheel_without_an_exact_pin_is_named_by_its_hash(tmp_path, index, public):
    make_wheel(public / "base-3.0-py3-none-any.whl", {})
    make_wheel(tmp_path / "w/base-2.0+ours-py3-none-any.whl", {})
    make_wheel(tmp_path / "w/motor-1.0-py3-none-any.whl", {}, ["base"])
    done = publish_command(tmp_path / "w", index, 1)
    assert done["rehearsed"]
    assert "base-2.0%2Bours-py3-none-any.whl#sha256=" in str(done["commands"])


def test_another_platforms_markers_are_its_own(tmp_path, index, public):
    make_wheel(public / f"only-1.0-{X86}.whl", {})
    for tag in (X86, ARM):
        make_wheel(tmp_path / f"w/motor-1.0-{tag}.whl", {}, ["only; platform_machine == 'x86_64'"])
    assert len(publish_command(tmp_path / "w", index, 1)["commands"]) == 2


def test_pages_follow_the_peps(tmp_path, index):
    folder = wheels(tmp_path, "1.0", python=">=3.8,<4")
    put(folder, index, 1)
    (wheel,) = folder.glob("motor*")
    page = (index / "nightly/rocm/motor/index.html").read_text()
    assert f"motor-1.0%2Brocm7-py3-none-any.whl#sha256={sha256_file(wheel)}" in page
    assert 'data-requires-python="&gt;=3.8,&lt;4"' in page
    (file,) = json.loads((index / "nightly/rocm/motor/index.json").read_text())["files"]
    (stored,) = index.rglob(wheel.name)
    assert stored.is_relative_to(index / sha(1))
    beside = stored.with_name(f"{stored.name}.metadata")
    assert beside.read_bytes() == zipfile.ZipFile(wheel).read("motor-1.0+rocm7.dist-info/METADATA")
    assert file["core-metadata"] == {"sha256": sha256_file(beside)}
    assert f'data-core-metadata="sha256={sha256_file(beside)}"' in page


def test_the_channel_waits_for_both_platforms_in_either_order(tmp_path):
    for name, order in {"one": (X86, ARM), "other": (ARM, X86)}.items():
        first, second = (wheels(tmp_path, "1.0", tag) for tag in order)
        assert "waits for linux/a" in put(first, tmp_path / name, 1, platforms=BOTH).notes[0]
        assert not (tmp_path / name / "nightly").exists()
        put(second, tmp_path / name, 1, platforms=BOTH)
    assert len(listed(tmp_path / "one/nightly/rocm")) == 2
    assert snapshot(tmp_path / "one") == snapshot(tmp_path / "other")


def test_a_receipt_says_the_variant_the_commit_and_the_platforms(tmp_path, index):
    stack = {"name": "x", "variants": {"rocm": {"toolchain": "debian-cpu"}}}
    write(tmp_path, {"kiln.yaml": json.dumps(stack | {"release": {"index": index.name}})})
    for tag, platform in zip((X86, ARM), BOTH, strict=True):
        facts = {"platform": platform, "platforms": BOTH, "is_default": True}
        out = as_output(wheels(tmp_path, "1.0", tag), tmp_path / tag, **facts)
        assert not (index / "nightly").exists()
        done = kiln_json("publish", "wheels", out, "--channel=nightly", cwd=tmp_path)
    assert len(done["commands"]) == 2
    assert listed(index / "nightly") == listed(index / sha(1)) == listed(index / "nightly/rocm")


def test_a_late_nightly_leaves_the_channel(tmp_path, index):
    put(wheels(tmp_path, "1.0.dev20"), index, 20)
    assert "stays at 1.0.dev20" in put(wheels(tmp_path, "1.0.dev10"), index, 10).notes[0]
    assert listed(index / "nightly/rocm") == ["motor-1.0.dev20+rocm7-py3-none-any.whl"]
    assert listed(index / sha(10) / "rocm") == ["motor-1.0.dev10+rocm7-py3-none-any.whl"]


def test_of_one_version_the_later_commit_wins_once(tmp_path, index):
    for number in (1, 2, 1):
        put(wheels(tmp_path, "1.0", note=f"{number}"), index, number)
    assert sha(2) in (index / "nightly/rocm/motor/index.html").read_text()


def test_base_wheels_alone_do_not_replace_the_engine(tmp_path, index):
    put(wheels(tmp_path, "1.0"), index, 1)
    before = snapshot(index)
    next(wheels(tmp_path, "2.0").glob("motor*")).unlink()
    with pytest.raises(KilnError, match="there is no wheel of motor"):
        put(wheels(tmp_path, "2.0"), index, 2)
    assert snapshot(index) == before


def test_unfinished_nightlies_push_no_whole_one_out(tmp_path, index):
    for number in range(1, 6):
        expected = BOTH[:1] if number in (2, 3) else BOTH
        put(wheels(tmp_path, f"1.0.dev{number}", X86), index, number, platforms=expected)
    gone = kiln_json("prune", "--index", index, "--keep=2", cwd=tmp_path)["wheels"]
    assert gone == [f"{index}/{sha(1)}/rocm/"]


def test_a_project_that_is_dropped_leaves_the_channel(tmp_path, index):
    put(wheels(tmp_path, "1.0"), index, 1)
    put(make_wheel(tmp_path / "w/motor-2.0-py3-none-any.whl", {}).parent, index, 2)
    assert not (index / "nightly/rocm/base").exists()


def test_the_root_shows_the_newest_release(tmp_path, index):
    for version in ("0.18.1", "0.19.0rc1", "0.17.2"):
        release(tmp_path, index, version, local="", is_default=True)
        assert listed(index / version) == [f"motor-{version}-py3-none-any.whl"]
    assert listed(index) == listed(index / "rocm") == ["motor-0.18.1-py3-none-any.whl"]
    assert install("pip", tmp_path / "site", "-i", index.as_uri(), "motor") == ["0.18.1"] * 2


def test_a_nightlys_commit_can_become_a_release(tmp_path, index):
    put(wheels(tmp_path, "1.0.dev5"), index, 1)
    release(tmp_path, index, "1.0", 1)
    assert len(listed(index / sha(1) / "rocm")) == 2
    assert listed(index / "1.0/rocm") == ["motor-1.0+rocm7-py3-none-any.whl"]


def test_a_version_is_published_once(tmp_path, index):
    release(tmp_path, index, "1.0", 1)
    before = snapshot(index)
    release(tmp_path, index, "1.0", 1)
    for number in (1, 2):
        with pytest.raises(KilnError, match=r"already published .* other bytes: motor-1\.0"):
            release(tmp_path, index, "1.0", number, note="other")
    assert snapshot(index) == before


def test_a_release_needs_its_tag(tmp_path, index):
    head = commit(tmp_path / "repo", {"file": ""})

    def attempt(*options, code):
        named = ["--to", index, "--variant=rocm", f"--commit={head}", "--channel=release"]
        folder = wheels(tmp_path, "1.0")
        return kiln("publish", "wheels", folder, *named, *options, cwd=tmp_path / "repo", code=code)

    assert "needs a git tag" in attempt(code=1).stderr
    assert "v1.0 is not a tag" in attempt("--tag=v1.0", code=2).stderr
    git(tmp_path / "repo", "tag", "v1.1")
    assert "tagged v1.1, but was built as version 1.0" in attempt(code=1).stderr
    git(tmp_path / "repo", "tag", "v1.0")
    assert "would publish" in attempt("--dry-run", code=0).stdout
    assert not index.exists()
    assert "/1.0/rocm/" in attempt("--no-rehearse", code=0).stdout


def engine_of(out):
    return next(out.glob("wheels/motor*"))


def cut_without_receipt(out):
    (out / "receipt.json").unlink()
    engine_of(out).write_bytes(engine_of(out).read_bytes()[:-30])


def lose_base_and_receipt(out):
    (out / "receipt.json").unlink()
    next(out.glob("wheels/base*")).unlink()


@pytest.mark.parametrize(
    ("harm", "options", "message"),
    [
        (lambda out: engine_of(out).unlink(), [], "but not in"),
        (lambda out: engine_of(out).write_bytes(b"x"), [], "not the receipt's"),
        (cut_without_receipt, [], "cannot be read"),
        (lose_base_and_receipt, [], "which is not beside it"),
        (lambda out: (out / "wheels/<b>-1-py3-none-any.whl").touch(), [], "is not in"),
        (str, ["--commit=../../etc"], "is not a commit's id"),
        (str, [f"--commit={sha(2)}"], "were built from"),
        (str, ["--variant=<script>"], "cannot name a variant's folder"),
        (str, ["--variant=cuda"], 'of the variant "rocm"'),
        (str, ["--url=https://me:pw@host"], "without a login"),
        (str, ["--engine=absent"], "there is no wheel of absent"),
    ],
)
def test_bad_input_writes_nothing(tmp_path, index, harm, options, message):
    harm(out := as_output(wheels(tmp_path, "1.0"), tmp_path / "out"))
    named = ["--to", index, "--variant=rocm", f"--commit={sha(1)}", *options]
    assert message in kiln("publish", "wheels", out, *named, code=2).stderr
    assert not index.exists()


@pytest.mark.parametrize(
    "env", [{"BUILDKITE_PULL_REQUEST": "12"}, {"GITHUB_EVENT_NAME": "pull_request"}]
)
def test_a_pull_request_moves_no_channel(tmp_path, index, env):
    command = ["publish", "wheels", as_output(wheels(tmp_path, "1.0"), tmp_path / "out")]
    command += ["--to", index, "--no-rehearse"]
    assert "pull request" in kiln(*command, "--channel=nightly", env=env, code=2).stderr
    assert sha(1) in kiln(*command, env=env).stdout


@pytest.mark.parametrize(
    "options", [[], ["--channel=nightly"], [f"--commit={sha(1)}", "--dry-run"]]
)
def test_wheels_of_an_edited_tree_do_not_take_their_commits_place(tmp_path, index, options):
    out = as_output(wheels(tmp_path, "1.0"), tmp_path / "out", dirty=True)
    said = kiln("publish", "wheels", out, "--to", index, *options, code=2).stderr
    assert "built from a tree with changes" in said
    assert not index.exists()


def test_a_page_of_someone_elses_is_left_alone(tmp_path, index):
    before = snapshot(write(index, {"nightly/rocm/motor/index.html": "by hand"}))
    with pytest.raises(KilnError, match="a page that kiln did not write"):
        put(wheels(tmp_path, "1.0"), index, 1)
    assert snapshot(index) == before


def test_a_project_cannot_take_a_variants_folder(tmp_path, index):
    put(wheels(tmp_path, "1.0"), index, 1, variant="base")
    with pytest.raises(KilnError, match='"base" would be both'):
        put(wheels(tmp_path, "1.0"), index, 1, is_default=True)


def test_nightlies_on_one_base_share_its_wheel_until_the_last_is_pruned(tmp_path, index):
    def nightly(number, base):
        folder, version = tmp_path / str(number), f"2.0+k{base}"
        make_wheel(folder / f"base-{version}-py3-none-any.whl", {"base.py": f"FOR = {base}"})
        code = {"motor.py": f"import base\nprint({number}, base.FOR)"}
        make_wheel(folder / f"motor-1.0.dev{number}+r-py3-none-any.whl", code, [f"base=={version}"])
        put(folder, index, number)

    def bases_after_pruning(keep):
        kiln_json("prune", "--index", index, "--keep", keep, cwd=tmp_path)
        return sorted(wheel.name.split("-")[1] for wheel in index.rglob("base-*.whl"))

    for number, base in enumerate((1, 1, 1, 2), 1):
        nightly(number, base)
    assert bases_after_pruning(4) == bases_after_pruning(2) == ["2.0+k1", "2.0+k2"]
    third = (index / sha(3) / "rocm").as_uri()
    assert install("pip", tmp_path / "site", "-i", third, "motor") == ["3", "1"]
    assert bases_after_pruning(1) == ["2.0+k2"]


def test_pruning_keeps_the_newest_the_pinned_and_the_released(tmp_path, index):
    for number in reversed(range(1, 21)):
        put(wheels(tmp_path, f"1.0.dev{number}"), index, number)
    command = ["prune", "--index", index, "--pin", sha(1)[:8]]
    before = snapshot(index)
    old = [f"{index}/{sha(number)}/rocm/" for number in range(2, 7)]
    assert kiln_json(*command, "--dry-run", cwd=tmp_path)["wheels"] == old
    assert snapshot(index) == before

    release(tmp_path, index, "0.9", 2)
    put(wheels(tmp_path, "1.0.dev3"), index, 3, None, variant="cuda")
    assert kiln_json(*command, cwd=tmp_path)["wheels"] == old[1:]
    assert [n for n in range(1, 21) if not (index / sha(n)).exists()] == [4, 5, 6]
    shared = (index / sha(3) / "cuda").as_uri()
    assert install("pip", tmp_path / "site", "-i", shared, "motor") == ["1.0.dev3"] * 2
