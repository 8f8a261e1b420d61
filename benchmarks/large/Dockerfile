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

FROM toolchain AS build-heavy
RUN --mount=source=heavy,target=/build mkdir /wheels && cd /build && python make.py /wheels

FROM scratch AS base-wheels
COPY --link --from=build-heavy /wheels /wheels

FROM toolchain AS install-base
RUN --mount=from=base-wheels,source=/wheels,target=/in \
    pip install --no-index --no-deps --no-compile --root /layer /in/*.whl

FROM system AS base
COPY --link --from=install-base /layer /

FROM toolchain AS engine
ARG VERSION
ENV SETUPTOOLS_SCM_PRETEND_VERSION=$VERSION
RUN --mount=source=engine,target=/build,rw \
    python -m build --wheel --no-isolation --outdir /wheels /build && \
    pip install --no-index --no-deps --no-compile --root /layer /wheels/*.whl

FROM scratch AS wheels
COPY --link --from=engine /wheels /

FROM base AS runtime
COPY --link --from=engine /layer /
