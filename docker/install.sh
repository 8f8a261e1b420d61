#!/bin/sh
# Adds one layer to a toolchain or system image, as the files beside it describe:
# before-*.sh, packages, conda.json, python, requirements.txt and setup-*.sh.
set -eu
job=${0%/*}

has_mirror() {
    [ -n "${KILN_DEBIAN_MIRROR:-}" ] && grep -qsxE 'ID="?debian"?' /etc/os-release
}

# Gives apt the sources that the image has at this moment, with the mirrors in place of Debian's.
# Its lists and downloads stay outside the image, and so do the mirrors' names.
use_sources() {
    export APT_CONFIG="$work/apt.conf"
    rm -rf "$work/sources"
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
    has_mirror || return 0
    echo 'Dir::Etc::SourceList "/dev/null";' >>"$APT_CONFIG"
    release=$(. /etc/os-release && echo "$VERSION_CODENAME")
    # A command may have added contrib or non-free.
    parts=$(sed -n '/^Components:/{s///p;q}' "$work/sources/debian.sources" 2>/dev/null) || true
    rm -f "$work/sources/debian.sources"
    entry="deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]"
    echo "$entry $KILN_DEBIAN_MIRROR $release ${parts:-main}" >"$work/sources/mirror.list"
    if [ -n "${KILN_DEBIAN_SECURITY_MIRROR:-}" ]; then
        echo "$entry $KILN_DEBIAN_SECURITY_MIRROR $release-security ${parts:-main}" \
            >>"$work/sources/mirror.list"
    fi
}

# install.sh apt WORK PROGRAM ARGUMENT... is what the programs of wrap_apt run.
if [ "${1:-}" = apt ]; then
    work=$2
    shift 2
    # A command that has its own configuration of apt keeps it.
    [ -n "${APT_CONFIG:-}" ] || use_sources
    exec "$@"
fi
work=$(mktemp -d)

# If a mirror has a login, this script runs itself again, with its output masked. sed ends at a
# last line, as a process that `setup` leaves behind may keep the pipe open.
if [ -f /run/secrets/kiln-mask ] && [ "${1:-}" != masked ]; then
    {
        sh "$0" masked 2>&1 && code=0 || code=$?
        mkdir -p "$work" && echo "$code" >"$work/code"
        printf '\nkiln-end\n'
    } | LC_ALL=C sed -u -e '/^kiln-end$/Q' -f /run/secrets/kiln-mask
    code=$(cat "$work/code")
    rm -rf "$work"
    exit "$code"
fi

# Puts programs on PATH that run apt on the mirror. An earlier command may have emptied /tmp.
wrap_apt() {
    mkdir -p "$work/bin"
    for name in apt apt-cache apt-get; do
        real=$(command -v $name) || continue
        printf '#!/bin/sh\nexec sh %s apt %s %s "$@"\n' "$0" "$work" "$real" >"$work/bin/$name"
        chmod 755 "$work/bin/$name"
    done
    PATH=/opt/venv/bin:$work/bin:${PATH#/opt/venv/bin:}
}

run_scripts() {
    for script in "$job/$1"-*.sh; do
        [ -f "$script" ] || continue
        (
            if has_mirror; then wrap_apt; fi
            sh -e "$script"
        )
    done
}

run_scripts before
if [ -s $job/packages ]; then
    (
        export DEBIAN_FRONTEND=noninteractive
        use_sources
        apt-get update --error-on=any
        xargs -a $job/packages apt-get install --yes --no-install-recommends \
            --allow-change-held-packages
    )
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
