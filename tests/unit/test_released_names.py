"""A program that was written against a release keeps working."""

import dataclasses
import importlib
import inspect
import re
import subprocess
import sys

import pytest
from api_snapshot import parameters
from support import ROOT, make_wheel

import kiln
from kiln.compat import moved

SNAPSHOT = (ROOT / "tests/fixtures/released/api.txt").read_text()
RELEASED = {
    module: [line.strip() for line in lines]
    for module, *lines in map(str.splitlines, re.split(r"\n(?=\S)", SNAPSHOT))
}


def has_field(cls, name):
    return any(name in vars(base).get("__annotations__", ()) for base in cls.__mro__)


def problems_of(module, line):
    path, called, listed = line.partition("(")
    *owners, name = path.split(".")
    owner = getattr(module, owners[0]) if owners else module
    if not hasattr(owner, name) and not (owners and has_field(owner, name)):
        yield f"{path} is gone"
    elif called:
        then = [word for word in listed.removesuffix(")").split(", ") if word]
        if not accepts(parameters(getattr(owner, name)), then):
            yield f"{line} is now ({', '.join(parameters(getattr(owner, name)))})"


def accepts(now, then):
    """Whether every call that fitted the old parameters fits the new ones, with one meaning."""

    def positional(words):
        stars = [index for index, word in enumerate(words) if word.startswith("*")]
        return [word.rstrip("=") for word in words[: min(stars, default=len(words))]]

    kept = all(word in now or f"{word}=" in now for word in then if word != "*")
    optional = all(word in then or word.endswith("=") or word[0] == "*" for word in now)
    return kept and optional and positional(now)[: len(positional(then))] == positional(then)


@pytest.mark.parametrize(
    ("now", "verdict"),
    [
        ("a b= * c", True),
        ("a= b= d= * c e=", True),
        ("b= a * c", False),
        ("a b * c", False),
        ("a b= * c d", False),
        ("a * b= c", False),
        ("a b=", False),
    ],
)
def test_the_comparison_of_parameters_tells_a_break(now, verdict):
    assert accepts(now.split(), ["a", "b=", "*", "c"]) == verdict


def test_every_released_name_and_parameter_is_there():
    assert len(RELEASED) > 200
    found = [
        f"{name}: {problem}"
        for name, lines in RELEASED.items()
        for module in [importlib.import_module(name)]
        for line in lines
        for problem in problems_of(module, line)
    ]
    assert found == []


def test_the_table_lists_only_what_was_released():
    assert {f"kiln.{name}" for name in (*moved.MODULES, *moved.PACKAGES)} <= RELEASED.keys()


def test_an_old_path_gives_the_very_module_in_a_fresh_process():
    code = """
import kiln.machine.engines, kiln.host.engines
from kiln.machine import wiring, setup
from kiln.machine.state import *
from kiln.index.shelf import Shelf
from kiln.release.index.storage import IndexStorage
assert kiln.machine.engines is kiln.host.engines and Shelf is IndexStorage
print(wiring.work_folder.__module__, setup.up.__module__, cache_dir.__module__)
"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.split() == ["kiln.host.work", "kiln.host.setup", "kiln.host.folders"]


def test_old_keywords_and_attributes_do_what_they_did(tmp_path):
    from kiln.index.offer import Offer
    from kiln.index.publishing import Order, publish
    from kiln.index.shelf import open_shelf
    from kiln.index.view import Place

    from kiln.settings import Settings

    settings = dataclasses.replace(Settings(stand_ins={"a": "b"}), stand_ins={"a": "c"})
    assert settings.stand_ins == settings.image_overrides == {"a": "c"}

    make_wheel(tmp_path / "wheels/tool-1.0-py3-none-any.whl", {})
    shelf, offer = open_shelf(str(tmp_path / "index")), Offer.read(tmp_path / "wheels")
    publish(shelf=shelf, offer=offer, order=Order("cpu", "a" * 40), rehearsal=None)
    view = Place("a" * 40, "cpu").read(shelf=shelf)
    assert view.builds[0].leads == offer.leads == {"tool": "1.0"}
    assert inspect.iscoroutinefunction(importlib.import_module("kiln.machine.delivery").deliver)


def test_a_name_that_never_existed_is_still_an_error():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("kiln.machine.absent")
    assert not hasattr(importlib.import_module("kiln.machine.wiring"), "absent")
    assert not hasattr(kiln, "absent")
