"""A small stack that uses every kind of step."""

import json

from support import python_project, write

# Shell, Bake, Dockerfile and Dagger syntax, none of which may be acted on.
HOSTILE = "$(touch /pwned) `id`; ${HOME} %{ if x } 'a' \"b\" \\ # $PATH"
# An image's variables are expanded, as in a Dockerfile.
_ESCAPED = HOSTILE.replace("$", "\\$")

STACK = f"""
name: demo
variants:
  cpu: {{toolchain: debian-cpu}}
components:
  alpha: {{source: {{path: alpha}}}}
  gamma: {{source: {{path: gamma}}}}
  beta:
    source: {{path: beta}}
    needs: [alpha]
    env: {{BETA_TEXT: {json.dumps(HOSTILE)}}}
engine:
  source: {{path: engine, verbatim: "*.py"}}
  needs: [beta]
  kernels: {{source: {{path: csrc}}}}
runtime:
  env: {{DEMO_TEXT: {json.dumps(_ESCAPED)}}}
  labels: {{demo.text: {json.dumps(HOSTILE)}}}
  entrypoint: [python, -c, "import motor; print(motor.triple(14))"]
"""

FILES = {
    "kiln.yaml": STACK,
    "alpha/setup.py": """
        from setuptools import Extension, setup
        setup(name="alpha", version="1.0", ext_modules=[Extension("alpha", ["alpha.c"])])
        """,
    "alpha/alpha.c": """
        #include <Python.h>
        static PyObject *answer(PyObject *self, PyObject *args) { return PyLong_FromLong(42); }
        static PyMethodDef methods[] = {{"answer", answer, METH_NOARGS, NULL}, {NULL}};
        static PyModuleDef module = {PyModuleDef_HEAD_INIT, "alpha", NULL, -1, methods};
        PyMODINIT_FUNC PyInit_alpha(void) { return PyModule_Create(&module); }
        """,
    "beta/setup.py": """
        import os
        from importlib.util import find_spec
        from setuptools import setup
        import alpha
        with open("beta.py", "w") as module:
            print("ANSWER =", alpha.answer(), file=module)
            print("SAW_GAMMA =", find_spec("gamma") is not None, file=module)
            print("MOUNTED =", os.listdir("/in/needs"), file=module)
            print("TEXT =", repr(os.environ["BETA_TEXT"]), file=module)
        setup(name="beta", version="1.0", py_modules=["beta"])
        """,
    **python_project("gamma"),
    **python_project(
        "motor",
        """
        import ctypes, pathlib
        triple = ctypes.CDLL(pathlib.Path(__file__).with_name("libkernels.so")).triple
        """,
        folder="engine",
    ),
    "csrc/CMakeLists.txt": """
        cmake_minimum_required(VERSION 3.25)
        project(kernels C)
        add_library(kernels SHARED triple.c half.c)
        install(TARGETS kernels DESTINATION motor)
        """,
    "csrc/triple.c": "int triple(int x) { return 3 * x; }\n",
    "csrc/half.c": "int half(int x) { return x / 2; }\n",
}


def demo_project(folder):
    return write(folder, FILES)


def one_step_project(folder, **component):
    """A stack whose one component, solo, has these keys."""
    stack = {
        "name": "solo",
        "variants": {"cpu": {"toolchain": "debian-cpu"}},
        "components": {"solo": {"source": {"path": "solo"}, **component}},
    }
    return write(folder, {"kiln.yaml": json.dumps(stack), **python_project("solo")})


def with_keys(project, **keys):
    stack = json.loads((project / "kiln.yaml").read_text()) | keys
    return write(project, {"kiln.yaml": json.dumps(stack)})


BUILD_WHEEL = 'python -m build --wheel --no-isolation --outdir "$KILN_OUT"'
