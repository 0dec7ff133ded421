"""Imports run downwards, so that each folder can be read without those above it."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest

from tests.helpers import ROOT

# From the top. A module belongs to the longest name that it starts with.
ORDER = [
    "_cli",
    "_server",
    "_vllm",
    "_measure",
    "_run",
    "_memory",
    "_text",
    "_reuse",
    "_hf",
    "_traces",
    "_stream",
    "_saving",
    "_base",
    "kernels",
]
PACKAGE = ROOT / "kvstream_torch"
FILES = [*PACKAGE.glob("_*/**/*.py"), *(PACKAGE / "kernels").glob("**/*.py")]


def level(module):
    names = [name for name in ORDER if f"{module}.".startswith(f"kvstream_torch.{name}.")]
    return ORDER.index(max(names, key=len))


def imports(node, package):
    """Every module that is imported at run time, inside functions too."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        module = resolve_name("." * node.level + (node.module or ""), package)
        yield from (f"{module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports(child, package)


@pytest.fixture(scope="module")
def edges():
    found = []
    for path in FILES:
        parts = path.relative_to(ROOT).with_suffix("").parts
        tree = ast.parse(path.read_text("utf-8"))
        found += [(".".join(parts), target) for target in imports(tree, ".".join(parts[:-1]))]
    return found


def test_no_module_imports_one_above_it(edges):
    ours = [edge for edge in edges if edge[1].startswith("kvstream_torch.")]
    assert {level(module) for module, _ in ours} >= {0, len(ORDER) - 1}
    assert [(module, target) for module, target in ours if level(target) < level(module)] == []


def test_no_modules_import_each_other_in_a_circle(edges):
    modules, graph = {module for module, _ in edges}, TopologicalSorter()
    for module, target in edges:
        graph.add(module, *{target, target.rpartition(".")[0]} & modules)
    order = list(graph.static_order())  # raises CycleError, which names the circle
    assert order.index("kvstream_torch._stream.store") < order.index("kvstream_torch._cli.models")


def test_only_the_adapter_and_those_above_it_import_transformers(edges):
    users = {level(module) for module, target in edges if target.split(".")[0] == "transformers"}
    assert max(users) == ORDER.index("_hf")


def test_one_folder_imports_vllm(edges):
    users = {level(module) for module, target in edges if target.split(".")[0] == "vllm"}
    assert users == {ORDER.index("_vllm")}


def test_no_two_classes_share_a_name():
    nodes = (node for path in FILES for node in ast.walk(ast.parse(path.read_text("utf-8"))))
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert names["Engine"] and [name for name, count in names.items() if count > 1] == []
