# Lays a large wheel over a step's image. It is installed once, however many steps need it.
FROM toolchain AS install
RUN --network=none --mount=target=/kiln --mount=from=need,target=/in \
    ["sh", "/kiln/enter.sh", "python", "-B", "/kiln/environment.py"]

FROM parent
COPY --link --from=install /layer /
