"""A manifest says what one run of the preprocessor read, so that the next run can be skipped.

It holds the hash of each file that was read, and every name that was searched for. It applies only
while each of those names leads to the same files in every folder of the search. So a new header
that hides an old one is noticed, and so is one that `__has_include` did not find before.
"""

import codecs
import hashlib
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypedDict

import digests
import launcher

# Names of headers, as a tree of their parts.
_Names = dict[str, "_Names"]

# With these, the preprocessor prints each #include that it meets, and the folders that it searches.
FLAGS = ("-dI", "-v")
_INCLUDE = re.compile(rb'\n#(?:include|include_next|import) ?(<[^>\n]*>|"[^"\n]*")')
_SOURCE_MARKER = re.compile(rb'\A# \d+ "((?:[^"\\\n]|\\.)*)"')
_LINE_MARKER = re.compile(rb'\n# \d+ "((?:[^"\\\n]|\\.)*)" 1')
_GCC_PCH = re.compile(rb'#pragma GCC pch_preprocess "(.*)"')
_SEARCH_LIST = re.compile(r'(?s)#include "\.\.\." search starts here:(.*)\nEnd of search list\.')
# With these, a name is looked up in another way, or a file is read without a trace in the output.
_OTHER_SEARCH = re.compile(
    r"--?(imacros|remap|i?vfsoverlay|iframework|fembed-dir|embed-dir|fpreprocessed).*|-F.+|.*cpp-output"
)
_UNTRACED = (b"__TIMESTAMP__", b"__has_embed", b"GCC dependency")
_CLOCK = (b"__DATE__", b"__TIME__")
_EMBED = re.compile(rb"#[ \t]*embed\b")
_SPLICE = re.compile(rb"\\[ \t\r]*\n")
_COMMENT = re.compile(rb"/\*.*?\*/|(?<!\w)//.*")
_DEFINE = re.compile(rb"\s*#\s*define\s+(\w+)(\([^)]*\))?(.*)")
_PREDEFINED = re.compile(rb"linux|unix|i386|_\w+")
# The clock that dates files. It lags the exact one by up to a tick.
_CLOCK_REALTIME_COARSE = 5


class Manifest(TypedDict):
    # The hash of the preprocessor's output, and the files that it names.
    output: str
    read: list[str]
    # Folders, and the names that are searched for in them. None if those cannot be known.
    searches: list[tuple[list[str], _Names]] | None
    # The identity of each file that was read, or that a search leads to.
    files: dict[str, str]
    # The dependency files that the preprocessor wrote, with their text.
    written: dict[str, str]


def now() -> int:
    return time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)


def record(job: Sequence[str], output: bytes, log: bytes, started: int) -> Manifest:
    """The manifest of a job that ran at `started` with `FLAGS`, and printed `output` and `log`."""
    markers = [*_SOURCE_MARKER.findall(output[:4096]), *_LINE_MARKER.findall(output)]
    markers = [*dict.fromkeys([*markers, *_GCC_PCH.findall(output)])]
    read = [os.fsdecode(codecs.escape_decode(name)[0]) for name in markers]
    sources = [path for path in read if digests.status(path)]
    searches = _searches(job, sources, output, os.fsdecode(log))
    files = _identities([*sources, *_found(searches or [])])
    # A file that changed meanwhile may not be what the preprocessor saw.
    if any(digests.state(digests.status(path))[-1] >= started for path in files):
        searches = None
    return Manifest(
        output=hashlib.sha256(output).hexdigest(),
        read=read,
        searches=searches,
        files=files,
        written={},
    )


def difference(manifest: Manifest) -> str:
    """The first way in which today's files are not the manifest's, in words, or else nothing."""
    before = manifest["files"]
    found = _identities([*before, *_found(manifest["searches"] or [])])
    if found == before:
        return ""
    changed = [path for path in before | found if found.get(path) != before.get(path)]
    path, others = changed[0], len({*map(os.path.realpath, changed)}) - 1
    event = "is new" if path not in before else "changed" if path in found else "is gone"
    return f"{launcher.source_name(path)} {event}" + (f", and {others} more" if others else "")


def _identities(paths: Iterable[str]) -> dict[str, str]:
    """Each file's digest, and which files of the same content `#pragma once` takes for the same.

    clang goes by the inode, and GCC by the time.
    """
    found: dict[str, str] = {}
    twins: dict[str, list[os.stat_result]] = {}
    for path in dict.fromkeys(paths):
        if status := digests.status(path):
            found[path] = digest = digests.digest(path, status)
            for twin in twins.setdefault(digest, []):
                is_same_time = int(twin.st_mtime) == int(status.st_mtime)
                found[path] += "=" if os.path.samestat(twin, status) else "-+"[is_same_time]
            twins[digest].append(status)
    return found


