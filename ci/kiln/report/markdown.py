"""A build's summary, for a CI host's page."""

from kiln.report import markup
from kiln.report.build_report import BuildReport
from kiln.report.units import duration, size

# Starts the last part, whose command only works beside the wheels.
INSTALL = "In the build's output folder:"


def has_failed(summary: str) -> bool:
    return not summary.startswith("### Build passed")


def render(report: BuildReport) -> str:
    steps = [
        (
            span.name,
            report.state(span),
            duration(span.seconds) if span.end is not None else "",
            report.why(span),
            ", ".join(f"{name} {hits}/{of}" for name, hits, of in report.sccache(span.name)),
        )
        for span in report.spans
    ]
    blocks = [
        f"### Build {report.status}: {markup.text(report.title)}",
        markup.code(report.error) if report.error else None,
        markup.table(("Step", "State", "Time", "Why it ran", "sccache hits"), steps),
    ]
    if (receipt := report.receipt) and receipt.wheels:
        wheels = [
            (wheel.filename, size(wheel.size), " ".join(receipt.gpu_code.get(wheel.step, ())))
            for wheel in receipt.wheels
        ]
        blocks.append(markup.table(("Wheel", "Size", "GPU code"), wheels))
    if report.pulls:
        blocks.append(markup.code("\n".join(report.pulls), "sh"))
    if report.install:
        blocks += [INSTALL, markup.code(report.install, "sh")]
    return markup.document(*blocks)
