"""A build's report as one HTML page, which loads nothing and runs no script."""

from collections.abc import Iterable, Iterator, Sequence
from html import escape
from pathlib import Path

from kiln.report.build_report import BuildReport
from kiln.report.units import duration, size

_STYLE = Path(__file__).with_name("page.css")
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def render(report: BuildReport) -> str:
    facts = [f"{report.status} in {duration(report.seconds)}"]
    if report.receipt:
        facts.append(f"on {report.receipt.builder.capitalize()}")
    if commit := report.plan.revision.commit:
        facts.append(f"at {commit[:12]}{' with changes' if report.plan.revision.changes else ''}")
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            f"<title>{report.status}: {escape(report.title)}</title>",
            f"<style>{_STYLE.read_text(encoding='utf-8')}</style>",
            f"<h1>{escape(report.title)}</h1>",
            f'<p class="{report.status}">Build {escape(" ".join(facts))}</p>',
            f'<pre class="error">{escape(report.error)}</pre>' if report.error else "",
            *_timeline(report),
            '<div class="pair">',
            *_section("sccache", ("Step", "Language", "Hits", "Rate"), _sccache(report)),
            *_section("GPU code objects", ("Wheel of", *report.gpu_targets), _gpus(report)),
            "</div>",
            *_layers(report),
            *_commands(report),
            "</html>\n",
        ]
    )


def _timeline(report: BuildReport) -> Iterator[str]:
    critical, whole = report.critical_path, max(report.seconds, 0.001)
    rows = []
    for span in report.spans:
        kind = "failed" if span.state == "failed" else "critical" if span.name in critical else ""
        bar = _bar(span.seconds / whole, (span.start or 0) / whole, kind) if span.end else ""
        took = duration(span.seconds) if span.end else ""
        rows.append((*map(escape, (span.name, report.state(span), took, report.why(span))), bar))
    head = ("Step", "State", "Time", "Why it ran", f"0 to {duration(report.seconds)}")
    yield from _section("Timeline", head, rows, "timeline")
    if critical:
        yield f'<p><i class="key"></i> Critical path: {escape(" → ".join(critical))}</p>'


def _sccache(report: BuildReport) -> Iterator[Sequence[str]]:
    for span in report.spans:
        name = span.name if span.reasons else f"{span.name} (stored)"
        for language, hits, requests in report.sccache(span.name):
            rate = hits / max(requests, 1)
            yield escape(name), escape(language), f"{hits}/{requests} ({rate:.0%})", _bar(rate)


def _gpus(report: BuildReport) -> Iterator[Sequence[str]]:
    for step, counts in report.receipt.gpu_code.items() if report.receipt else ():
        if counts:
            yield escape(step), *(str(counts.get(target, "none")) for target in report.gpu_targets)


def _layers(report: BuildReport) -> Iterator[str]:
    if report.receipt and (image := report.receipt.images.get(report.plan.target)):
        sizes = [layer.size for layer in image.layers]
        rows = [
            (escape(layer.content), size(layer.size), _bar(layer.size / max(sizes)))
            for layer in image.layers
        ]
        title = f"Layers of the {report.plan.target} image, {size(sum(sizes))}"
        yield from _section(title, ("Layer", "Compressed", ""), rows, "layers")


def _commands(report: BuildReport) -> Iterator[str]:
    lines = ["# In the output folder", report.install] if report.install else []
    if commands := "\n".join([*lines, *report.pulls]):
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
