"""A build's summary, for a CI host's page."""

from kiln.report import markup
from kiln.report.story import Story
from kiln.report.units import duration, size

# Starts the last part, whose command only works beside the wheels.
INSTALL = "In the build's output folder:"


def has_failed(summary: str) -> bool:
    return not summary.startswith("### Build passed")


def render(story: Story) -> str:
    steps = [
        (
            span.name,
            story.state(span),
            duration(span.seconds) if span.end is not None else "",
            story.why(span),
            ", ".join(f"{name} {hits}/{of}" for name, hits, of in story.sccache(span.name)),
        )
        for span in story.spans
    ]
    blocks = [
        f"### Build {story.status}: {markup.text(story.title)}",
        markup.code(story.error) if story.error else None,
        markup.table(("Step", "State", "Time", "Why it ran", "sccache hits"), steps),
    ]
    if (receipt := story.receipt) and receipt.wheels:
        wheels = [
            (wheel.filename, size(wheel.size), " ".join(receipt.gpu_code.get(wheel.step, ())))
            for wheel in receipt.wheels
        ]
        blocks.append(markup.table(("Wheel", "Size", "GPU code"), wheels))
    if story.pulls:
        blocks.append(markup.code("\n".join(story.pulls), "sh"))
    if story.install:
        blocks += [INSTALL, markup.code(story.install, "sh")]
    return markup.document(*blocks)
