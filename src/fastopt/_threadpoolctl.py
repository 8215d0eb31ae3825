"""Registers the thread pool with threadpoolctl, if that is installed."""

import sys

from threadpoolctl import LibController, register  # requires threadpoolctl >= 3.2

from fastopt._engine import fastopt_core
from fastopt._runtime import __version__


class Controller(LibController):
    user_api = internal_api = "fastopt"
    filename_prefixes = ("fastopt_core",)

    def get_num_threads(self) -> int:
        return fastopt_core.get_num_threads()

    def set_num_threads(self, num_threads: int) -> None:
        if num_threads >= 1:  # smaller values are ignored, as they are for BLAS
            fastopt_core.set_num_threads(num_threads)

    def get_version(self) -> str:
        return __version__


register(Controller)
# Under `python -m threadpoolctl`, __main__ is a second copy of the module.
if getattr(getattr(sys.modules.get("__main__"), "__spec__", None), "name", None) == "threadpoolctl":
    sys.modules["__main__"].register(Controller)
