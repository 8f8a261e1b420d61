"""kiln reproduce"""

import os
import re
from pathlib import Path
from typing import Annotated

import typer

from kiln.cli import common
from kiln.errors import InputError, KilnError


def reproduce(
    name: Annotated[
        str, typer.Argument(metavar="IMAGE_OR_RECEIPT", help="An image, or a receipt.json.")
    ],
    platform: common.ImagePlatform = None,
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
    builder: common.Builder = None,
    secret: common.Secrets = None,
    read_image_stores: Annotated[
        list[str] | None,
        typer.Option(
            "--read-image-store",
            metavar="REPO",
            help="Also look for the toolchain in this image store.",
        ),
    ] = None,
    jobs: common.Jobs = None,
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
    import json

    from kiln.commands import reproduction
    from kiln.reproduce import original

    sources = dict(map(_read_source, source or ()))
    if kiln and (
        other := common.run(lambda: reproduction.install_its_kiln(name, platform, kiln), "")
    ):
        once = {"platform": platform, "edit": edit, "builder": builder, "jobs": jobs}
        once |= {"out": out, "tag": tag}
        repeated = {"source": source, "secret": secret, "read-image-store": read_image_stores}
        options = [f"--{key}={value}" for key, value in once.items() if value is not None]
        options += [
            f"--{key}={value}" for key, listed in repeated.items() for value in listed or ()
        ]
        options += [
            f"--{key}" for key, is_set in {"trust": trust, "json": as_json}.items() if is_set
        ]
        # It takes this process's place, so its output, exit code and signals are the command's own.
        os.execv(other[0], [*other, "reproduce", *options, "--", name])
    job = reproduction.Reproduction(
        name=name,
        platform=platform,
        sources=sources,
        trust=trust,
        builder=builder,
        secrets=common.read_secrets(secret),
        read_image_stores=read_image_stores or (),
        jobs=jobs,
        out=out,
        tag=tag,
    )
    if edit:
        command = common.run(lambda: reproduction.write_for_editing(job, edit), "")
        common.say(f"Wrote {edit}. It is someone else's stack: read it before you run")
        print(json.dumps({"command": command}) if as_json else command)
        return
    comparison = common.run(lambda: reproduction.reproduce(job), "Nothing was kept.")
    common.show(comparison, as_json)
    if not comparison.identical:
        cause, next_step = (
            f"{name} did not come out the same",
            "Pass --out DIR to keep the new wheels.",
        )
        if comparison.other_kiln:
            raise KilnError(f"{cause}, and {comparison.other_kiln}", original.OTHER_KILN_ADVICE)
        raise KilnError(cause, next_step)


def _read_source(argument: str) -> tuple[str, Path]:
    from kiln.plan.revision import PROJECT

    named = re.fullmatch(r"([a-z0-9_.-]+)=(.+)", argument)
    name, folder = (named[1], Path(named[2])) if named else (PROJECT, Path(argument))
    if not folder.is_dir():
        raise InputError(f"--source: {folder} is not a folder", "Correct the path.")
    return name, folder
