"""Runs in a step: changes what an #include finds, and compiles with and without the cache.

Run as: search_cases.py COMPILER UNIQUE
It prints, as JSON, the cases that gave other bytes than the bare compiler, and those in which a
repeated compile started the preprocessor.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

PROBE = "#if {}\nint found;\n#endif\n"
ONCE = "#pragma once\nNAME(one)\n"
TWICE = (
    '#define NAME(x) int first;\n#include "a/once.h"\n#undef NAME\n#define NAME(x) int second;\n'
)
TWICE += '#include "b/once.h"\n'
# Each has its source, its flags, the commands that lay it out, and the one that changes its object.
CASES = {
    "edited header": ("#include <v.h>", "-Ia", "v a/v.h 1", "v a/v.h 2"),
    "earlier folder": ("#include <v.h>", "-Ia -Ib", "v b/v.h 1; mkdir a", "v a/v.h 2"),
    "folder that was absent": ("#include <v.h>", "-Ia -Ib", "v b/v.h 1", "v a/v.h 2"),
    "removed header": ("#include <v.h>", "-Ia -Ib", "v a/v.h 1; v b/v.h 2", "rm a/v.h"),
    "system header": ("#include <bits/wordsize.h>", "-Ia", "mkdir a", "v a/bits/wordsize.h 2"),
    "beside the includer": (
        "#include <outer.h>",
        "-Ia -Ib",
        "v b/x/v.h 1; mkdir a; echo '#include \"x/v.h\"' > a/outer.h",
        "v a/x/v.h 2",
    ),
    "parent folder": (
        "#include <../v.h>",
        "-Ia/x -Ib/x",
        "mkdir -p a/x b/x; v b/v.h 1",
        "v a/v.h 2",
    ),
    "computed name": ("#include NAME", "-Ia -Ib '-DNAME=<v.h>'", "v b/v.h 1", "v a/v.h 2"),
    "next header": (
        "#include <v.h>",
        "-Ia -Ib -Ic",
        "v c/v.h 1; mkdir a; echo '#include_next <v.h>' > a/v.h",
        "v b/v.h 2",
    ),
    "guarded header": (
        '#include "b/v.h"\n#include <v.h>',
        "-Ia -Ib",
        "mkdir b; printf '#ifndef V\\n#define V\\n#endif\\n' > b/v.h",
        "v a/v.h 2",
    ),
    "forced header": ("", "-include v.h -Ia", "v a/v.h 1", "v v.h 2"),
    "link": ("#include <v.h>", "-Ia", "v b/v.h 1; v c/v.h 2; ln -s b a", "rm a; ln -s c a"),
    "folder becomes a file": (
        "#include <v>",
        "-Ia -Ib",
        "mkdir -p a/v; v b/v 1",
        "rmdir a/v; v a/v 2",
    ),
    "pragma once": (
        TWICE,
        "",
        f"mkdir a b; printf '{ONCE}' | tee a/once.h > b/once.h; touch -d @9 b/once.h",
        "ln -f a/once.h b/once.h",
    ),
    "probe": (PROBE.format("__has_include(<x/v.h>)"), "-Ia", "mkdir -p a/x", "v a/x/v.h 1"),
    "probe that found": (PROBE.format('__has_include("v.h")'), "", "v v.h 1", "rm v.h"),
    "probe of a whole path": (
        PROBE.format('__has_include("/tmp/UNIQUE")'),
        "",
        ":",
        "> /tmp/UNIQUE",
    ),
    "probe by a library's macro": (
        "#define HAS(x) \\\n __has_include(x) // so\n" + PROBE.format("HAS(<v.h>)"),
        "-Ia",
        ":",
        "v a/v.h 1",
    ),
    "variable": ("#include <v.h>", "", "v a/v.h 1; v b/v.h 2; echo a > cpath", "echo b > cpath"),
    "standard library": ("#include <vector>\n#include <v.h>", "-Ia", "v a/v.h 1", "v a/v.h 2"),
}
COMPUTED = {
    "probe of a macro": ("#define N <v.h>\n" + PROBE.format("__has_include(N)"), "-Ia"),
    "probe of a parameter": ("#define H(x) __has_include(<x.h>)\n" + PROBE.format("H(v)"), "-Ia"),
    "probe with a macro in its name": (
        "#define H(x) __has_include(x)\n" + PROBE.format("H(<NAME.h>)"),
        "-Ia -DNAME=v",
    ),
}
CASES |= {name: (*case, ":", "v a/v.h 1") for name, case in COMPUTED.items()}
# Writes a header. Every version has the same size and time.
V = 'v() { mkdir -p "$(dirname $1)"; echo "int value = $2;" > $1; touch -d @9 $1; }\n'


def compile_in(folder, command, bare):
    """The object and the dependency file, and whether a preprocessor ran."""
    cpath = folder / "cpath"
    env = os.environ | ({"CPATH": cpath.read_text().strip()} if cpath.exists() else {})
    env |= {"KILN_IN_SCCACHE": "1"} if bare else {}
    before = preprocessor_runs()
    subprocess.run(command, shell=True, cwd=folder, env=env, check=True)
    files = [folder / "main.o", folder / "main.d"]
    found = [path.read_bytes() for path in files]
    for path in files:
        path.unlink()
    return found, preprocessor_runs() > before


def preprocessor_runs():
    (ledger := Path("/build/compilers/ledger")).touch()
    lines = ledger.read_text().splitlines()
    return sum(line.startswith("preprocessed") for line in lines)


def main(compiler, unique):
    wrong, again = [], []
    for index, (name, (source, flags, lay_out, change)) in enumerate(CASES.items()):
        (folder := Path(f"/build/cases/{index}")).mkdir(parents=True)
        (folder / "main.cpp").write_text(f"{source.replace('UNIQUE', unique)}\nint run_{unique};\n")
        subprocess.run(V + lay_out, shell=True, cwd=folder, check=True)
        command = f"{compiler} {flags} -MD -c main.cpp"
        first, _ = compile_in(folder, command, bare=False)
        # sccache stores in the background.
        for _ in range(3):
            repeated, was_preprocessed = compile_in(folder, command, bare=False)
            if not was_preprocessed:
                break
            time.sleep(0.2)
        again += [name] * was_preprocessed
        subprocess.run(V + change.replace("UNIQUE", unique), shell=True, cwd=folder, check=True)
        expected, _ = compile_in(folder, command, bare=True)
        assert expected[0] != first[0], f"{name} changes nothing"
        if repeated != first or compile_in(folder, command, bare=False)[0] != expected:
            wrong.append(name)
    found = {"compared": len(CASES), "wrong": wrong, "preprocessed again": again}
    print(json.dumps(found | {"cannot have a manifest": [*COMPUTED]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
