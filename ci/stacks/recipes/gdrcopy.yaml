# The library alone. Its kernel module belongs on the host.
source: {git: "https://github.com/NVIDIA/gdrcopy.git", ref: v2.5.1}
prefix: /usr/local/gdrcopy
backends: [cuda]
optional: true
build: make prefix="$KILN_OUT/usr/local/gdrcopy" lib lib_install
