backends: [cuda, rocm]
image_only: true
when:
  cuda:
    source: {wheel: nixl==1.4.1}
    optional: true
    imports: nixl
  rocm:
    source: {git: "https://github.com/ai-dynamo/nixl.git", ref: 231d56753047c989062a5cb2ac703a1ad761c7d2}
    provides: nixl-rocm
    needs: [torch, ucx]
    packages:
      [libaio-dev, libcpprest-dev, libgrpc++-dev, libibverbs-dev, libprotobuf-dev, librdmacm-dev,
       protobuf-compiler-grpc]
    python_packages: [auditwheel, meson, meson-python, patchelf, pyyaml, tomlkit]
    # Meson downloads its subprojects.
    network: true
    # UCX's plug-ins come from its prefix. The repair takes Prometheus's libcore and libpull from an
    # installed copy, as Meson's wheel has them under other names than a plug-in asks for.
    build: |
      options="-Ducx_path=/usr/local/ucx -Dwheel_variant=rocm -Dbuild_tests=false -Dbuild_examples=false"
      libraries="/build/nixl/lib/$(uname -m)-linux-gnu"
      export LD_LIBRARY_PATH="$libraries:$libraries/plugins:$LD_LIBRARY_PATH"
      [ -d /build/meson ] || meson setup /build/meson --prefix=/build/nixl $options
      ninja -C /build/meson -j "$KILN_JOBS" install
      python contrib/tomlutil.py --wheel-name nixl-rocm pyproject.toml
      python -m build --wheel --no-isolation --skip-dependency-check --outdir /build/plain \
        -Ccompile-args="-j$KILN_JOBS" $(printf -- '-Csetup-args=%s ' $options)
      auditwheel repair /build/plain/*.whl --wheel-dir "$KILN_OUT" --plat "manylinux_2_35_$(uname -m)" \
        --exclude 'libamdhip64*' --exclude 'libhsa-runtime64*'
      # These plug-ins load only into the program ucx_perftest, which the wheel lacks.
      cp -PRT /usr/local/ucx/lib/ucx /build/ucx
      rm -f /build/ucx/libucx_perftest_*
      python contrib/wheel_add_ucx_plugins.py --ucx-plugins-dir /build/ucx \
        --nixl-plugins-dir "$libraries/plugins" "$KILN_OUT"/*.whl
    # Its script adds second copies of NIXL's own plug-ins, which NIXL does not load.
    optional_libraries: nixl_*.libs/nixl/*
    memory_per_job: 2GiB
    runtime:
      python_packages: [numpy]
      env:
        HSA_ENABLE_IPC_MODE_LEGACY: "1"
        UCX_RMA_PPLN_ENABLE: y
        UCX_ROCM_COPY_SIGPOOL_MAX_ELEMS: inf
