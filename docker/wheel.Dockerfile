# For plain Bake: adds a step's wheel to an image, as a layer of its own.
FROM system AS install
RUN --network=none --mount=from=step,target=/in \
    /opt/venv/bin/python -m pip install --no-index --no-deps --no-cache-dir --no-compile \
        --ignore-installed --root /layer /in/wheels/*.whl

FROM parent
COPY --link --from=install /layer /
