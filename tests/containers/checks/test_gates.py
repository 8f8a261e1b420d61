"""Each gate is tripped by an artifact that really is wrong."""

import json
import re
import subprocess
import sys
import uuid
import zipfile

import httpx
import pytest
from demo import BUILD_WHEEL, demo_project, one_step_project
from installer.sources import WheelFile
from support import commit, git, kiln, kiln_json, make_wheel, python_project, write

WHEELS = ("--target", "wheels")
# Marks an ELF file as one for aarch64.
MISLABEL = "printf '\\267' | dd bs=1 seek=18 conv=notrunc of="
NEW_GLIBC = "unsigned arc4random(void); unsigned f(void) { return arc4random(); }"


def amend(folder, **keys):
    stack = json.loads((folder / "kiln.yaml").read_text())
    return write(folder, {"kiln.yaml": json.dumps(stack | keys)})


def compiling(folder, source, options="", then=":", **component):
    """A project whose wheel holds a library, and calls itself pure."""
    command = f"gcc -shared -fPIC k.c -o solo/k.so {options}; {then}; {BUILD_WHEEL}"
    return write(one_step_project(folder, build=command, **component), {"solo/k.c": source})


def is_stored(project, store):
    steps = kiln_json("plan", "cpu", "--store", store, cwd=project)["steps"]
    return next(step["cached"] for step in steps if step["name"] == "solo")


def test_the_tag_is_measured_and_held_under_the_ceiling(build, refused, builder, store, tmp_path):
    amend(compiling(tmp_path, NEW_GLIBC), checks={"manylinux": "2.35"})
    refusal = '"solo": solo/k.so needs GLIBC_2.36 for arc4random, which manylinux_2_35 lacks'
    assert refusal in refused(tmp_path, builder, *WHEELS)
    assert not is_stored(tmp_path, store(builder))

    wheel = build(amend(tmp_path, checks={"manylinux": "2.36"}), builder, *WHEELS).wheel("solo")
    assert wheel.name.endswith("-none-manylinux_2_36_x86_64.whl")
    shown = subprocess.check_output([sys.executable, "-m", "auditwheel", "show", wheel], text=True)
    assert re.search(r'platform\s+tag:\s+"manylinux_2_36_x86_64"', shown)
    with zipfile.ZipFile(wheel) as archive:
        WheelFile(archive).validate_record()
        description = WheelFile(archive).read_dist_info("WHEEL")
    assert "Root-Is-Purelib: false\n" in description
    assert "Tag: py3-none-manylinux_2_36_x86_64\n" in description

    # The stored wheel is checked against a lower ceiling without being built again.
    message = refused(amend(tmp_path, checks={"manylinux": "2.35"}), builder, *WHEELS)
    assert refusal in message
    assert "running" not in message


def test_a_library_that_is_left_to_users_costs_the_tag(build, refused, tmp_path):
    source = "int omp_get_max_threads(void); int f(void) { return omp_get_max_threads(); }"
    compiling(tmp_path, source, "-lgomp", external_libraries=["libgomp.so.1"])
    built = build(tmp_path, "bake", *WHEELS)
    assert built.wheel("solo").name.endswith("-linux_x86_64.whl")
    assert "solo/k.so needs libgomp.so.1" in built.step("solo")["warnings"][0]
    assert "has no manylinux tag" in refused(
        amend(tmp_path, checks={"manylinux": "2.39"}), "bake", *WHEELS
    )
    # With its copy, the wheel needs what Debian's libgomp does.
    amend(compiling(tmp_path, source, "-lgomp"), checks={"manylinux": "2.28"})
    assert re.search(r"solo.libs/libgomp-.* needs GLIBC_2.3", refused(tmp_path, "bake", *WHEELS))
    copied = build(amend(tmp_path, checks={}), "bake", *WHEELS)
    assert "-manylinux_2_3" in copied.wheel("solo").name
    assert (copied.step("solo")["jobs"], copied.step("solo")["warnings"]) == (None, [])


def test_a_wheel_that_needs_a_newer_library_than_the_image_has(refused, tmp_path):
    newer = (
        "echo 'GLIBCXX_3.4.99 { global: *; };' > map; echo 'int later(void) { return 1; }' | "
        "gcc -x c - -shared -Wl,-soname,libstdc++.so.6,--version-script=map -o new.so; "
        "gcc -shared -fPIC k.c new.so -o solo/k.so"
    )
    compiling(tmp_path, "int later(void); int f(void) { return later(); }", then=newer)
    assert re.search(
        r"solo/k.so needs GLIBCXX_3.4.99 for later, but the runtime image has GLIBCXX_3.4.3\d",
        refused(tmp_path, "bake"),
    )


