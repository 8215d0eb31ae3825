"""Copies parameter descriptions between numpydoc docstrings, so that each is written once."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

_HEADING = "Parameters\n----------\n"
# An unindented `name : type` line, and the indented description that follows it.
_ENTRY = re.compile(r"^(?P<names>\S.*?)(?: : (?P<type>.*))?(?P<text>(?:\n+ .*)*)$", re.MULTILINE)


def inherit_parameters[T: Callable[..., Any]](*sources: object) -> Callable[[T], T]:
    """Return a decorator that completes the Parameters section of a class or function.

    Each parameter of the signature that the docstring omits is copied from the first of `sources`
    that describes it, with the signature's default. The entries are sorted in signature order.
    """

    def complete_docstring(target: T) -> T:
        before, entries, after = _split_docstring(target.__doc__)
        if not entries and not after:  # no numpydoc sections, as under `python -OO`
            return target
        inherited: dict[str, re.Match[str]] = {}
        for source in reversed(sources):
            inherited |= _split_docstring(source.__doc__)[1]

        texts = []
        for name, parameter in inspect.signature(target).parameters.items():
            if name in entries:
                texts.append(entries[name][0])
            elif name in inherited:
                texts.append(_format_entry(parameter, inherited[name]))
        section = "\n".join(dict.fromkeys(texts))  # one entry may describe several parameters
        target.__doc__ = f"{before}{_HEADING}{section}\n\n{after}"
        return target

    return complete_docstring


@functools.lru_cache(maxsize=16)  # most calls share their sources
def _split_docstring(docstring: str | None) -> tuple[str, dict[str, re.Match[str]], str]:
    """Return the text before the Parameters section, its entries by name, and the text after it."""
    before, heading, remainder = inspect.cleandoc(docstring or "").partition(_HEADING)
    text = remainder if heading else before
    underline = text.find("\n---")  # of the next section's heading
    end = len(text) if underline < 0 else text.rfind("\n", 0, underline) + 1
    if not heading:
        return text[:end], {}, text[end:]
    entries = {
        name.lstrip("*"): entry
        for entry in _ENTRY.finditer(text[:end])
        for name in entry["names"].split(", ")
    }
    return before, entries, text[end:]


def _format_entry(parameter: inspect.Parameter, entry: re.Match[str]) -> str:
    header = f"{parameter.name} : {(entry['type'] or 'object').partition(', default ')[0]}"
    if parameter.default is not parameter.empty:
        header += ", default " + repr(parameter.default).replace("'", '"')
    return header + entry["text"]
