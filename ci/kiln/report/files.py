"""The two reports that a build leaves."""

from pathlib import Path

from kiln.files import write_text
from kiln.report import markdown, page
from kiln.report.story import Story

SUMMARY, PAGE = "summary.md", "report.html"


def write_reports(story: Story, folder: Path) -> dict[str, Path]:
    write_text(folder / SUMMARY, markdown.render(story))
    write_text(folder / PAGE, page.render(story))
    return {name: folder / name for name in (SUMMARY, PAGE)}
