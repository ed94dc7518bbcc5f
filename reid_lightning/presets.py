"""The YAML files that ship with the package, found by name, and users' own, found by path."""

import json
import re
from pathlib import Path
from typing import Any, Literal

import yaml

from data_modules.errors import InputError, unknown_name
from data_modules.files import read_text

Kind = Literal["preset", "sweep"]
_FOLDERS = {"preset": "experiments", "sweep": "sweeps"}
_MAX_BYTES, _MAX_VALUES, _MAX_LEVELS = 2**20, 100_000, 30


def shipped(kind: Kind) -> dict[str, Path]:
    package = Path(__file__).parent
    folder = package / _FOLDERS[kind]
    if not folder.is_dir():  # a checkout keeps it beside the package, a wheel inside
        folder = package.parent / _FOLDERS[kind]
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def locate(kind: Kind, name: str) -> Path:
    """The file for a shipped name or a path."""
    known = shipped(kind)
    if Path(name).is_file():
        return Path(name)
    if name in known:
        return known[name]
    if Path(name).suffix.lower() in (".yaml", ".yml", ".json"):
        raise InputError(f"There is no file {name}. Give a YAML file, or a {kind}'s name without a suffix.")
    raise unknown_name(kind, name, known)


def check_size(root: yaml.Node | None) -> None:
    """Aliases let a small text stand for a huge or endless one, so count what they would unfold to."""
    pending, values, characters = [(root, 0)], 0, 0
    while pending:
        node, level = pending.pop()
        if isinstance(node, yaml.ScalarNode):
            characters += len(node.value)
        elif isinstance(node, yaml.SequenceNode):
            pending += [(each, level + 1) for each in node.value]
        elif isinstance(node, yaml.MappingNode):
            pending += [(each, level + 1) for pair in node.value for each in pair]
        if (values := values + 1) > _MAX_VALUES or level > _MAX_LEVELS or characters > _MAX_BYTES:
            raise InputError(
                f"It is over the limit of 1 MB, {_MAX_VALUES} values or {_MAX_LEVELS} levels. Split it."
            )


class _Loader(yaml.SafeLoader):
    """Without PyYAML's silent surprises: a repeated name dropping the first, and 0100 meaning 64."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    line = key.start_mark.line + 1
                    raise InputError(f"Line {line} gives `{key.value}` a second time. Merge the two.")
                seen.add(key.value)
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        check_size(node)
        return super().construct_document(node)

    def construct_date(self, node: yaml.ScalarNode) -> str:
        return node.value  # no setting is a date, so this is a name

    def construct_whole_number(self, node: yaml.ScalarNode) -> int | str:
        if ":" in node.value:  # a time, not a number in base 60
            return node.value
        return int(node.value) if re.fullmatch(r"[-+]?\d+", node.value) else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_whole_number)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_date)


def read_yaml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path} is over the limit of 1 MB for settings. Give a YAML file of settings.")
    text = read_text(path)
    try:
        content = json.loads(json.dumps(yaml.load(text, _Loader), default=str))  # plain, and no part shared
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except RecursionError:
        raise InputError(f"{path} is over the limit of {_MAX_LEVELS} levels. Flatten it.") from None
    except (yaml.YAMLError, ValueError, TypeError, LookupError) as error:  # a tag may not fit its value
        raise InputError(
            f"{path} is not valid YAML: {' '.join(str(error).split())[:200]}. Correct it."
        ) from None
    if not isinstance(content, dict):
        raise InputError(f"{path} holds no settings. Write them as `name: value`.")
    return content
