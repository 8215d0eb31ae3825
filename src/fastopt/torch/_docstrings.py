"""Describes the keywords that the torch classes share, and completes their docstrings."""

from fastopt._docstrings import inherit_parameters
from fastopt.torch._optimizer import Optimizer


class _SharedKeywords:
    """The keywords that the NumPy classes lack, or that have another meaning under torch.

    Parameters
    ----------
    params : iterable
        CPU tensors, ``(name, tensor)`` pairs, or dicts that define parameter groups. The dtypes
        must be float32, float64, complex64 or complex128.
    betas : tuple of (float, float)
        Decay rates ``(beta1, beta2)`` of the first and second moments, each in [0, 1).
    decoupled_weight_decay : bool
        If True, subtract ``lr * weight_decay * w`` together with the update, as in AdamW. If
        False, add ``weight_decay * w`` to the gradient.
    decay_mask : callable or None
        ``decay_mask(index, param)`` returns whether weight decay applies to a parameter, and is
        called once for each. ``index`` is the parameter's index in its group, and ``param`` is a
        NumPy view of it.
    allow_complex : bool
        Whether complex parameters are accepted, and updated as pairs of real numbers.
    foreach : bool or None
        Ignored: every step is fused.
    fused : bool or None
        Ignored: every step is fused.
    maximize : bool
        Maximize the objective, by negating the gradients.
    capturable : bool
        Must be False.
    differentiable : bool
        Must be False.
    """


def document_keywords[T: type[Optimizer]](cls: T) -> T:
    """Add each keyword that the docstring omits, from the shared ones or from the NumPy class."""
    return inherit_parameters(_SharedKeywords, *cls._keywords.optimizer_class.__mro__)(cls)
