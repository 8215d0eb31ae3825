"""Fused, in-place optimizers for NumPy arrays.

>>> params = {"w": np.zeros(2)}
>>> opt = fastopt.Adam(lr=0.1)
>>> for _ in range(200):
...     grads = {"w": 2 * (params["w"] - 1)}
...     opt.step(params, grads)
>>> params["w"].round(2)
array([1., 1.])
"""

from contextlib import suppress as _suppress
from importlib import import_module as _import_module

from fastopt import _runtime, reference
from fastopt._engine.fastopt_core import Outer, Rows, get_num_threads, set_num_threads
from fastopt._matrix.muon import Muon
from fastopt._matrix.soap import SOAP
from fastopt._optimizer import Optimizer
from fastopt._runtime import __version__, info
from fastopt.functional import (
    adadelta_step,
    adagrad_step,
    adam_step,
    adamax_step,
    ewma_step,
    global_norm,
    lion_step,
    momentum_step,
    nadam_step,
    radam_step,
    rmsprop_step,
    sgd_step,
)
from fastopt.optimizers import (
    SGD,
    Adadelta,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Lion,
    Momentum,
    NAdam,
    RAdam,
    RMSProp,
    ScheduleFreeAdamW,
)

__all__ = [
    "SGD",
    "SOAP",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Lion",
    "Momentum",
    "Muon",
    "NAdam",
    "Optimizer",
    "Outer",
    "RAdam",
    "RMSProp",
    "Rows",
    "ScheduleFreeAdamW",
    "__version__",
    "adadelta_step",
    "adagrad_step",
    "adam_step",
    "adamax_step",
    "ewma_step",
    "get_num_threads",
    "global_norm",
    "info",
    "lion_step",
    "momentum_step",
    "nadam_step",
    "radam_step",
    "reference",
    "rmsprop_step",
    "set_num_threads",
    "sgd_step",
]

_ADAPTERS = "mpi", "scipy", "sklearn", "torch"

_runtime.configure_threads()
# Importing threadpoolctl sets an environment variable. An import statement could be made lazy.
with _suppress(ImportError), _runtime.discard_new_environment_variables():
    _import_module("fastopt._threadpoolctl")


def __getattr__(name: str) -> object:
    """Import an adapter module, and the library that it depends on, on first use."""
    if name in _ADAPTERS:
        return _import_module(f"{__name__}.{name}")
    hints = [f"; fastopt calls it {export}" for export in __all__ if export.lower() == name.lower()]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}{''.join(hints)}")
