"""Tests and benchmarks do not import each other. What they share is in `harness/`."""

import ast

import pytest

from harness import ROOT

FORBIDDEN = {
    "tests": ["benchmarks"],
    "benchmarks": ["tests"],
    "examples": ["tests", "benchmarks"],
    "harness": ["tests", "benchmarks", "examples"],
    "paddle_qcomm": ["harness"],
}


def names_in(folder):
    """What an import of it may start with. A folder of scripts is on `sys.path` itself."""
    is_package = (ROOT / folder / "__init__.py").exists()
    return {folder, *(() if is_package else (file.stem for file in (ROOT / folder).rglob("*.py")))}


def imported_by(source):
    """The first word of each absolute import, also inside a function or by `import_module`."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names.append(node.module)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            names += [word.value for word in node.args[:1] if isinstance(word, ast.Constant)]
    return {name.partition(".")[0] for name in names}


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_a_folder_imports_only_from_below(folder):
    forbidden = set().union(*map(names_in, FORBIDDEN[folder]))
    files = (ROOT / folder).rglob("*.py")
    found = {file: imported_by(file.read_text()) & forbidden for file in files}
    assert found and {file: names for file, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import trainer_step",
        "def f():\n from benchmarks.speed import kernels",
        "importlib.import_module('gpu_kernels')",
    ],
)
def test_an_import_of_a_benchmark_is_found(source):
    assert imported_by(source) & names_in("benchmarks")
