"""The commands that examine what was built: `inspect`, `diff` and `reproduce`."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kiln.cli import common
from kiln.cli.common import Project
from kiln.commands.options import BuildOptions, Secrets, option_of
from kiln.errors import InputError, KilnError, hints

if TYPE_CHECKING:
    from kiln.commands.reproduce import Reproduction

ImagePlatform = Annotated[
    str | None,
    typer.Option(
        metavar="OS/ARCH",
        help="The platform to take from a multi-arch image.  [default: linux/amd64]",
    ),
]


def inspect(
    path: Annotated[
        Path, typer.Argument(metavar="FILE", help="A wheel, a library, a code object or a folder.")
    ],
    gpu: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Fail unless each library has code for this GPU, such as h100, mi300x or sm_120.",
        ),
    ] = None,
    require_archs: Annotated[
        str | None,
        typer.Option(
            metavar="LIST",
            help="Fail unless each library was compiled for all of these GPU architectures.",
        ),
    ] = None,
    as_json: common.Json = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail if the files show that a library cannot load.")
    ] = False,
) -> None:
    """Show the GPU code and the ABI needs of any wheel or library, and what cannot load."""
    from kiln.commands import inspection

    found = inspection.inspect(path, gpu, require_archs)
    print(json.dumps(found.document(), indent=2) if as_json else found.text())
    inspection.refuse_unfit(found, path, gpu, strict=strict)


def diff(
    old: Annotated[str, typer.Argument(metavar="A", help="An image, or a receipt.json.")],
    new: Annotated[
        str, typer.Argument(metavar="B", help="The image or receipt.json to compare with A.")
    ],
    platform: ImagePlatform = None,
    as_json: common.Json = False,
) -> None:
    """Show what changed between two builds, and which layers users must pull."""
    from kiln.commands import inspection

    found = common.run(lambda: inspection.diff(Project().host(), old, new, platform), "")
    common.show(found, as_json)


def reproduce(
    name: Annotated[
        str, typer.Argument(metavar="IMAGE_OR_RECEIPT", help="An image, or a receipt.json.")
    ],
    options: Annotated[BuildOptions, "builder jobs"],
    platform: ImagePlatform = None,
    source: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]DIR",
            help="Read sources from this clone or folder. NAME picks one of the receipt's "
            "checkouts, by default the project's.",
        ),
    ] = None,
    edit: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Build nothing, and write the stack, lock and sources to this folder.",
        ),
    ] = None,
    trust: Annotated[
        bool,
        typer.Option(
            "--trust", help="Let the rebuild use your logins for git and for package mirrors."
        ),
    ] = False,
    # It is read only after `--kiln` is handled, as a pipe can be read once.
    secret: Annotated[list[str] | None, option_of(Secrets)] = None,
    read_image_stores: Annotated[
        list[str] | None,
        typer.Option(
            "--read-image-store",
            metavar="REPO",
            help="Also look for the toolchain in this image store.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write the new wheels and their receipt to this folder."),
    ] = None,
    tag: Annotated[
        str | None,
        typer.Option(metavar="NAME[:TAG]", help="Load the new image into Docker under this name."),
    ] = None,
    as_json: common.Json = False,
    kiln: Annotated[
        str | None,
        typer.Option(
            metavar="SOURCE",
            help="Run the revision of kiln that made the receipt, taken from this checkout or git "
            "address of kiln.",
        ),
    ] = None,
) -> None:
    """Build an image again from its receipt, with every cache off, and compare."""
    from kiln.commands import reproduce as reproducing

    env, sources = Project().host(), dict(map(_read_source, source or ()))
    wanted = reproducing.Reproduction(name, platform, sources, trust)
    if kiln and (other := common.run(lambda: _install_its_kiln(wanted, kiln), "")):
        once: dict[str, object] = {"platform": platform, "edit": edit, "builder": options.builder}
        once |= {"jobs": options.jobs, "out": out, "tag": tag}
        repeated = {"source": source, "secret": secret, "read-image-store": read_image_stores}
        words = _as_flags({**once, **repeated, "trust": trust, "json": as_json})
        # It takes this process's place, so its output, exit code and signals are the command's own.
        os.execv(other[0], [*other, "reproduce", *words, "--", name])
    options = replace(
        options,
        secrets=common.read_secrets(secret or ()),
        read_image_stores=read_image_stores or (),
        out=out,
        tag=tag,
    )
    if edit:
        command = common.run(lambda: reproducing.write_for_editing(env, wanted, edit), "")
        common.say(f"Wrote {edit}. It is someone else's stack: read it before you run")
        print(json.dumps({"command": command}) if as_json else command)
        return
    comparison = common.run(
        lambda: reproducing.reproduce(env, wanted, options), "Nothing was kept."
    )
    common.show(comparison, as_json)
    if not comparison.identical:
        cause = f"{name} did not come out the same"
        if comparison.other_kiln:
            raise KilnError(f"{cause}, and {comparison.other_kiln}", hints().other_kiln())
        raise KilnError(cause, "Pass --out DIR to keep the new wheels.")


def _read_source(argument: str) -> tuple[str, Path]:
    from kiln.plan.revision import PROJECT

    named = re.fullmatch(r"([a-z0-9_.-]+)=(.+)", argument)
    name, folder = (named[1], Path(named[2])) if named else (PROJECT, Path(argument))
    if not folder.is_dir():
        raise InputError(f"--source: {folder} is not a folder", "Correct the path.")
    return name, folder


async def _install_its_kiln(wanted: "Reproduction", source: str) -> list[str] | None:
    """The command that runs the revision which made a receipt, unless that is this kiln."""
    from kiln.commands.reproduce import receipt_of
    from kiln.host import kiln_source
    from kiln.reproduce.original import other_kiln, revision_of

    env = Project().host()
    receipt = await receipt_of(env, wanted)
    if not (other := other_kiln(receipt)):
        env.say("This kiln is the revision that made the receipt")
        return None
    env.say(f"{other[0].upper()}{other[1:]}. Taking it from --kiln")
    with env.work_folder() as work:
        checkout = await kiln_source.check_out(source, revision_of(receipt), work, env.warn)
        return await kiln_source.install(checkout, work, env.say)


def _as_flags(given: Mapping[str, object]) -> list[str]:
    """Options as the words of a command line, without those that are unset."""
    return [
        f"--{name}" if each is True else f"--{name}={each}"
        for name, value in given.items()
        for each in (value if isinstance(value, list | tuple) else [value])
        if each is not None and each is not False
    ]