def test_a_gpu_build_that_fell_back_to_the_cpu(refused, tmp_path):
    compiling(tmp_path, "int x;", gpu_libraries="solo/k.so")
    amend(tmp_path, variants={"rocm": {"toolchain": "debian-rocm", "gpu_archs": "gfx942"}})
    message = refused(tmp_path, "bake", *WHEELS, variant="rocm")
    assert "no library that matches solo/k.so holds GPU code" in message


def test_a_bundled_torch_library(build, refused, tmp_path):
    bundle = "cp solo/k.so solo/libtorch_cpu-0123abcd.so"
    message = refused(compiling(tmp_path, "int x;", then=bundle), "bake", *WHEELS)
    assert '"solo" bundles solo/libtorch_cpu-0123abcd.so' in message
    build(
        compiling(tmp_path, "int x;", then=bundle, external_libraries="!libtorch*"), "bake", *WHEELS
    )


def test_binaries_for_another_cpu(build, refused, tmp_path):
    message = refused(compiling(tmp_path, "int x;", then=f"{MISLABEL}solo/k.so"), "bake", *WHEELS)
    assert '"solo": solo/k.so is for aarch64, but the platform is linux/amd64' in message
    setup = f"cp /bin/true /opt/tool; {MISLABEL}/opt/tool"
    amend(tmp_path, checks={"foreign_binaries": "solo/*"}, runtime={"setup": setup})
    assert "/opt/tool of the system image is for aarch64" in refused(tmp_path, "bake")


def test_a_stub_for_another_cpu_beside_the_native_file(build, tmp_path):
    stub = "/opt/kit/stubs/aarch64-linux-gnu/tool"
    setup = f"install -D /bin/true /opt/kit/tool; install -D /bin/true {stub}; {MISLABEL}{stub}"
    amend(one_step_project(tmp_path), runtime={"setup": setup})
    assert build(tmp_path, "bake", "--target", "system").receipt["images"].keys() == {"system"}


def test_a_secret_in_a_wheel(refused, builder, store, tmp_path):
    token = uuid.uuid4().hex
    command = f'echo "$TOKEN" > solo/config.txt; {BUILD_WHEEL} # {uuid.uuid4()}'
    one_step_project(tmp_path, secrets=["TOKEN"], build=command)
    message = refused(tmp_path, builder, *WHEELS, "--secret", "TOKEN", env={"TOKEN": token})
    assert re.search(r"solo/config.txt of solo-\S+ holds the secret TOKEN", message)
    assert token not in message
    assert not is_stored(tmp_path, store(builder))


def test_a_setting_in_a_layer_though_a_later_one_deletes_it(refused, tmp_path):
    below = {"setup": "echo SCCACHE_BUCKET=ours > /etc/profile.d/cache.sh"}
    variants = {"cpu": {"toolchain": {"extends": "debian-cpu", "runtime": below}}}
    amend(
        one_step_project(tmp_path),
        variants=variants,
        runtime={"setup": "rm /etc/profile.d/cache.sh"},
    )
    message = refused(tmp_path, "bake")
    assert "/etc/profile.d/cache.sh of the system image holds a setting of sccache" in message
    amend(one_step_project(tmp_path), runtime={"env": {"SCCACHE_REGION": "here"}})
    assert "configuration holds the setting SCCACHE_REGION" in refused(tmp_path, "bake")


def test_a_mirrors_password_in_a_layer(refused, tmp_path):
    password = uuid.uuid4().hex
    amend(one_step_project(tmp_path), runtime={"setup": f"env > /opt/saved # {uuid.uuid4()}"})
    # This build calls no HTTP server but those on the loopback.
    proxy = {"http_proxy": f"http://me:{password}@127.0.0.1:9", "no_proxy": "127.0.0.1,localhost"}
    message = refused(tmp_path, "bake", "--target", "system", env=proxy)
    assert "/opt/saved of the system image holds the password in " in message
    assert password not in message


