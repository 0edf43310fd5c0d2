"""The client's modules import one way, and both flavours offer the same names."""

import ast
import graphlib

import nnhal.client
import nnhal.client.aio
from tests.data import ROOT


def test_no_import_runs_in_a_circle():
    files = {
        ".".join(["nnhal", *path.relative_to(ROOT).with_suffix("").parts]).removesuffix(".__init__"): path
        for path in (ROOT / "client").rglob("*.py")
    }
    graph = {name: set() for name in files}
    for name, path in files.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                named = [f"{node.module}.{alias.name}" for alias in node.names]
                graph[name] |= {each if each in files else node.module for each in named} & set(files)
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(files)


def test_both_flavours_have_the_same_names():
    assert set(nnhal.client.__all__) ^ set(nnhal.client.aio.__all__) == {"Blocking", "Asyncio"}
