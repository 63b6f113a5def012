"""Jinja in a spec's values: expressions and conditions, but nothing that could run for long."""

import os
import re
from functools import cache
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError

from ..errors import InvalidRequest, did_you_mean

MAX_LENGTH = 64 * 1024
#: Names, filters and calls, in a whole spec.
MAX_OPERATIONS = 500
_FILTERS = (
    *("d", "default", "lower", "upper", "capitalize", "title", "trim", "replace", "first", "last"),
    *("int", "float", "string", "length", "abs", "min", "max"),
)
_METHODS = {
    *("get", "lower", "upper", "split", "rsplit", "partition", "rpartition", "replace"),
    *("strip", "lstrip", "rstrip", "startswith", "endswith", "removeprefix", "removesuffix"),
}
_TESTS = ("defined", "undefined", "none", "in", "eq", "ne", "string", "number")
_STATEMENTS = (nodes.Output, nodes.If)


def _replace(text: object, old: object, new: object, count: int = -1) -> str:
    if len(str(text)) + str(text).count(str(old)) * len(str(new)) > 2 * MAX_LENGTH:
        raise SecurityError("the result is too long")
    return str(text).replace(str(old), str(new), count)


def _not_none(value: object) -> object:
    if value is None:
        raise jinja2.UndefinedError("a value is missing; give env.get a default")
    return value


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["*", "**", "%"])

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "**" or not all(isinstance(side, int | float) for side in (left, right)):
            raise SecurityError(f"{operator} is not allowed here")
        return super().call_binop(context, operator, left, right)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return attr in _METHODS

    def wrap_str_format(self, value: Any) -> None:
        """Jinja would let `format` past that check, and a field can be gigabytes wide."""

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(function, jinja2.Undefined) and function.__name__ == "replace":
            return _replace(function.__self__, *args, **kwargs)
        return super().call(context, function, *args, **kwargs)


@cache
def _sandbox() -> _Sandbox:
    sandbox = _Sandbox(
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        finalize=_not_none,
        comment_start_string="\0{",  # the shell's ${#list} is no comment
    )
    sandbox.globals.clear()
    sandbox.filters = {name: sandbox.filters[name] for name in _FILTERS} | {"replace": _replace}
    sandbox.tests = {name: sandbox.tests[name] for name in _TESTS}
    return sandbox


def literal(text: str) -> str:
    """The template that gives this text."""
    return re.sub(r"\{(?=[{%\r])|\r", _as_expression, text) if _is_template(text) else text


def _as_expression(match: re.Match[str]) -> str:
    return f"{{{{ {match[0]!r} }}}}"


def _is_template(text: str) -> bool:
    return "{{" in text or "{%" in text


class Expander:
    """For the values of one spec."""

    def __init__(self, folder_name: str) -> None:
        self._values = {"dir": folder_name, "env": dict(os.environ)}
        self._operations = 0
        self._known: dict[str, str] = {}

    def expand(self, text: str) -> str:
        if not _is_template(text):
            return text
        if text not in self._known:
            try:
                self._known[text] = self._render(text)
            except Exception as error:  # an expression can raise anything
                lack = "'dict object' has no attribute"
                problem = str(error).replace(lack, "the environment lacks") or type(error).__name__
                raise InvalidRequest(f"in the template: {problem}") from None
        return self._known[text]

    def _render(self, text: str) -> str:
        tree = _sandbox().parse(text)
        if any(not isinstance(node, _STATEMENTS) for node in tree.find_all(nodes.Stmt)):
            raise SecurityError("only expressions and `if` are allowed")
        self._operations += sum(1 for _ in tree.find_all((nodes.Name, nodes.Filter, nodes.Call)))
        if self._operations > MAX_OPERATIONS:
            raise SecurityError(f"more than the limit of {MAX_OPERATIONS} operations in one spec")
        for name in {node.name for node in tree.find_all(nodes.Name)} - self._values.keys():
            hint = did_you_mean(name, self._values) or "; there are dir and env"
            raise jinja2.UndefinedError(f"{name} is undefined{hint}")
        expanded = _sandbox().from_string(tree).render(self._values)
        if len(expanded) > MAX_LENGTH:
            raise SecurityError(f"the result is longer than the limit of {MAX_LENGTH} characters")
        return expanded
