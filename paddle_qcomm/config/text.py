"""Read YAML or JSON, as people save it, into plain dicts, lists and strings.

YAML scalars stay text for the config's fields to interpret, because YAML 1.1 would read `010` as
8, `1e1` as text and `no` as false.
"""

from __future__ import annotations

import json
import reprlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

MAX_BYTES = 1 << 20
MAX_VALUES = 10_000
MAX_KEY_LENGTH = 100
_TOO_MANY = f"holds more than {MAX_VALUES:,} values once its aliases are expanded"


def read_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise ValueError(f"no such file (looked for {path.absolute()})") from None
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise ValueError("is larger than 1 MiB, so it is not a config file")
    # Comments in a legacy code page are harmless. A damaged key or value fails validation.
    text = data.decode(json.detect_encoding(data), errors="replace")
    return text.replace("\N{NO-BREAK SPACE}", " ")  # Left by pasting from a web page.


def parse(text: str) -> Any:
    try:
        try:
            # JSON first, since YAML refuses JSON that is indented with tabs.
            return json.loads(text, object_pairs_hook=fold_keys)
        except json.JSONDecodeError:
            root = yaml.compose(text, _BoundedLoader)
            if root is None:
                raise ValueError("is empty. For the defaults, write `codec: int8`.") from None
            return _Expander().expand(root)
    except RecursionError:
        raise ValueError("is nested too deeply, or an alias refers to itself") from None
    except OverflowError:
        raise ValueError("has a `\\U` escape that is no character") from None
    except yaml.MarkedYAMLError as error:
        where = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, [error.context, error.problem]))
        if "alias" in cause:
            cause += ". Put a pattern that starts with * in quotes"
        raise ValueError(f"is not valid YAML{where}: {cause[:300]}") from None
    except yaml.YAMLError as error:
        raise ValueError(f"is not a text file: {str(error).splitlines()[0]}") from None


def fold_keys(pairs: Iterable[tuple[object, Any]]) -> dict[str, Any]:
    """A dict with lower-case keys. Raises ValueError for a repeated key."""
    folded: dict[str, Any] = {}
    for key, value in pairs:
        if isinstance(key, (list, dict)) or len(str(key)) > MAX_KEY_LENGTH:
            raise ValueError(f"a key is a short word, not {reprlib.repr(key)}")
        name = str(key).strip().lower()
        if name in folded:
            raise ValueError(f"the key {name!r} is repeated. Keep one.")
        folded[name] = value
    return folded


class _BoundedLoader(yaml.SafeLoader):
    """A loader that stops at `MAX_VALUES`, as PyYAML takes many seconds over a megabyte."""

    nodes = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.nodes += 1
        if self.nodes > MAX_VALUES:
            raise ValueError(_TOO_MANY)
        return super().compose_node(parent, index)


class _Expander:
    def __init__(self) -> None:
        self.values = 0

    def expand(self, node: yaml.Node) -> Any:
        self.values += 1
        if self.values > MAX_VALUES:
            raise ValueError(_TOO_MANY)
        if isinstance(node, yaml.SequenceNode):
            return [self.expand(item) for item in node.value]
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        inherited: dict[str, Any] = {}
        pairs = []
        for key, value in node.value:
            if not key.tag.endswith(":merge"):
                pairs.append((self.expand(key), self.expand(value)))
                continue
            bases = self.expand(value)
            for base in bases if isinstance(bases, list) else [bases]:
                if not isinstance(base, dict):
                    raise ValueError(f"`<<` at line {key.start_mark.line + 1} needs a mapping")
                inherited = {**base, **inherited}
        return {**inherited, **fold_keys(pairs)}
