"""What the engine's wheel says of the wheels that its variant has on other platforms."""

from collections.abc import Mapping

from packaging.utils import parse_wheel_filename

from kiln.plan.steps import BuildStep
from kiln.sources.kinds import ReleaseSource


def differences(here: Mapping[str, BuildStep], there: Mapping[str, BuildStep]) -> dict[str, str]:
    """One machine's entry of `kiln.wheels.platform_pins.Elsewhere`."""
    found = {}
    for name, theirs in there.items():
        ours = here.get(name)
        if not theirs.is_public:
            continue
        if theirs.prebuilt:
            found[_mark(ours or theirs)] = _mark(theirs)
        elif ours and ours.is_public:
            is_alike = (str(ours.source), ours.source.pin) == (
                str(theirs.source),
                theirs.source.pin,
            )
            found[_mark(ours)] = _mark(theirs) if is_alike else ""
    return found


def _mark(step: BuildStep) -> str:
    if not step.prebuilt:
        return f"k{step.content_key[:8]}"
    assert isinstance(step.source, ReleaseSource)
    if not step.source.filename:
        return step.source.release
    name, version, *_ = parse_wheel_filename(step.source.filename)
    return f"{name}=={version}"
