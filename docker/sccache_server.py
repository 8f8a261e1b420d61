"""Runs a step's sccache server, counts its hits, and warns where it did not work.

With a cache on S3, the server talks to a relay here, which has kiln sign each request. So the
project's build never sees the credentials, and a step can outlast them. The other end of the
relay's socket is kiln/builders/signer.py, which says why it speaks an SSH agent's protocol.
"""

import fcntl
import json
import os
import posixpath
import re
import secrets
import shutil
import socket
import ssl
import struct
import subprocess
import tempfile
import threading
import time
import urllib.error
import urllib.request
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from http.client import HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import compilers
import launcher
from console import CACHE, Console, StepError, show_progress

# The section that holds a language's GPU code, and the language's name.
_GPU_SECTIONS = {b".hip_fatbin\0": "HIP", b".nv_fatbin\0": "CUDA"}
# sccache's own limit of 10 GiB is less than one build of torch for several GPUs can take.
_LEAST_BYTES, _MOST_BYTES = 10 << 30, 100 << 30
_MANIFEST_BYTES = 2 << 30
_WRITE_SECONDS = 30
_LOCK_SECONDS = 12 * 3600
_SOCKETS = (launcher.SOCKET, launcher.MANIFEST_SOCKET)

SIGNER = "/run/secrets/kiln-signer"
# Kiln sets this among sccache's variables when the step gets the socket and no credentials.
SIGNED = "KILN_SIGNED"
_SIGN_REQUEST, _SIGN_RESPONSE = b"\x0d", b"\x0e"
_RELAY_SECONDS = 60


@dataclass
class _Server:
    # The real sccache, while its server runs.
    program: Path | None = None


_server = _Server()


