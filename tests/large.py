"""A stack on a base that is larger than all else that a build reads."""

import json
import uuid

from demo import BUILD_WHEEL
from support import python_project, write

BASE_SIZE = 120_000_000
_HEAVY = f"""
import hashlib, os, zipfile
path, info = os.environ["KILN_OUT"] + "/heavy-1.0-py3-none-any.whl", "heavy-1.0.dist-info"
with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=0) as wheel:
    wheel.writestr("heavy/__init__.py", "")
    wheel.writestr("heavy/data", hashlib.shake_128(os.environ["SEED"].encode()).digest({BASE_SIZE}))
    wheel.writestr(info + "/METADATA", "Metadata-Version: 2.1\\nName: heavy\\nVersion: 1.0\\n")
    wheel.writestr(info + "/WHEEL", "Wheel-Version: 1.0\\nTag: py3-none-any\\n")
    wheel.writestr(info + "/RECORD", "")
"""
# A Python file has the time at which it was installed.
_LOOK = """
import json, os, sys, heavy
data = os.stat(heavy.__file__.replace("__init__.py", "data"))
seen = {"path": heavy.__file__, "time": int(os.stat(heavy.__file__).st_mtime * 1000)}
json.dump(seen | {"size": data.st_size, "data time": data.st_mtime}, sys.stdout)
"""
_MAIN = """
import ctypes, pathlib
print({number}, ctypes.CDLL(pathlib.Path(__file__).with_name("libkernels.so")).one())
"""


def large_project(folder):
    components = {
        "heavy": {"build": "python make.py", "env": {"SEED": uuid.uuid4().hex}},
        **{
            name: {"needs": ["heavy"], "build": f"python look.py > {name}/seen.json; {BUILD_WHEEL}"}
            for name in ("one", "two")
        },
    }
    link = 'mkdir "$KILN_OUT/motor"; gcc -shared one.o two.o -o "$KILN_OUT/motor/libkernels.so"'
    kernels = {
        "source": {"path": "csrc"},
        "build": f"gcc -fPIC -c one.c; gcc -fPIC -c two.c; {link}",
    }
    stack = {
        "name": f"large{uuid.uuid4().hex[:8]}",
        "variants": {"cpu": {"toolchain": "debian-cpu"}},
        "components": {
            name: {"source": {"path": name}, **keys} for name, keys in components.items()
        },
        "engine": {"source": {"path": "engine", "verbatim": "*.py"}, "kernels": kernels},
    }
    files = {"kiln.yaml": json.dumps(stack), "heavy/make.py": _HEAVY}
    for name in ("one", "two"):
        files |= {**python_project(name), f"{name}/look.py": _LOOK}
        files[f"csrc/{name}.c"] = f"int {name}(void) {{ return 0; }} // {uuid.uuid4()}\n"
    write(folder, files | python_project("motor", folder="engine"))
    return edit_python(folder, 0)


def edit_python(folder, number):
    return write(folder, {"engine/motor/__main__.py": _MAIN.format(number=number)})
