"""Reads a spec file into keywords. Every value stays text, so that YAML cannot turn 12:00:00 into
43200 or an account 0123 into 83; `options` gives each its type."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ..errors import InvalidOption, InvalidRequest, did_you_mean
from . import foreign_keywords, typed, values
from .frozen import SPEC_AS_TYPED, SPEC_RESOLVED
from .spec_templates import Expander, literal
from .typed import keyword_at

MAX_BYTES = 256 * 1024
MAX_DEPTH = 10
MAX_VALUES = 10_000
Place = tuple[str, ...]
#: What is hard to see in a line that YAML refuses.
_HINTS = {
    ": {{": "quote a value that starts with {{",
    "\xa0": "replace the no-break space here, or in the line before, with a plain one",
    "\t": "use spaces, not tabs",
    "```": "remove the lines with ```",
    "#SBATCH": "quote a value that starts with #",
}
_JSON_STRING_OR_COMMENT = r"""("(?:[^"\\\r\n]|\\.)*"?)|(?<!\S)//[^\r\n]*"""


class Spec(NamedTuple):
    path: Path
    typed: bytes
    system: str | None
    keywords: dict[str, Any]
    lines: dict[Place, int]
    notices: list[str]

    @contextmanager
    def citing(self, overridden: Mapping[str, Any]) -> Iterator[None]:
        """Give a wrong keyword its file and line, unless the caller passed it."""
        try:
            yield
        except InvalidOption as error:
            line = self._line_of(error.path, overridden)
            if line is not None:
                error.args = (f"{self.path}:{line}: {error}",)
            raise

    def _line_of(self, place: Place, overridden: Mapping[str, Any]) -> int | None:
        if not place or place[0] in overridden:
            return None
        if place in self.lines:
            return self.lines[place]
        inherited = place[-1:]  # a pool inherits what it does not set
        if inherited in self.lines and place[-1] not in overridden:
            return self.lines[inherited]
        return self.lines.get(place[:-1])

    def documents(self, keywords: Mapping[str, Any], system: str) -> dict[str, str | bytes]:
        resolved = _literal({"system": system, **keywords}, ())
        text = yaml.dump(resolved, Dumper=_Dumper, sort_keys=False)
        return {SPEC_AS_TYPED: self.typed, SPEC_RESOLVED: text}


