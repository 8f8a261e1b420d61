# One layer of a toolchain or system image. The main context holds install.sh and its inputs.
FROM parent
USER root
RUN --mount=target=/kiln \
    --mount=type=secret,id=kiln-settings \
    --mount=type=secret,id=kiln-ca \
    --mount=type=secret,id=kiln-mask \
    ["sh", "/kiln/enter.sh", "sh", "/kiln/install.sh"]
