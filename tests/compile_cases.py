"""Runs in a step: edits a small project at random, and compiles it with and without the cache.

Run as: compile_cases.py SEED CASES LANGUAGE...
It prints, as JSON, how many compiles it compared and each difference. It uses nothing of kiln's but
the wrappers and $KILN_IN_SCCACHE, with which a wrapper runs the bare compiler.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

# The command, the source's name and the flags that every compile of a language gets.
LANGUAGES = {
    "C": ("gcc", "main.c", ""),
    "C++": ("g++", "main.cpp", "-std=c++20"),
    "clang": ("$HIPCXX", "main.cpp", "-std=c++20"),
    "HIP": ("$HIPCXX", "main.hip", "--offload-arch=gfx90a --offload-arch=gfx942 -cuid=same"),
    "CUDA": ("nvcc", "main.cu", "-arch=sm_90"),
}
KERNEL = "__global__ void kernel(int *x) { *x = VALUE + WIDTH; }\n"
HIP_HEADER = "#include <hip/hip_runtime.h>\n"
MAIN = """\
#include "value.h"
#include <shadowed.h>
#if __has_include("optional.h")
int has_optional = 1;
#endif
int run_{run} = VALUE + SHADOWED + WIDTH;
int line(void) {{ int unused; return __builtin_LINE(); }}
const char *built = __DATE__ " " __TIME__ " " __FILE__;
"""
EMBEDS = {
    "incbin": '__asm__(".section .rodata\\n.incbin \\"table.bin\\"\\n.text");\n',
    "split incbin": '__asm__(".section .rodata\\n.inc" "bin \\"table.bin\\"\\n.text");\n',
    "include": '__asm__(".include \\"table.s\\"");\n',
}
# Each is a way to compile: its flags for gcc, for clang and for nvcc, and the edits that it shows.
WAYS = {
    "plain": ("-O2", "-O2", "-O2", ["header", "shadow", "optional", "lines", "epoch"]),
    "debug": ("-g", "-g", "-lineinfo -g", ["lines", "columns", "comment", "folder"]),
    "macros": ("-g3", "-g -fdebug-macro", "-Xcompiler=-g3", ["unused macro"]),
    "relocatable": ("-fPIC -pipe", "-fgpu-rdc", "-rdc=true", ["header"]),
    "warnings": ("-Wall", "-Wall", "-Xcompiler=-Wall", ["lines", "comment"]),
    "errors": ("-Werror=unused-macros", "-Werror=unused-macros", None, ["unused macro"]),
    "dependencies": ("-MD -MF main.d",) * 3 + (["header", "shadow", "output"],),
    "split debug": ("-g -gsplit-dwarf", "-g -gsplit-dwarf", None, ["output", "lines"]),
    "recorded": ("-frecord-gcc-switches -DA -Iinc", "-frecord-command-line", None, ["output"]),
    "response file": ("@outer.rsp", "@outer.rsp", "--options-file flags.rsp", ["flags"]),
    "spec or config": ("-specs=own.specs", "--config=./own.cfg", None, ["flags"]),
    "forced include": ("-include forced.h",) * 3 + (["forced"],),
    "assembler's flags": ("-Wa,@as.rsp", None, "-Xcompiler=-Wa\\\\,@as.rsp", ["table"]),
    "own assembler": ("-Bbin", None, None, ["table"]),
    "ignore list": (None, "-fsanitize=undefined -fsanitize-ignorelist=ignored", None, ["ignored"]),
    "precompiled": ("-include pch.h", "-include-pch pch.h.gch", None, ["precompiled"]),
    **{name: ("-O1", "-O1", "-O1", ["table"]) for name in EMBEDS},
}


class Case:
    def __init__(self, language, way, folder):
        self.compiler, self.source, fixed = LANGUAGES[language]
        self.flags = f"{fixed} {flags_of(language, way)} -Ifirst -Iinc"
        self.way, self.folder, self.output, self.env = way, folder, "main.o", dict(os.environ)
        embed = f"#ifndef ON_DEVICE\n{EMBEDS[way]}#endif\n" if way in EMBEDS else ""
        device = "#if defined __CUDA_ARCH__ || defined __HIP_DEVICE_COMPILE__\n"
        device += "#define ON_DEVICE\n#ifdef ON_DEVICE\n#endif\n#endif\n"
        # No earlier run has compiled this file.
        text = HIP_HEADER * (language == "HIP") + device + MAIN.format(run=uuid.uuid4().hex) + embed
        self.write(self.source, text + (KERNEL if language in ("HIP", "CUDA") else ""))
        self.write("inc/shadowed.h", "#define SHADOWED 0\n#ifndef WIDTH\n#define WIDTH 0\n#endif\n")
        self.write("outer.rsp", "'@flags.rsp'")
        for edit in ("header", "flags", "forced", "table", "ignored", "precompiled"):
            self.edit(edit, 1)

    def write(self, name, text):
        """Every version of a file has the same time, and most have the same size."""
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)
        os.utime(path, (315532800, 315532800))

    def edit(self, kind, number):
        text = (self.folder / self.source).read_text()
        if kind == "header":
            self.write("value.h", f"#define VALUE {number}\n")
        elif kind == "shadow":
            self.write("first/shadowed.h", f"#define SHADOWED {number}\n#define WIDTH 0\n")
        elif kind == "optional":
            self.write("optional.h", "")
        elif kind == "lines":
            self.write(self.source, "\n" * number + text)
        elif kind == "columns":
            self.write(self.source, text.replace("int unused", " " * number + "int unused"))
        elif kind == "comment":
            self.write(self.source, text.replace("LINE(); }", f"LINE(); }} /* {number} */"))
        elif kind == "unused macro":
            self.write(self.source, f"{text}#define UNUSED_{number}\n")
        elif kind == "epoch":
            self.env["SOURCE_DATE_EPOCH"] = str(315532800 + number * 86400)
        elif kind == "folder":
            self.folder = self.folder.rename(f"{self.folder}-{number}")
        elif kind == "output":
            self.output = f"main{number}.o"
        elif kind == "flags":
            self.write("flags.rsp", f'"-DWIDTH={number}"')
            self.write("own.cfg", f"-ffunction-sections -falign-functions={2 << number}\n")
            self.write(
                "own.specs", f"*cc1_options:\n+ -fpack-struct={1 << number % 4} -O{number % 2}\n"
            )
        elif kind == "forced":
            self.write("forced.h", f"int forced = {number};\n")
        elif kind == "table":
            self.write("table.bin", f"table {number}")
            self.write("table.s", f".globl table\n.set table, {number}\n")
            self.write("as.rsp", f"--defsym table={number}")
            self.write("bin/as", '#!/bin/sh\nexec /usr/bin/as $(cat as.rsp) "$@"\n')
        elif kind == "ignored":
            self.write("ignored", f"fun:{'*' if number % 2 else '-'}\n")
            self.write(
                self.source, text.partition("int add(")[0] + "int add(int x) { return x + 1; }\n"
            )
        elif kind == "precompiled":
            self.write("pch.h", f"int precompiled = {number};\n")

    def compile(self, bare):
        """What it prints, how it ends, and the files that it writes."""
        command = f"{self.compiler} {self.flags} -c {self.source} -o {self.output}"
        if self.way == "precompiled":
            kind = "c-header" if self.source == "main.c" else "c++-header"
            fixed = self.flags.partition("-include")[0]
            command = f"{self.compiler} {fixed} -x {kind} -c pch.h -o pch.h.gch && {command}"
        if self.source == "main.cu":
            # Otherwise nvcc puts its process id in the object.
            command += " --objdir-as-tempdir"
        env = self.env | ({"KILN_IN_SCCACHE": "1"} if bare else {})
        done = subprocess.run(command, shell=True, cwd=self.folder, env=env, capture_output=True)
        found = {"exit code": done.returncode, "output": done.stdout + done.stderr}
        for path in [*self.folder.glob("main*.*[od]")]:
            found[path.name] = path.read_bytes()
            path.unlink()
        return found


def flags_of(language, way):
    if language == "HIP" and way in ("precompiled", "ignore list", "recorded", "split debug"):
        return None
    if language == "clang" and way == "relocatable":
        return None
    return WAYS[way][{"C": 0, "C++": 0, "clang": 1, "HIP": 1, "CUDA": 2}[language]]


def main(seed, cases, *languages):
    chance, compared, differences = random.Random(seed), 0, []
    every = [(name, way) for name in languages for way in WAYS if flags_of(name, way)]
    chance.shuffle(every)
    for index in range(int(cases)):
        language, way = every[index % len(every)]
        case, edits = Case(language, way, Path(f"/build/cases/{index}")), []
        # The last compile of each case repeats the one before it, and so is a hit.
        for kind in [None, *chance.sample(WAYS[way][3], min(2, len(WAYS[way][3]))), None]:
            if kind:
                case.edit(kind, len(edits) + 1)
            if kind or not edits:
                expected = case.compile(bare=True)
                assert way == "errors" or not expected["exit code"], (language, way, expected)
            edits.append(kind)
            found, compared = case.compile(bare=False), compared + 1
            if wrong := sorted(n for n in {*found, *expected} if found.get(n) != expected.get(n)):
                differences.append(f"{language}, {way}, after {edits}: {wrong} {found['output']}")
    shutil.rmtree("/build/cases")
    print(json.dumps({"compared": compared, "differences": differences}))


if __name__ == "__main__":
    main(*sys.argv[1:])
