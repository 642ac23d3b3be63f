"""Imports are acyclic and layered, including function-level and type-only ones."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import napari_covid_severity

ROOT = Path(napari_covid_severity.__file__).parent
# A package may import only itself and the packages before it.
LAYERS = (
    *("filesystem", "errors", "concurrency", "scan", "model", "annotations"),
    *("segmentation", "classification", "lobes", "editing", "results", "measurement", "signing"),
    *("followup", "rendering", "store", "analysis", "staging", "export", "job", "cohort"),
    *("worklist", "pacs", "training", "viewer", "cli", "__main__"),
)
GUI_LIBRARIES = {"napari", "qtpy", "magicgui", "superqt", "vispy", "PyQt5", "PyQt6"}


def get_module_name(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


MODULES = {get_module_name(path): path for path in ROOT.rglob("*.py")}


def iter_imports(path):
    package = get_module_name(path.with_name("__init__.py"))
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield submodule if (submodule := f"{base}.{alias.name}") in MODULES else base


@pytest.fixture(scope="module")
def graph():
    return {name: set(iter_imports(path)) for name, path in MODULES.items() if name != ROOT.name}


def get_layer_index(module):
    """The top-level package re-exports every public name, so it comes last."""
    return LAYERS.index(module.split(".")[1]) if "." in module else len(LAYERS)


def test_imports_follow_layer_order(graph):
    assert f"{ROOT.name}.analysis" in graph[f"{ROOT.name}.job"]
    violations = [
        (name, other)
        for name, imported in graph.items()
        for other in imported & MODULES.keys()
        if get_layer_index(other) > get_layer_index(name)
    ]
    assert violations == []


def test_imports_are_acyclic(graph):
    assert set(TopologicalSorter(graph).static_order()) >= graph.keys()  # CycleError names a cycle


def find_importers(graph, packages):
    return {
        name
        for name, imported in graph.items()
        if any(other.partition(".")[0] in packages for other in imported)
    }


def test_only_viewer_imports_gui_libraries(graph):
    assert {name.split(".")[1] for name in find_importers(graph, GUI_LIBRARIES)} == {"viewer"}


def test_package_does_not_import_checkout(graph):
    assert not find_importers(graph, {"training", "benchmarks", "tests"})
