"""Which wheels one Python on one platform would take, whatever this machine is."""

from dataclasses import dataclass
from functools import cached_property

from packaging import tags
from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

NEWEST_GLIBC = 40
_MINORS = range(8, 21)


@dataclass(frozen=True)
class Target:
    minor: int
    # As uname names it.
    machine: str

    @classmethod
    def of(cls, python: str, machine: str) -> "Target":
        """`python` is a version such as 3.12."""
        return cls(int(python.partition(".")[2]), machine)

    @classmethod
    def all_on(cls, machine: str, first: int) -> list["Target"]:
        """Every Python 3, starting from the one nearest to 3.`first`."""
        return [cls(minor, machine) for minor in sorted(_MINORS, key=lambda n: abs(n - first))]

    @property
    def python(self) -> str:
        return f"3.{self.minor}"

    @property
    def platforms(self) -> list[str]:
        kinds = [f"manylinux_2_{glibc}" for glibc in range(NEWEST_GLIBC, 4, -1)]
        kinds += ["manylinux2014", "manylinux2010", "manylinux1", "linux"]
        return [f"{kind}_{self.machine}" for kind in kinds]

    def takes(self, filename: str, requires_python: str | None) -> bool:
        """A source release needs only its Python."""
        try:
            if not SpecifierSet(requires_python or "").contains(f"{self.python}.99"):
                return False
            return not filename.endswith(".whl") or bool(
                parse_wheel_filename(filename)[3] & self._tags
            )
        except (InvalidSpecifier, InvalidWheelFilename):
            return False

    def needs(self, requirement: Requirement) -> bool:
        """Whether it applies here, without extras."""
        here = {"python_version": self.python, "python_full_version": f"{self.python}.0"}
        here |= {"platform_machine": self.machine, "platform_system": "Linux"}
        here |= {"sys_platform": "linux", "os_name": "posix", "extra": ""}
        return requirement.marker is None or requirement.marker.evaluate(here)

    @cached_property
    def _tags(self) -> frozenset[tags.Tag]:
        python, abi = (3, self.minor), f"cp3{self.minor}"
        native = tags.cpython_tags(python, [abi], self.platforms)
        return frozenset((*native, *tags.compatible_tags(python, abi, self.platforms)))

    def __str__(self) -> str:
        return f"Python {self.python} on {self.machine}"