def _found(searches: Iterable[tuple[list[str], _Names]]) -> Iterator[str]:
    """Every path that one of the names leads to, from one of its folders."""
    left = [(folder, names) for folders, names in searches for folder in folders]
    while left:
        folder, names = left.pop()
        entries = digests.listing(folder)
        for name, below in names.items():
            if name in entries or name in ("", ".", ".."):
                # An absolute name starts with an empty part.
                path = f"{folder}/{name}" if name else "/"
                yield path
                if below:
                    left.append((path, below))
            # GCC prefers a precompiled header, or any file in a folder of that name.
            if f"{name}.gch" in entries:
                yield (path := f"{folder}/{name}.gch")
                yield from (f"{path}/{each}" for each in sorted(digests.listing(path)))


def _searches(
    job: Sequence[str], sources: Sequence[str], output: bytes, log: str
) -> list[tuple[list[str], _Names]] | None:
    """The searches for names in quotes and for all names, or None if one may be missing."""
    listed = _SEARCH_LIST.search(log)
    if not (listed and _SOURCE_MARKER.match(output)) or _GCC_PCH.search(output):
        return None
    if any(map(_OTHER_SEARCH.fullmatch, job)) or "(headermap)" in log:
        return None
    macros = [
        f"#define {(word[2:] or following).replace('=', ' ', 1)}"
        for word, following in zip(job, [*job[1:], ""], strict=True)
        if word.startswith("-D")
    ]
    texts = [os.fsencode("\n".join(macros)), *(Path(path).read_bytes() for path in sources)]
    texts = [_SPLICE.sub(b"", text) for text in texts]
    untraced = _UNTRACED if "SOURCE_DATE_EPOCH" in os.environ else _UNTRACED + _CLOCK
    for text in texts:
        if any(word in text for word in untraced) or (b"embed" in text and _EMBED.search(text)):
            return None
    if (probed := _probed(texts)) is None:
        return None
    forced = [*launcher.values(job, "-include"), *launcher.values(job, "--include")]
    names = [*map(os.fsdecode, {*_INCLUDE.findall(output), *probed})]
    names += [f'"{name}"' for name in (*forced, "stdc-predef.h")]
    folders = re.findall(r"(?m)^ (.*)", listed[1]) + re.findall(
        r'ignoring \w+ directory "(.*)"', log
    )
    includers = {".", *(os.path.dirname(path) or "." for path in sources)}
    return [
        (sorted(includers), _tree(name for name in names if name[0] == '"')),
        (folders, _tree(names)),
    ]


def _tree(names: Iterable[str]) -> _Names:
    top: _Names = {}
    for name in sorted(names):
        level = top
        for part in re.sub("/+", "/", name[1:-1]).split("/"):
            level = level.setdefault(part, {})
    return top


def _probed(texts: Sequence[bytes]) -> set[bytes] | None:
    """The names that `__has_include` is asked for, or None if a macro may compute one.

    The output does not show them, so they are read from the sources. A macro that only passes its
    argument on, as many libraries have one, counts as `__has_include` too.
    """
    names, expanded = set[bytes](), set[bytes]()
    probes = [b"__has_include", b"__has_include_next", b"__has_include__", b"__has_include_next__"]
    builtin = {*probes}
    for probe in probes:
        for line in _lines_with(probe, texts):
            define = _DEFINE.fullmatch(line)
            body, parameters = (define[3], define[2] or b"") if define else (line, b"")
            if define and _bare(body) == _bare(probe + parameters):
                probes += [define[1]] if define[1] not in probes else []
                continue
            body = re.sub(rb"(defined|ifn?def|undef)\b[\s(]*\w+", b"", body)
            pattern = rb'\b%s\b\s*(\(\s*(?:(<[^>]*>|"[^"]*")\s*\))?)?' % probe
            for call, name in re.findall(pattern, body):
                if name:
                    names.add(name)
                    # Inside a macro, the words of a name in angle brackets are expanded.
                    if name[:1] == b"<" and (define or probe not in builtin):
                        expanded.update(words := re.findall(rb"\w+", name))
                        if {*words} & {*re.findall(rb"\w+", parameters)}:
                            return None
                elif call or define or re.match(rb"\s*#\s*(el)?if\b", line):
                    return None
    if any(map(_PREDEFINED.fullmatch, expanded)):
        return None
    macro = re.compile(rb"define[ \t]+(%s)(?![\w(])" % b"|".join(expanded))
    return None if expanded and any(map(macro.search, texts)) else names


def _bare(call: bytes) -> bytes:
    """A macro's call without spaces and parentheses, and with its variable arguments as dots."""
    return re.sub(rb"[\s()]+", b" ", call.replace(b"__VA_ARGS__", b"...")).strip()


def _lines_with(word: bytes, texts: Iterable[bytes]) -> Iterator[bytes]:
    """The lines that hold this word, without their comments."""
    for text in texts:
        at = text.find(word)
        while at >= 0:
            end = text.find(b"\n", at) % (len(text) + 1)
            yield _COMMENT.sub(b" ", text[text.rfind(b"\n", 0, at) + 1 : end]).rstrip()
            at = text.find(word, end)


def cause(known: Sequence[Manifest], files: Mapping[str, str]) -> str:
    """Why a compile missed the cache, as far as the earlier manifests of its job tell."""
    if not known:
        return "no earlier compile with these flags"
    return "" if any(each["files"] == files for each in known) else difference(known[0])
