"""A build's report as one HTML page, which loads nothing and runs no script."""

from collections.abc import Iterable, Iterator, Sequence
from html import escape
from pathlib import Path

from kiln.report.story import Story
from kiln.report.units import duration, size

_STYLE = Path(__file__).with_name("page.css")
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def render(story: Story) -> str:
    facts = [f"{story.status} in {duration(story.seconds)}"]
    if story.receipt:
        facts.append(f"on {story.receipt.builder.capitalize()}")
    if commit := story.plan.revision.commit:
        facts.append(f"at {commit[:12]}{' with changes' if story.plan.revision.changes else ''}")
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            f"<title>{story.status}: {escape(story.title)}</title>",
            f"<style>{_STYLE.read_text(encoding='utf-8')}</style>",
            f"<h1>{escape(story.title)}</h1>",
            f'<p class="{story.status}">Build {escape(" ".join(facts))}</p>',
            f'<pre class="error">{escape(story.error)}</pre>' if story.error else "",
            *_timeline(story),
            '<div class="pair">',
            *_section("sccache", ("Step", "Language", "Hits", "Rate"), _sccache(story)),
            *_section("GPU code objects", ("Wheel of", *story.gpu_targets), _gpus(story)),
            "</div>",
            *_layers(story),
            *_commands(story),
            "</html>\n",
        ]
    )


def _timeline(story: Story) -> Iterator[str]:
    critical, whole = story.critical_path, max(story.seconds, 0.001)
    rows = []
    for span in story.spans:
        kind = "failed" if span.state == "failed" else "critical" if span.name in critical else ""
        bar = _bar(span.seconds / whole, (span.start or 0) / whole, kind) if span.end else ""
        took = duration(span.seconds) if span.end else ""
        rows.append((*map(escape, (span.name, story.state(span), took, story.why(span))), bar))
    head = ("Step", "State", "Time", "Why it ran", f"0 to {duration(story.seconds)}")
    yield from _section("Timeline", head, rows, "timeline")
    if critical:
        yield f'<p><i class="key"></i> Critical path: {escape(" → ".join(critical))}</p>'


def _sccache(story: Story) -> Iterator[Sequence[str]]:
    for span in story.spans:
        name = span.name if span.reasons else f"{span.name} (stored)"
        for language, hits, requests in story.sccache(span.name):
            rate = hits / max(requests, 1)
            yield escape(name), escape(language), f"{hits}/{requests} ({rate:.0%})", _bar(rate)


def _gpus(story: Story) -> Iterator[Sequence[str]]:
    for step, counts in story.receipt.gpu_code.items() if story.receipt else ():
        if counts:
            yield escape(step), *(str(counts.get(target, "none")) for target in story.gpu_targets)


def _layers(story: Story) -> Iterator[str]:
    if story.receipt and (image := story.receipt.images.get(story.plan.target)):
        sizes = [layer.size for layer in image.layers]
        rows = [
            (escape(layer.content), size(layer.size), _bar(layer.size / max(sizes)))
            for layer in image.layers
        ]
        title = f"Layers of the {story.plan.target} image, {size(sum(sizes))}"
        yield from _section(title, ("Layer", "Compressed", ""), rows, "layers")


def _commands(story: Story) -> Iterator[str]:
    lines = ["# In the output folder", story.install] if story.install else []
    if commands := "\n".join([*lines, *story.pulls]):
        yield f"<h2>Use it</h2><pre>{escape(commands)}</pre>"


def _section(
    title: str, head: Sequence[str], rows: Iterable[Sequence[str]], kind: str = ""
) -> Iterator[str]:
    """The rows are HTML already."""
    if body := [f"<tr>{''.join(f'<td>{cell}' for cell in row)}" for row in rows]:
        yield f'<section><h2>{escape(title)}</h2><table class="{kind}">'
        yield f"<tr>{''.join(f'<th>{escape(cell)}' for cell in head)}"
        yield from body
        yield "</table></section>"


def _bar(length: float, start: float = 0, kind: str = "") -> str:
    style = f"margin-left:{start:.2%};width:{length:.2%}"
    return f'<div class="track"><div class="bar {kind}" style="{style}"></div></div>'
