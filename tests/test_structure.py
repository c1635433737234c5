"""The package's imports run in one direction, and what an editor shows is there."""

import ast
import inspect
from functools import cache
from graphlib import TopologicalSorter

import pytest

import trainloop
from tests.support import ROOT
from trainloop.testing import assert_resumes_exactly

# A part may import itself and the layers after its own. All other files come last.
LAYERS = [
    {"__init__", "__main__"},
    {"cli"},
    {"testing"},
    {"trainer"},
    {"run"},
    {"data", "checkpoint", "reporting"},
    {"tracking", "parallel"},
]


def name_of(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(parts[:-1] if parts[-1] == "__init__" else parts)


@cache
def trees():
    # Not a global, since `assert_resumes_exactly` hashes every test module's globals at each step.
    return {name_of(path): ast.parse(path.read_text()) for path in ROOT.glob("trainloop/**/*.py")}


def imports_of(module):
    """All of them: those inside a function and under TYPE_CHECKING too."""
    found = set()
    for node in ast.walk(trees()[module]):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            inner = [f"{node.module}.{alias.name}" for alias in node.names]
            found |= {name if name in trees() else node.module for name in inner}
    return found & trees().keys()


def part_of(module):
    return module.split(".")[1] if "." in module else "__init__"


def depth_of(module):
    return next((n for n, layer in enumerate(LAYERS) if part_of(module) in layer), len(LAYERS))


def test_imports_run_only_downwards():
    wrong = [
        f"{module} imports {other}"
        for module in trees()
        for other in imports_of(module)
        if part_of(other) != part_of(module)
        and depth_of(other) <= depth_of(module)
        and not depth_of(other) == depth_of(module) == len(LAYERS)
    ]
    assert wrong == []


def test_no_files_import_each_other_in_a_circle():
    order = TopologicalSorter({module: imports_of(module) for module in trees()}).static_order()
    assert set(order) == trees().keys()


def test_every_file_and_class_says_what_it_is_for():
    silent = [
        f"{module} {getattr(node, 'name', '')}"
        for module, tree in trees().items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Module | ast.ClassDef) and not ast.get_docstring(node)
    ]
    assert silent == ["trainloop.__main__ "]


PUBLIC = [getattr(trainloop, name) for name in trainloop.__all__] + [assert_resumes_exactly]


@pytest.mark.parametrize("public", PUBLIC, ids=lambda public: public.__name__)
def test_every_public_function_method_and_setting_has_a_docstring(public):
    tree = ast.parse(inspect.getsource(public))
    members = tree.body[0].body if inspect.isclass(public) else tree.body
    silent = []
    for node, following in zip(members, [*members[1:], None], strict=True):
        if isinstance(node, ast.FunctionDef) and not ast.get_docstring(node):
            silent.append(node.name)
        elif isinstance(node, ast.AnnAssign) and not isinstance(following, ast.Expr):
            silent.append(node.target.id)
    assert [name for name in silent if not name.startswith("_")] == []
