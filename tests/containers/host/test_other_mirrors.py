"""Crates and conda packages that exist only on a mirror, which the machine's settings name."""

import hashlib
import io
import json
import tarfile
import uuid

import pytest
import servers
from extensions import RUST
from support import kiln, write


def archive(path, files, mode):
    path.parent.mkdir(parents=True)
    with tarfile.open(path, mode) as tar:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(text), 0o755
            tar.addfile(entry, io.BytesIO(text.encode()))
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.mark.slow
def test_crates_come_from_the_mirror_in_cargos_settings(build, run_in, tmp_path):
    mark, mirror = uuid.uuid4().hex, tmp_path / "mirror"
    crate = {
        "itoa-1.0.15/Cargo.toml": '[package]\nname = "itoa"\nversion = "1.0.15"\n',
        "itoa-1.0.15/src/lib.rs": f'pub const MARK: &str = "{mark}";',
    }
    sha256 = archive(mirror / "files/itoa/1.0.15/download", crate, "w:gz")
    entry = {"name": "itoa", "vers": "1.0.15", "deps": [], "cksum": sha256, "features": {}}
    main = {"src/main.rs": 'fn main() { println!("{}", itoa::MARK); }'}
    project = write(tmp_path / "project", RUST | main)
    with servers.file_server(mirror) as address:
        config = {"dl": f"http://{address}/files"}
        write(mirror, {"config.json": json.dumps(config), "it/oa/itoa": json.dumps(entry)})
        settings = f"""
            source.crates-io.replace-with = "ours"
            source.ours.registry = "sparse+http://{address}/"
            """
        home = write(tmp_path / "cargo", {"config.toml": settings})
        env = {"CARGO_HOME": str(home), "KILN_NETWORK": "host"}
        kiln("init", cwd=project)
        kiln("lock", cwd=project, env=env)
        done = build(project, "bake", "--locked", env=env)
    assert run_in(done.image, "digits") == f"{mark}\n"
    assert address not in (project / "kiln.lock").read_text() + json.dumps(done.receipt)
    assert address not in run_in(done.image, "sh", "-c", "cat /.cargo/* || true")


@pytest.mark.slow
def test_conda_packages_come_from_the_mirror_in_condarc(build, run_in, tmp_path):
    mark, channel = uuid.uuid4().hex, tmp_path / "mirror/conda-forge"
    record = {"name": "hello", "version": "1", "build": "0", "build_number": 0, "depends": []}
    record["subdir"], program = "noarch", f"#!/bin/sh\necho {mark}\n"
    files = {"info/index.json": json.dumps(record), "info/files": "bin/hello", "bin/hello": program}
    sha256 = archive(channel / "noarch/hello-1-0.tar.bz2", files, "w:bz2")
    listed = {"packages": {"hello-1-0.tar.bz2": record | {"sha256": sha256}}}
    write(channel, {"noarch/repodata.json": json.dumps(listed), "linux-64/repodata.json": "{}"})
    stack = {"name": "mirrored", "variants": {"cpu": {"toolchain": "debian-cpu"}}}
    stack["runtime"] = {"conda_environments": {"hello": ["hello"]}}
    project = write(tmp_path / "project", {"kiln.yaml": json.dumps(stack)})
    with servers.file_server(channel.parent) as address:
        write(tmp_path, {"condarc": f"channel_alias: http://{address}"})
        env = {"CONDARC": str(tmp_path / "condarc"), "KILN_NETWORK": "host"}
        kiln("lock", cwd=project, env=env)
        done = build(project, "bake", "--locked", env=env)
    assert run_in(done.image, "hello") == f"{mark}\n"
    assert address not in (project / "kiln.lock").read_text() + json.dumps(done.receipt)
