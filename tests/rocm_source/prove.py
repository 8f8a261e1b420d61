"""Builds stack.yaml with Bake, tests its image, and compiles one of its steps again with Dagger.

set_up.py runs this in the state folder. Given arguments, it runs only `kiln build`, with those.
"""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path
from typing import Any

import debian_sources
import s3_server

from kiln.host import engines, setup

PROJECT = Path(__file__).resolve().parent
STATE = PROJECT.parent
KILN = [sys.executable, "-m", "kiln"]
COMPILED_TWICE = "torchaudio"
DAGGER_OPTIONS = {
    "KILN_CABUNDLE": "--ca-bundle",
    "KILN_MIRRORS": "--mirrors",
    "KILN_IMAGEOVERRIDES": "--image-overrides",
    "KILN_REGISTRY": "--registry",
}


def run(*command: str | Path) -> None:
    """Told to stop, it lets the command end its containers first."""
    child = subprocess.Popen(command, cwd=PROJECT)
    try:
        code = child.wait()
    except KeyboardInterrupt:
        child.send_signal(signal.SIGINT)
        child.wait()
        sys.exit("Stopped. Run it again to go on.")
    if code:
        sys.exit(code)


def address(server: s3_server.Server, prefix: str) -> str:
    return f"s3://{s3_server.BUCKET}/{prefix}?endpoint={server.endpoint}"


def write_stack() -> None:
    """stack.yaml, with what this machine's apt needs for its mirror."""
    stack: dict[str, Any] = {"extends": "stack.yaml"}
    if not debian_sources.checks_validity():
        setting = "echo 'Acquire::Check-Valid-Until \"false\";' > /etc/apt/apt.conf.d/validity"
        first = {"before_packages+": [setting]}
        stack["variants"] = {"rocm": {"toolchain": {**first, "runtime": first}}}
    (PROJECT / "kiln.yaml").write_text(json.dumps(stack, indent=2))


def build_with_dagger(server: s3_server.Server, baked: dict[str, Any]) -> None:
    """Its store has every wheel of Bake's but one, and it has no sccache of Bake's."""
    prefix, out = f"dagger-{uuid.uuid4().hex}", STATE / "dagger"
    shutil.rmtree(out, ignore_errors=True)
    keys = {step["name"]: step["key"] for step in baked["steps"]}
    given = {wheel["step"] for wheel in baked["wheels"]} - {COMPILED_TWICE}
    login = s3_server.login("writer")
    (STATE / "aws.env").write_text("".join(f"{name}={value}\n" for name, value in login.items()))
    options = [f"{DAGGER_OPTIONS[name]}={value}" for name, value in setup.dagger_defaults().items()]
    options += [f"--store={address(server, prefix)}", f"--aws=file://{STATE / 'aws.env'}"]
    options += [f"--storage={server.endpoint.replace('http', 'tcp', 1)}"]
    try:
        for name in server.objects(address(server, "store/")):
            if any(keys[step] in name for step in given):
                origin = {"Bucket": s3_server.BUCKET, "Key": name}
                # In one request: SeaweedFS fails the condition of a copy in parts.
                copy = name.replace("store", prefix, 1)
                server.client.copy_object(CopySource=origin, Bucket=s3_server.BUCKET, Key=copy)
        call = [str(engines.dagger_cli()), "--progress=plain", "-m", str(STATE / "module"), "call"]
        run(*call, *options, "build-rocm", "--source", PROJECT, "wheels", "export", "--path", out)
        stored = server.objects(address(server, prefix))
    finally:
        for name in server.objects(address(server, prefix)):
            server.client.delete_object(Bucket=s3_server.BUCKET, Key=name)
    if not any(keys[COMPILED_TWICE] in name for name in stored):
        sys.exit(f"error: Dagger stored no {COMPILED_TWICE} under Bake's key")
    expected = {wheel["filename"]: wheel["sha256"] for wheel in baked["wheels"]}
    exported = {path.name: sha256(path) for path in out.iterdir()}
    if different := sorted({name for name, _ in expected.items() ^ exported.items()}):
        sys.exit(f"error: Dagger's wheels in {out} differ from Bake's: {', '.join(different)}")


def sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def main(arguments: list[str]) -> None:
    # A process that was started in the background ignores SIGINT, and so would its children.
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, signal.default_int_handler)
    started = time.monotonic()
    os.environ.update(
        KILN_HOST_DIR=str(STATE / "host"),
        DOCKER_HOST=f"unix://{STATE / 'host' / 'docker.sock'}",
        XDG_CACHE_HOME=str(STATE / "cache"),
        AWS_EC2_METADATA_DISABLED="true",
        DO_NOT_TRACK="1",
        **s3_server.login("writer"),
    )
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "KILN_IMAGE_STORE", "KILN_LAYER_CACHE"):
        os.environ.pop(name, None)
    run(*KILN, "host", "up")
    debian_sources.fetch(PROJECT / "sources")
    write_stack()
    (STATE / "s3").mkdir(exist_ok=True)
    with s3_server.serving(STATE / "s3") as server:
        os.environ.update(
            KILN_STORE=address(server, "store"), KILN_SCCACHE=address(server, "sccache")
        )
        build = [*KILN, "build", "rocm", "--builder=bake", f"--out={STATE / 'out'}"]
        run(*build, *arguments)
        if arguments:
            return
        receipt = STATE / "out" / "receipt.json"
        run(*KILN, "test", "rocm", "--all", "--builder=bake", f"--out={STATE / 'tests'}")
        print(f"Bake's part passed in {(time.monotonic() - started) / 60:.0f} minutes.")
        if engines.find_dagger():
            build_with_dagger(server, json.loads(receipt.read_text()))
            print("Dagger's part passed.")
        else:
            print(f"Dagger's part did not run, as no Dagger engine answers. {engines.NO_DAGGER}")
    print(f"The receipt is {receipt}")


if __name__ == "__main__":
    main(sys.argv[1:])
