"""Copies a build's reports to the folder that was asked for, and posts its summary in CI."""

from dataclasses import dataclass
from pathlib import Path

from kiln.execute.build import Reporter
from kiln.host import ci
from kiln.plan.steps import Plan
from kiln.report import build_report
from kiln.report.build_report import PAGE, BuildReport, write_reports
from kiln.report.progress import Progress


@dataclass
class LocalReporter(Reporter):
    plan: Plan
    progress: Progress
    logs: Path
    folder: Path | None
    annotate: bool
    report: BuildReport | None = None

    def _announce(self, report: BuildReport) -> None:
        if self.annotate:
            style: ci.AnnotationStyle = "success" if report.status == "passed" else "error"
            ci.annotate(
                build_report.render_markdown(report), style, report.title, self.progress.warn
            )
        if self.folder:
            write_reports(report, self.folder)
        if report.status != "passed":
            self.progress.say(f"The report is {(self.folder or self.logs) / PAGE}")
