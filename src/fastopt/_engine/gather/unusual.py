"""The name under which pickles of format versions 1 to 4 store `NamedTupleNode`."""

from fastopt._engine.containers import NamedTupleNode

Named = NamedTupleNode
