"""--config: a YAML file whose keys are flags, in any grouping.

Values are taken as the text that was written and go through the flag's own conversion. YAML's
guesses play no part, so `1e-4` is a number, and `0:16` is not sixty-based.
"""

from __future__ import annotations

import re
from argparse import ArgumentTypeError
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from megatron_lite.arguments.flag import Flag
from megatron_lite.arguments.parser import shorten
from megatron_lite.arguments.text_files import read_text
from megatron_lite.errors import ConfigError

if TYPE_CHECKING:
    from yaml import Node

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
MAX_VALUES = 100_000  # with aliases written out

_LAYOUT_SPACES = re.compile(r"(?:^|:)[ \xa0]+", re.MULTILINE)
_NULL = "tag:yaml.org,2002:null"
_SWITCH_WORDS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


def read_config_file(
    path: str, flags: Iterable[Flag], explain_unknown: Callable[[str], str]
) -> dict[str, object]:
    """The file's settings, by flag name. A null, or a switch that is false, is no setting."""
    by_key = {_flag_name(name): flag for flag in flags for name in flag.spellings}
    given: dict[str, object] = {}
    lines: dict[str, int] = {}
    for key, node in _settings(path, _compose(path)):
        name, line = _flag_name(key.value), key.start_mark.line + 1
        flag = by_key.get(name)
        if node.tag == _NULL and (flag or key.value.isidentifier()) and not _is_switch(flag):
            continue  # a flag left at its default, or an empty group
        if flag is None:
            raise ConfigError(f"{path}:{line}: {explain_unknown(name)}")
        if flag.name == "--config":
            raise ConfigError(f"{path}:{line}: one config file cannot name another; merge them.")
        try:
            value = _value(flag, node)
        except ArgumentTypeError as error:
            raise ConfigError(f"{path}:{line}: {flag.name}: {error}.") from None
        if given.setdefault(flag.name, value) != value:
            raise ConfigError(
                f"{path}:{line}: {key.value} has another value on line {lines[flag.name]}; "
                "keep one."
            )
        lines[flag.name] = line
    return {name: value for name, value in given.items() if value is not None}


def _compose(path: str) -> Node | None:
    import yaml  # only runs that have a config file pay for it

    text = read_text("--config", path, MAX_BYTES)
    # Text copied from a web page comes with no-break spaces, which to YAML are letters.
    text = _LAYOUT_SPACES.sub(lambda match: match[0].replace("\xa0", " "), text)
    try:
        _check_limits(path, text)
        root: Node | None = yaml.compose(text, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(filter(None, (error.context, error.problem)))
        advice = "; indent with spaces, not tabs" if "'\\t'" in problem else ""
        raise ConfigError(f"{path}:{line}: this is not valid YAML: {problem}{advice}.") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # a bad character or escape
        raise ConfigError(f"{path} is not valid YAML: {str(error).splitlines()[0]}.") from None
    return root


def _check_limits(path: str, text: str) -> None:
    """Measure the document as it would be with its aliases written out, without building it."""
    import yaml

    anchors: dict[str | None, tuple[int, int]] = {}  # the values in each, and its depth
    open_nodes: list[tuple[str | None, int]] = []  # anchor, and the values before it
    deepest = [0]  # within each open node
    values = 0
    for event in yaml.parse(text, Loader=yaml.SafeLoader):
        size, depth = 0, 0
        if isinstance(event, yaml.CollectionStartEvent):
            anchors[event.anchor] = (MAX_VALUES + 1, 0)  # until it ends: it must not hold itself
            open_nodes.append((event.anchor, values))
            deepest.append(0)
            size = 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, before), depth = open_nodes.pop(), deepest.pop() + 1
            anchors[anchor] = (values - before, depth)
        elif isinstance(event, yaml.ScalarEvent):
            size = 1 + len(event.value) // 16  # a long one may be a list of words
            anchors[event.anchor] = (size, 0)
        elif isinstance(event, yaml.AliasEvent):
            size, depth = anchors.get(event.anchor, (0, 0))
        values, deepest[-1] = values + size, max(deepest[-1], depth)
        if len(open_nodes) + depth > MAX_DEPTH:
            raise ConfigError(f"{path} is nested more than {MAX_DEPTH} deep; flatten it.")
        if values > MAX_VALUES:
            raise ConfigError(f"{path}: its aliases expand to over {MAX_VALUES} values; use fewer.")


def _settings(path: str, group: Node | None) -> Iterator[tuple[Node, Node]]:
    """The keys and values at the leaves of the groups."""
    if group is None or group.tag == _NULL:
        return
    if _shape(group) != "mapping" or any(_shape(key) != "scalar" for key, _ in group.value):
        line = group.start_mark.line + 1
        raise ConfigError(f"{path}:{line}: expected lines of the form `train_iters: 100`.")
    for key, node in group.value:
        if _shape(node) == "mapping":
            yield from _settings(path, node)
        else:
            yield key, node


def _value(flag: Flag, node: Node) -> object:
    items = node.value if _shape(node) == "sequence" else [node]
    if any(_shape(item) != "scalar" for item in items):
        raise ArgumentTypeError("expected a value or a flat list of values")
    words = [item.value.strip() for item in items]
    if flag.kind is None:
        on = _SWITCH_WORDS.get(" ".join(words).lower())
        if on is None:
            raise ArgumentTypeError(f"expected true or false, not {shorten(' '.join(words))!r}")
        return flag.read([]) if on else None
    if flag.name == "--split":
        words = [",".join(words)]
    elif flag.words and _shape(node) == "scalar":
        words = words[0].split()  # as a shell would; a list keeps the spaces in its items
    return flag.read(words)


def _shape(node: Node) -> str:
    return str(getattr(node, "id", ""))


def _is_switch(flag: Flag | None) -> bool:
    return flag is not None and flag.kind is None


def _flag_name(key: str) -> str:
    return "--" + key.strip().lstrip("-").replace("_", "-").lower()
