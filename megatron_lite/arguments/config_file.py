"""--config: a YAML file whose keys are flags, in any grouping.

Values are read as strings and converted by the flag's own type. YAML's implicit typing is not
used: it would read `1e-4` as a string, and `0:16` as a base-60 integer.
"""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable, Iterable, Iterator

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from megatron_lite.arguments.flag import Flag
from megatron_lite.arguments.parser import shorten
from megatron_lite.arguments.pipeline_layout import PipelineLayout
from megatron_lite.arguments.text_files import read_text
from megatron_lite.errors import ConfigError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
MAX_VALUES = 100_000  # with aliases expanded
MAX_UNKNOWN_KEYS_SHOWN = 40

_YAML_SPACES = re.compile(r"(?:^|:)[ \xa0]+", re.MULTILINE)
_NULL = "tag:yaml.org,2002:null"
_SWITCH_WORDS = dict.fromkeys(("true", "yes", "on", "1"), True)
_SWITCH_WORDS |= dict.fromkeys(("false", "no", "off", "0"), False)


def read_config_file(
    path: str, flags: Iterable[Flag], explain_unknown: Callable[[str, str], str]
) -> dict[str, object]:
    """The file's settings, by flag name. Nulls and false switches are left out.

    `explain_unknown` gets the flag's name and its group's.
    """
    by_key = {_flag_name(name): flag for flag in flags for name in flag.spellings}
    known, unknown = [], []
    for group, key, node in _leaf_entries(path, _load_yaml_nodes(path)):
        name, line = _flag_name(key.value), key.start_mark.line + 1
        flag = by_key.get(name)
        if node.tag == _NULL and (flag.value_type if flag else key.value.isidentifier()):
            continue  # a flag left at its default, or an empty group
        if flag:
            known.append((flag, key, node, line))
        else:
            unknown.append((name, group, line))
    # All at once, since another trainer's file has many.
    shown, more = unknown[:MAX_UNKNOWN_KEYS_SHOWN], len(unknown) - MAX_UNKNOWN_KEYS_SHOWN
    problems = [f"{path}:{line}: {explain_unknown(name, group)}" for name, group, line in shown]
    problems += [f"and {more} more unknown keys."] * (more > 0)
    given: dict[str, object] = {}
    lines: dict[str, int] = {}
    for flag, key, node, line in known:
        if flag.name == "--config":
            raise ConfigError(f"{path}:{line}: one config file cannot name another; merge them.")
        try:
            value = _node_value(flag, node)
        except ArgumentTypeError as error:
            problems.append(f"{path}:{line}: {flag.name}: {error}.")
            continue
        if given.setdefault(flag.name, value) != value:
            raise ConfigError(
                f"{path}:{line}: {key.value} has another value on line {lines[flag.name]}; "
                "keep one."
            )
        lines[flag.name] = line
    if problems:
        raise ConfigError("\n".join(problems[: 2 * MAX_UNKNOWN_KEYS_SHOWN]))
    return {name: value for name, value in given.items() if value is not None}


def _load_yaml_nodes(path: str) -> Node | None:
    text = read_text("--config", path, MAX_BYTES)
    # Text copied from a web page has no-break spaces, which YAML does not treat as whitespace.
    text = _YAML_SPACES.sub(lambda match: match[0].replace("\xa0", " "), text)
    try:
        _check_limits(path, text)
        root: Node | None = yaml.compose(text, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(filter(None, (error.context, error.problem)))
        advice = "; indent with spaces, not tabs" if "'\\t'" in problem else ""
        advice += "; quote a value that starts with *" * ("alias" in problem)
        raise ConfigError(f"{path}:{line}: this is not valid YAML: {problem}{advice}.") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # a bad character or escape
        raise ConfigError(f"{path} is not valid YAML: {str(error).splitlines()[0]}.") from None
    return root


def _check_limits(path: str, text: str) -> None:
    """Refuse a YAML bomb: compute the size and depth after alias expansion, without expanding."""
    anchors: dict[str | None, tuple[int, int]] = {}  # anchor -> (size, depth)
    open_nodes: list[tuple[str | None, int]] = []  # anchor, and the values before it
    deepest = [0]  # within each open node
    values = 0
    for event in yaml.parse(text, Loader=yaml.SafeLoader):
        size, depth = 0, 0
        if isinstance(event, yaml.CollectionStartEvent):
            anchors[event.anchor] = (MAX_VALUES + 1, 0)  # so that a self-reference is refused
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


def _leaf_entries(
    path: str, group: Node | None, name: str = ""
) -> Iterator[tuple[str, Node, Node]]:
    """The key and value nodes at the leaves of nested mappings, each after its group's name."""
    if group is None or group.tag == _NULL:
        return
    is_mapping = isinstance(group, MappingNode)
    if not (is_mapping and all(isinstance(key, ScalarNode) for key, _ in group.value)):
        line = group.start_mark.line + 1
        raise ConfigError(f"{path}:{line}: expected lines of the form `train_iters: 100`.")
    for key, node in group.value:
        if isinstance(node, MappingNode):
            yield from _leaf_entries(path, node, key.value)
        else:
            yield name, key, node


def _node_value(flag: Flag, node: Node) -> object:
    items = node.value if isinstance(node, SequenceNode) else [node]
    if isinstance(flag.value_type, PipelineLayout) and isinstance(node, SequenceNode):
        return flag.read([_as_text(node)])
    if not all(isinstance(item, ScalarNode) for item in items):
        raise ArgumentTypeError("expected a value or a flat list of values")
    words = [item.value.strip() for item in items]
    if flag.value_type is None:
        on = _SWITCH_WORDS.get(" ".join(words).lower())
        if on is None:
            raise ArgumentTypeError(f"expected true or false, not {shorten(' '.join(words))!r}")
        return flag.read([]) if on else None
    if flag.name == "--split":
        words = [",".join(words)]
    elif flag.nargs and isinstance(node, ScalarNode):
        words = words[0].split()  # as a shell would; a list keeps the spaces in its items
    return flag.read(words)


def _as_text(node: Node) -> str:
    """Nested lists as they would be typed on the command line."""
    if isinstance(node, SequenceNode):
        return f"[{', '.join(map(_as_text, node.value))}]"
    return node.value if isinstance(node, ScalarNode) else "{...}"


def _flag_name(key: str) -> str:
    return "--" + key.strip().lstrip("-").replace("_", "-").lower()
