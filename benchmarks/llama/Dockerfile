# The same stack without kiln, for the baseline. Its toolchain is kiln's own layer.
FROM parent AS toolchain
USER root
RUN --mount=from=toolchain-recipe,target=/kiln \
    --mount=type=secret,id=kiln-settings --mount=type=secret,id=kiln-ca \
    ["sh", "/kiln/enter.sh", "sh", "/kiln/install.sh"]
ENV PATH=/opt/venv/bin:$PATH
COPY --chmod=755 cached /usr/local/bin/

# sccache hashes paths, so the build folder is fixed. The date keeps ggml from using -march=native.
FROM toolchain AS engine
ARG CMAKE_ARGS
RUN --mount=source=engine,target=/build,rw --mount=type=secret,id=sccache --mount=type=cache,id=baseline,target=/cache \
    SOURCE_DATE_EPOCH=315532800 cached sh -c 'CC=${CC#sccache } CXX=${CXX#sccache } \
    CMAKE_ARGS="$CMAKE_ARGS -DCMAKE_C_COMPILER_LAUNCHER=sccache -DCMAKE_CXX_COMPILER_LAUNCHER=sccache" \
    CMAKE_BUILD_PARALLEL_LEVEL=$(nproc) \
    python -m build --wheel --no-isolation -Cbuild-dir=/tmp/build --outdir /wheels /build'

FROM scratch AS wheels
COPY --link --from=engine /wheels /