@pytest.mark.parametrize(
    ("key", "budget", "biggest"),
    [
        ("wheel_size", "2MB", r"3.0 MB  solo/noise.bin"),
        ("layer_size", "5MB", r"MB  /usr/"),
        pytest.param("image_size", "20MB", r"MB  /usr/bin/python3", marks=pytest.mark.slow),
    ],
)
def test_a_budget_names_the_biggest_paths(refused, registry, tmp_path, key, budget, biggest):
    one_step_project(
        tmp_path, build=f"head -c 3000000 /dev/urandom > solo/noise.bin; {BUILD_WHEEL}"
    )
    name = uuid.uuid4().hex
    amend(tmp_path, checks={key: budget})
    message = refused(tmp_path, "bake", "--push", f"{registry}/{name}")
    assert f"over the {budget[:-2]}.0 MB of checks.{key}" in message
    assert re.search(biggest, message), message
    tags = httpx.get(f"http://{registry}/v2/{name}/tags/list", trust_env=False)
    assert not tags.json().get("tags")


def requiring(folder, requirement):
    one_step_project(folder)
    with (folder / "solo/pyproject.toml").open("a") as file:
        file.write(f'dependencies = ["{requirement}"]\n')
        file.write("[tool.hatch.metadata]\nallow-direct-references = true\n")
    return folder


def test_an_unmet_requirement_must_be_declared(build, refused, builder, tmp_path):
    message = refused(requiring(tmp_path, "pip<1"), builder)
    assert re.search(r"solo 1.0\+cpu.k\w+ requires pip<1, but pip is \d", message)
    built = build(amend(tmp_path, checks={"conflicts": {"Solo": "pip"}}), builder)
    assert built.receipt["images"]["runtime"]["checked"]


def test_a_base_wheel_that_does_not_import(build, refused, plain_bake, tmp_path):
    def project(**keys):
        return write(one_step_project(tmp_path, **keys), {"solo/solo/__init__.py": "import absent"})

    cause = "ModuleNotFoundError: No module named 'absent'"
    assert f"warning: runtime: solo does not import: {cause}" in build(project(), "bake").log
    assert "does not import" not in build(project(imports=[]), "bake").log
    assert f"as solo does not import:\n    {cause}\n" in refused(project(imports="solo"), "bake")
    with pytest.raises(AssertionError, match=cause):
        plain_bake(tmp_path)


def test_a_public_copy_beside_the_built_wheel(refused, tmp_path):
    write(one_step_project(tmp_path), python_project("six", folder="solo"))
    amend(tmp_path, runtime={"python_packages": ["six==1.16.0"]})
    assert re.search(
        r"the image has six .*1\.16\.0.*but the build made 1.0\+", refused(tmp_path, "bake")
    )


def test_a_release_refuses_a_direct_url(build, refused, tmp_path):
    build(requiring(tmp_path, "x @ git+https://example.invalid/x"), "bake", *WHEELS)
    commit(tmp_path, {})
    message = refused(tmp_path, "bake", *WHEELS, "--release")
    assert "a release cannot require a direct URL: x @ git+https://example.invalid/x" in message


def test_a_release_has_its_tags_version_and_pip_takes_no_other_base_wheel(build, builder, tmp_path):
    project = demo_project(tmp_path / "project")
    kiln("lock", cwd=project)
    build(project, builder, *WHEELS)
    head = commit(project, {})
    git(project, "tag", "v2.5.0")
    built = build(project, builder, *WHEELS, "--release")
    assert [s["name"] for s in built.receipt["steps"] if not s["cached"]] == ["engine"]
    assert built.step("engine")["reasons"] == ["version none -> 2.5.0"]
    assert built.wheel("engine").name.startswith("motor-2.5.0+cpu-")
    assert [built.receipt[key] for key in ("commit", "dirty", "release")] == [head, False, True]

    for version in ("1.0", "1.0+cpu", "2.0"):
        make_wheel(tmp_path / f"public/gamma-{version}-py3-none-any.whl", {})

    def install():
        options = ["--dry-run", "--no-index", "--only-binary=:all:", "--python-version=3.13"]
        options += [f"--target={tmp_path}/site", f"--find-links={tmp_path}/public"]
        options += [f"--find-links={built.out}/wheels", "motor"]
        command = [sys.executable, "-m", "pip", "install", *options]
        return subprocess.run(command, capture_output=True, text=True)

    done = install()
    assert re.search(r"Would install .*gamma-1.0\+cpu.k", done.stdout), done.stderr
    built.wheel("gamma").unlink()
    assert "No matching distribution found for gamma==1.0+cpu.k" in install().stderr
