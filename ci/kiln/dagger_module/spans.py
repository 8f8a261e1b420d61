"""Shows a build in Dagger's trace: a span for each step, and none of the calls beneath it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import dagger
from dagger import telemetry
from opentelemetry import context
from opentelemetry.trace import StatusCode

from kiln.dagger_module.hints import as_typed
from kiln.report.progress import Progress, State

_SHOWN = {"dagger.io/ui.reveal": True}
# Dagger shows what lies beneath such a span only if that fails, or with -v.
_CLOSED = {"dagger.io/ui.encapsulate": True}
_INTERNAL = {"dagger.io/ui.internal": True}
# The context around the outermost `quietly`, whose span would hide what is said in it.
_outside: ContextVar[context.Context | None] = ContextVar("outside", default=None)


def say_always(text: str) -> None:
    """Shows a line as a span, as Dagger can hide what a function prints."""
    telemetry.get_tracer().start_span(as_typed(text), _outside.get(), attributes=_SHOWN).end()


async def start_service(service: dagger.Service, name: str) -> dagger.Service:
    """Starts it under a hidden span of its own, which Dagger ends only when the service stops."""
    with telemetry.get_tracer().start_as_current_span(name, _outside.get(), attributes=_INTERNAL):
        return await service.start()


@contextmanager
def quietly(name: str) -> Iterator[None]:
    """A collapsed span, for calls to the engine that are not a step of the build."""
    tracer, token = telemetry.get_tracer(), _outside.set(_outside.get() or context.get_current())
    try:
        with tracer.start_as_current_span(name, attributes=_CLOSED, record_exception=False):
            yield
    finally:
        _outside.reset(token)


class SpanProgress(Progress):
    """Also gives each step and each message a span."""

    def __init__(self) -> None:
        super().__init__()
        self._call = context.get_current()
        self.warnings: list[str] = []
        # Those of them that the image check gave. None unless it ran.
        self.check_warnings: list[str] | None = None

    def warn(self, text: str) -> None:
        self.warnings.append(text)
        super().warn(text)

    def say(self, text: str) -> None:
        super().say(text := as_typed(text))
        # The heartbeat calls this from another thread, which has no span of its own.
        telemetry.get_tracer().start_span(text, self._call, attributes=_SHOWN).end()

    @contextmanager
    def running(self, step: str) -> Iterator[None]:
        why = ", ".join(self.reasons.get(step, ()))
        is_new = bool(why) or step in ("check", "push", "stage")
        name = f"{step}: {why}" if why else step if is_new else f"{step}: cached"
        attributes = _SHOWN | _CLOSED | {"dagger.io/dag.cached": not is_new}
        with (
            telemetry.get_tracer().start_as_current_span(
                name, attributes=attributes, record_exception=False, set_status_on_exception=False
            ) as span,
            super().running(step),
        ):
            earlier = len(self.warnings)
            try:
                yield
            except Exception:
                span.set_status(StatusCode.ERROR, f"{step} failed")
                raise
            if step == "check":
                self.check_warnings = self.warnings[earlier:]

    def mark(self, step: str, state: State) -> None:
        super().mark(step, state)
        if state in ("stored", "not needed", "skipped", "blocked"):
            is_cached = state == "stored"
            name = f"{step}: {'cached' if is_cached else state}"
            attributes = _SHOWN | {"dagger.io/dag.cached": is_cached}
            telemetry.get_tracer().start_span(name, attributes=attributes).end()
