"""Imports run downward through the packages, in the order that docs/code.md lists them."""

import re

from fixtures import ROOT

PACKAGE_DIRECTORY = ROOT / "src" / "realatm"


def test_packages_import_only_from_lower_layers():
    layers = re.findall(r"^- `(\w+)/`", (ROOT / "docs/code.md").read_text("utf-8"), re.M)
    packages = {path.parent.name for path in PACKAGE_DIRECTORY.glob("*/__init__.py")}
    assert set(layers) == packages - {"temporal"}
    upward_imports = [
        (path.relative_to(PACKAGE_DIRECTORY).as_posix(), imported)
        for index, layer in enumerate(layers)
        for path in (PACKAGE_DIRECTORY / layer).rglob("*.py")
        for imported in re.findall(r"^\s*(?:from|import) realatm\.(\w+)", path.read_text("utf-8"), re.M)
        if imported in layers[:index]
    ]
    assert upward_imports == []
