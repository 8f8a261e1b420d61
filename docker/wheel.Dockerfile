# For plain Bake: adds a step's wheel or install prefix to an image, as a layer of its own.
FROM system AS install
RUN --network=none --mount=from=step,target=/in \
    if [ -d /in/prefix ]; then mkdir /layer && tar -xf /in/prefix/files.tar -C /layer; else \
        /opt/venv/bin/python -m pip install --no-index --no-deps --no-cache-dir --no-compile \
            --ignore-installed --root /layer /in/wheels/*.whl && \
        { PYTHONHASHSEED=0 /opt/venv/bin/python -m compileall -qq -s /layer -p / \
            --invalidation-mode checked-hash /layer/opt/venv/lib || true; }; \
    fi

FROM parent
COPY --link --from=install /layer /
