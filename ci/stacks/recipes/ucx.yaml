source: {git: "https://github.com/openucx/ucx.git", ref: 96e58a16039f6d7d213bc967b8069238742c5194}
prefix: /usr/local/ucx
backends: [rocm]
packages: [autoconf, automake, libibverbs-dev, librdmacm-dev, libtool]
# --enable-optimizations is left out, as it compiles for the builder's own CPU.
build: |
  ./autogen.sh
  ./configure --prefix=/usr/local/ucx --with-rocm="$ROCM_PATH" --with-verbs --with-dm --enable-mt \
    --enable-devel-headers --disable-static --disable-doxygen-doc
  make -j "$KILN_JOBS"
  make install DESTDIR="$KILN_OUT"
memory_per_job: 1GiB
runtime:
  packages: [ibverbs-providers, libibverbs1, librdmacm1]
