"""What the keys of `runtime` add to a plan: an account, a way to start, and files."""

import shlex

from kiln.plan.steps import Copy, Launch, Layer
from kiln.sources.paths import scan_path
from kiln.stack.document import shown
from kiln.stack.loaded import LoadedStack
from kiln.stack.model import StackRuntime

# Adds what is missing of $user, $group and $workdir. A slim image may have no useradd.
_ACCOUNT = """
free() { n=1000; while getent "$1" $n >/dev/null; do n=$((n + 1)); done; echo $n; }
number() { case $2 in *[!0-9]*) free "$1" ;; *) echo "$2" ;; esac; }
name() { case $2 in *[!0-9]*) echo "$2" ;; *) echo "$1$2" ;; esac; }
if [ -n "$group" ] && ! getent group "$group" >/dev/null; then
    echo "$(name group "$group"):x:$(number group "$group"):" >>/etc/group
fi
gid=$(getent group "${group:-0}" | cut -d: -f3)
if ! getent passwd "$user" >/dev/null; then
    login=$(name user "$user") uid=$(number passwd "$user")
    echo "$login:x:$uid:$gid::/home/$login:/bin/sh" >>/etc/passwd
    install -d -m 770 -o "$uid" -g "$gid" "/home/$login"
fi
uid=$(getent passwd "$user" | cut -d: -f3)
[ -d "$workdir" ] || install -d -m 775 -o "$uid" -g "$gid" "$workdir"
"""


def account(runtime: StackRuntime, python: str) -> tuple[Layer, ...]:
    """The system image's last layer, so that it sees a user whom `setup` has created."""
    if not (runtime.user or runtime.workdir):
        return ()
    user, _, group = (runtime.user or "0").partition(":")
    values = {"user": user, "group": group, "workdir": runtime.workdir or "/"}
    script = " ".join(f"{name}={shlex.quote(value)}" for name, value in values.items()) + _ACCOUNT
    return (Layer(python, (), "", (script,)),)


def launch(runtime: StackRuntime) -> Launch:
    return Launch(runtime.cmd, runtime.user, runtime.workdir, runtime.ports, runtime.healthcheck)


def copies(loaded: LoadedStack) -> tuple[Copy, ...]:
    """In the order of their targets, so that a file wins over the folder that it lies in."""
    found = []
    for target in sorted(loaded.stack.runtime.files):
        node = loaded.root.find("runtime", "files", target)
        if not (path := loaded.path_of(node)).exists():
            raise node.error(
                f"runtime.files names {shown(path)}, which does not exist",
                "Write each entry as PATH_IN_IMAGE: PATH, with the second from the stack file.",
            )
        if not (files := scan_path(path, loaded.project, ())).files:
            raise node.error(
                f"runtime.files names {shown(path)}, which has no files but those that git ignores",
                "Commit them, or name each file in an entry of its own.",
            )
        found.append(Copy(target, files, not path.is_dir()))
    return tuple(found)
