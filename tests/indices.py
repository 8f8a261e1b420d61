"""Wheels to publish, and what installers then get from an index."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

from support import kiln_json, make_wheel

from kiln.files import sha256_file
from kiln.receipt import Receipt, WheelReceipt
from kiln.release.channel import Channel
from kiln.release.index import open_storage
from kiln.release.index.publish import PublishOptions, publish
from kiln.release.index.wheel_set import WheelSet
from kiln.stack.lock import Lock

INSTALLERS = {
    "pip": [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-cache-dir",
        "--disable-pip-version-check",
    ],
    "uv": [Path(sys.executable).with_name("uv"), "pip", "install", "-n", "-p", sys.executable],
}


def sha(number):
    return hashlib.sha1(str(number).encode()).hexdigest()


def wheels(root, version, tag="py3-none-any", local="+rocm7", note="", **metadata):
    """An engine, and the one base wheel that it pins."""
    folder = root / f"{version}{local}-{tag}{note}"
    base = f"2.0+rocm7.k{sha(version)[:8]}"
    if not folder.exists():
        make_wheel(folder / f"base-{base}-{tag}.whl", {"base.py": f"FOR = {version!r}"})
        code = {"motor.py": f"import base\nprint({version!r}, base.FOR) # {note}"}
        make_wheel(
            folder / f"motor-{version}{local}-{tag}.whl", code, [f"base=={base}"], **metadata
        )
    return folder


def with_receipt(out, **fields):
    """Makes a folder that has wheels/ the output of a build."""
    entries = [
        WheelReceipt(
            step=(name := path.name.partition("-")[0]).replace("motor", "engine"),
            filename=path.name,
            name=name,
            version=path.name.split("-")[1],
            sha256=sha256_file(path),
            size=1,
        )
        for path in (out / "wheels").iterdir()
    ]
    about = dict.fromkeys(("kiln", "stack", "target", "builder"), "any")
    about |= {"variant": "rocm", "platform": "linux/amd64", "commit": sha(1), **fields}
    empty = {"gpu_archs": [], "steps": [], "gpu_code": {}, "images": {}, "lock": Lock()}
    (out / "receipt.json").write_text(Receipt(**about, **empty, wheels=entries).text())
    return out


def put(folder, to, number, channel=Channel.nightly, variant="rocm", **order):
    """Publish in this process, without a rehearsal."""
    order = PublishOptions(variant, sha(number), channel, **order)
    return publish(open_storage(str(to)), WheelSet.read(folder), order, None)


def publish_command(folder, to, number, *options, **keywords):
    named = ["--to", to, "--variant", "rocm", "--commit", sha(number)]
    return kiln_json("publish", "wheels", folder, *named, *options, **keywords)


def install(installer, target, *arguments):
    """What the installed engine prints: its version, and the one that its base was built for."""
    done = subprocess.run(
        [*INSTALLERS[installer], "--target", target, *arguments],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return subprocess.check_output(
        [sys.executable, "-S", "motor.py"], cwd=target, text=True
    ).split()


def listed(folder, project="motor"):
    page = json.loads((folder / project / "index.json").read_text())
    return [file["filename"] for file in page["files"]]


def snapshot(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
