"""The other optimizers and features, each against its fastest peer."""

import dataclasses
import functools
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import numpy as np

import fastopt
from benchmarks import backends
from benchmarks.comparisons import Comparison, make_comparison, measure_comparisons
from benchmarks.timing import Step
from benchmarks.workloads import Arrays, make_arrays, make_mlp_shapes


def compare_optimizers() -> Iterator[Comparison]:
    operands = [make_arrays([(10_000_000,)], np.float32, seed) for seed in (0, 1)]
    names = "SGD", "Momentum", "Adagrad", "RMSProp", "Adadelta", "Adamax", "NAdam", "RAdam", "Lion"
    for config in map(backends.OptimizerConfig, names):
        # optax's Adagrad only has ε inside the root, and its NAdam and RAdam use other formulas.
        overrides = {"NAdam": (("momentum_decay", np.inf),), "RAdam": (("eps_mode", "outside"),)}
        peers = {
            "optax": (
                backends.make_optax,
                backends.OptimizerConfig(config.name, "inside", overrides.get(config.name, ())),
            )
        }
        if config.name != "Lion":
            peers["torch"] = backends.make_torch, config
        available_peers = {
            name: peer for name, peer in peers.items() if backends.is_available(*peer, "float32")
        }
        yield Comparison(
            config.name,
            functools.partial(backends.make_step, backends.make_fastopt, config, *operands),
            {
                name: functools.partial(backends.make_step, *peer, *operands)
                for name, peer in available_peers.items()
            },
        )


def compare_clipping() -> Iterator[Comparison]:
    def make_fastopt(w: Any, g: Any) -> Step:
        return functools.partial(fastopt.AdamW.like("torch", clip_norm=1.0).step, w, g)

    def make_torch(w: Any, g: Any) -> Step:
        import torch

        tensor = torch.from_numpy(w)
        tensor.grad = torch.tensor(g)  # a copy, as torch rescales its gradients in place
        opt = torch.optim.AdamW([tensor], fused=True)
        return lambda: (torch.nn.utils.clip_grad_norm_(tensor, 1.0), opt.step())

    peers = {"torch": make_torch} if find_spec("torch") else {}
    operands = make_arrays([(10_000_000,)] * 2, np.float32, 0)
    yield make_comparison("AdamW with `clip_norm`", make_fastopt, peers, *operands)


def compare_functions() -> Iterator[Comparison]:
    calls = {
        "sgd_step": "w, g, lr=0.01",
        "adam_step": "w, g, v, s, 5, lr=0.01",
        "ewma_step": "w, g, beta=0.9",
    }

    def make_call(module: Any, name: str) -> Step:
        # Compile a direct call, because a partial with keywords costs as much as the step.
        variables = dict(
            zip("wgvs", map(np.abs, make_arrays([(100,)] * 4, np.float32, 0)), strict=True)
        )
        return eval(f"lambda: step({calls[name]})", {"step": getattr(module, name), **variables})

    for name in calls:
        fastopt_setup = functools.partial(make_call, fastopt, name)
        naive_setup = functools.partial(make_call, fastopt.reference, name)
        yield Comparison(f"`{name}`, 100 elements", fastopt_setup, {"naive NumPy": naive_setup})


def compare_nested_dicts() -> Iterator[Comparison]:
    operands = [make_arrays([(16, 16), (16,)] * 200, np.float32, seed) for seed in (0, 1)]

    def nest_arrays(flat: Arrays) -> Any:
        return {
            f"layer{i}": {"W": flat[i].copy(), "b": flat[i + 1].copy()} for i in range(0, 400, 2)
        }

    def make_fastopt() -> Step:
        return functools.partial(fastopt.Adam().step, *map(nest_arrays, operands))

    numba_backend = backends.NUMBA["serial"], backends.OptimizerConfig("Adam")
    peers = {
        "Numba on a flat list": functools.partial(backends.make_step, *numba_backend, *operands)
    }
    yield Comparison(
        "Adam, 400 small arrays in nested dicts",
        make_fastopt,
        peers if backends.is_available(*numba_backend, "float32") else {},
    )


@dataclasses.dataclass
class SignMomentum(fastopt.Optimizer):
    lr: float = 1e-3
    beta: float = 0.9

    def initial_state(self, w: Any) -> dict[str, Any]:
        return {"velocity": np.zeros_like(w)}

    def direction(self, w: Any, g: Any, state: Any, t: int) -> tuple[Any, dict[str, Any]]:
        velocity = self.beta * state["velocity"] + (1 - self.beta) * g
        return np.sign(velocity), {"velocity": velocity}


def compare_custom_optimizer() -> Iterator[Comparison]:
    def make_fastopt(w: Any, g: Any) -> Step:
        return functools.partial(SignMomentum().step, w, g)

    def make_numpy(w: Any, g: Any) -> Step:
        velocity = np.zeros_like(w)

        def step() -> None:
            nonlocal w, velocity
            velocity = 0.9 * velocity + 0.1 * g
            w -= 1e-3 * np.sign(velocity)

        return step

    for size in 37, 10_007, 1_000_003:
        operands = make_arrays([(size,)] * 2, np.float32, 0)
        yield make_comparison(
            f"custom optimizer, {size:,} elements",
            make_fastopt,
            {"hand-written NumPy": make_numpy},
            *operands,
        )


def compare_lifecycle() -> Iterator[Comparison]:
    """Operations that run once per training run or checkpoint, on a small model."""
    if not find_spec("torch"):
        return
    import torch

    params, grads = (
        make_arrays(make_mlp_shapes(61, 33, 17, 7), np.float32, seed) for seed in (0, 1)
    )
    tensors = [torch.tensor(w) for w in params]
    for tensor, g in zip(tensors, grads, strict=True):
        tensor.grad = torch.from_numpy(g)

    def start_fastopt() -> Any:
        opt = fastopt.Adam()
        opt.step(params, grads)
        return opt

    def start_torch() -> Any:
        opt = torch.optim.Adam(tensors, fused=True)
        opt.step()
        return opt

    title = "construction and first step, 6 small arrays"
    yield Comparison(title, lambda: start_fastopt, {"torch": lambda: start_torch})

    def make_load(opt: Any) -> Step:
        return functools.partial(opt.load_state_dict, opt.state_dict())

    yield Comparison(
        "`load_state_dict`, 6 small arrays",
        lambda: make_load(start_fastopt()),
        {"torch, which does not copy": lambda: make_load(start_torch())},
    )


def measure_optimizers() -> str:
    return measure_comparisons([*compare_optimizers(), *compare_clipping()])


def measure_features() -> str:
    groups = compare_functions, compare_nested_dicts, compare_custom_optimizer, compare_lifecycle
    return measure_comparisons(comparison for group in groups for comparison in group())
