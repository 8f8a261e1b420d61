"""What an image is there to run, as docker/probe.py judges it in a real Python."""

import json
import subprocess
import sysconfig
import venv
import zipfile

import pytest
from native import BASE, OPS, Compiler
from support import ROOT, make_wheel, write

PACKAGE = {
    "eng/__init__.py": "",
    "eng/cli.py": "def main(): raise SystemExit('it ran')",
    "eng/lacking.py": "import absent",
    "eng/configured.py": "import os\nMODEL = os.environ['MODEL']\ndef main(): ...",
    "eng/gpu.py": "raise RuntimeError('No HIP GPUs are available')",
    "eng/device.py": "raise RuntimeError('Failed to infer device type')",
    "eng/flushing.py": "import ctypes\nctypes.CDLL('./libflush.so')",
    "eng/server/__init__.py": "",
    "eng/server/__main__.py": "from .. import cli\ncli.main()",
    "eng/old/__init__.py": "",
    "eng/old/__main__.py": "from ..cli import gone",
}
SCRIPTS = {
    "eng": "#!{python}\nimport sys\nfrom eng.cli import main\nsys.exit(main())",
    "renamed": "#!{python}\nfrom eng.cli import gone",
    "conda": "#!/opt/absent/bin/python\n",
    "by-env": "#!/usr/bin/env -S absent -u\n",
    "windows": "#!/bin/sh\r\ntrue\r\n",
    "bare": "true\n",
    "wrapper": '#!/bin/bash\nset -euo pipefail\nabsent 2>/dev/null # try it\nexec "$@"\n',
    "chooser": '#!/bin/sh\nif [ "$1" = serve ]; then set -- eng; fi\nexec "$@"\n',
}
WHEEL = "eng-1-py3-none-any.whl"


class Image:
    def __init__(self, folder):
        venv.create(folder / "venv", symlinks=True)
        self.folder, self.python = folder, folder / "venv/bin/python"
        self.site = sysconfig.get_path("platlib", vars={"platbase": folder / "venv"})
        self.env = {"PATH": f"{self.python.parent}:/usr/bin:/bin"}
        for name, text in SCRIPTS.items():
            (script := self.python.with_name(name)).write_text(text.format(python=self.python))
            script.chmod(0o755)
        write(folder, {"plain.sh": "#!/bin/sh\n", "app.py": "import absent", "bad.py": "def ("})
        self.install("")

    def install(self, scripts):
        points = {"eng-1.dist-info/entry_points.txt": f"[console_scripts]\n{scripts}\n"}
        with zipfile.ZipFile(make_wheel(self.folder / WHEEL, PACKAGE | points)) as wheel:
            wheel.extractall(self.site)

    def run(self, script, *arguments, **env):
        command = [self.python, ROOT / "docker" / script, *arguments]
        return subprocess.run(
            command, cwd=self.folder, env=self.env | env, capture_output=True, text=True
        )

    def refusal(self, *arguments):
        done = self.run("probe.py", *arguments)
        lines = [line for line in done.stdout.splitlines() if line.startswith("kiln-cannot-start")]
        assert (done.returncode, done.stderr) == (bool(lines), "")
        return "".join(lines)

    def starting(self, command):
        words = ["/bin/sh", "-c", command] if isinstance(command, str) else command
        return self.refusal("--commands", json.dumps({"its entry point": words}))


@pytest.fixture
def image(tmp_path):
    return Image(tmp_path)


def program(cc, path, source, *options):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["gcc", "-x", "c", "-", "-L.", "-Wl,--no-as-needed", *options, "-o", path]
    subprocess.run(command, input=source.encode(), cwd=cc.folder, check=True)
    return str(path)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["eng-server", "--port"], "eng-server is not on PATH"),
        (["eng serve"], "Write each argument as a list item"),
        (["/srv/absent"], "/srv/absent does not exist"),
        (["./plain.sh"], "plain.sh is not executable"),
        (["conda"], "/opt/absent/bin/python does not exist"),
        (["by-env"], "absent is not on PATH"),
        (["windows"], "has Windows line endings"),
        (["bare"], "no #! line"),
        (["renamed"], "cannot import name 'gone'"),
        (["wrapper", "eng-server"], "eng-server is not on PATH"),
        (["env", "A=b", "eng-server"], "eng-server is not on PATH"),
        (["bash", "absent.sh"], "absent.sh does not exist"),
        (["python", "-u", "-m", "eng.absent"], "No module named 'eng.absent'"),
        (["python", "-m", "eng"], "No module named 'eng.__main__'"),
        (["python", "-m", "eng.old"], "cannot import name 'gone'"),
        (["python", "-c", "import absent; absent.ping()"], "No module named 'absent'"),
        (["python3", "app.py"], "No module named 'absent'"),
        (["python", "bad.py"], "syntax error"),
        (["python", "absent.py"], "absent.py does not exist"),
        ("absent -f http://localhost:$PORT/health >/dev/null 2>&1 || exit 1", "absent is not on"),
        ("absent -f http://$(hostname):8000", "absent is not on PATH"),
        ("cd /usr && A=1 exec absent", "absent is not on PATH"),
        ("eng info | absent ok", "absent is not on PATH"),
    ],
)
def test_a_command_that_cannot_start(image, command, cause):
    assert cause in image.starting(command)


