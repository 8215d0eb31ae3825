"""Creates a torch optimizer class from a custom NumPy optimizer."""

import copyreg
import dataclasses
import functools
import inspect
from annotationlib import Format
from typing import Any

import fastopt
from fastopt.torch._keywords import KeywordSpec
from fastopt.torch._optimizer import Optimizer, ScheduleFreeBase


class _WrappedMeta(type):
    """The metaclass of the classes that `wrap` returns, so that pickle can recreate them."""


def _reduce_wrapped(cls: Any) -> Any:
    return (
        (wrap, (cls._keywords.optimizer_class,)) if "_keywords" in vars(cls) else cls.__qualname__
    )


copyreg.pickle(_WrappedMeta, _reduce_wrapped)


@functools.cache
def wrap(cls: type[fastopt.Optimizer]) -> type[Optimizer]:
    """Return a `torch.optim.Optimizer` subclass for a custom optimizer.

    Parameters
    ----------
    cls : type
        A dataclass that subclasses `fastopt.Optimizer`.

    Returns
    -------
    type
        A subclass of `fastopt.torch.Optimizer`. It takes ``params``, then the fields of `cls`, with
        ``betas`` in place of ``beta1`` and ``beta2``. The same `cls` always gives the same class.

    Raises
    ------
    TypeError
        If `cls` is not a subclass of `fastopt.Optimizer`, has an ``__init__`` whose parameters are
        not its fields, or overrides ``step``.

    Examples
    --------
    >>> import dataclasses
    >>> import torch
    >>> @dataclasses.dataclass
    ... class SignSGD(fastopt.Optimizer):
    ...     lr: float = 0.1
    ...     def direction(self, w, g, state, t):
    ...         return np.sign(g), {}
    >>> w = torch.zeros(2)
    >>> optimizer = fastopt.torch.wrap(SignSGD)([w], lr=0.5)
    >>> w.grad = torch.tensor([4.0, -0.5])
    >>> optimizer.step()
    >>> w
    tensor([-0.5000,  0.5000])
    """
    if not (isinstance(cls, type) and issubclass(cls, fastopt.Optimizer)):
        raise TypeError(f"wrap takes a subclass of fastopt.Optimizer, not {cls!r}")
    fields = {field.name for field in dataclasses.fields(cls) if field.init}
    signature = inspect.signature(cls.__init__, annotation_format=Format.STRING)
    if signature.parameters.keys() - {"self"} != fields:
        raise TypeError(
            f"wrap takes the keywords of {cls.__name__} from its fields, so make it a dataclass, "
            "with __post_init__ in place of __init__"
        )
    if cls.step is not fastopt.Optimizer.step:
        raise TypeError(
            f"{cls.__name__} overrides step, which a torch optimizer never calls; wrap its base "
            "class, and override step in a subclass of the result"
        )
    base = ScheduleFreeBase if issubclass(cls, fastopt.ScheduleFreeAdamW) else Optimizer
    members = {"_keywords": KeywordSpec(cls), "__doc__": cls.__doc__, "__module__": __package__}
    wrapped: Any = _WrappedMeta(cls.__name__, (base,), members)
    result: type[Optimizer] = wrapped
    return result


wrap.__module__ = "fastopt.torch"  # the name that pickles store
