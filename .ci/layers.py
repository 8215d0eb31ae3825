"""Checks that the package's modules import each other in one direction only."""

import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "src" / "fastopt"
IMPORT = re.compile(r"^ *from fastopt\b\.?([\w.]*) c?import (\([^)]*\)|.*)", re.MULTILINE)


def read_layer_imports() -> dict[str, set[str]]:
    """A layer is a module or a directory at the top of the package."""
    layers = {path.stem for path in PACKAGE.iterdir()}
    imports: dict[str, set[str]] = {}
    for path in [*PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.p[xy][dix]")]:
        if path.suffix == ".pyi":  # a stub's imports never run
            continue
        layer = Path(path.relative_to(PACKAGE).parts[0]).stem
        for module, names in IMPORT.findall(path.read_text("utf-8")):
            used = {module.partition(".")[0]} if module else set(re.findall(r"\w+", names))
            imports.setdefault(layer, set()).update(used & layers - {layer})
    return imports


def find_violations() -> Iterator[str]:
    imports = read_layer_imports()
    for layer in imports["_engine"] - {"_kernels"}:
        yield f"the engine imports {layer}, which is a higher layer"
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        yield f"import cycle between layers: {error.args[1]}"


if __name__ == "__main__":
    sys.exit("\n".join(find_violations()) or None)
