"""Imports point down the layers of docs/architecture.md."""

import ast

import pytest
from helpers import ROOT

PACKAGE = ROOT / "ddim_ext"
LAYERS = {"core": 0, "checks": 0, "options": 2, "jobs": 2, "cli": 3, "__main__": 3, "__init__": 3}
SURFACE = 1


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("path", sorted(PACKAGE.rglob("*.py")), ids=lambda path: str(path.relative_to(PACKAGE)))
def test_imports_point_down(path):
    layer = LAYERS.get(path.relative_to(PACKAGE).with_suffix("").parts[0], SURFACE)
    for name in imported_by(path):
        if name[0] == "ddim_ext":
            assert LAYERS.get((*name, "__init__")[1], SURFACE) <= layer, name
        elif layer == 0:
            assert name[0] not in ("diffusers", "accelerate", "huggingface_hub", "pathlib", "os", "PIL"), name
