# For plain Bake: gives a wheel its copies, version, pins and tag, which `kiln build` does on the host.
FROM toolchain AS stamp
WORKDIR /kiln
RUN --network=none --mount=target=/kiln \
    --mount=from=built,target=/in/built \
    --mount=from=pinned,target=/in/pinned \
    /opt/venv/bin/python -B -m kiln.wheels.stamp stamp.json /in/built /in/pinned /out/wheels

FROM scratch
COPY --from=stamp /out /
