"""NVIDIA's toolchains on an image that holds a library, with a repository made like NVIDIA's."""

import json

import production
from support import write

# A library and its headers in two versions. The image holds the older library.
IMAGE = """
mkdir /opt/repository && cd /opt/repository
for version in 12.9.1.4-1 12.9.2.10-1; do
  for name in libcublas-12-9 libcublas-dev-12-9; do
    mkdir -p tree/DEBIAN
    printf '%s\\n' "Package: $name" "Version: $version" "Architecture: all" "Maintainer: none" \\
      "Description: none" > tree/DEBIAN/control
    [ $name = libcublas-12-9 ] ||
      echo "Depends: libcublas-12-9 (>= $version)" >> tree/DEBIAN/control
    file=${name}_$version.deb
    dpkg-deb --build tree $file
    cat tree/DEBIAN/control >> Packages
    printf '%s\\n' "Filename: ./$file" "Size: $(stat -c %s $file)" \\
      "SHA256: $(sha256sum $file | cut -c -64)" "" >> Packages
  done
done
echo "deb [trusted=yes] file:/opt/repository ./" > /etc/apt/sources.list.d/nvidia.list
dpkg --install libcublas-12-9_12.9.1.4-1.deb
apt-mark hold libcublas-12-9
"""


def project(folder, before_packages):
    stack = {
        "name": "held",
        "variants": {"cpu": {"toolchain": {"extends": "debian-cpu", "runtime": {"setup": IMAGE}}}},
        "runtime": {"before_packages": before_packages, "packages": ["libcublas-dev-12-9"]},
    }
    return write(folder, {"kiln.yaml": json.dumps(stack)})


def test_the_headers_have_the_version_of_the_held_library(build, refused, run_in, tmp_path):
    assert "held broken packages" in refused(project(tmp_path, []), "bake", "--target", "system")

    chain = production.loaded("release", "cuda12.9.1-ubuntu24.04").toolchain.chain
    shipped = [command for link in chain for command in link.runtime.before_packages]
    built = build(project(tmp_path, shipped), "bake", "--target", "system")
    assert run_in(built.image, "dpkg-query", "--show", "libcublas*").split() == [
        *("libcublas-12-9", "12.9.1.4-1"),
        *("libcublas-dev-12-9", "12.9.1.4-1"),
    ]
