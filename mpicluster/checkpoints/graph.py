"""One digest for definitions and values that refer to each other, perhaps in circles."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from .fingerprints import of_atoms


@dataclass(eq=False)
class Node:
    name: str
    #: Of its own content, in which the others stand by their names.
    digest: bytes = b""
    refers_to: list["Node"] = field(default_factory=list)


def _kinds(nodes: Sequence[Node]) -> dict[Node, int]:
    """Equal numbers for nodes that nothing tells apart, however far one follows them."""
    signatures: dict[Node, object] = {node: (node.name, node.digest) for node in nodes}
    known = 0
    while True:
        numbers: dict[object, int] = {}
        kinds = {node: numbers.setdefault(signatures[node], len(numbers)) for node in nodes}
        if len(numbers) in (known, len(nodes)):
            return kinds
        known = len(numbers)
        signatures = {node: (kinds[node], *map(kinds.get, node.refers_to)) for node in nodes}


def summarise(nodes: Sequence[Node]) -> tuple[bytes, dict[str, str]]:
    """The digest of all, and of each by its name. `nodes` are in the order in which they were met.

    Copies count once: a worker keeps the globals that came with a class when it first saw it.
    """
    kinds = _kinds(nodes)
    distinct = {kinds[node]: node for node in nodes}.values()
    rows = [
        (node.name, node.digest, [kinds[other] for other in node.refers_to]) for node in distinct
    ]
    parts, namesakes = {}, Counter[str]()
    for node in distinct:
        namesakes[node.name] += 1
        number = namesakes[node.name]
        parts[node.name if number == 1 else f"{node.name}#{number}"] = node.digest.hex()[:32]
    return of_atoms(rows), parts
