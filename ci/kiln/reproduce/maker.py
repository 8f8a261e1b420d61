"""Which kiln made a receipt, and what of that kiln the receipt has to bring along."""

import copy
from functools import reduce
from itertools import pairwise
from typing import Any

from kiln import own_revision
from kiln.own_revision import KilnRevision
from kiln.receipt import Receipt
from kiln.stack.toolchains import shipped_definition

ADVICE = "To run that one, give `kiln reproduce` a checkout or git address of kiln: --kiln SOURCE."


def revision_of(receipt: Receipt) -> KilnRevision:
    return receipt.kiln_revision or own_revision.UNNAMED


def other_kiln(receipt: Receipt) -> str | None:
    """What to tell the user, unless this kiln made the receipt."""
    theirs, ours = revision_of(receipt), own_revision.current()
    if theirs.files == ours.files:
        return None
    guessed = "" if receipt.kiln_revision else "it names none, so it is of release 0.1.0, "
    return f"another revision of kiln made the receipt: {guessed}{theirs}. This is {ours}"


def with_its_toolchain(stack: dict[str, Any], receipt: Receipt) -> dict[str, Any]:
    """The stack keeps a shipped toolchain's name only if that still means what it did."""
    chain = receipt.toolchain.definitions if receipt.toolchain else []
    named = [(below, each["extends"]) for below, each in pairwise(chain) if "extends" in each]
    if all(below == shipped_definition(str(name)) for below, name in named):
        return stack
    nameless = [{key: each[key] for key in each if key != "extends"} for each in chain]
    stack = copy.deepcopy(stack)
    variants = stack.get("variants")
    # What is malformed is left for the loader to refuse.
    if isinstance(variants, dict) and isinstance(variant := variants.get(receipt.variant), dict):
        variant["toolchain"] = reduce(lambda below, each: each | {"parent": below}, nameless)
    return stack
