"""Reads a spec file into keywords. Every value stays text, so that YAML cannot turn 12:00:00 into
43200 or an account 0123 into 83; `options` gives each its type."""

import codecs
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from .errors import InvalidOption, InvalidRequest
from .spec_templates import expand
from .workdirs import SPEC_AS_TYPED, SPEC_RESOLVED

MAX_BYTES = 256 * 1024
MAX_DEPTH = 10
MAX_VALUES = 10_000
Place = tuple[str, ...]


class Spec(NamedTuple):
    path: Path
    typed: bytes
    system: str | None
    keywords: dict[str, Any]
    lines: dict[Place, int]

    @contextmanager
    def citing(self, overridden: Mapping[str, Any]) -> Iterator[None]:
        """Gives a wrong keyword its file and line, unless the caller passed it."""
        try:
            yield
        except InvalidOption as error:
            # A pool inherits what it does not set.
            line = self.lines.get(error.path) or self.lines.get(error.path[-1:])
            if line is None or error.path[0] in overridden:
                raise
            raise InvalidRequest(f"{self.path}:{line}: {error}") from None

    def documents(self, keywords: Mapping[str, Any], system: str) -> dict[str, str | bytes]:
        resolved = yaml.safe_dump(_literal({"system": system, **keywords}), sort_keys=False)
        return {SPEC_AS_TYPED: self.typed, SPEC_RESOLVED: resolved}


def _literal(value: Any) -> Any:
    """Such that reading it as a spec gives the same again."""
    if isinstance(value, Mapping):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [_literal(item) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    text = f"{value.total_seconds()}s" if hasattr(value, "total_seconds") else str(value)
    return text.replace("{", "{{ '{' }}") if "{{" in text or "{%" in text else text


class _Reader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines: dict[Place, int] = {}
        self.values = self.characters = 0

    def error(self, mark: Any, message: str) -> InvalidRequest:
        return InvalidRequest(f"{self.path}:{mark.line + 1}: {message}")

    def document(self, text: str) -> Any:
        try:
            depth = 0
            for event in yaml.parse(text, yaml.BaseLoader):  # before anything recurses
                depth += isinstance(event, yaml.CollectionStartEvent)
                depth -= isinstance(event, yaml.CollectionEndEvent)
                self.check_limits(event.start_mark, depth)
            self.values = 0
            root = yaml.compose(text, yaml.BaseLoader)
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            source = text.split("\n")[mark.line] if mark else ""
            hint = "; quote a value that starts with {{" if ": {{" in source else ""
            raise self.error(mark, f"not valid YAML: {error.problem}{hint}") from None
        except yaml.YAMLError as error:
            raise InvalidRequest(f"{self.path}: not valid YAML: {error}") from None
        if root is None:
            raise InvalidRequest(f"{self.path}: the spec is empty")
        if not isinstance(root, yaml.MappingNode):
            raise self.error(
                root.start_mark, "a spec is a mapping, with lines such as `system: slurm`"
            )
        return self.value(root, (), 1)

    def check_limits(self, mark: Any, depth: int) -> None:
        self.values += 1
        if depth > MAX_DEPTH:
            raise self.error(mark, f"nested deeper than the limit of {MAX_DEPTH} levels")
        if self.values > MAX_VALUES or self.characters > 4 * MAX_BYTES:
            raise self.error(
                mark, f"larger than the limit of {MAX_VALUES} values or 1 MiB expanded"
            )

    def value(self, node: yaml.Node, place: Place, depth: int) -> Any:
        self.check_limits(node.start_mark, depth)  # again, because aliases multiply
        if not node.tag.startswith("tag:yaml.org,2002:") or "python" in node.tag:
            raise self.error(node.start_mark, f"the tag {node.tag} is not supported")
        if isinstance(node, yaml.MappingNode):
            return self.mapping(node, place, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, place, depth + 1) for item in node.value]
        if getattr(node, "style", None) is None and node.value in ("", "~", "null", "Null", "NULL"):
            return None
        # JSON writes a character beyond the first plane as two escapes.
        text = node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        try:
            if place[-1:] != ("template",):
                text = expand(text, self.path.parent.name)
        except InvalidRequest as error:
            raise self.error(node.start_mark, f"{'.'.join(place)}: {error}") from None
        self.characters += len(text)
        if place[-1:] in (("workdir",), ("template",)) and "{%" not in text and text.strip():
            return str(self.path.parent / os.path.expanduser(text))
        return text

    def mapping(self, node: yaml.MappingNode, place: Place, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        holds_names = place == ("pools",) or (place[-1:] == ("env",) and place != ("pools", "env"))
        for key_node, item in node.value:
            mark = key_node.start_mark
            if not isinstance(key_node, yaml.ScalarNode):
                hint = "a key must be plain text; quote a value that starts with {{"
                raise self.error(mark, f"{'.'.join(place)}: {hint}")
            key = key_node.value if holds_names else key_node.value.replace("-", "_")
            if key == "<<" and isinstance(item, yaml.MappingNode):
                merged |= self.value(item, place, depth + 1)
                continue
            if key in own:
                raise self.error(mark, f"{key} is already set on line {self.lines[(*place, key)]}")
            self.lines[(*place, key)] = mark.line + 1
            own[key] = self.value(item, (*place, key), depth + 1)
        return merged | own


def read(path: str | os.PathLike[str]) -> Spec:
    file = Path(path).expanduser()
    # The folder is resolved but not the file: a link to a common spec belongs to its own folder.
    file = Path(os.path.realpath(file.parent)) / file.name
    try:
        if file.exists() and not file.is_file():
            raise InvalidRequest(f"{file} is not a spec file")
        with open(file, "rb") as opened:
            typed = opened.read(MAX_BYTES + 1)
    except OSError as error:
        raise InvalidRequest(f"Cannot read the spec {file}: {error.strerror}") from None
    if len(typed) > MAX_BYTES:
        raise InvalidRequest(f"{file}: larger than the limit of {MAX_BYTES // 1024} KiB for a spec")
    is_wide = typed.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = typed.decode("utf-16" if is_wide else "utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        line = typed.count(b"\n", 0, error.start) + 1
        raise InvalidRequest(f"{file}:{line}: not UTF-8 text; save it as UTF-8") from None
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON may be indented with tabs, and YAML may not

    reader = _Reader(file)
    keywords = reader.document(text)
    system = keywords.pop("system", None)
    return Spec(file, typed, system and str(system), keywords, reader.lines)
