"""fastopt and its peers behind one interface, each in its fastest configuration.

A backend takes the parameters and an `OptimizerConfig`, and returns a function of the gradients
that updates the parameters in place. optax cannot do that, so its function returns new parameters.
"""

import functools
import inspect
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import fastopt
from benchmarks.timing import Step
from benchmarks.workloads import Arrays, make_arrays
from fastopt import reference

LR, BETA1, BETA2, EPS = 1e-3, 0.9, 0.999, 1e-8
MIN_PARALLEL_SIZE = 8192  # a smaller array uses the serial Numba loop

Update = Callable[[Any], Any]


@dataclass(frozen=True)
class OptimizerConfig:
    """Momentum uses the "sum" form, which every peer supports."""

    name: str
    eps_mode: str = "outside"
    overrides: tuple[tuple[str, Any], ...] = ()  # keywords that select a peer's formula

    @property
    def keywords(self) -> dict[str, Any]:
        eps_keywords = {"eps": EPS, "eps_mode": self.eps_mode}
        extra: dict[str, dict[str, Any]] = {
            "Momentum": {"form": "sum"},
            "RMSProp": {"beta": BETA2, **eps_keywords},
            "Adam": eps_keywords,
            "Adagrad": eps_keywords,
        }
        return {"lr": LR, **extra.get(self.name, {}), **dict(self.overrides)}


Backend = Callable[[Arrays, OptimizerConfig], Update]


def make_fastopt(params: Arrays, config: OptimizerConfig, **options: Any) -> Update:
    return functools.partial(
        getattr(fastopt, config.name)(**config.keywords, **options).step, params
    )


make_fastopt_bfloat16 = functools.partial(make_fastopt, state_dtype="bfloat16")


def make_naive(params: Arrays, config: OptimizerConfig) -> Update:
    function = functools.partial(
        getattr(reference, f"{config.name.lower()}_step"), **config.keywords
    )
    names = inspect.getfullargspec(function.func).args[2:]
    states = [[np.zeros_like(w) for name in names if name != "t"] for w in params]
    t = 0

    def update(grads: Arrays) -> None:
        nonlocal t
        t += 1
        step = (t,) if "t" in names else ()
        for w, g, state in zip(params, grads, states, strict=True):
            function(w, g, *state, *step)

    return update


def fold_bias_corrections(t: int, config: OptimizerConfig) -> tuple[float, float]:
    """Return Adam's learning rate and ε with the bias corrections folded in."""
    correction = 1 - BETA2**t
    eps = EPS * (correction if config.eps_mode == "inside" else correction**0.5)
    return LR * math.sqrt(correction) / (1 - BETA1**t), eps


def make_numpy_out(params: Arrays, config: OptimizerConfig) -> Update:
    """Adam with no temporaries."""
    states = [(np.zeros_like(w), np.zeros_like(w), np.empty_like(w)) for w in params]
    t = 0

    def update(grads: Arrays) -> None:
        nonlocal t
        t += 1
        lr, eps = fold_bias_corrections(t, config)
        for w, g, (v, s, scratch) in zip(params, grads, states, strict=True):
            v *= BETA1
            v += np.multiply(g, 1 - BETA1, out=scratch)
            s *= BETA2
            s += np.multiply(np.square(g, out=scratch), 1 - BETA2, out=scratch)
            if config.eps_mode == "inside":
                np.sqrt(np.add(s, eps, out=scratch), out=scratch)
            else:
                np.add(np.sqrt(s, out=scratch), eps, out=scratch)
            w -= np.multiply(np.divide(v, scratch, out=scratch), lr, out=scratch)

    return update


def wrap_torch_optimizer(
    params: Arrays, make_optimizer: Callable[[list[Any]], Callable[[], object]]
) -> Update:
    """Run a torch optimizer on views of `params`. Gradients are wrapped only when they change."""
    import torch

    tensors = [torch.from_numpy(w).requires_grad_() for w in params]
    step = make_optimizer(tensors)
    last_grads = None

    def update(grads: Arrays) -> None:
        nonlocal last_grads
        if grads is not last_grads:
            for tensor, g in zip(tensors, grads, strict=True):
                tensor.grad = torch.from_numpy(g)
            last_grads = grads
        step()

    return update


def make_torch(params: Arrays, config: OptimizerConfig) -> Update:
    from torch import optim

    make_optimizer = {
        "SGD": lambda p: optim.SGD(p, LR, fused=True),
        "Momentum": lambda p: optim.SGD(p, LR, BETA1, fused=True),
        "RMSProp": lambda p: optim.RMSprop(p, LR, BETA2, EPS, foreach=True),
        "Adam": lambda p: optim.Adam(p, LR, eps=EPS, fused=True),
        "Adagrad": lambda p: optim.Adagrad(p, LR, eps=EPS, fused=True),
    }.get(config.name, lambda p: getattr(optim, config.name)(p, LR, foreach=True))
    return wrap_torch_optimizer(params, lambda tensors: make_optimizer(tensors).step)


def make_torch_kernel(params: Arrays, config: OptimizerConfig) -> Update:
    """torch's private fused Adam kernel, called directly without `torch.optim`."""
    import torch

    tensors = [torch.from_numpy(w) for w in params]
    velocities, squares = ([torch.zeros_like(w) for w in tensors] for _ in range(2))
    step_count = np.zeros((), np.float32)
    step_counts, last_grads, grad_tensors = [torch.from_numpy(step_count)] * len(params), None, []
    fused = torch._fused_adam_

    def update(grads: Arrays) -> None:
        nonlocal last_grads, grad_tensors
        if grads is not last_grads:
            last_grads, grad_tensors = grads, [torch.from_numpy(g) for g in grads]
        step_count[()] = step_count.item() + 1
        fused(
            tensors, grad_tensors, velocities, squares, [], step_counts,
            lr=LR, beta1=BETA1, beta2=BETA2, weight_decay=0.0, eps=EPS,
            amsgrad=False, maximize=False,
        )  # fmt: skip

    return update


