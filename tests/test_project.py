"""The shape of the project: its layers, its wheel and its manual."""

import ast
import graphlib
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.data import ROOT

PACKAGES = ["cli", "client", "hal", "protos", "server"]
ENGINES = ["ai_edge_litert.interpreter", "onnxruntime", "numba"]
IN_ENGINES = [*ENGINES, "nnhal.server.kernels.compiler", "nnhal.server.engine.loader"]
FORBIDDEN = {
    "hal": ["grpc", "nnhal.client", "nnhal.server", "nnhal.cli", *ENGINES],
    "client": ["nnhal.server", "nnhal.cli", *ENGINES],
    "server": ["nnhal.client", "nnhal.cli"],
    "server/device": ["grpc", "google.protobuf", "nnhal.protos", "nnhal.server.rpc", *IN_ENGINES],
    "server/rpc": IN_ENGINES,
    "server/engine": ["grpc", "nnhal.server.rpc", "nnhal.server.device"],
    "server/kernels": ["grpc", "nnhal.server.rpc", "nnhal.server.device"],
}
# Model.save and Model.load import them when called, since they build Models.
LATE_IMPORTS = {"nnhal.hal.model": {"nnhal.hal.wire.model_file", "nnhal.hal.loading"}}


def imports_of(path):
    """Those that run: an annotation alone may name any type."""
    body = ast.parse(path.read_text()).body
    run = [
        each for each in body if not (isinstance(each, ast.If) and ast.unparse(each.test) == "TYPE_CHECKING")
    ]
    for node in (node for statement in run for node in ast.walk(statement)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", FORBIDDEN)
def test_imports_run_one_way(layer):
    prefixes = tuple(f"{name}." for name in FORBIDDEN[layer])
    files = list((ROOT / layer).rglob("*.py"))
    assert files
    assert not [
        (str(file), name) for file in files for name in imports_of(file) if f"{name}.".startswith(prefixes)
    ]


def test_no_import_runs_in_a_circle():
    files = {
        ".".join(["nnhal", *path.relative_to(ROOT).with_suffix("").parts]).removesuffix(".__init__"): path
        for package in PACKAGES
        for path in (ROOT / package).rglob("*.py")
    }
    graph = {}
    for module, path in files.items():
        named = {name if name in files else name.rpartition(".")[0] for name in imports_of(path)}
        graph[module] = (named & set(files)) - LATE_IMPORTS.get(module, set())
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(files)


def test_the_wheel_holds_every_source_file(tmp_path):
    source = tmp_path / "source"
    for package in PACKAGES:
        shutil.copytree(ROOT / package, source / package, ignore=shutil.ignore_patterns("__pycache__"))
    expected = {f"nnhal/{path.relative_to(source)}" for path in source.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = f"from setuptools.build_meta import build_wheel; build_wheel({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-P", "-c", build], cwd=source, check=True, capture_output=True)
    [wheel] = tmp_path.glob("*.whl")
    assert {name for name in zipfile.ZipFile(wheel).namelist() if name.startswith("nnhal/")} == expected


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def python_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))


@pytest.mark.parametrize("page", [page for page in PAGES if python_of(page)], ids=lambda page: page.name)
def test_the_manuals_examples_run(page, tmp_path):
    (tmp_path / "page.py").write_text(python_of(page))
    result = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_manuals_links_lead_somewhere():
    links = [
        (page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    ]
    assert not [(page.name, link) for page, link in links if not (page.parent / link).exists()]
    indexed = {Path(link).name for page, link in links if page.name == "README.md"}
    assert {page.name for page in PAGES[1:]} <= indexed
