"""Imports point down the layers of docs/architecture.md."""

import ast
import subprocess
import sys

import pytest
from helpers import ROOT

PACKAGE = ROOT / "ddim_ext"
LAYERS = [
    ["checks"],
    ["core", "options"],
    ["runtime"],
    ["models"],
    ["io", "schedulers"],
    ["calibration", "data"],
    ["specs", "editing"],
    ["pipeline", "hub"],
    ["samplers", "exporting"],
    ["training", "evaluation"],
    ["commands"],
    ["__init__"],
    ["cli"],
    ["__main__"],
]
HEIGHTS = {name: height for height, names in enumerate(LAYERS) for name in names}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("path", sorted(PACKAGE.rglob("*.py")), ids=lambda path: str(path.relative_to(PACKAGE)))
def test_imports_point_down(path):
    own = path.relative_to(PACKAGE).with_suffix("").parts[0]
    assert own in HEIGHTS
    for name in imported_by(path):
        if name[0] == "ddim_ext":
            other = (*name, "__init__")[1]
            assert other == own or HEIGHTS[other] < HEIGHTS[own], name
        elif own in ("checks", "core"):
            assert name[0] not in ("diffusers", "accelerate", "huggingface_hub", "pathlib", "os", "PIL"), name


def test_any_module_can_be_imported_first():
    modules = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in sorted(PACKAGE.rglob("[a-z]*.py"))]
    program = f"""
import importlib, sys
for module in {modules}:
    for loaded in [name for name in sys.modules if name.startswith("ddim_ext")]:
        del sys.modules[loaded]
    importlib.import_module(module)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
