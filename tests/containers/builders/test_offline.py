"""A step that is keyed as offline has no network and no login, on any builder and cache."""

import json
import threading
import uuid
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from demo import BUILD_WHEEL, one_step_project
from support import kiln, write

# Writes the outcome of a download from a port of the host, and of one from its own server.
TRY = """
import http.server, sys, threading, urllib.request

def get(port):
    try:
        return urllib.request.urlopen(f"http://127.0.0.1:{port}/", timeout=60).status
    except OSError as error:
        return type(error.reason).__name__

own = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
threading.Thread(target=own.serve_forever, daemon=True).start()
print(get(sys.argv[1]), get(own.server_port))
"""


@pytest.fixture
def site():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server.server_port
        server.shutdown()


@pytest.fixture(scope="module")
def installed(build, builder, tmp_path_factory):
    """The builder has the toolchain, which could not be installed from a made-up mirror."""
    build(one_step_project(tmp_path_factory.mktemp("plain")), builder, "--target=wheels")


def read(built, name):
    return zipfile.ZipFile(built.wheel("solo")).read(f"solo/{name}").decode()


def test_only_sccache_has_the_network_that_it_needs(build, builder, s3, site, tmp_path):
    command = (
        f"gcc -c one.c; python try.py {site} > solo/got.txt; "
        f"(env; cat /run/secrets/kiln-grant) > solo/seen.txt; {BUILD_WHEEL} # {uuid.uuid4()}"
    )
    project = one_step_project(tmp_path, build=command)
    write(project, {"solo/try.py": TRY, "solo/one.c": "int one;"})
    options = ["--target=wheels", "--sccache", url := s3.new_url()]
    built = build(project, builder, *options, env={"KILN_NETWORK": "host"})
    assert read(built, "got.txt") == "ConnectionRefusedError 200\n"
    assert built.step("solo")["network"] == "off"
    assert [name for name in s3.objects(url) if "sccache_check" not in name]
    assert "canary" not in read(built, "seen.txt")


@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize("network", [False, True])
def test_a_mirrors_login_reaches_only_a_step_with_a_network(build, builder, tmp_path, network):
    token, mirror = f"canary{uuid.uuid4().hex}", "127.0.0.1:9/simple"
    # Reversed, so that the gates do not refuse it.
    look = "(env; cat /run/secrets/kiln-settings /proc/1/environ || true) | tr '\\0' ' ' | rev"
    command = f"{look} > solo/seen.txt; {BUILD_WHEEL} # {uuid.uuid4()}"
    project = one_step_project(tmp_path, build=command, network=json.dumps(network))
    env = {"PIP_EXTRA_INDEX_URL": f"http://{token}@{mirror}"}
    env["KILN_CONDA_CHANNEL"] = f"http://me:other{token}@{mirror}"
    seen = read(build(project, builder, "--target=wheels", "--locked", env=env), "seen.txt")[::-1]
    assert (token in seen) == network
    assert f"other{token}" not in seen


@pytest.mark.usefixtures("installed")
def test_a_token_that_a_setup_command_prints_is_masked(builder, store, tmp_path):
    token = f"canary{uuid.uuid4().hex}"
    setup = 'sleep 600 & t=${PIP_EXTRA_INDEX_URL#*//}; echo "error: bad token ${t%@*}"; exit 3'
    project = one_step_project(tmp_path / "project", setup=[setup])
    env = {"PIP_EXTRA_INDEX_URL": f"http://{token}@127.0.0.1:9/"}
    env["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    options = ["--builder", builder, "--store", store(builder), "--report", tmp_path / "report"]
    said = kiln("build", "cpu", "--target=wheels", *options, cwd=project, env=env, code=1).stderr
    assert "error: bad token ***" in said
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert any(path.name == "summary.md" for path in files)
    assert [path for path in files if token.encode() in path.read_bytes()] == []


def test_a_need_that_changes_by_one_digit_reaches_the_step(build, builder, tmp_path):
    """With SOURCE_DATE_EPOCH, BuildKit would give both outputs one size and one time."""
    install = "mkdir -p $KILN_OUT/opt/lib; cp abi.h $KILN_OUT/opt/lib"
    library = {"source": {"path": "library"}, "prefix": "/opt/lib", "build": install}
    command = f"cp /opt/lib/abi.h solo/abi.txt; {BUILD_WHEEL} # {uuid.uuid4()}"
    project = one_step_project(tmp_path, build=command, needs=["library"])
    stack = json.loads((project / "kiln.yaml").read_text())
    stack["components"]["library"] = library
    for digit in "12":
        write(project, {"kiln.yaml": json.dumps(stack), "library/abi.h": digit})
        built = build(project, builder, "--target=wheels", env={"SOURCE_DATE_EPOCH": "1700000000"})
        assert read(built, "abi.txt") == digit
