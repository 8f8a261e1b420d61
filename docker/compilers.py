"""Runs sccache for a step's compilers, and says where that did not work."""

import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import launcher
import relay
import wrappers
from console import Console, StepError

# The section that holds a language's GPU code, and the language's name.
_GPU_SECTIONS = {b".hip_fatbin\0": "HIP", b".nv_fatbin\0": "CUDA"}
# sccache's own limit of 10 GiB is less than one build of torch for several GPUs can take.
_LEAST_BYTES, _MOST_BYTES = 10 << 30, 100 << 30
_WRITE_SECONDS = 30


@dataclass
class _Server:
    # Set while it runs.
    program: Path | None = None


_server = _Server()


@contextmanager
def cached(
    console: Console, folder: Path, remote: Mapping[str, str], *, off: bool = False
) -> Iterator[dict[str, dict[str, int]]]:
    """Run sccache for the block. Afterwards, the value holds each language's hits and misses.

    With sccache `off`, the build still finds it and its compilers under the same names.
    """
    totals: dict[str, dict[str, int]] = {}
    if not (found := shutil.which("sccache")):
        console.warn("the toolchain has no sccache, so nothing is cached")
        yield totals
        return
    sccache = Path(found).resolve()
    if off:
        with wrappers.installed(sccache, cache=False):
            yield totals
        return
    reasons, started = list[str](), time.time()
    with relay.relayed(remote, reasons) as settings:
        _start(console, sccache, folder, settings)
        try:
            with wrappers.installed(sccache, cache=True) as program:
                _server.program = program
                try:
                    yield totals
                    stats = _final_stats()
                    totals.update(counts())
                finally:
                    _server.program = None
        finally:
            _tell(sccache, "--stop-server")
    if not remote:
        _warn_of_eviction(console, stats, folder, started)
    if "SCCACHE_S3_NO_CREDENTIALS" not in remote:
        _warn_of_losses(console, stats, remote, reasons)
    _warn_of_failures(console)


def counts() -> dict[str, dict[str, int]]:
    """The hits and misses so far, by language. Any thread may ask."""
    found: dict[str, dict[str, int]] = {}
    stats = _stats()
    for outcome in ("hits", "misses"):
        by_language = _noted(outcome)
        # Only Rust goes to sccache under its own name.
        by_language["Rust"] = stats.get(f"cache_{outcome}", {}).get("counts", {}).get("Rust", 0)
        for language, count in (+by_language).items():
            found.setdefault(language, {"hits": 0, "misses": 0})[outcome] = count
    return found


def facts() -> dict[str, object]:
    """What the step's report says of its compiles, beside the hits and misses."""
    ways = _noted("hip")
    found = {
        # The first few files that were compiled for the builder's own processor, with the flag.
        "native": sorted(_noted("native"))[:5],
        # How many HIP files were compiled one GPU target at a time, and how many whole.
        "hip": {way: ways[way] for way in ("split", "whole") if ways},
        "uncached": dict(_noted("uncached")),
    }
    return {name: value for name, value in found.items() if value}


def _noted(kind: str) -> Counter[str]:
    try:
        lines = launcher.LEDGER.read_text(errors="replace").splitlines()
    except FileNotFoundError:
        return Counter()
    return Counter(line[len(kind) + 1 :] for line in lines if line.startswith(f"{kind} "))


def warn_of_bypass(console: Console, objects: Iterable[Path]) -> None:
    """Warn where these object files hold GPU code of a language that no wrapper saw."""
    seen = _noted("gpu")
    unseen = {section: name for section, name in _GPU_SECTIONS.items() if name not in seen}
    for path in objects if shutil.which("sccache") else ():
        if not unseen:
            return
        content = path.read_bytes()
        for section in [section for section in unseen if section in content]:
            language = unseen.pop(section)
            console.warn(f"{language} bypasses sccache: it saw no request for {path.name}")


