"""What the reports of a build say, whether it passed or not."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from kiln.plan.steps import Plan
from kiln.receipt import Receipt, StepReceipt
from kiln.report.progress import Span


@dataclass(frozen=True)
class BuildReport:
    plan: Plan
    status: Literal["passed", "failed", "interrupted"]
    spans: Sequence[Span]
    seconds: float
    receipt: Receipt | None = None
    error: str = ""
    # Whether the output folder has every wheel of the receipt.
    has_all_wheels: bool = True

    @property
    def title(self) -> str:
        target = "" if self.plan.target == "runtime" else f", up to {self.plan.target}"
        return f"{self.plan}{target}"

    def step(self, name: str) -> StepReceipt | None:
        steps = self.receipt.steps if self.receipt else ()
        return next((step for step in steps if step.name == name), None)

    def state(self, span: Span) -> str:
        if span.state == "done" and span.name in self.plan.steps:
            step = self.step(span.name)
            return "assembled" if step and step.cached else "built"
        return "not started" if span.state == "waiting" else span.state

    def why(self, span: Span) -> str:
        return ", ".join(span.reasons)

    def sccache(self, name: str) -> list[tuple[str, int, int]]:
        """Language, hits and requests. Of a stored step, those of the build that made it."""
        step = self.step(name)
        counts = step.sccache.items() if step else ()
        return [(language, n["hits"], n["hits"] + n["misses"]) for language, n in counts]

    @property
    def critical_path(self) -> list[str]:
        """From the step that ended last, back through whichever need ended last."""
        ran = {span.name: span for span in self.spans if span.end is not None}
        order, path = list(ran), list[str]()
        candidates = order
        while candidates:
            path.append(last := max(candidates, key=lambda name: ran[name].end or 0))
            # The check and the push follow all that is listed before them.
            step = self.plan.steps.get(last)
            candidates = [n for n in step.needs if n in ran] if step else order[: order.index(last)]
        return path[::-1]

    @property
    def gpu_targets(self) -> list[str]:
        code = self.receipt.gpu_code.values() if self.receipt else ()
        return sorted({target for counts in code for target in counts}, key=lambda t: (len(t), t))

    @property
    def install(self) -> str | None:
        """Run in the output folder."""
        wheels = [f"wheels/{each.filename}" for each in self.receipt.wheels] if self.receipt else []
        return shlex.join(["pip", "install", *wheels]) if wheels and self.has_all_wheels else None

    @property
    def pulls(self) -> list[str]:
        images = self.receipt.images.values() if self.receipt else ()
        places = [place for image in images for place in (image.pushed, image.staged) if place]
        return [f"docker pull --platform {self.plan.platform} {place}" for place in places]
