"""Reads the JUnit files that tests leave, and joins them."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

Result = Literal["passed", "failed", "skipped"]
_NOT_XML = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


@dataclass(frozen=True)
class Case:
    element: Element = field(repr=False)

    @classmethod
    def of_command(cls, seconds: float, problem: str = "", output: str = "") -> "Case":
        """Stands for a command that left no results, or whose end they do not explain."""
        element = Element("testcase", name="command", time=f"{seconds:.3f}")
        if problem:
            error = ElementTree.SubElement(element, "error", message=problem)
            error.text = _NOT_XML.sub("", output)
        return cls(element)

    @property
    def name(self) -> str:
        return "::".join(filter(None, map(self.element.get, ("classname", "name"))))

    @property
    def result(self) -> Result:
        marks = {child.tag for child in self.element}
        if marks & {"failure", "error"}:
            return "failed"
        return "skipped" if "skipped" in marks else "passed"


def read(folder: Path) -> Iterator[Case]:
    """Other XML, such as a coverage report, is passed over. A damaged file may hide a failure."""
    for file in sorted(filter(Path.is_file, folder.rglob("*.xml"))):
        text = _NOT_XML.sub("", file.read_text(encoding="utf-8-sig", errors="replace"))
        try:
            root = ElementTree.fromstring(text)
        except ElementTree.ParseError as error:
            if "<testsuite" in text:
                yield Case.of_command(0, f"{file.name} cannot be read: {error}")
            continue
        if root.tag in ("testsuites", "testsuite"):
            yield from map(Case, root.iter("testcase"))


def render(suites: Mapping[str, tuple[Iterable[Case], float]]) -> str:
    """From each suite's cases and seconds."""
    root = Element("testsuites")
    for name, (cases, seconds) in suites.items():
        suite = ElementTree.SubElement(root, "testsuite", name=name, time=f"{seconds:.3f}")
        suite.extend(case.element for case in cases)
        suite.set("tests", str(len(suite)))
        for count, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
            suite.set(count, str(len(suite.findall(f"testcase[{tag}]"))))
    text = ElementTree.tostring(root, encoding="unicode")
    return f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n'
