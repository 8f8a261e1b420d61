"""Leaves a build's reports beside its logs, whether it passes or not."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kiln.errors import first_leaf
from kiln.plan.steps import Plan
from kiln.receipt import Receipt
from kiln.report.build_report import BuildReport, write_reports
from kiln.report.progress import Progress


class Reporter:
    def __init__(self, plan: Plan, progress: Progress, logs: Path) -> None:
        self.plan = plan
        self.progress = progress
        self.logs = logs
        self.report: BuildReport | None = None

    def passed(self, receipt: Receipt, *, has_all_wheels: bool = True) -> dict[str, Path]:
        """Returns the reports' files, for the output folder."""
        spans, seconds = self.progress.spans(), self.progress.seconds
        self.report = BuildReport(self.plan, "passed", spans, seconds, receipt, "", has_all_wheels)
        return write_reports(self.report, self.logs)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Nothing is announced before the block ends, as it may still fail."""
        try:
            yield
        except BaseException as raised:
            error, spans = first_leaf(raised), self.progress.spans()
            seconds = self.progress.seconds
            self.report = (
                BuildReport(self.plan, "failed", spans, seconds, error=str(error))
                if isinstance(error, Exception)
                else BuildReport(self.plan, "interrupted", spans, seconds)
            )
            with suppress(OSError):
                write_reports(self.report, self.logs)
                self._announce(self.report)
            raise
        if self.report:
            self._announce(self.report)

    def _announce(self, report: BuildReport) -> None:
        """A front end that can show the final report elsewhere does so here."""
