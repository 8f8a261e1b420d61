# The same stack without kiln, for the baseline. Its toolchain is kiln's own layer.
FROM parent AS toolchain
USER root
RUN --mount=from=toolchain-recipe,target=/kiln \
    --mount=type=secret,id=kiln-settings --mount=type=secret,id=kiln-ca \
    ["sh", "/kiln/enter.sh", "sh", "/kiln/install.sh"]
ENV PATH=/opt/venv/bin:$PATH
COPY --chmod=755 cached /usr/local/bin/

FROM toolchain AS kernels
RUN --mount=source=csrc,target=/build,rw --mount=type=secret,id=sccache --mount=type=cache,id=baseline,target=/cache \
    cached make -C /build -j"$(nproc)" install PREFIX=/kernels

FROM toolchain AS engine
ARG VERSION
ENV SETUPTOOLS_SCM_PRETEND_VERSION=$VERSION
RUN --mount=source=engine,target=/build,rw --mount=from=kernels,source=/kernels,target=/kernels \
    cp -R /kernels/. /build && python -m build --wheel --no-isolation --outdir /wheels /build

FROM scratch AS wheels
COPY --link --from=engine /wheels /