class _Dumper(yaml.SafeDumper):
    """Quotes the text None."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("None$"), ["N"])


def _is_path(place: Place, text: str, folder: Path) -> bool:
    keyword = keyword_at(place)
    if keyword == "template":
        return bool(text.strip()) and not values.is_template_text(text)
    if keyword == "python":  # or a command, whose arguments are its own business
        if "/" not in text:
            return False
        return "/" in text.split()[0] or os.path.exists(folder / text)
    return keyword == "workdir" and bool(text.strip())


def _literal(value: Any, place: Place, is_item: bool = False) -> Any:
    """Return what to write, such that reading it as a spec, in any folder, gives this value."""
    if isinstance(value, Mapping):
        return {str(key): _literal(item, (*place, str(key))) for key, item in value.items()}
    if values.is_list(value):
        items = sorted(value, key=str) if isinstance(value, set | frozenset) else value
        return [_literal(item, place, is_item=True) for item in items]
    if value is None or type(value) is int:
        return value
    text = f"{value.total_seconds()}s" if isinstance(value, timedelta) else str(value)
    if _is_path(place, text, Path()) and not is_item:
        text = os.path.join(os.getcwd(), values.path(text))
    if not is_item and typed.at_commas(keyword_at(place), text) != text:
        return [literal(text)]
    return text if keyword_at(place) == "template" else literal(text)


class _Reader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines: dict[Place, int] = {}
        self.values = 0
        self.characters = 0
        self.texts: set[str] = set()
        self.expander = Expander(path.parent.name)

    def error(self, mark: Any, message: str) -> InvalidRequest:
        return InvalidRequest(f"{self.path}:{mark.line + 1}: {message}")

    def syntax_error(self, error: yaml.MarkedYAMLError, text: str) -> InvalidRequest:
        mark = error.problem_mark or error.context_mark
        assert mark
        problem = error.problem
        start = error.context_mark
        if start and start.line != mark.line:  # an open quote or bracket is noticed only later
            problem = f"{error.context} from line {start.line + 1}, {problem}"
        near = "\n".join(text.splitlines()[max(0, mark.line - 1) : mark.line + 1])
        hint = next((f"; {hint}" for sign, hint in _HINTS.items() if sign in near), "")
        return self.error(mark, f"not valid YAML: {problem}{hint}")

    def document(self, text: str) -> Any:
        try:
            depth = 0
            for event in yaml.parse(text, yaml.BaseLoader):  # before anything recurses
                if isinstance(event, yaml.CollectionStartEvent):
                    depth += 1
                elif isinstance(event, yaml.CollectionEndEvent):
                    depth -= 1
                self.check_limits(event.start_mark, depth)
            self.values = 0
            root = yaml.compose(text, yaml.BaseLoader)
        except yaml.MarkedYAMLError as error:
            raise self.syntax_error(error, text) from None
        if root is None:
            raise InvalidRequest(f"{self.path}: the spec is empty")
        if not isinstance(root, yaml.MappingNode):
            raise self.error(
                root.start_mark, "a spec is a mapping, with lines such as `system: slurm`"
            )
        for key, _ in root.value:
            if isinstance(key, yaml.ScalarNode) and key.value in foreign_keywords.FILES:
                raise self.error(key.start_mark, foreign_keywords.FILES[key.value])
        return self.value(root, (), 1)

    def comments_like_directives(self, text: str) -> Iterator[str]:
        read = "\n".join(self.texts)
        for number, line in enumerate(text.splitlines(), 1):
            match = re.match(rf"[\s-]*(?:[\w-]+:\s+)?({typed.DIRECTIVE})", line)
            if match and match[1].strip() not in read:
                yield (
                    f"{self.path}:{number}: {match[1].strip()!r} is a comment to YAML, and is not "
                    "sent. Make it an item of the batch system's own list, such as slurm_extra"
                )

    def check_limits(self, mark: Any, depth: int) -> None:
        self.values += 1
        if depth > MAX_DEPTH:
            raise self.error(mark, f"nested deeper than the limit of {MAX_DEPTH} levels")
        if self.values > MAX_VALUES or self.characters > 4 * MAX_BYTES:
            raise self.error(
                mark, f"larger than the limit of {MAX_VALUES} values or 1 MiB expanded"
            )

    def value(self, node: yaml.Node, place: Place, depth: int, is_item: bool = False) -> Any:
        self.check_limits(node.start_mark, depth)  # again, because aliases multiply
        if not node.tag.startswith("tag:yaml.org,2002:") or "python" in node.tag:
            raise self.error(node.start_mark, f"the tag {node.tag} is not supported")
        if isinstance(node, yaml.MappingNode):
            return self.mapping(node, place, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, place, depth + 1, is_item=True) for item in node.value]
        assert isinstance(node, yaml.ScalarNode)
        text = typed.text(keyword_at(place), node)
        if text is None:
            return None
        self.texts.add(text)
        if node.style is None and re.fullmatch("[\u2018-\u201f].*[\u2018-\u201f]", text):
            raise self.error(node.start_mark, f"{'.'.join(place)}: use straight quotes, not curly")
        # JSON writes a character beyond the first plane as two escapes.
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        try:
            if keyword_at(place) != "template":
                text = self.expander.expand(text)
            self.characters += len(text)
            if _is_path(place, text, self.path.parent) and not is_item:
                return self.beside(text)
        except InvalidRequest as error:
            raise self.error(node.start_mark, f"{'.'.join(place)}: {error}") from None
        return text if is_item else typed.at_commas(keyword_at(place), text)

    def beside(self, text: str) -> str:
        """Return a path as from the spec's folder."""
        start = os.path.expandvars(text)
        # An unset variable is refused only later, as a keyword may override this value.
        if start.startswith(("/", "$")):
            return text
        return str(self.path.parent / os.path.expanduser(start))

    def mapping(self, node: yaml.MappingNode, place: Place, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        holds_names = place == ("pools",) or keyword_at(place) == "env"
        # Merges first, so that the lines noted last are those of the values that win.
        for key_node, item in sorted(node.value, key=lambda pair: pair[0].value != "<<"):
            mark = key_node.start_mark
            if not isinstance(key_node, yaml.ScalarNode):
                hint = "a key must be plain text; quote a value that starts with {{"
                raise self.error(mark, f"{'.'.join(place)}: {hint}")
            key = key_node.value if holds_names else key_node.value.replace("-", "_")
            if key == "<<":
                parts = item.value if isinstance(item, yaml.SequenceNode) else [item]
                for part in reversed(parts):
                    if not isinstance(part, yaml.MappingNode):
                        raise self.error(mark, "<< takes a mapping, or a list of them")
                    merged |= self.value(part, place, depth + 1)
                continue
            if key in own:
                raise self.error(mark, f"{key} is already set on line {self.lines[(*place, key)]}")
            self.lines[(*place, key)] = mark.line + 1
            own[key] = self.value(item, (*place, key), depth + 1)
        return merged | own


def _content(file: Path) -> bytes:
    try:
        if file.exists() and not file.is_file():
            raise InvalidRequest(f"{file} is not a spec file")
        with open(file, "rb") as opened:
            content = opened.read(MAX_BYTES + 1)
    except OSError as error:
        raise InvalidRequest(f"Cannot read the spec {file}: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise InvalidRequest(f"{file}: larger than the limit of {MAX_BYTES // 1024} KiB for a spec")
    return content


def _decoded(file: Path, content: bytes) -> str:
    try:
        text: str = yaml.reader.Reader(content).buffer
    except yaml.reader.ReaderError as error:
        if error.encoding == "unicode":
            before = content.decode("utf-8", "replace")[: error.position]
            problem = f"holds the control character U+{error.character:04X}"
        else:
            before = content.decode("latin-1")[: error.position]
            problem = "not UTF-8 text; save it as UTF-8"
        line = len((before + ".").splitlines())
        raise InvalidRequest(f"{file}:{line}: {problem}") from None
    return text.removeprefix("\ufeff").removesuffix("\0")


def read(path: str | os.PathLike[str]) -> Spec:
    """Read a spec. Raises InvalidRequest, with the file and the line of the mistake."""
    file = Path(os.path.expandvars(path)).expanduser()
    # The folder is resolved but not the file: a link to a common spec belongs to its own folder.
    file = Path(os.path.realpath(file.parent)) / file.name
    content = _content(file)
    text = _decoded(file, content)
    if file.suffix.lower() == ".json" or text.lstrip().startswith("{"):
        # JSON may be indented with tabs, and editors let it have comments.
        text = re.sub(_JSON_STRING_OR_COMMENT, r"\1", text.replace("\t", " "))

    reader = _Reader(file)
    keywords = reader.document(text)
    system = keywords.pop("system", None)
    if system is None:
        for key in keywords:  # or a misspelling would make it a local cluster
            if key == "batch_system" or did_you_mean(key, ["system"]):
                line = reader.lines[(key,)]
                raise InvalidRequest(f"{file}:{line}: unknown keyword {key}; did you mean system?")
    return Spec(
        path=file,
        typed=content,
        system=str(system).lower() if system else None,
        keywords=keywords,
        lines=reader.lines,
        notices=list(reader.comments_like_directives(text)),
    )
