#!/bin/sh
# Runs a command with this machine's mirrors, proxies and CA bundle. They arrive as secrets, so
# they are in no cache key and no layer.
set -eu
umask 022
export PATH="/opt/venv/bin:$PATH" LC_ALL=C.UTF-8 TZ=UTC
export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_NO_CACHE_DIR=1 PIP_NO_INPUT=1 PIP_PROGRESS_BAR=off

if [ -f /run/secrets/kiln-settings ]; then
    while IFS= read -r setting; do export "${setting?}"; done </run/secrets/kiln-settings
fi
if [ -f /run/secrets/kiln-ca ]; then
    for name in SSL_CERT_FILE PIP_CERT REQUESTS_CA_BUNDLE CURL_CA_BUNDLE GIT_SSL_CAINFO \
        CARGO_HTTP_CAINFO; do
        export "$name=/run/secrets/kiln-ca"
    done
fi
exec "$@"
