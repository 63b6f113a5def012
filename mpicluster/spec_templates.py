"""Jinja in a spec's values: expressions and conditions, but nothing that could run for long."""

import os
from functools import cache
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError

from .errors import InvalidRequest, did_you_mean

MAX_LENGTH = 64 * 1024
MAX_OPERATIONS = 200
_FILTERS = (
    *("d", "default", "lower", "upper", "capitalize", "title", "trim", "replace", "first", "last"),
    *("int", "float", "string", "length", "abs", "min", "max"),
)
_METHODS = {
    *("get", "lower", "upper", "split", "rsplit", "partition", "rpartition", "replace"),
    *("strip", "lstrip", "rstrip", "startswith", "endswith", "removeprefix", "removesuffix"),
}
_STATEMENTS = (nodes.Output, nodes.If)


def _replace(text: object, old: object, new: object, count: int = -1) -> str:
    if (len(str(text)) + 1) * len(str(new)) > 16 * MAX_LENGTH:
        raise SecurityError("the result is too long")
    return str(text).replace(str(old), str(new), count)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["*", "**", "%"])

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "**" or not all(isinstance(side, int | float) for side in (left, right)):
            raise SecurityError(f"{operator} is not allowed here")
        return super().call_binop(context, operator, left, right)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return attr in _METHODS

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(function, jinja2.Undefined) and function.__name__ == "replace":
            return _replace(function.__self__, *args, **kwargs)
        return super().call(context, function, *args, **kwargs)


@cache
def _sandbox() -> _Sandbox:
    sandbox = _Sandbox(
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        comment_start_string="\0{",  # the shell's ${#list} is no comment
    )
    sandbox.globals.clear()
    sandbox.filters = {name: sandbox.filters[name] for name in _FILTERS} | {"replace": _replace}
    return sandbox


def expand(text: str, folder_name: str) -> str:
    if "{{" not in text and "{%" not in text:
        return text
    values = {"dir": folder_name, "env": dict(os.environ)}
    try:
        tree = _sandbox().parse(text)
        if any(not isinstance(node, _STATEMENTS) for node in tree.find_all(nodes.Stmt)):
            raise SecurityError("only expressions and `if` are allowed")
        if sum(1 for _ in tree.find_all((nodes.Name, nodes.Filter, nodes.Call))) > MAX_OPERATIONS:
            raise SecurityError(f"more than {MAX_OPERATIONS} operations")
        for name in {node.name for node in tree.find_all(nodes.Name)} - values.keys():
            hint = did_you_mean(name, values) or "; there are dir and env"
            raise jinja2.UndefinedError(f"{name} is undefined{hint}")
        expanded = _sandbox().from_string(tree).render(values)
    except Exception as error:  # an expression can raise anything
        problem = str(error).replace("'dict object' has no attribute", "the environment lacks")
        raise InvalidRequest(f"in the template: {problem}") from None
    if len(expanded) > MAX_LENGTH:
        raise InvalidRequest(f"the template gives more than {MAX_LENGTH} characters")
    return expanded
