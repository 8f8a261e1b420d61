"""The two reports that a build leaves."""

from pathlib import Path

from kiln.files import write_text
from kiln.report import markdown, page
from kiln.report.build_report import BuildReport

SUMMARY, PAGE = "summary.md", "report.html"


def write_reports(report: BuildReport, folder: Path) -> dict[str, Path]:
    write_text(folder / SUMMARY, markdown.render(report))
    write_text(folder / PAGE, page.render(report))
    return {name: folder / name for name in (SUMMARY, PAGE)}
