"""Leaves a build's reports beside its logs and where they were asked for, and posts the summary."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from kiln.build.receipt import Receipt
from kiln.errors import first_leaf
from kiln.hosts import annotations
from kiln.plan.steps import Plan
from kiln.report import markdown
from kiln.report.files import PAGE, write_reports
from kiln.report.progress import Progress
from kiln.report.story import Story


@dataclass
class Reporter:
    plan: Plan
    progress: Progress
    logs: Path
    folder: Path | None
    annotate: bool
    story: Story | None = None

    def passed(self, receipt: Receipt) -> dict[str, Path]:
        """The files, for the output folder."""
        spans, seconds = self.progress.spans(), self.progress.seconds
        self.story = Story(self.plan, "passed", spans, seconds, receipt)
        return write_reports(self.story, self.logs)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Nothing is posted before the block's end, which may yet fail."""
        try:
            yield
        except BaseException as raised:
            error, spans = first_leaf(raised), self.progress.spans()
            seconds = self.progress.seconds
            self.story = (
                Story(self.plan, "failed", spans, seconds, error=str(error))
                if isinstance(error, Exception)
                else Story(self.plan, "interrupted", spans, seconds)
            )
            with suppress(OSError):
                write_reports(self.story, self.logs)
                self._hand_over(self.story)
                self.progress.say(f"The report is {(self.folder or self.logs) / PAGE}")
            raise
        if self.story:
            self._hand_over(self.story)

    def _hand_over(self, story: Story) -> None:
        if self.annotate:
            style: annotations.Style = "success" if story.status == "passed" else "error"
            annotations.post(markdown.render(story), style, story.title, self.progress.warn)
        if self.folder:
            write_reports(story, self.folder)
