"""Changes one entry in the text of a YAML file. The rest stays as it was typed, with its comments.

Both functions raise ValueError or YAMLError for a file that cannot be changed safely.
"""

import math
import re
from typing import Any, NamedTuple

import yaml

Keys = tuple[str, ...]


class _Place(NamedTuple):
    """The innermost mapping that the file has on the way to an entry."""

    mapping: yaml.MappingNode
    #: The keys that lead on from it, and the first of them as the file has it, if it does.
    keys: Keys
    key: yaml.Node | None


def with_value(text: str, keys: Keys, value: object) -> str:
    """Return the text with this value under these nested keys."""
    root = yaml.compose(text)
    if root is None or _is_empty(root):
        changed = _insert_lines(text, len(text.rstrip()), _block(keys, value, indent=0))
    else:
        place = _find(root, keys)
        edit = _set_in_braces if place.mapping.flow_style else _set_in_block
        changed = edit(text, place, value)
    _check_the_rest(text, changed, keys)
    return changed


def without(text: str, keys: Keys) -> str:
    """Return the text without the entry under these nested keys."""
    root = yaml.compose(text)
    if root is None or _is_empty(root):
        return text
    place = _find(root, keys)
    if place.key is None or len(place.keys) > 1:
        return text
    start, end = _span(text, place.mapping, place.key)
    if not place.mapping.flow_style:
        start = len(text[:start].rstrip(" ").removesuffix("\n").removesuffix("\r"))
        end = _line_end(text, end)
    changed = text[:start] + text[end:]
    _check_the_rest(text, changed, keys)
    return changed


def _is_empty(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"


def _canonical(key: object) -> str:
    return str(key).lower().replace("-", "_")


def _find(node: yaml.Node, keys: Keys) -> _Place:
    if not isinstance(node, yaml.MappingNode):
        raise ValueError(f"line {node.start_mark.line + 1} does not hold a mapping")
    entries = [entry for entry in node.value if _canonical(entry[0].value) == keys[0]]
    if not entries:
        return _Place(node, keys, None)
    key, value = entries[-1]  # which is the one that Dask reads
    if len(keys) == 1 or _is_empty(value):
        return _Place(node, (key.value, *keys[1:]), key)
    return _find(value, keys[1:])


def _span(text: str, mapping: yaml.MappingNode, key: yaml.Node) -> tuple[int, int]:
    """Return where an entry starts and ends. Its node would take in the comments that follow."""
    start = key.start_mark.index
    limits = [other.start_mark.index for other, _ in mapping.value]
    if mapping.flow_style:
        limits.append(mapping.end_mark.index - len("}"))
    else:
        limits.append(mapping.end_mark.index)
    limit = min(index for index in limits if index > start)
    end = max(token.end_mark.index for token in yaml.scan(text) if token.start_mark.index < limit)
    return start, len(text[:end].rstrip())


def _one_line(value: object) -> str:
    # Quoted, or Dask would read an account 0123 as a number.
    return yaml.safe_dump(
        value,
        default_style='"',
        default_flow_style=True,
        width=math.inf,
        allow_unicode=True,
        sort_keys=False,
    ).strip()


def _set_in_braces(text: str, place: _Place, value: object) -> str:
    written = _one_line(value)
    for key in reversed(place.keys[1:]):
        written = f"{{{key}: {written}}}"
    entry = f"{place.keys[0]}: {written},"
    if place.key is None:
        start = text.index("{", place.mapping.start_mark.index) + 1
        return f"{text[:start]}{entry} {text[start:]}"
    start, end = _span(text, place.mapping, place.key)
    return text[:start] + entry + text[end:]


def _set_in_block(text: str, place: _Place, value: object) -> str:
    last_key, _ = place.mapping.value[-1]
    lines = _block(place.keys, value, indent=last_key.start_mark.column)
    if place.key is None:
        _, end = _span(text, place.mapping, last_key)
        return _insert_lines(text, end, lines)
    start, end = _span(text, place.mapping, place.key)
    before = text[:start] + lines[0].lstrip()
    return _insert_lines(before + text[end:], len(before), lines[1:])


def _block(keys: Keys, value: object, indent: int) -> list[str]:
    lines = [" " * (indent + 2 * depth) + f"{key}:" for depth, key in enumerate(keys)]
    if isinstance(value, list | tuple):
        margin = " " * (indent + 2 * len(keys))
        lines += [f"{margin}- {_one_line(item)}" for item in value]
    else:
        lines[-1] += f" {_one_line(value)}"
    return lines


def _line_end(text: str, index: int) -> int:
    return index + len(re.split("[\r\n]", text[index:], maxsplit=1)[0])


def _insert_lines(text: str, index: int, lines: list[str]) -> str:
    """Put the lines below the one that holds this index."""
    newline = "\r\n" if "\r\n" in text else "\n"
    if not text.strip():
        return newline.join([*lines, ""])
    end = _line_end(text, index)
    return newline.join([text[:end], *lines]) + (text[end:] or newline)


def _settings(document: Any, keys: Keys = ()) -> dict[Keys, object]:
    """Return each value that a loaded file holds, by its nested keys."""
    if document is None:
        return {}
    if not isinstance(document, dict):
        return {keys: repr(document)}  # as a NaN is not equal to itself
    settings = {}
    for key, value in document.items():
        settings.update(_settings(value, (*keys, _canonical(key))))
    return settings


def _check_the_rest(before: str, after: str, keys: Keys) -> None:
    def others(text: str) -> dict[Keys, object]:
        settings = _settings(yaml.safe_load(text))
        return {own: value for own, value in settings.items() if own[: len(keys)] != keys}

    if others(before) != others(after):
        raise ValueError(f"an alias ties {'.'.join(keys)} to other settings")
