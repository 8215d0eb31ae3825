"""Converts between torch's tensors and the arrays that the engine reads."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from fastopt import Rows
from fastopt._config import Values
from fastopt._types import Array
from fastopt.torch._dlpack import view_as_array

PARAM_DTYPES = torch.float32, torch.float64, torch.complex64, torch.complex128


def find_unsupported_reason(param: Tensor) -> str | None:
    """Return why the parameter cannot be stepped, as the end of a sentence."""
    if is_lazy(param):
        return "is uninitialized; run a forward pass first"
    if type(param).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return f"is a {type(param).__name__}, which has no dense storage; use torch.optim for it"
    if not param.is_cpu:
        return f"is on {param.device}, and fastopt steps only on the CPU; use torch.optim for it"
    if param.dtype not in PARAM_DTYPES:
        return (
            f"is {param.dtype}, and fastopt steps only float32, float64 and their complex types; "
            "keep the weights in float32, and run the model under torch.autocast"
        )
    if param.layout is not torch.strided or param.is_conj() or param.is_neg():
        return "is sparse or lazily conjugated; create the parameter from a dense, resolved copy"
    return None


def check_trainable_params(group: Values, group_index: int) -> None:
    """An unsupported tensor may stay in a group for as long as it is frozen."""
    for index, param in enumerate(group["params"]):
        if (
            param.requires_grad
            and not is_lazy(param)
            and (reason := find_unsupported_reason(param))
        ):
            raise TypeError(f"{format_param_name(group, group_index, index)} {reason}")


def format_param_name(group: Values, group_index: int, param_index: int) -> str:
    if param_index < len(names := group.get("param_names", ())):
        return f"the parameter {names[param_index]}"
    return f"parameter {param_index} of group {group_index}"


def convert_gradient(grad: Tensor) -> Any:
    """Convert any gradient, including a sparse, complex or half-precision one, for the engine."""
    if grad.is_sparse and grad.sparse_dim() == 1:
        return _convert_to_rows(grad, is_lazy=False)
    return _view_values(grad.to_dense())


def convert_lazy_gradient(grad: Tensor) -> Any:
    if not grad.is_sparse:
        return convert_gradient(grad)
    if grad.sparse_dim() != 1:
        raise ValueError(
            "SparseAdam updates whole rows, so a sparse gradient must have sparse_dim() == 1, not "
            f"{grad.sparse_dim()}; use torch.optim.SparseAdam for this parameter"
        )
    return _convert_to_rows(grad, is_lazy=True)


def _convert_to_rows(grad: Tensor, is_lazy: bool) -> Rows:
    return Rows(grad._indices()[0].numpy(), _view_values(grad._values()), lazy=is_lazy)


def _view_values(tensor: Tensor) -> Array:
    tensor = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))
    array = view_as_array(tensor.resolve_conj().resolve_neg())
    if array is None:
        raise TypeError(f"a gradient of shape {tuple(tensor.shape)} has no memory on the CPU")
    return array


def view_state(tensor: Tensor, is_complex: bool) -> Array | None:
    """bfloat16 becomes the engine's bit patterns. A complex one has a last axis of two parts."""
    array = view_as_array(tensor)
    if array is not None and is_complex and tensor.dtype == torch.bfloat16:
        return array.view(np.uint32)[..., 0]
    return array


def copy_to_tensor(array: Array) -> Tensor:
    """The inverse of `view_state`. The copy has the same strides, and torch's own storage."""
    if array.dtype == np.uint32:
        array = array[..., None].view(np.uint16)
    tensor = torch.from_numpy(array if array.flags.writeable else array.copy("K")).clone()
    return tensor.view(torch.bfloat16) if array.dtype == np.uint16 else tensor
