"""Copies a build's reports to the folder that was asked for, and posts its summary in CI."""

from dataclasses import dataclass
from pathlib import Path

from kiln.build import reporting
from kiln.host import annotations
from kiln.plan.steps import Plan
from kiln.report import markdown
from kiln.report.build_report import BuildReport
from kiln.report.files import PAGE, write_reports
from kiln.report.progress import Progress


@dataclass
class LocalReporter(reporting.Reporter):
    plan: Plan
    progress: Progress
    logs: Path
    folder: Path | None
    annotate: bool
    report: BuildReport | None = None

    def _announce(self, report: BuildReport) -> None:
        if self.annotate:
            style: annotations.Style = "success" if report.status == "passed" else "error"
            annotations.post(markdown.render(report), style, report.title, self.progress.warn)
        if self.folder:
            write_reports(report, self.folder)
        if report.status != "passed":
            self.progress.say(f"The report is {(self.folder or self.logs) / PAGE}")
