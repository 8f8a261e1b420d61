"""Reads the Python requirements that a source declares, without running any of its code.

A file's content is returned as *entries*, which the lock records for a pinned source. An entry is a
requirement in its normal form, or one of these:

    -c REQUIREMENT             a constraint
    --hash NAME SHA256         a file that is allowed for this package
    --dependency REQUIREMENT   one of a pyproject.toml's `project.dependencies`
    OPTION VALUE FILE:LINE     any other option of pip that changes what is installed

No entry holds an address. An index's VALUE is a digest of it, and a URL is replaced by `DIRECT`.
"""

import ast
import io
import posixpath
import re
import tarfile
import tomllib
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from urllib.parse import quote, unquote

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from kiln.errors import InputError
from kiln.files import sha256_json
from kiln.masking import without_login

PYPROJECT, METADATA = "pyproject.toml", "METADATA"
# Stands for a requirement's URL, which a lock does not hold.
DIRECT = "direct:"
CONSTRAINT, HASH, DEPENDENCY, PRE = "-c", "--hash", "--dependency", "--pre"
INDEX, EXTRA_INDEX = "--index-url", "--extra-index-url"

_LARGEST = 1 << 22
_LISTS = (".toml", ".txt", ".in", ".pip", ".lock", f".dist-info/{METADATA}")
# pip reads a name that ends like this as a file.
_ARCHIVES = (".whl", ".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
# pip's reader gets each file under this address, so that it asks kiln for the content. The folder
# is deep, so that an include can lead out of a `path` source with "..".
_IN_SOURCE = "file://" + "/source" * 32 + "/"

# Returns the text of the file at a path, if there is one.
Read = Callable[[str], str | None]


@dataclass(frozen=True)
class Files:
    """The files of a folder or an archive. Calling it gives one as text."""

    content: Callable[[str], bytes | None]

    def __call__(self, name: str) -> str | None:
        return None if (content := self.content(name)) is None else _text(content)


def entries(files: Files, file: str, subject: object) -> list[str]:
    """Returns the entries of a pyproject.toml, of a wheel's METADATA or of a requirements file."""
    try:
        if posixpath.basename(file) == PYPROJECT:
            tables = tomllib.loads(files(file) or "")
            to_build = map(normal, tables.get("build-system", {}).get("requires", []))
            to_run = map(normal, tables.get("project", {}).get("dependencies", []))
            return sorted({*to_build, *(f"{DEPENDENCY} {text}" for text in to_run)})
        if file == METADATA:
            return in_metadata(files(file) or "")
        return sorted({*_requirements_file(files, file)})
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(
            f"the requirements in {file} of {subject} cannot be read: {error}",
            "Fix that file, or choose another version of the source.",
        ) from None


def packages(listed: Iterable[str]) -> list[str]:
    """Returns the entries that are plain requirements."""
    return [entry for entry in listed if not entry.startswith("-")]


def values(listed: Iterable[str], option: str) -> list[str]:
    """Returns what follows `option` in each of its entries."""
    return [entry.partition(" ")[2] for entry in listed if entry.startswith(f"{option} ")]


def in_metadata(text: str) -> list[str]:
    """Returns the requirements in a METADATA or PKG-INFO file, without those of extras."""
    found = re.findall(r"(?mi)^Requires-Dist:(.*)", text.replace("\r\n", "\n").partition("\n\n")[0])
    return sorted({normal(line) for line in found if not re.search(r"\bextra\s*==", line)})


def normal(text: str) -> str:
    """Returns a requirement in its normal form. Raises ValueError if the text is none."""
    try:
        requirement = Requirement(text.strip())
    except InvalidRequirement:
        raise ValueError(f"{re.sub('://.*', '://...', text)!r} is no requirement") from None
    requirement.name = canonicalize_name(requirement.name)
    requirement.url = requirement.url and DIRECT
    return str(requirement)


def index_digest(url: str) -> str:
    """Identifies an index's address in a lock. Its login and a trailing slash do not count."""
    return sha256_json(without_login(url, literal=True).rstrip("/"))[:12]


def project_name(read: Read, folder: str = ".") -> str | None:
    """Returns the name of a project's wheel, if its pyproject.toml or setup.py writes it out."""
    name = _project_table(read, folder).get("name") or _setup_arguments(read, folder).get("name")
    return canonicalize_name(name) if isinstance(name, str) else None


def setup_dependencies(read: Read, folder: str, *, recorded: bool) -> list[str]:
    """Returns the dependencies of a project whose pyproject.toml leaves them to its build.

    They are a literal `install_requires`, or with `recorded` those in a source release's PKG-INFO.
    """
    project = _project_table(read, folder)
    if project and "dependencies" not in project.get("dynamic", ()):
        return []
    listed = _setup_arguments(read, folder).get("install_requires")
    # The build reports a bad entry itself.
    with suppress(ValueError):
        if isinstance(listed, list | tuple):
            return sorted({normal(str(text)) for text in listed})
        if recorded:
            return in_metadata(read(posixpath.normpath(f"{folder}/PKG-INFO")) or "")
    return []


def read_setup(text: str) -> tuple[set[str], dict[str, Any]]:
    """Returns the modules that a setup.py imports, and the literal arguments of its setup().

    An argument that two calls give different values is left out.
    """
    imports: set[str] = set()
    given: dict[str, list[ast.expr]] = {}
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                imports |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imports.add(node.module or "")
            elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("setup"):
                for keyword in node.keywords:
                    given.setdefault(keyword.arg or "", []).append(keyword.value)
    arguments = {}
    for name, nodes in given.items():
        if len({*map(ast.dump, nodes)}) == 1:
            with suppress(ValueError, TypeError):
                arguments[name] = ast.literal_eval(nodes[0])
    return {name.partition(".")[0].lower() for name in imports}, arguments


def in_folder(folder: Path) -> Files:
    return Files(lambda name: file.read_bytes() if (file := folder / name).is_file() else None)


def in_archive(archive: Path, name: str) -> Files:
    """Reads an archive's lists of requirements.

    Paths start in its top folder if it has just one, and in a wheel's .dist-info.
    """
    try:
        files = dict(_members(archive))
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InputError(
            f"{name} cannot be unpacked: {str(error).splitlines()[0]}", "Choose another release."
        ) from None
    if name.endswith(".whl"):
        folders = {m[1] for path in files if (m := re.match(r"([^/]*\.dist-info)/", path))}
    else:
        folders = {path.partition("/")[0] for path in files if path.strip(".")}
    top = f"{min(folders)}/" if len(folders) == 1 and any("/" in path for path in files) else ""

    def content(path: str) -> bytes | None:
        if top + path not in files:
            return None
        return files[top + path] if path.endswith(_LISTS) else file_in_archive(archive, top + path)

    return Files(content)


def file_in_archive(archive: Path, file: str) -> bytes | None:
    """Reads one file of any kind, at the archive's top or in its top folder."""

    def is_wanted(name: str) -> bool:
        return Path(file).parts in (Path(name).parts, Path(name).parts[1:])

    if not tarfile.is_tarfile(archive):
        with zipfile.ZipFile(archive) as zipped:
            contents = list(map(zipped.read, filter(is_wanted, zipped.namelist())))
    else:
        with tarfile.open(archive) as tar:
            found = (
                tar.extractfile(each) for each in tar if each.isfile() and is_wanted(each.name)
            )
            contents = [stream.read() for stream in found if stream]
    return b"".join(contents) if contents else None


def _requirements_file(files: Files, file: str) -> Iterator[str]:
    """Yields the entries of a file and of those that it includes, as pip's own reader sees them."""
    # pip is slow to import.
    from pip._internal.exceptions import PipError
    from pip._internal.req import req_file

    def get(url: str) -> SimpleNamespace:
        if not url.startswith("file:"):
            raise ValueError("it includes a file by URL, which no lock can pin")
        name = _path_in_source(url)
        if (content := files.content(name)) is None:
            raise ValueError(f"there is no {name}")
        try:
            text = req_file._decode_req_file(content, name)
        except (UnicodeDecodeError, LookupError):
            text = _text(content)
        if "\0" in text:
            raise ValueError(f"{name} has a NUL byte. UTF-16 needs a byte order mark")
        # pip would expand ${NAME}, and this machine's variables must not reach a lock.
        text = re.sub(r"\$\{(\w+)\}", r"$\1", text)
        return SimpleNamespace(url=url, text=text, status_code=200, reason="")

    session: Any = SimpleNamespace(get=get)
    reader = req_file.RequirementsFileParser(session, _parse_line)
    try:
        for line in reader.parse(_IN_SOURCE + quote(file), constraint=False):
            place = f"{_path_in_source(line.filename)}:{line.lineno}"
            try:
                yield from _entries_of_line(line, place)
            except ValueError as error:
                raise ValueError(f"{place}: {error}") from None
    except PipError as error:
        said = re.sub(r"://\S*", "://...", str(error).replace(_IN_SOURCE, ""))
        raise ValueError(said.strip().replace("\n", ": ")) from None


def _path_in_source(url: str) -> str:
    return posixpath.relpath(*(unquote(each.removeprefix("file://")) for each in (url, _IN_SOURCE)))


@lru_cache(maxsize=4096)
def _parse_line(line: str) -> tuple[str, Any]:
    """pip builds a parser for every line, and planning reads each file many times."""
    from pip._internal.req import req_file

    parser = req_file.get_line_parser(None)
    # On an unknown option, optparse prints this process's usage before it raises.
    with redirect_stderr(io.StringIO()):
        return parser(line)


def _entries_of_line(line: Any, place: str) -> Iterator[str]:
    options, text = line.opts, line.requirement
    if text is None:
        yield from (f"{option} {value} {place}" for option, value in _options(options))
        return
    is_named = re.match(r"[\w.-]+\s*(\[.*?\])?\s*@", text)
    if not is_named and (egg := re.search(r"[#&]egg=([\w.-]+)", text)):
        text, is_named = f"{egg[1]} @ {DIRECT}", egg
    if line.is_editable and not is_named:
        yield f"--editable - {place}"
        return
    start = text.partition(";")[0].strip()
    if not is_named and ("/" in start or start.startswith(".") or start.endswith(_ARCHIVES)):
        raise ValueError("a path or a URL is no package of an index. Make it a component")
    if not is_named and (variable := re.search(r"\$\w+", text)):
        raise ValueError(f"kiln does not expand {variable[0]}, as a lock must hold on any machine")
    requirement = Requirement(normal(text))
    if line.constraint:
        requirement.extras = set()
    yield f"{CONSTRAINT} {requirement}" if line.constraint else str(requirement)
    if hashes := options.hashes:
        if not all(re.fullmatch("[0-9a-fA-F]{64}", each) for each in hashes.get("sha256", [""])):
            raise ValueError("kiln takes --hash only as sha256, with 64 digits")
        yield from (f"{HASH} {requirement.name} {each.lower()}" for each in hashes["sha256"])


def _options(options: Any) -> Iterator[tuple[str, str]]:
    """Yields each option that changes which file pip takes, with its value.

    Kiln takes only wheels, by hash, so --only-binary, --prefer-binary and --require-hashes hold.
    """
    for option, urls in (INDEX, [options.index_url]), (EXTRA_INDEX, options.extra_index_urls):
        # This machine's own index stands for the public one.
        named = (
            u for u in urls if u and not re.fullmatch(r"https://pypi\.(python\.)?org/simple/?", u)
        )
        yield from ((option, index_digest(url)) for url in named)
    flags = {PRE: options.pre, "--no-index": options.no_index, "--find-links": options.find_links}
    yield from ((option, "-") for option, is_given in flags.items() if is_given)
    control = getattr(options, "release_control", None)
    by_package = {
        "--no-binary": options.format_control.no_binary,
        "--all-releases": control.all_releases if control else (),
        "--only-final": control.only_final if control else (),
    }
    for option, names in by_package.items():
        yield from ((option, "".join(name.split())) for name in names if name)


def _project_table(read: Read, folder: str) -> dict[str, Any]:
    """A file that cannot be read is reported by `entries`."""
    with suppress(ValueError, TypeError):
        text = read(posixpath.normpath(f"{folder}/{PYPROJECT}"))
        return dict(tomllib.loads(text or "").get("project", {}))
    return {}


def _setup_arguments(read: Read, folder: str) -> dict[str, Any]:
    return read_setup(read(posixpath.normpath(f"{folder}/setup.py")) or "")[1]


def _members(archive: Path) -> Iterator[tuple[str, bytes]]:
    """Yields every path, with the content of the files that may list requirements."""
    if not tarfile.is_tarfile(archive):
        with zipfile.ZipFile(archive) as zipped:
            for entry in zipped.namelist():
                with zipped.open(entry) as stream:
                    yield entry, stream.read(_LARGEST) if entry.endswith(_LISTS) else b""
        return
    with tarfile.open(archive) as tar:
        for member in tar:
            content = member.isfile() and member.name.endswith(_LISTS) and tar.extractfile(member)
            yield member.name.removeprefix("./"), content.read(_LARGEST) if content else b""


def _text(content: bytes) -> str:
    return content.decode("utf-8-sig", errors="replace")
