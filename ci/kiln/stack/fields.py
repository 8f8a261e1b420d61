"""The types of a stack's values, and the base classes of its sections.

A validator's message has two lines: the cause, and the next step.
"""

import posixpath
import re
from collections.abc import Callable
from typing import Annotated, Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version
from pathspec import GitIgnoreSpec
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    model_validator,
)

from kiln.binaries import archs
from kiln.errors import choices
from kiln.masking import find_logins
from kiln.oci.reference import Reference
from kiln.stack import variables
from kiln.wheels import tags

PLATFORMS = tags.PLATFORMS
PIP_OPTIONS = (
    "--index-url",
    "--extra-index-url",
    "--no-index",
    "--find-links",
    "--editable",
    "--no-binary",
    "--pre",
    "--all-releases",
    "--only-final",
    "--hash",
)
# The signals that Docker knows on Linux, whichever system kiln runs on.
_SIGNALS = (
    "ABRT|ALRM|BUS|CHLD|CLD|CONT|FPE|HUP|ILL|INT|IO|IOT|KILL|PIPE|POLL|PROF|PWR|QUIT|SEGV|STKFLT"
    "|STOP|SYS|TERM|TRAP|TSTP|TTIN|TTOU|URG|USR1|USR2|VTALRM|WINCH|XCPU|XFSZ"
    r"|RTMIN(?:\+(?:[1-9]|1[0-5]))?|RTMAX(?:-(?:[1-9]|1[0-4]))?"
)
GIT_REF = r"\w[\w./+@-]*"
NAME = r"(?=.{1,64}$)[a-z0-9]+(?:[-_.][a-z0-9]+)*"