@pytest.mark.parametrize(
    "command",
    [
        ["eng", "serve"],
        ["wrapper", "eng"],
        ["chooser", "serve"],
        ["python", "-m", "eng.server"],
        ["python", "-m", "http.server"],
        ["python", "-m", "eng.gpu"],
        ["python", "-c", "import sys; sys.path.append('/mnt'); import mounted"],
        ["nvidia-smi"],
        "bare",
        "$SERVER --port 1",
        "absent || eng",
        "serve() { eng; }; serve",
        "eng <<END\nabsent\nEND",
        "pip install x && absent",
        ". /mnt/env.sh; absent",
        "export PATH=/mnt; absent",
        "PYTHONPATH=/mnt python -m mounted",
        "cd /mnt/volume && ./run",
        "if command -v absent; then absent; fi",
        "echo 'absent; absent' $(date) && python $APP",
    ],
)
def test_a_command_that_starts_or_may_start(image, command):
    assert image.starting(command) == ""


def test_an_entry_point_that_lacks_a_library(image, tmp_path):
    cc = Compiler(tmp_path)
    cc("libgone.so", BASE)
    server = program(cc, tmp_path / "server", "int main(void) {}", "-lgone")
    assert "cannot load: libgone.so: cannot open" in image.starting([server])


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("eng.cli:main", ""),
        ("eng.configured:main", ""),
        ("eng.gpu:main", ""),
        ("eng.device:main", ""),
        ("eng.lacking:main [plots]", ""),
        ("eng.lacking:main", "No module named 'absent'"),
        ("eng.moved:main", "No module named 'eng.moved'"),
        ("eng.cli:gone", "cannot import name 'gone'"),
        ("eng.cli:main.gone", "has no attribute 'gone'"),
    ],
)
def test_the_imports_of_a_console_script(image, target, cause):
    image.install(f"tool = {target}")
    refusal = image.refusal(WHEEL)
    assert (bool(refusal), cause in refusal) == (bool(cause), True)
    optional = image.run("probe.py", f"--scripts={WHEEL}")
    assert optional.returncode == 0
    assert ("kiln-warning the console script tool" in optional.stdout) == bool(cause)


def test_a_wheel_without_imports_is_not_imported_for_the_entry_point(image):
    commands = json.dumps({"its entry point": ["renamed"]})
    assert image.refusal("--commands", commands, f"--unimported={WHEEL}") == ""


def test_an_import_that_flushes_subnormal_numbers(image, tmp_path):
    source = "#include <xmmintrin.h>\n__attribute__((constructor)) void f() { _mm_setcsr(0x9fc0); }"
    (tmp_path / "libflush.so").write_bytes(Compiler(tmp_path)("libflush.so", source))
    printed = image.run("probe.py", "--module=eng.cli", "--module=eng.flushing").stdout
    assert [e for e in printed.splitlines() if "kiln-" in e] == ["kiln-flushes eng.flushing"]


def test_the_binaries_and_scripts_of_a_prefix(image, tmp_path):
    cc, top, main = Compiler(tmp_path), tmp_path / "prefix", "int main(void) { return 0; }"
    cc("libgone.so", BASE)
    cc("libcuda.so.1", "int cuInit(int x) { return 0; }")
    libraries = {
        "lib/libbase.so": cc("libbase.so", BASE),
        "lib/libgpu.so": cc("libgpu.so", "int cuInit(); int (*f)() = cuInit;", "-l:libcuda.so.1"),
        "lib/plugins/hosted.so": cc("hosted.so", OPS),
        "lib/private/libhidden.so": cc("libhidden.so", BASE),
        "lib/liblacking.so": cc("liblacking.so", OPS, "-lgone"),
        "lib/libundefined.so": cc("libundefined.so", "int nowhere(); int (*f)() = nowhere;"),
    }
    for name, content in libraries.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(content)
    marker = f'#include <stdio.h>\nint main(void) {{ fopen("{tmp_path}/ran", "w"); }}'
    paths = [
        program(cc, top / "bin/fine", marker, "-lbase"),
        program(cc, top / "libexec/helper", main, "-lhidden"),
        program(cc, top / "sbin/musl", main, "-Wl,--dynamic-linker=/lib/ld-absent.so.1"),
        image.python.with_name("conda"),
        *(top / name for name in libraries),
    ]
    options = [f"--prefix-file={path}" for path in paths]
    printed = image.run("probe.py", *options, LD_LIBRARY_PATH=f"{top}/lib").stdout
    found = [json.loads(line.partition(" ")[2]) for line in printed.splitlines()]
    assert {path.rpartition("/")[2]: (cause, sure) for _, path, cause, _, sure in found} == {
        "helper": ("libhidden.so: cannot open shared object file", True),
        "musl": ("/lib/ld-absent.so.1: cannot open shared object file", True),
        "liblacking.so": ("libgone.so: cannot open shared object file", True),
        "libundefined.so": ("undefined symbol: nowhere", True),
        "conda": ("its interpreter /opt/absent/bin/python does not exist", False),
    }
    assert not (tmp_path / "ran").exists()
