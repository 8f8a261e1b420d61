"""Real libraries and extension modules, compiled on this machine into wheels."""

import subprocess
import sysconfig
import tempfile
from pathlib import Path

from support import make_wheel

SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")
ORIGIN = "-Wl,-rpath,$ORIGIN"
BASE = "int base(void) { return 7; }"
OPS = "int base(void); int op(void) { return base(); }"


def module(name, start=""):
    return f"""
        #include <Python.h>
        static PyModuleDef m = {{PyModuleDef_HEAD_INIT, "{name}"}};
        PyMODINIT_FUNC PyInit_{name}(void) {{ {start} return PyModule_Create(&m); }}
        """


class Compiler:
    """Each library can link to the earlier ones, by -lNAME."""

    def __init__(self, folder):
        self.folder = Path(tempfile.mkdtemp(dir=folder))

    def __call__(self, name, source, *options, language="c"):
        command = ["gcc" if language == "c" else "g++", "-shared", "-fPIC", "-x", language, "-"]
        command += ["-isystem", sysconfig.get_path("include"), "-L.", "-Wl,--no-as-needed"]
        command += [f"-Wl,-soname,{name}", *options, "-o", name]
        subprocess.run(command, input=source.encode(), cwd=self.folder, check=True)
        return (self.folder / name).read_bytes()

    def wheel(self, name, files, requires=(), tag="py3-none-linux_x86_64"):
        inside = {f"{name}/{path}": text for path, text in ({"__init__.py": ""} | files).items()}
        return make_wheel(self.folder / f"{name}-1.0-{tag}.whl", inside, requires)
