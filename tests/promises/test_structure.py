"""The rules of docs/architecture.md."""

import ast
import re

from support import ROOT

from mpicluster import batch

PACKAGE = ROOT / "mpicluster"


def layers():
    table = (ROOT / "docs/architecture.md").read_text().split("| Modules |")[1].split("\n\n")[0]
    rows = [re.findall(r"`(\w+)/?`", line.split("|")[1]) for line in table.splitlines()[2:]]
    return {name: level for level, row in enumerate(rows) for name in row}


def imported_by(path):
    depth = len(path.relative_to(PACKAGE).parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level == depth:
            names = [node.module] if node.module else [alias.name for alias in node.names]
            yield from (name.split(".")[0] for name in names if not name.startswith("__"))


def test_a_module_imports_only_from_its_own_layer_and_those_above():
    level = layers()
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        if not own.startswith("__"):
            for name in imported_by(path):
                assert level[name] <= level[own], f"{path} imports {name}"
                assert (own, name) != ("cluster", "node")


def test_no_code_outside_batch_names_a_system():
    names = set(batch.names()) - {batch.LOCAL}
    for path in set(PACKAGE.rglob("*.py")) - set(PACKAGE.glob("batch/*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            assert not (isinstance(node, ast.Constant) and node.value in names), path