def _start(console: Console, sccache: Path, folder: Path, remote: Mapping[str, str]) -> None:
    if remote and re.search(r"S3:\s+false", subprocess.getoutput("sccache --help")):
        # It would ignore the settings, and fill a local cache without a word.
        raise StepError("this sccache is built without S3: add sccache to python_packages")
    server = {
        # One GPU source file can outlast the idle timer.
        "SCCACHE_IDLE_TIMEOUT": "0",
        "SCCACHE_SERVER_UDS": launcher.SOCKET,
        # The direct mode would skip the preprocessor, which is what prints kiln's key.
        "SCCACHE_DIRECT": "false",
        **(remote or {"SCCACHE_DIR": str(folder), "SCCACHE_CACHE_SIZE": _size_for(folder)}),
    }
    # Only the server is given the credentials. It outlives this call, so it must hold no pipe.
    with tempfile.TemporaryFile("w+") as output:
        command, env = [str(sccache), "--start-server"], {**os.environ, **server}
        if subprocess.run(command, env=env, stdout=output, stderr=output).returncode:
            output.seek(0)
            console.say(output.read())
            raise StepError("sccache could not open its cache", "sccache_unavailable")


def _size_for(folder: Path) -> str:
    """Half of the room that the cache could take, unless the stack sets a size."""
    if chosen := os.environ.get("SCCACHE_CACHE_SIZE"):
        return chosen
    held = sum(path.stat().st_size for path in folder.rglob("*"))
    room = shutil.disk_usage(folder.parent).free + held
    return f"{max(_LEAST_BYTES, min(_MOST_BYTES, room // 2)) >> 20}M"


def _tell(sccache: Path, *arguments: str) -> bytes:
    env = {"SCCACHE_SERVER_UDS": launcher.SOCKET}
    return subprocess.run([sccache, *arguments], env=env, capture_output=True, timeout=60).stdout


def _stats() -> dict[str, Any]:
    if not (program := _server.program):
        return {}
    try:
        found = json.loads(_tell(program, "--show-stats", "--stats-format=json"))
        return {**found["stats"], "size": found["cache_size"], "limit": found["max_cache_size"]}
    except (OSError, ValueError, subprocess.TimeoutExpired):
        # It was stopped meanwhile.
        return {}


def _final_stats() -> dict[str, Any]:
    """sccache answers a compile before it has stored the result, and drops that when stopped."""
    stats, deadline = _stats(), time.monotonic() + _WRITE_SECONDS
    while (pending := _pending_writes(stats)) and time.monotonic() < deadline:
        time.sleep(0.1)
        if _pending_writes(stats := _stats()) < pending:
            deadline = time.monotonic() + _WRITE_SECONDS
    return stats


def _pending_writes(stats: Mapping[str, Any]) -> int:
    misses = sum(stats["cache_misses"]["counts"].values()) if stats else 0
    return max(0, misses - int(stats.get("cache_writes", 0) + stats.get("cache_write_errors", 0)))


def _warn_of_losses(
    console: Console, stats: Mapping[str, Any], remote: Mapping[str, str], reasons: list[str]
) -> None:
    lost = stats.get("cache_write_errors", 0) + _pending_writes(stats)
    why = f" ({reasons[-1]})" if reasons else ""
    if "Token" in why:
        why = f" (its credentials may have expired: {reasons[-1]})"
    elif "AWS_ACCESS_KEY_ID" in remote and stats.get("cache_writes"):
        why = " (its credentials may have expired, and cannot be renewed within this step)"
    if lost and not stats["cache_writes"]:
        console.warn(f"sccache's cache is unwritable: all {lost} writes failed{why}")
    elif lost:
        console.warn(f"sccache lost {lost} of its {lost + stats['cache_writes']} writes{why}")


def _warn_of_eviction(
    console: Console, stats: Mapping[str, Any], folder: Path, started: float
) -> None:
    """Any cache fills up in time. That costs something only if one build's objects do not fit."""
    is_full = stats.get("size") and stats["size"] > 0.9 * stats["limit"]
    # sccache dates an object by its last use, and drops the oldest first.
    if is_full and all(p.stat().st_mtime >= started for p in folder.rglob("*") if p.is_file()):
        console.warn(
            f"this step's objects fill sccache's {stats['limit'] >> 20} MiB, so it drops some: "
            "free the builder's disk, or use --sccache"
        )


def _warn_of_failures(console: Console) -> None:
    if failures := _noted("failures"):
        console.warn(
            f"sccache failed on {failures.total()} of the compiles, which then ran without it. "
            f"It said: {next(iter(failures))}"
        )
