"""The signatures that editors read from the stub equal those of the run-time classes."""

import inspect
import pydoc
import runpy
from pathlib import Path

import pytest

import fastopt

pytest.importorskip("torch")


@pytest.fixture(scope="module")
def stub():
    """The stub's namespace. Its classes are dataclasses, which generate their signatures."""
    return runpy.run_path(str(Path(fastopt.torch.__file__).with_suffix(".pyi")))


def describe_signature(function):
    """Return the positional names in order, and the default of every parameter."""
    parameters = inspect.signature(function).parameters
    positional = [name for name, p in parameters.items() if p.kind is not p.KEYWORD_ONLY]
    return positional, {name: repr(p.default) for name, p in parameters.items()}


def test_stub_exports_the_same_names(stub):
    assert stub["__all__"] == fastopt.torch.__all__


@pytest.mark.parametrize("name", fastopt.torch.__all__)
def test_stub_signature_equals_run_time_signature(stub, name):
    assert describe_signature(stub[name]) == describe_signature(getattr(fastopt.torch, name))


def test_help_shows_keywords_and_defaults():
    text = pydoc.plain(pydoc.render_doc(fastopt.torch.AdamW))
    assert "weight_decay=0.01" in text
    assert "clip_norm=None" in text
