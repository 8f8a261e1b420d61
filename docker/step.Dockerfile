# One build step. The main context holds step.py and step.json, and the result is one folder.
FROM toolchain AS build
# These are in no key, so the build must not see them.
ARG CACHE
ARG SETTINGS=kiln-offline
RUN --mount=target=/kiln \
    --mount=from=source,target=/in/source \
    --mount=from=needs,target=/in/needs \
    --mount=type=cache,id=${CACHE},target=/cache \
    --mount=type=secret,id=${SETTINGS},target=/run/secrets/kiln-settings \
    --mount=type=secret,id=kiln-ca \
    --mount=type=secret,id=kiln-secrets \
    --mount=type=secret,id=kiln-grant \
    --mount=type=ssh,id=kiln-signer,target=/run/secrets/kiln-signer \
    ["env", "-u", "CACHE", "-u", "SETTINGS", "sh", "/kiln/enter.sh", "python", "-B", "/kiln/step.py"]

# A step that fails yields nothing, and BuildKit clips what it printed. Its whole log is in its cache.
FROM toolchain AS recover
ARG CACHE
ARG LOG
RUN --mount=type=cache,id=${CACHE},target=/cache cp "/cache/logs/$LOG" /build.log

FROM scratch AS log
COPY --from=recover /build.log /

FROM scratch AS output
COPY --from=build /out /
