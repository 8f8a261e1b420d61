# Its wheels install on any Linux with glibc 2.28: RHEL 8, Debian 10, Ubuntu 20.04 and all later ones.
extends: manylinux-gcc
python: 3.13
pythons: [3.11, 3.12, 3.13, 3.14]
conda_environments: &python
  python: ["python={python}"]
python_packages: [build, cmake<4, hatchling, sccache==0.16.0, setuptools, wheel]
setup:
  # conda's Python would hand its own folders to the compiler, and write one into every extension.
  # With the same flags, the Pythons also share what sccache holds.
  - |
    cd "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
    python - _sysconfigdata__*.py <<'END'
    import pprint, re, runpy, sys
    values = runpy.run_path(sys.argv[1])["build_time_vars"]
    for name, value in values.items():
        if isinstance(value, str):
            values[name] = re.sub(r"(-B\s+|-isystem\s+|-L|-Wl,-rpath(-link)?,)/opt/conda/\S*", "", value)
    values["CFLAGS"] = "-fno-strict-overflow -Wsign-compare -DNDEBUG -O3 -Wall -fPIC"
    with open(sys.argv[1], "w") as file:
        print("build_time_vars =", pprint.pformat(values), file=file)
    END
runtime:
  conda_environments: *python
