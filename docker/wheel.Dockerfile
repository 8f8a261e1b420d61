# For plain Bake: adds a step's install prefix or wheel to an image, as a layer of its own.

# /opt/rocm and /usr/local/cuda are links, which a copied layer would replace with folders.
# With --touch the files get the time of this build, like those that pip installs below.
FROM parent AS prefix
RUN --network=none --mount=from=step,target=/in \
    tar --touch --keep-directory-symlink --no-overwrite-dir -C / -xf /in/prefix/files.tar

FROM system AS install
RUN --network=none --mount=from=step,target=/in \
    /opt/venv/bin/python -m pip install --no-index --no-deps --no-cache-dir --no-compile \
        --ignore-installed --root /layer /in/wheels/*.whl && \
    { PYTHONHASHSEED=0 /opt/venv/bin/python -m compileall -qq -s /layer -p / \
        --invalidation-mode checked-hash /layer/opt/venv/lib || true; }

FROM parent AS wheel
COPY --link --from=install /layer /