def _matching(pattern: str, what: str, next_step: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{text!r} is not {what}\n{next_step}")
        return text

    return AfterValidator(check)


def _one_or_many(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _words(value: Any) -> Any:
    return archs.split(value) if isinstance(value, str) else value


def _sorted(values: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(sorted(set(values)))


def _ref_pattern(text: str) -> str:
    try:
        groups = re.compile(text).groups
    except re.error as error:
        raise ValueError(f"{text!r} is no regular expression: {error}\nCorrect it.") from None
    if groups != 1:
        raise ValueError(f"{text!r} has {groups} groups\nPut one pair of ( ) around the ref.")
    return text


def _version(text: str) -> str:
    try:
        return str(Version(text))
    except InvalidVersion:
        raise ValueError(f"{text!r} is not a version\nWrite one such as 2.13.0.") from None


def _requirement(text: str) -> str:
    try:
        requirement = Requirement(text)
    except InvalidRequirement as error:
        raise ValueError(
            f"{text!r} is not a Python requirement\nWrite it as NAME or NAME==VERSION."
        ) from error
    if requirement.url:
        raise ValueError(
            f'"{requirement.name}" is asked for by URL\nMake it a component with a git source.'
        )
    requirement.name = canonicalize_name(requirement.name)
    return str(requirement)


def _release(text: str) -> str:
    requirement = Requirement(_requirement(text))
    pins = list(requirement.specifier)
    exact = len(pins) == 1 and pins[0].operator == "==" and "*" not in pins[0].version
    if not exact or requirement.extras or requirement.marker:
        raise ValueError(f'"{text}" does not name one release\nWrite it as NAME==VERSION.')
    return str(requirement)


def _git_url(text: str) -> str:
    if any(":" in login.userinfo for login in find_logins(text, literal=True)):
        raise ValueError(
            "the git URL holds a password, which would be copied to the lock and the receipt\n"
            "Remove it, and give it to git through a credential helper."
        )
    return text


def _archive_url(text: str) -> str:
    # The text is not quoted back, as it may hold a password.
    if any(login.userinfo for login in find_logins(text, literal=True)):
        raise ValueError(
            "the address holds a login, which would be copied to the lock and the receipt\n"
            "Remove it, and put it in ~/.netrc."
        )
    if not re.fullmatch(r"https?://[^\s/]+/\S+|file:///\S+|(?![\w+.-]+:)[^\0\r\n]+", text):
        raise ValueError(
            "this is not the address of an archive\n"
            "Write an http, https or file address, or a path from the stack file."
        )
    return text


def index_url(text: str) -> str:
    # The text is not quoted back, as it may hold a password.
    if find_logins(text, literal=True) or not re.fullmatch(r"https?://[^\s/@]+(?:/\S*)?", text):
        raise ValueError(
            "this is not an http or https address without a login\n"
            "Write it as for pip's --index-url. One with a login belongs in $KILN_INDEX_NAME."
        )
    return text


def _inside(text: str) -> str:
    if not re.fullmatch(r"[^\0\r\n/-][^\0\r\n]*", text) or ".." in text.split("/"):
        raise ValueError(f"{text!r} is not a path inside the source\nWrite it as python/kernels.")
    return posixpath.normpath(text)


def _positive(size: ByteSize) -> ByteSize:
    if size < 1024 * 1024:
        raise ValueError(f"{int(size)} bytes is too little memory\nAdd a unit, as in 2GiB.")
    return size


def _budget(size: ByteSize) -> ByteSize:
    if size < 1000:
        raise ValueError(f"{int(size)} bytes is too small a budget\nAdd a unit, as in 500MB.")
    return size


def _seconds(value: object) -> int:
    found = re.fullmatch(r"([1-9][0-9]{0,5}) ?([smh])", str(value))
    if found is None:
        raise ValueError(f"{value!r} is not a length of time\nWrite it as 90s, 30m or 2h.")
    return int(found[1]) * {"s": 1, "m": 60, "h": 3600}[found[2]]


def _fraction(value: object) -> float:
    found = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?%", str(value))
    if found is None:
        raise ValueError(f"{value!r} is not a percentage\nWrite it as 5%.")
    return float(found[1]) / 100


def _port(text: str) -> str:
    found = re.fullmatch(r"([1-9][0-9]{0,4})(?:/(tcp|udp))?", text.lower())
    if found is None or int(found[1]) > 65535:
        raise ValueError(
            f"{text!r} is not a port\n"
            "Write it as 8000 or 8000/udp. The host's side belongs in `docker run --publish`."
        )
    return f"{found[1]}/{found[2] or 'tcp'}"


def _signal(text: str) -> str:
    if not re.fullmatch(rf"(?i)[1-9]|[1-5][0-9]|6[0-4]|(?:SIG)?(?:{_SIGNALS})", text):
        raise ValueError(f"{text!r} is not a signal\nWrite it as SIGINT, or as its number.")
    return text


def _pattern(text: str) -> str:
    try:
        GitIgnoreSpec.from_lines([text])
    except (ValueError, re.error):
        raise ValueError(f"{text!r} is not a pattern\nWrite it as in a .gitignore file.") from None
    return text


def _repository(text: str) -> str:
    reference = Reference.parse(text)
    if reference.tag or reference.digest:
        raise ValueError(f'"{text}" is more than a repository\nLeave out the tag or the digest.')
    return reference.name


def _template(needed: str | None, *others: str) -> AfterValidator:
    """Validates a part of a tag. It holds the placeholder `needed` once, and may hold `others`."""
    piece = "|".join([r"[A-Za-z0-9_.-]", *(re.escape(f"{{{name}}}") for name in others)])
    advice = "Use letters, digits and _ . -" + "".join(f" {{{name}}}" for name in others)
    if needed is None:
        return _matching(f"(?:{piece})+", "a tag", advice)
    pattern = rf"(?:{piece})*\{{{needed}\}}(?:{piece})*"
    return _matching(pattern, "a template of a tag", f"{advice} and {{{needed}}}, that one once.")


def _parsed(parse: Callable[[str], object]) -> AfterValidator:
    return AfterValidator(lambda text: str(parse(text)))


Name = Annotated[
    str,
    _matching(
        NAME,
        "a name",
        "Use up to 64 lower-case letters and digits, with a single - _ or . between them.",
    ),
]
Text = Annotated[str, _matching(r"[^\0]*", "text", "Remove the NUL character.")]
VersionMark = Annotated[
    str, _matching(r"\w*|[\w.-]+==[0-9][\w.+!]*", "a part of a pin", "Leave this key to kiln.")
]
Line = Annotated[str, _matching(r"[^\0\r\n]*", "a single line", "Remove the line break.")]
EnvValue = Annotated[Line, AfterValidator(variables.check)]
Variable = Annotated[
    str,
    _matching(r"[A-Za-z_][A-Za-z0-9_]*", "a variable's name", "Use letters, digits and _."),
]
Module = Annotated[
    str,
    _matching(
        r"[A-Za-z_]\w*(?:\.[A-Za-z_]\w*)*", "a module's name", "Write it as `import` takes it."
    ),
]
SystemPackage = Annotated[
    str,
    _matching(
        r"[a-z0-9][a-z0-9+.-]*[a-z0-9+](?:=[A-Za-z0-9.+~:-]+)?",
        "a system package",
        "Write it as apt does: NAME or NAME=VERSION.",
    ),
]
Platform = Annotated[
    str, _matching("|".join(PLATFORMS), "a platform", f"Choose from: {', '.join(PLATFORMS)}.")
]
PythonVersion = Annotated[
    str, _matching(r"3\.[1-9][0-9]", "a supported Python", "Write 3.10 or later, as MAJOR.MINOR.")
]
CondaSpec = Annotated[
    str,
    _matching(
        r"[a-z0-9_][a-z0-9_.-]*(?:(?:[=<>!~]=|[=<>])(?:[0-9][\w.*+]*|\{python\}))?",
        "a conda package",
        "Write it as NAME, NAME=VERSION or NAME>=VERSION.",
    ),
]
GitUrl = Annotated[
    str,
    _matching(r"(?!-|\w+::)[^\s\0]+", "a git URL", "Write it as for git clone."),
    AfterValidator(_git_url),
]
ArchiveUrl = Annotated[str, AfterValidator(_archive_url)]
GitRef = Annotated[str, _matching(GIT_REF, "a git ref", "Name a branch, a tag or a commit.")]
RefPattern = Annotated[str, AfterValidator(_ref_pattern)]
PythonRelease = Annotated[str, AfterValidator(_version)]
Release = Annotated[str, AfterValidator(_release)]
ImageName = Annotated[str, _parsed(Reference.parse)]
Memory = Annotated[ByteSize, AfterValidator(_positive)]
Budget = Annotated[ByteSize, AfterValidator(_budget)]
Glibc = Annotated[
    str,
    _matching(r"2\.(?:1[7-9]|[2-9][0-9])", "a glibc version", "Write 2.17 or later, as in 2.35."),
]
LocalVersion = Annotated[
    str, _matching(r"[a-z0-9]+(?:\.[a-z0-9]+)*", "a local version", "Write it as in cu130.")
]
Distribution = Annotated[
    str,
    _matching(r"[A-Za-z0-9][A-Za-z0-9._-]*", "a package's name", "Write it without a version."),
    AfterValidator(canonicalize_name),
]
InnerPath = Annotated[str, AfterValidator(_inside)]
Prefix = Annotated[
    str, _matching(r"(?:/\w[\w.+-]*){2,}", "an install prefix", "Write it as /opt/NAME.")
]
ImagePath = Annotated[
    str,
    _matching(r"(?!//|.*/\.\.(?:/|$))/[^\0\r\n]*", "a path in the image", "Write it as /app."),
]
Signal = Annotated[str, AfterValidator(_signal)]
Volumes = Annotated[
    tuple[Annotated[ImagePath, _matching(r".*[^/].*", "a volume", "Name a folder below /.")], ...],
    BeforeValidator(_one_or_many),
    AfterValidator(_sorted),
]
User = Annotated[
    str, _matching(r"\w[\w.-]*(?::\w[\w.-]*)?", "a user", "Write it as 1000, 1000:0 or NAME.")
]
IndexUrl = Annotated[str, AfterValidator(index_url)]
Repository = Annotated[str, AfterValidator(_repository)]
Commit = Annotated[
    str, _matching("[0-9a-f]{7,64}", "a commit", "Write its id, or the start of it.")
]
Alias = Annotated[str, _template(None)]
CommitName = Annotated[str, _template("commit")]
VersionName = Annotated[str, _template("version")]
TagTemplate = Annotated[str, _template("name", "variant", "-variant", "variant-", "arch")]
Seconds = Annotated[int, BeforeValidator(_seconds)]
Fraction = Annotated[float, BeforeValidator(_fraction)]
Branch = Annotated[str, _matching(r"\w[\w./-]*", "a branch", "Use letters, digits and _ . / -")]
Label = Annotated[str, _matching(r"\w[\w.:/=-]*", "a label", "Use letters, digits and _ . : / = -")]
AwsRole = Annotated[
    str,
    _matching(
        r"arn:aws[a-z-]*:iam::[0-9]{12}:role/[\w+=,.@/-]+",
        "a role's ARN",
        "Write it as arn:aws:iam::123456789012:role/NAME.",
    ),
]
Cron = Annotated[
    str, _matching(r"[\w*/,-]+(?: [\w*/,-]+){4}", "a schedule", 'Write it as "17 3 * * *".')
]

PipOption = Annotated[
    str,
    _matching(
        "|".join(PIP_OPTIONS), "an option to ignore", f"Choose from: {', '.join(PIP_OPTIONS)}."
    ),
]

PipOptions = Annotated[tuple[PipOption, ...], BeforeValidator(_words)]
Labels = Annotated[tuple[Label, ...], BeforeValidator(_words)]
Patterns = Annotated[
    tuple[Annotated[Line, AfterValidator(_pattern)], ...], BeforeValidator(_one_or_many)
]
Repositories = Annotated[tuple[Repository, ...], BeforeValidator(_words)]
Commits = Annotated[tuple[Commit, ...], BeforeValidator(_words)]
TagTemplates = Annotated[tuple[TagTemplate, ...], BeforeValidator(_one_or_many)]
Names = Annotated[tuple[Name, ...], BeforeValidator(_words)]
Variables = Annotated[tuple[Variable, ...], BeforeValidator(_words), AfterValidator(_sorted)]
Modules = Annotated[tuple[Module, ...], BeforeValidator(_words)]
Distributions = Annotated[
    tuple[Distribution, ...], BeforeValidator(_words), AfterValidator(_sorted)
]
Platforms = Annotated[tuple[Platform, ...], BeforeValidator(_words)]
PythonVersions = Annotated[
    tuple[PythonVersion, ...],
    BeforeValidator(_words),
    AfterValidator(lambda versions: tuple(dict.fromkeys(versions))),
]
CondaSpecs = Annotated[tuple[CondaSpec, ...], BeforeValidator(_words), AfterValidator(_sorted)]
Backends = Annotated[tuple[archs.Backend, ...], BeforeValidator(_words)]
Ports = Annotated[
    tuple[Annotated[str, AfterValidator(_port)], ...],
    BeforeValidator(_words),
    AfterValidator(_sorted),
]
Words = Annotated[tuple[Line, ...], BeforeValidator(_words)]
Lines = Annotated[tuple[Line, ...], BeforeValidator(_one_or_many)]
InnerPaths = Annotated[tuple[InnerPath, ...], BeforeValidator(_one_or_many)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(_one_or_many)]
SystemPackages = Annotated[
    tuple[SystemPackage, ...], BeforeValidator(_words), AfterValidator(_sorted)
]
Requirements = Annotated[
    tuple[Annotated[str, AfterValidator(_requirement)], ...],
    BeforeValidator(_one_or_many),
    AfterValidator(_sorted),
]
GpuArchsOrAny = Annotated[
    tuple[str, ...],
    BeforeValidator(_one_or_many),
    AfterValidator(lambda texts: texts if texts == ("*",) else archs.normalise(texts)),
]
GpuArchs = Annotated[
    tuple[str, ...], BeforeValidator(_one_or_many), AfterValidator(archs.normalise)
]


class UnknownKeyError(ValueError):
    def __init__(self, key: str, valid: list[str]) -> None:
        super().__init__(f'unknown key "{key}"\n{choices(key, valid)}')
        self.key = key


class Model(BaseModel):
    # Both would slow every command: a validator for each section, and reading the descriptions
    # from the source, which kiln.stack.schema does.
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for key in data:
            if key not in cls.model_fields:
                raise UnknownKeyError(key, list(cls.model_fields))
        # A key with nothing after it is a key left out.
        return {key: value for key, value in data.items() if value is not None}


class Additions(Model):
    args: Variables = ()
    """The stack's `args` that all its commands and builds get, even without naming them."""
    early_files: dict[ImagePath, Line] = Field(default_factory=dict)
    """Maps a path in the image to a file or folder that is copied there before anything runs."""
    before_packages: Texts = ()
    """**Shell commands** that run before packages are installed, perhaps to add an apt source."""
    packages: SystemPackages = ()
    """System packages to install with apt."""
    conda_environments: dict[Name, CondaSpecs] = Field(default_factory=dict)
    """Maps a folder of /opt/conda to conda-forge packages. Their programs are put on `PATH`."""
    python_packages: Requirements = ()
    """Python requirements to install. The lock pins them and their dependencies by hash."""
    setup: Texts = ()
    """**Shell commands** that run after the packages are installed."""
