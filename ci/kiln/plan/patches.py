"""Reads a part's patches, and finds the files that they change."""

import re
from collections.abc import Iterable, Iterator

from kiln.stack.document import shown
from kiln.stack.loaded import Part


def read(part: Part) -> Iterator[tuple[str, bytes]]:
    """The name and content of each. A prebuilt wheel takes none."""
    for index, name in enumerate(() if part.spec.source.wheel else part.spec.patches):
        node = part.node.find("patches", index)
        file = node.file.parent / name
        try:
            yield file.name, file.read_bytes()
        except OSError as error:
            raise node.error(
                f"the patch {shown(file)} cannot be read: {error.strerror}",
                "Correct the path. It is relative to the file that names it.",
            ) from None


def changed_by(patches: Iterable[tuple[str, bytes]]) -> list[str]:
    text = "\n".join(content.decode(errors="replace") for _, content in patches)
    return sorted(set(re.findall(r"(?m)^--- [^/\s]+/([^\t\r\n]+)", text)))
