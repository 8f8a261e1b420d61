# The same stack without kiln, for both baselines. Its two images are installed by kiln's own
# script, so that every contender installs the same packages from the same mirrors.
FROM parent AS toolchain
RUN --mount=from=toolchain-recipe,target=/kiln \
    --mount=type=secret,id=kiln-settings --mount=type=secret,id=kiln-ca \
    sh /kiln/enter.sh sh /kiln/install.sh
ENV PATH=/opt/venv/bin:$PATH
COPY --chmod=755 cached sdist /usr/local/bin/

FROM system-parent AS system
RUN --mount=from=system-recipe,target=/kiln \
    --mount=type=secret,id=kiln-settings --mount=type=secret,id=kiln-ca \
    sh /kiln/enter.sh sh /kiln/install.sh
ENV PATH=/opt/venv/bin:$PATH

FROM toolchain AS build-brotli
RUN --mount=from=brotli,target=/in --mount=type=secret,id=sccache --mount=type=cache,id=baseline,target=/cache \
    cached sdist

FROM toolchain AS build-hiredis
RUN --mount=from=hiredis,target=/in --mount=type=secret,id=sccache --mount=type=cache,id=baseline,target=/cache \
    cached sdist

FROM toolchain AS build-msgspec
RUN --mount=from=msgspec,target=/in --mount=type=secret,id=sccache --mount=type=cache,id=baseline,target=/cache \
    cached sdist

FROM toolchain AS build-regex
RUN --mount=from=regex,target=/in --mount=type=secret,id=sccache --mount=type=cache,id=baseline,target=/cache \
    cached sdist

FROM scratch AS base-wheels
COPY --link --from=build-brotli /wheels /wheels
COPY --link --from=build-hiredis /wheels /wheels
COPY --link --from=build-msgspec /wheels /wheels
COPY --link --from=build-regex /wheels /wheels

FROM toolchain AS install-base
RUN --mount=from=base-wheels,source=/wheels,target=/in \
    pip install --no-index --no-deps --no-compile --root /layer /in/*.whl

FROM system AS base
COPY --link --from=install-base /layer /

FROM toolchain AS kernels
RUN --mount=source=csrc,target=/build,rw --mount=type=secret,id=sccache --mount=type=cache,id=baseline,target=/cache \
    cached make -C /build -j"$(nproc)" install PREFIX=/kernels

FROM toolchain AS engine
ARG VERSION
ENV SETUPTOOLS_SCM_PRETEND_VERSION=$VERSION
RUN --mount=source=engine,target=/build,rw \
    --mount=from=kernels,source=/kernels,target=/kernels \
    --mount=from=build-msgspec,source=/wheels,target=/needs \
    pip install --no-index --no-deps --no-compile /needs/msgspec-*.whl && \
    cp -R /kernels/. /build && \
    python -m build --wheel --no-isolation --outdir /wheels /build && \
    pip install --no-index --no-deps --no-compile --root /layer /wheels/*.whl

FROM scratch AS wheels
COPY --link --from=base-wheels /wheels /
COPY --link --from=engine /wheels /

FROM base AS runtime
COPY --link --from=engine /layer /
