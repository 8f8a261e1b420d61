"""Writes a pipeline as readable YAML."""

from typing import Any

import yaml

# A shorter string is easier to read than an alias of it.
_SHORTEST_SHARED_TEXT = 80


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _text(dumper: _Dumper, text: str) -> yaml.Node:
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else None)


_Dumper.add_representer(str, _text)


class _CompactDumper(_Dumper):
    ANCHOR_TEMPLATE = "same%d"

    def ignore_aliases(self, data: Any) -> bool:
        is_long = isinstance(data, str) and len(data) >= _SHORTEST_SHARED_TEXT
        return not (is_long or isinstance(data, list | dict))


def _list(dumper: _CompactDumper, items: list[Any]) -> yaml.Node:
    is_flat = all(isinstance(item, str) for item in items)
    return dumper.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=is_flat)


_CompactDumper.add_representer(list, _list)


def as_yaml(document: dict[str, Any], compact: bool = False) -> str:
    """With `compact`, a list of strings takes one line, and a repeated object gets an alias."""
    dumper = _CompactDumper if compact else _Dumper
    return yaml.dump(document, Dumper=dumper, sort_keys=False, width=10_000)
