"""The reports of a build, whether it passed or not.

They are a Markdown summary for a CI provider's page, an HTML page that loads nothing and runs no
script, the profile as JSON, and the lines that end a build on the terminal.
"""

import json
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from html import escape
from pathlib import Path
from typing import Literal

from kiln.binaries.elf import printable
from kiln.files import write_text
from kiln.plan.steps import SDIST, Plan
from kiln.receipt import RECEIPT, Receipt, StepReceipt
from kiln.report import text
from kiln.report.profile import Compiled, Profile, Row
from kiln.report.progress import Span
from kiln.report.text import duration, size
from kiln.sources.checkout import written_by_kiln
from kiln.wheels.folder import other_pythons

_STYLE = Path(__file__).with_name("page.css")
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"

REPORTS = SUMMARY, PAGE, PROFILE = "summary.md", "report.html", "profile.json"
# In the folder of `--report`: the summary's parts, from which a pipeline's job makes its own.
_PARTS = ".summary.json"

_SLOWEST = 10
# CI providers limit a summary to 1 MiB. The page has every miss.
_MISSES_IN_SUMMARY = 50
_ROW_HEAD = ("Step", "Activity", "Seconds")
_FILE_HEAD = ("Step", "File", "Time", "Cache", "Cause")


@dataclass(frozen=True)
class Summary:
    """A build's Markdown summary, in parts."""

    passed: bool
    body: str
    # The command that installs the wheels. It works only in the folder that holds them.
    install: str | None

    @classmethod
    def read(cls, folder: Path) -> "Summary | None":
        file = folder / _PARTS
        return cls(**json.loads(file.read_bytes())) if file.is_file() else None

    @staticmethod
    def remove(folder: Path) -> None:
        for name in (SUMMARY, _PARTS):
            (folder / name).unlink(missing_ok=True)

    def write(self, folder: Path) -> None:
        write_text(folder / _PARTS, json.dumps(asdict(self)))

    def markdown(self, wheels_are: str = "In the build's output folder:") -> str:
        install = [wheels_are, text.markdown_code(self.install, "sh")] if self.install else []
        return text.markdown_document(self.body.rstrip(), *install)


@dataclass(frozen=True)
class BuildReport:
    """The facts that every report of a build shows."""

    plan: Plan
    status: Literal["passed", "failed", "interrupted"]
    spans: Sequence[Span]
    profile: Profile
    receipt: Receipt | None = None
    error: str = ""
    # Whether the output folder has every wheel of the receipt.
    has_all_wheels: bool = True

    @property
    def seconds(self) -> float:
        return self.profile.seconds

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
        """Each language's hits and requests. A cached step has those of the build that made it."""
        step = self.step(name)
        counts = step.sccache.items() if step else ()
        return [(language, n["hits"], n["hits"] + n["misses"]) for language, n in counts]

    @property
    def gpu_targets(self) -> list[str]:
        code = self.receipt.gpu_code.values() if self.receipt else ()
        return sorted({target for counts in code for target in counts}, key=lambda t: (len(t), t))

    @property
    def install(self) -> str | None:
        """The command that installs the wheels, when run in the output folder."""
        wheels = [f"wheels/{each.filename}" for each in self.receipt.wheels] if self.receipt else []
        return shlex.join(["pip", "install", *wheels]) if wheels and self.has_all_wheels else None

    @property
    def pulls(self) -> list[str]:
        images = self.receipt.images.values() if self.receipt else ()
        places = [place for image in images for place in (image.pushed, image.staged) if place]
        return [f"docker pull --platform {self.plan.platform} {place}" for place in places]


def write_reports(report: BuildReport, folder: Path) -> dict[str, Path]:
    write_text(folder / SUMMARY, render_markdown(report))
    write_text(folder / PAGE, _render_html(report))
    write_text(folder / PROFILE, json.dumps(report.profile.document(), indent=1) + "\n")
    return {name: folder / name for name in REPORTS}


def short_profile(profile: Profile) -> str:
    """The lines that say on the terminal where the time went."""
    return "\n".join(f"{title:<10}{printable(line)}" for title, line in profile.lines())


def summary(receipt: Receipt, out: Path) -> str:
    """The lines that end a build: where each output is."""
    wheels = (out / "wheels" / wheel.filename for wheel in receipt.wheels)
    rows = [("wheel", str(wheel)) for wheel in wheels if wheel.exists()]
    rows += [
        ("wheel", str(w)) for each in other_pythons(out) for w in sorted(each.glob("wheels/*"))
    ]
    for folder in (out, out / SDIST):
        rows += [(SDIST, str(folder / n)) for n in written_by_kiln(folder) if n.endswith(".tar.gz")]
    if receipt.target == "kernels":
        rows.append(("kernels", str(out / "kernels")))
    if any(step.name == receipt.target and step.inputs.get("prefix") for step in receipt.steps):
        rows.append(("prefix", str(out / f"{receipt.target}.tar")))
    for step, image in receipt.images.items():
        places = [place for place in (image.loaded, image.pushed, image.staged) if place]
        if not places and (out / f"{step}.tar").exists():
            places.append(str(out / f"{step}.tar"))
        rows += [(step, place) for place in places]
    if PAGE in written_by_kiln(out):
        rows.append(("report", str(out / PAGE)))
    rows.append(("receipt", str(out / RECEIPT)))
    return "".join(f"{kind:<10}{place}\n" for kind, place in rows)


