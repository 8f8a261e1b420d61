"""Keeps what a gate refuses: in a folder to look at, and in the store for the next try."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kiln.checks import image as image_gates
from kiln.checks import wheel as wheel_gates
from kiln.checks.leaks import Secrets
from kiln.errors import KilnError, ServiceError, hints
from kiln.execute.context import Context
from kiln.files import link_or_copy, sha256_json
from kiln.oci.image import Image
from kiln.plan.steps import BuildStep
from kiln.store.protocol import Entry, Record


def key_of(step: BuildStep) -> str:
    """No lookup of a finished output asks for this key. No limit or library pattern changes it."""
    return sha256_json(["refused", (step.unstamped or step).content_key])


def link_files(source: Path, target: Path) -> Path:
    for file in filter(Path.is_file, source.rglob("*")):
        link_or_copy(file, target / file.relative_to(source))
    return target


def set_aside(
    error: KilnError, step: BuildStep, output: Path, context: Context, record: Record | None = None
) -> None:
    """With a `record`, the output is stored too. One that holds a secret is kept nowhere."""
    with suppress(KilnError, OSError):
        refuse_secrets(output, context)
        folder = link_files(output, _emptied(step.name, context))
        error.next_step += f"\n  {hints().refused_output(folder)}"
        if record:
            context.stores.own.discard(key_of(step))
            context.stores.own.put(key_of(step), Entry(record.of(output), output))


@contextmanager
def setting_image_aside(name: str, image: Image, context: Context) -> Iterator[None]:
    """If the block refuses the image, keep it as an OCI layout, unless a registry has a layer."""
    try:
        yield
    except ServiceError:
        raise
    except KilnError as error:
        if all(layer.path for layer in image.layers):
            with suppress(KilnError, OSError):
                secrets = Secrets.of(context.fetcher.settings)
                image_gates.check_settings(name, image, secrets)
                image_gates.check_toolchain(image, secrets, name)
                image.write_layout(folder := _emptied(name, context))
                error.next_step += f"\n  {hints().refused_output(folder)}"
        raise


def _emptied(name: str, context: Context) -> Path:
    folder = (context.refused or context.logs / "refused") / name
    shutil.rmtree(folder, ignore_errors=True)
    return folder


def refuse_secrets(output: Path, context: Context) -> None:
    secrets = Secrets.of(context.fetcher.settings)
    for file in filter(Path.is_file, output.rglob("*")):
        if file.suffix == ".whl":
            wheel_gates.check_for_secrets(file, secrets)
        with file.open("rb") as stream:
            secrets.refuse_in(stream, file.name)
