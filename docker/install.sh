#!/bin/sh
# Adds one layer to a toolchain or system image, as the files beside it describe:
# before-*.sh, packages, conda.json, python, requirements.txt and setup-*.sh.
set -eu
job=${0%/*}
work=$(mktemp -d)

# If a mirror has a login, this script runs itself again, with its output masked. sed ends at a
# last line, as a process that `setup` leaves behind may keep the pipe open.
if [ -f /run/secrets/kiln-mask ] && [ "${1:-}" != masked ]; then
    {
        sh "$0" masked 2>&1 && code=0 || code=$?
        echo "$code" >"$work/code"
        printf '\nkiln-end\n'
    } | LC_ALL=C sed -u -e '/^kiln-end$/Q' -f /run/secrets/kiln-mask
    code=$(cat "$work/code")
    rm -rf "$work"
    exit "$code"
fi

use_mirrors() {
    . /etc/os-release
    [ "$ID" = debian ] && [ -n "${KILN_DEBIAN_MIRROR:-}" ] || return 0
    signed="[signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]"
    echo "deb $signed $KILN_DEBIAN_MIRROR $VERSION_CODENAME main" >"$work/sources/mirror.list"
    if [ -n "${KILN_DEBIAN_SECURITY_MIRROR:-}" ]; then
        echo "deb $signed $KILN_DEBIAN_SECURITY_MIRROR $VERSION_CODENAME-security main" \
            >>"$work/sources/mirror.list"
    fi
    rm -f "$work/sources/debian.sources"
    echo "Dir::Etc::SourceList \"/dev/null\";" >>"$APT_CONFIG"
}

run_scripts() {
    for script in "$job/$1"-*.sh; do
        if [ -f "$script" ]; then sh -e "$script"; fi
    done
}

run_scripts before
if [ -s $job/packages ]; then
    # apt's sources, lists and downloads stay outside the image, and so do the mirrors' names.
    export APT_CONFIG="$work/apt.conf" DEBIAN_FRONTEND=noninteractive
    mkdir -p "$work/sources" "$work/lists/partial" "$work/archives/partial"
    cp -R /etc/apt/sources.list.d/. "$work/sources"
    cat >"$APT_CONFIG" <<EOF
Dir::Etc::SourceParts "$work/sources";
Dir::State::Lists "$work/lists";
Dir::Cache "$work";
Dir::Log "$work";
APT::Sandbox::User "root";
Acquire::Retries "3";
Acquire::Languages "none";
EOF
    if [ -f /run/secrets/kiln-ca ]; then
        echo 'Acquire::https::CAInfo "/run/secrets/kiln-ca";' >>"$APT_CONFIG"
    fi
    (use_mirrors)
    apt-get update --error-on=any
    xargs -a $job/packages apt-get install --yes --no-install-recommends \
        --allow-change-held-packages
    unset APT_CONFIG
fi

if [ -f $job/conda.json ]; then
    /usr/bin/python3 -m venv "$work/conda"
    "$work/conda/bin/pip" install --quiet --no-compile --require-hashes --requirement $job/conda.txt
    "$work/conda/bin/python" -B $job/conda_forge.py install $job/conda.json
fi

version=$(cat $job/python)
if [ -z "$version" ]; then
    run_scripts setup
    rm -rf "$work"
    exit
fi
if [ ! -x /opt/venv/bin/python ]; then
    if ! command -v "python$version" >/dev/null; then
        echo "error: the image has no python$version: add it to packages, or correct python" >&2
        exit 1
    fi
    # Through its link, conda's Python would take the standard library of the image's own.
    real=$(readlink -f "$(command -v "python$version")")
    case $real in /opt/conda/*) python=$real ;; *) python=python$version ;; esac
    "$python" -m venv --system-site-packages /opt/venv
fi
if [ ! -d "/opt/venv/lib/python$version" ]; then
    echo "error: the image has $(python --version), but the toolchain says $version" >&2
    exit 1
fi
site=/opt/venv/lib/python$version/site-packages
if ! cmp -s $job/_kiln_any_user.py "$site/_kiln_any_user.py"; then
    cp $job/_kiln_any_user.py "$site"
    python -m compileall -q --invalidation-mode checked-hash "$site/_kiln_any_user.py"
    echo "import _kiln_any_user" >"$site/_kiln_any_user.pth"
fi
if [ -s $job/requirements.txt ]; then
    python -m pip install --no-deps --require-hashes --requirement $job/requirements.txt
fi

run_scripts setup
rm -rf "$work"