def make_thinc(params: Arrays, config: OptimizerConfig) -> Update:
    """thinc's Adam kernel, which overwrites the gradients with zeros."""
    from thinc.api import NumpyOps

    adam, t = NumpyOps().adam, 0
    operands = [(w.reshape(-1), *np.zeros((2, w.size), w.dtype)) for w in params]

    def update(grads: Arrays) -> None:
        nonlocal t
        t += 1
        lr, eps = fold_bias_corrections(t, config)
        for (w, v, s), g in zip(operands, grads):  # noqa: B905
            adam(w, g.ravel(), v, s, BETA1, BETA2, eps, lr)

    return update


def make_deepspeed(params: Arrays, config: OptimizerConfig) -> Update:
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    return wrap_torch_optimizer(
        params, lambda p: DeepSpeedCPUAdam(p, LR, eps=EPS, adamw_mode=False).step
    )


@functools.cache
def _compile_optax(config: OptimizerConfig) -> tuple[Any, Any]:
    import jax
    import optax

    jax.config.update("jax_enable_x64", True)
    is_eps_inside = config.eps_mode == "inside"
    transform = {
        "SGD": optax.sgd(LR),
        "Momentum": optax.sgd(LR, BETA1),
        "RMSProp": optax.rmsprop(LR, BETA2, EPS, eps_in_sqrt=is_eps_inside),
        "Adam": optax.adam(
            LR, eps=0.0 if is_eps_inside else EPS, eps_root=EPS if is_eps_inside else 0.0
        ),
        "Adagrad": optax.adagrad(LR, 0.0, EPS),
        "Adadelta": optax.adadelta(LR),
        "Adamax": optax.adamax(LR),
        "NAdam": optax.nadam(LR),
        "RAdam": optax.radam(LR),
        "Lion": optax.lion(LR, weight_decay=0.0),
    }[config.name]

    def step(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
        updates, state = transform.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return transform, jax.jit(step, donate_argnums=(0, 1))


def make_optax(params: Arrays, config: OptimizerConfig) -> Update:
    import jax

    transform, step = _compile_optax(config)
    current = [jax.numpy.array(w) for w in params]
    state, last_grads, device_grads = transform.init(current), None, None

    def update(grads: Arrays) -> Any:
        nonlocal current, state, last_grads, device_grads
        if grads is not last_grads:
            last_grads, device_grads = grads, jax.device_put(grads)
        current, state = step(current, state, device_grads)
        current[-1].block_until_ready()
        return current

    return update


def make_numba_backend(is_parallel: bool) -> Backend:
    def make_numba(params: Arrays, config: OptimizerConfig) -> Update:
        from benchmarks import numba_loops

        loops = numba_loops.ADAM[config.eps_mode]
        scalar_type = params[0].dtype.type
        betas = (
            scalar_type(BETA1),
            scalar_type(1 - BETA1),
            scalar_type(BETA2),
            scalar_type(1 - BETA2),
        )
        scalars = np.array([*betas, 0, 0], scalar_type)
        operands = [
            (
                loops[is_parallel and w.size >= MIN_PARALLEL_SIZE],
                w.reshape(-1),
                *np.zeros((2, w.size), scalar_type),
            )
            for w in params
        ]
        t = 0

        def update(grads: Arrays) -> None:
            nonlocal t
            t += 1
            scalars[4], scalars[5] = fold_bias_corrections(t, config)
            for (loop, w, v, s), g in zip(operands, grads):  # noqa: B905
                loop(w, g, v, s, scalars)

        return update

    return make_numba


LIBRARIES: dict[str, Backend] = {
    "torch": make_torch,
    "optax": make_optax,
    "DeepSpeed": make_deepspeed,
    "thinc": make_thinc,
}
NUMBA = {"serial": make_numba_backend(False), "parallel": make_numba_backend(True)}


def make_step(backend: Backend, config: OptimizerConfig, params: Arrays, grads: Arrays) -> Step:
    if backend is make_thinc:  # zeros need no refill, and produce no subnormal numbers
        grads = [np.full_like(g, 0) for g in grads]
    return functools.partial(backend([w.copy() for w in params], config), grads)


@functools.cache
def is_available(backend: Backend, config: OptimizerConfig, dtype: str) -> bool:
    """Return whether `backend` is installed and supports `dtype`. Raise if its result is wrong."""
    if dtype == "float64" and backend in (make_deepspeed, make_thinc):
        return False
    shapes = [(3, 5), (10_007,)]
    expected, actual = make_arrays(shapes, dtype, 0), make_arrays(shapes, dtype, 0)
    try:
        update = backend(actual, config)
    except ImportError:
        return False
    update_reference = make_naive(expected, config)
    for seed in range(1, 9):
        grads = [g / 1000 for g in make_arrays(shapes, dtype, seed)]  # small enough for ε to matter
        update_reference(grads)
        result = update(grads) or actual
    for w, reference_w in zip(result, expected, strict=True):
        np.testing.assert_allclose(w, reference_w, atol=0.01 * LR, rtol=0)
    return True