@contextmanager
def running(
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
        with compilers.wrapped(sccache, cache=False):
            yield totals
        return
    reasons, started = list[str](), time.time()
    with relayed(remote, reasons) as settings, ThreadPoolExecutor() as pool:
        try:
            _start(console, sccache, folder, settings, pool)
            with compilers.wrapped(sccache, cache=True) as program:
                _server.program = program
                try:
                    yield totals
                    stats, _ = pool.map(_final_stats, _SOCKETS)
                    totals.update(counts())
                finally:
                    _server.program = None
        finally:
            for server in _SOCKETS:
                pool.submit(_ask_server, sccache, server, "--stop-server")
    if not remote:
        _warn_of_eviction(console, stats, folder, started)
    if "SCCACHE_S3_NO_CREDENTIALS" not in remote:
        _warn_of_losses(console, stats, remote, reasons)
    _warn_of_failures(console)


@contextmanager
def locked(console: Console, step: str) -> Iterator[None]:
    """Lock the step's cache, as two sccache servers cannot share a folder.

    The builder could lock the mount itself, but it would wait without saying why.
    """
    started, said = time.monotonic(), False
    with (CACHE / "lock").open("w") as lock:
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() - started > _LOCK_SECONDS:
                raise StepError("another build of this step has held its sccache for 12 hours")
            if not said:
                console.say("note: another build of this step holds its sccache")
                show_progress(step, "waiting for another build of this step")
                said = True
            time.sleep(0.5)
        if said:
            show_progress(step, "building")
        yield


def counts() -> dict[str, dict[str, int]]:
    """The hits and misses so far, by language. Any thread may ask."""
    found: dict[str, dict[str, int]] = {}
    stats = _stats(launcher.SOCKET)
    for outcome in ("hits", "misses"):
        by_language = _noted(outcome)
        # Only Rust goes to sccache under its own name.
        by_language["Rust"] = stats.get(f"cache_{outcome}", {}).get("counts", {}).get("Rust", 0)
        for language, count in (+by_language).items():
            found.setdefault(language, {"hits": 0, "misses": 0})[outcome] = count
    return found


def kills() -> int:
    """How many compilers were ended by SIGKILL so far, which is how the OOM killer ends them."""
    return _noted("killed").total()


def facts() -> dict[str, object]:
    """What the step's report says of its compiles, beside the hits and misses."""
    ways = _noted("hip")
    found = {
        # The first few files that were compiled for the builder's own processor, with the flag.
        "native": sorted(_noted("native"))[:5],
        # How many HIP files were compiled one GPU target at a time, and how many whole.
        "hip": {way: ways[way] for way in ("split", "whole") if ways},
        "uncached": dict(_noted("uncached")),
        "unoptimised": _unoptimised(),
        "compiles": _compiles(),
    }
    return {name: value for name, value in found.items() if value}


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


@contextmanager
def relayed(remote: Mapping[str, str], failures: list[str]) -> Iterator[Mapping[str, str]]:
    """The variables to start sccache with. `failures` gets the reason of each failed write."""
    if SIGNED not in remote:
        yield remote
        return
    with _Relay(remote, failures) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield {
                **remote,
                "SCCACHE_ENDPOINT": f"http://127.0.0.1:{relay.server_port}",
                "SCCACHE_S3_USE_SSL": "false",
                "AWS_ACCESS_KEY_ID": relay.password,
                "AWS_SECRET_ACCESS_KEY": "unused",
                **dict.fromkeys(("NO_PROXY", "no_proxy"), "127.0.0.1"),
            }
        finally:
            relay.shutdown()


def _unoptimised() -> dict[str, str]:
    """Maps each library that was linked from unoptimised code to the first such source.

    Projects turn optimisation off for single files on purpose. So an explicit -O0 counts only if
    at least half of the library has it.
    """
    rows = (line.split("\t") for line in _noted("object"))
    compiled = {row[0]: (row[1], row[2]) for row in rows if len(row) == 3}
    off = ("", "-O0", "-G", "--device-debug")
    if not any(level in off for _, level in compiled.values()):
        return {}
    by_name, found = {Path(path).name: each for path, each in compiled.items()}, {}
    for name, *inputs in sorted(line.split("\t") for line in _noted("library")):
        parts = [compiled[path] for path in inputs if path in compiled]
        for archive in (path for path in inputs if path.endswith(".a") and shutil.which("ar")):
            listed = subprocess.run(["ar", "t", archive], capture_output=True).stdout
            members = (Path(each).name for each in os.fsdecode(listed).splitlines())
            parts += [by_name[each] for each in members if each in by_name]
        slow = sorted((level, source) for source, level in parts if level in off)
        if slow and (not slow[0][0] or 2 * len(slow) >= len(parts)):
            found[name] = slow[0][1]
    return found


def _noted(kind: str) -> Counter[str]:
    return Counter(launcher.noted(kind))


def _compiles() -> list[tuple[str, float, str, str]]:
    """Each compile's source, its seconds without a cache, its outcome and the cause of that."""
    rows = (line.split("\t") for line in launcher.noted("compile"))
    return sorted((row[0], float(row[1]), row[2], row[3]) for row in rows if len(row) == 4)


def _start(
    console: Console, sccache: Path, folder: Path, remote: Mapping[str, str], pool: Executor
) -> None:
    """Start the server of the objects, and the one of the manifests."""
    if remote and re.search(r"S3:\s+false", subprocess.getoutput("sccache --help")):
        # It would ignore the settings, and fill a local cache without a word.
        raise StepError("this sccache is built without S3: add sccache to python_packages")
    if remote:
        prefix = posixpath.join(remote.get("SCCACHE_S3_KEY_PREFIX", ""), "manifests")
        caches = [remote, {**remote, "SCCACHE_S3_KEY_PREFIX": prefix}]
    else:
        sizes = {folder: _size_for(folder), folder.with_name("manifests"): str(_MANIFEST_BYTES)}
        caches = [{"SCCACHE_DIR": str(at), "SCCACHE_CACHE_SIZE": n} for at, n in sizes.items()]
    for said in pool.map(partial(_start_server, sccache), _SOCKETS, caches):
        if said is not None:
            console.say(said)
            raise StepError("sccache could not open its cache", "sccache_unavailable")


def _start_server(sccache: Path, server: str, cache: Mapping[str, str]) -> str | None:
    """Returns what sccache said, if it failed."""
    settings = {
        # One GPU source file can outlast the idle timer.
        "SCCACHE_IDLE_TIMEOUT": "0",
        "SCCACHE_SERVER_UDS": server,
        # The direct mode would skip the preprocessor, which is what prints kiln's key.
        "SCCACHE_DIRECT": "false",
    }
    # Only the server is given the credentials. It outlives this call, so it must hold no pipe.
    with tempfile.TemporaryFile("w+") as output, tempfile.NamedTemporaryFile("w") as config:
        # The server first writes to its bucket. The default of ten seconds is short for that.
        print("server_startup_timeout_ms = 60000", file=config, flush=True)
        command = [str(sccache), "--start-server"]
        env = {"SCCACHE_CONF": config.name, **os.environ, **settings, **cache}
        code = subprocess.run(command, env=env, stdout=output, stderr=output).returncode
        output.seek(0)
        return output.read() if code else None


def _size_for(folder: Path) -> str:
    """The cache's size limit: half of the room that it could take, unless the stack sets a size."""
    if chosen := os.environ.get("SCCACHE_CACHE_SIZE"):
        return chosen
    held = sum(path.stat().st_size for path in folder.rglob("*"))
    room = shutil.disk_usage(folder.parent).free + held
    return f"{max(_LEAST_BYTES, min(_MOST_BYTES, room // 2)) >> 20}M"


def _ask_server(sccache: Path, server: str, *arguments: str) -> bytes:
    env = {"SCCACHE_SERVER_UDS": server}
    return subprocess.run([sccache, *arguments], env=env, capture_output=True, timeout=60).stdout


def _stats(server: str) -> dict[str, Any]:
    if not (program := _server.program):
        return {}
    try:
        found = json.loads(_ask_server(program, server, "--show-stats", "--stats-format=json"))
        return {**found["stats"], "size": found["cache_size"], "limit": found["max_cache_size"]}
    except (OSError, ValueError, subprocess.TimeoutExpired):
        # The server was stopped meanwhile.
        return {}


def _final_stats(server: str) -> dict[str, Any]:
    """Wait for pending writes first. sccache stores in the background, and a stop drops them."""
    stats, deadline = _stats(server), time.monotonic() + _WRITE_SECONDS
    while (pending := _pending_writes(stats)) and time.monotonic() < deadline:
        time.sleep(0.1)
        if _pending_writes(stats := _stats(server)) < pending:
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
    """Warn if this one build's objects do not fit. Evicting those of older builds is normal."""
    if not (stats.get("size") and stats["size"] > stats["limit"] / 2):
        return
    files = [path.stat() for path in folder.rglob("*") if path.is_file()]
    room = stats["limit"] - stats["size"]
    is_full = room < stats["limit"] / 10 or any(room < each.st_size for each in files)
    # sccache dates an object by its last use, and drops the oldest first.
    if is_full and all(each.st_mtime >= started for each in files):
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


class _Relay(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, remote: Mapping[str, str], failures: list[str]) -> None:
        super().__init__(("127.0.0.1", 0), _RelayHandler)
        self.endpoint, self.failures = urlsplit(remote["SCCACHE_ENDPOINT"]), failures
        # On the host's network, other programs can reach this port.
        self.password = secrets.token_hex()
        tls = urllib.request.HTTPSHandler(context=ssl.create_default_context())
        # An offline step has no proxy in its own variables.
        name = f"{self.endpoint.scheme}_proxy"
        proxy = remote.get(name) or remote.get(name.upper())
        proxies = urllib.request.ProxyHandler({self.endpoint.scheme: proxy} if proxy else None)
        self.opener = urllib.request.build_opener(tls, proxies)

    def handle_error(self, *_: object) -> None:
        """sccache drops its connections when it stops."""


class _RelayHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Relay

    def relay(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        if f"Credential={self.server.password}/" not in self.headers.get("Authorization", ""):
            self.send_error(403)
            return
        status, reason, content = self._forward(body)
        if reason:
            # S3's own message can quote the credentials.
            content = f"<Error><Code>{reason}</Code></Error>".encode()
            if self.command == "PUT":
                self.server.failures.append(reason)
        self.send_response_only(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = relay

    def _forward(self, body: bytes) -> tuple[int, str, bytes]:
        """The status, the reason if it failed, and the content."""
        try:
            key = unquote(urlsplit(self.path).path).split("/", 2)[2]
            answer = _ask_signer({"method": self.command, "key": key})
            if "error" in answer:
                return 403, answer["error"], b""
            # A builder may know a server on the user's loopback by another name.
            signed = urlsplit(answer["url"])
            url = signed._replace(netloc=self.server.endpoint.netloc).geturl()
            headers = {"Host": signed.netloc, "Content-Type": "application/octet-stream"}
            data = body if self.command == "PUT" else None
            request = urllib.request.Request(url, data, headers, method=self.command)
            with self.server.opener.open(request, timeout=_RELAY_SECONDS) as response:
                return response.status, "", response.read()
        except urllib.error.HTTPError as error:
            code = None
            with suppress(OSError, HTTPException):
                code = re.search(rb"<Code>(\w+)</Code>", error.read())
            return error.code, code[1].decode() if code else f"HTTP {error.code}", b""
        except (OSError, HTTPException, struct.error) as error:
            return 502, str(getattr(error, "reason", error)) or "no answer", b""

    def log_message(self, *_: object) -> None:
        pass


def _ask_signer(question: Mapping[str, str]) -> dict[str, str]:
    message = _SIGN_REQUEST + _sized(_sized(b"kiln")) + _sized(json.dumps(question).encode())
    with socket.socket(socket.AF_UNIX) as signer:
        signer.connect(SIGNER)
        signer.settimeout(_RELAY_SECONDS)
        signer.sendall(_sized(message + bytes(4)))
        with signer.makefile("rb") as stream:
            answer = stream.read(struct.unpack("!I", stream.read(4))[0])
    if not answer.startswith(_SIGN_RESPONSE):
        raise OSError("kiln did not sign the request")
    # The signature's size, its format with a size, and the size of its content follow the type.
    return dict(json.loads(answer[1 + 4 + len(_sized(b"kiln")) + 4 :]))


def _sized(content: bytes) -> bytes:
    return struct.pack("!I", len(content)) + content
