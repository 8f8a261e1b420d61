"""Lets kiln's virtual environment see the Python packages that an existing image provides."""

import shlex

from kiln.plan.steps import VENV, Layer
from kiln.stack.toolchains import ResolvedToolchain

# Run by the image's own Python, which may be a virtual environment of its own, or conda's.
_LINK = """\
import site, sys
from importlib import metadata
ours, *names = sys.argv[1:]
for name in names:
    if not list(metadata.distributions(name=name)):
        sys.exit(f"error: {sys.executable} has no {name}: correct the toolchain's `provides`")
with open(f"{ours}/_kiln_provided.pth", "w") as file:
    for folder in site.getsitepackages():
        if folder != ours:
            print(f"import site; site.addsitedir({folder!r})", file=file)
"""


def layers(toolchain: ResolvedToolchain) -> tuple[Layer, ...]:
    if not toolchain.provides:
        return ()
    python = f"python{toolchain.python}"
    words = [python, "-c", _LINK, f"{VENV}/lib/{python}/site-packages", *toolchain.provides]
    command = f'PATH="${{PATH#{VENV}/bin:}}"\n{shlex.join(words)}'
    return (Layer(toolchain.python, (), "", (command,)),)
