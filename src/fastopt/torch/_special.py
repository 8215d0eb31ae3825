"""Pickles of format version 4 name this module."""

from fastopt.torch._variants import RunningNAdam

__all__ = ["RunningNAdam"]