def render_markdown(report: BuildReport) -> str:
    return summary_parts(report).markdown()


def summary_parts(report: BuildReport) -> Summary:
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
        f"### Build {report.status}: {text.markdown_text(report.title)}",
        text.markdown_code(report.error) if report.error else None,
        text.markdown_table(("Step", "State", "Time", "Why it ran", "sccache hits"), steps),
    ]
    if (receipt := report.receipt) and receipt.wheels:
        wheels = [
            (wheel.filename, size(wheel.size), " ".join(receipt.gpu_code.get(wheel.step, ())))
            for wheel in receipt.wheels
        ]
        blocks.append(text.markdown_table(("Wheel", "Size", "GPU code"), wheels))
    if report.pulls:
        blocks.append(text.markdown_code("\n".join(report.pulls), "sh"))
    blocks += _profile_in_markdown(report.profile)
    return Summary(report.status == "passed", text.markdown_document(*blocks), report.install)


def _profile_in_markdown(profile: Profile) -> Iterator[str]:
    if profile.critical_path:
        yield f"Critical path: {text.markdown_text(' → '.join(profile.critical_path))}"
    yield f"<details><summary>Where {duration(profile.seconds)} went</summary>"
    rows = [*map(_row_cells, profile.main_rows), ("", "total", f"{profile.seconds:.2f}")]
    yield text.markdown_table(_ROW_HEAD, rows)
    if profile.beside:
        yield "At the same time:"
        yield text.markdown_table(_ROW_HEAD, map(_row_cells, profile.beside[:_SLOWEST]))
    if profile.compiles:
        yield "The slowest files. A hit has the time of its first compile."
        yield text.markdown_table(_FILE_HEAD, map(_file_cells, profile.compiles[:_SLOWEST]))
    if misses := profile.misses:
        yield f"{len(misses)} of {len(profile.compiles)} compiles missed the cache:"
        yield text.markdown_table(_FILE_HEAD, map(_file_cells, misses[:_MISSES_IN_SUMMARY]))
    if misses[_MISSES_IN_SUMMARY:]:
        yield f"{PAGE} and {PROFILE} list the others. The commonest causes of all:"
        yield text.markdown_table(("Cause", "Files"), profile.causes[:_SLOWEST])
    yield "</details>"


def _row_cells(row: Row) -> tuple[str, ...]:
    return row.step, row.what, f"{row.seconds:.2f}"


def _file_cells(file: Compiled) -> tuple[str, ...]:
    source, why = printable(file.source), printable(file.why)
    return file.step, source, duration(file.seconds), file.outcome, why


def _render_html(report: BuildReport) -> str:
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
            *_profile_in_html(report.profile),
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
    critical, whole = report.profile.critical_path, max(report.seconds, 0.001)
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


def _profile_in_html(profile: Profile) -> Iterator[str]:
    whole = max(profile.seconds, 0.001)

    def bars(rows: Sequence[Row], kind: str = "") -> list[Sequence[str]]:
        return [(*map(escape, _row_cells(r)), _bar(r.seconds / whole, kind=kind)) for r in rows]

    def files(title: str, listed: Sequence[Compiled]) -> Iterator[str]:
        rows = ([*map(escape, _file_cells(each))] for each in listed)
        return _section(title, _FILE_HEAD, rows, "files")

    rows = [*bars(profile.main_rows, "critical"), ("", "total", f"{profile.seconds:.2f}", "")]
    yield from _section("Where the time went", (*_ROW_HEAD, ""), rows, "time")
    yield from _section("At the same time", (*_ROW_HEAD, ""), bars(profile.beside), "time")
    slowest = profile.compiles[:_SLOWEST]
    yield from files("The slowest files (a hit has the time of its first compile)", slowest)
    if misses := profile.misses:
        title = f"{len(misses)} of {len(profile.compiles)} compiles missed the cache"
        causes = ((escape(printable(why)), str(n)) for why, n in profile.causes[:_SLOWEST])
        yield from _section(title, ("Cause", "Files"), causes)
        yield f"<details{'' if misses[_SLOWEST:] else ' open'}><summary>Each miss</summary>"
        yield from files("Misses", misses)
        yield "</details>"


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
    """A titled table, or nothing if it has no rows. The cells are HTML already."""
    if body := [f"<tr>{''.join(f'<td>{cell}' for cell in row)}" for row in rows]:
        yield f'<section><h2>{escape(title)}</h2><table class="{kind}">'
        yield f"<tr>{''.join(f'<th>{escape(cell)}' for cell in head)}"
        yield from body
        yield "</table></section>"


def _bar(length: float, start: float = 0, kind: str = "") -> str:
    style = f"margin-left:{start:.2%};width:{length:.2%}"
    return f'<div class="track"><div class="bar {kind}" style="{style}"></div></div>'
