#!/bin/sh
# Creates .venv. As root on Debian, it first installs Python if that is missing.
set -eu
[ ! -x .venv/bin/pip ] || exit 0

usable() {
    "$PYTHON" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
}

if ! usable && [ "$(id -u)" = 0 ] && [ -f /etc/debian_version ]; then
    echo "Installing Debian's python3-venv and ca-certificates" >&2
    apt-get update -qq
    apt-get install -qq --yes --no-install-recommends python3-venv ca-certificates
fi
if ! usable; then
    echo "error: $PYTHON is not Python 3.11 or newer with venv" >&2
    echo "  Install one (on Debian and Ubuntu: python3-venv), or run make with PYTHON=PATH." >&2
    exit 1
fi
"$PYTHON" -m venv .venv
