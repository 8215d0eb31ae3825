"""Declares what PyInstaller cannot detect: compiled modules' imports, and lazy adapters."""

import dis
from collections.abc import Iterator
from types import CodeType
from typing import Any

from PyInstaller.utils.hooks import collect_submodules, get_module_attribute

hiddenimports = [
    *collect_submodules("fastopt._engine"),
    *collect_submodules("fastopt._kernels"),
    "fastopt._threadpoolctl",
]


def hook(api: Any) -> None:
    """Add only the adapters that the program references, since each has a large dependency."""
    importers = api.module_graph.get_code_using("fastopt").values()
    attributes = {name for code in importers for name in find_loaded_attributes(code)}
    adapters = attributes.intersection(get_module_attribute("fastopt", "_ADAPTERS"))
    api.add_imports(*(f"fastopt.{name}" for name in adapters))


def find_loaded_attributes(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_ATTR":
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):  # a function or a class
            yield from find_loaded_attributes(constant)
