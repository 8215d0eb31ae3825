"""Optimizer variants under test, and helpers shared by the test modules."""

import contextlib
import dataclasses
import functools
import inspect
import os
import platform
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from hypothesis import strategies as st

import fastopt
from fastopt import reference

ROOT = Path(__file__).parent.parent

# On an M4, Apple's BLAS sets these floating-point flags for any matrix product, and older NumPy
# reports them as warnings.
SPURIOUS_WARNINGS = [
    f"{flag} encountered in {product}"
    for flag in ("divide by zero", "overflow", "invalid value")
    for product in ("matmul", "dot")
    if (sys.platform, platform.machine()) == ("darwin", "arm64")
]

# Each variant is a pair of an optimizer class name and its keyword arguments.
VARIANTS = [
    ("SGD", {}),
    *(
        ("Momentum", {"form": form, "nesterov": nesterov})
        for form in ("ewma", "sum", "scaled")
        for nesterov in (False, True)
    ),
    *(
        ("RMSProp", {"eps_mode": mode, "beta": 0.9, "centered": centered, **momentum})
        for mode, form in (("inside", "scaled"), ("outside", "sum"))
        for centered in (False, True)
        for momentum in ({}, {"momentum": 0.8, "form": form})
    ),
    ("RMSProp", {"momentum": 0.5}),
    *(
        ("Adam", {"eps_mode": mode, "amsgrad": amsgrad, "beta2": 0.9})
        for mode in ("inside", "outside", "hat")
        for amsgrad in (False, True)
    ),
    *((name, {"eps_mode": m}) for name in ("Adagrad", "Adamax") for m in ("inside", "outside")),
    ("Adadelta", {}),
    ("Lion", {}),
    ("NAdam", {}),
    ("NAdam", {"eps_mode": "inside", "momentum_decay": np.inf}),
    ("RAdam", {}),
    ("RAdam", {"eps_mode": "inside", "beta2": 0.9, "threshold": 4}),
]
CLASSES = [getattr(fastopt, name) for name in sorted({name for name, _ in VARIANTS} | {"AdamW"})]

every_variant = pytest.mark.parametrize(
    "variant", VARIANTS, ids=["-".join([name, *map(str, kw.values())]) for name, kw in VARIANTS]
)
every_class = pytest.mark.parametrize("cls", CLASSES)


def create_optimizer(variant, **options):
    return getattr(fastopt, variant[0])(**{**variant[1], **options})


def run_steps_from_zero(opt, grads):
    """Return the weights after applying `grads` in order to zero-initialized weights."""
    w = np.zeros_like(grads[0])
    for g in grads:
        opt.step(w, g)
    return w


def create_state(variant, w):
    """Return zero-initialized state arrays for the variant's step function, by argument name."""
    name, keywords = variant
    option_by_state = {"velocity": "momentum", "grad_avg": "centered", "max_square_avg": "amsgrad"}
    state_names = [
        *get_state_arguments(name),
        *(s for s, option in option_by_state.items() if keywords.get(option)),
    ]
    return {state: np.zeros_like(w) for state in state_names if state != "t"}


@functools.cache
def get_state_arguments(name):
    """Return the names of the step function's positional arguments after `param` and `grad`."""
    return inspect.getfullargspec(getattr(reference, f"{name.lower()}_step")).args[2:]


def call_step_function(module, variant, w, g, state, t=1, **keywords):
    """Call the variant's step function in `module`, which is `fastopt` or `reference`."""
    step_argument = {"t": t} if "t" in get_state_arguments(variant[0]) else {}
    getattr(module, f"{variant[0].lower()}_step")(
        w, g, **state, **step_argument, **variant[1], **keywords
    )


class ReferenceOptimizer:
    """An optimizer built from `fastopt.reference` that updates copies of a list of arrays."""

    def __init__(self, variant, params, lr, weight_decay=0.0, decay_mode="decoupled", **clipping):
        self.variant, self.lr, self.clipping = variant, lr, clipping
        self.decay = {"weight_decay": weight_decay, "decay_mode": decay_mode}
        self.params = [np.array(w) for w in params]
        self.states = [create_state(variant, w) for w in self.params]
        self.step_counts = [0] * len(params)

    def step(self, grads, grad_scale=1.0):
        active_indices = [i for i, g in enumerate(grads) if g is not None]
        active_grads = [np.array(grads[i], self.params[i].dtype) for i in active_indices]
        active_grads = reference.scale_and_clip(
            active_grads, grad_scale=grad_scale, **self.clipping
        )
        for i, g in zip(active_indices, active_grads, strict=True):
            self.step_counts[i] += 1
            g = reference.decay(self.params[i], g, lr=self.lr, **self.decay)
            call_step_function(
                reference,
                self.variant,
                self.params[i],
                g,
                self.states[i],
                self.step_counts[i],
                lr=self.lr,
            )


@st.composite
def shapes(draw):
    lengths = st.sampled_from([0, *[1, 2, 3, 4, 5, 9, 17, 48, 65, 256, 300, 2100, 5000] * 3])
    shape = draw(st.lists(lengths, max_size=5))
    while np.prod(np.maximum(shape, 1), dtype=float) > 300_000:
        shape[np.argmax(shape)] //= 7
    return tuple(shape)


@st.composite
def layouts(draw, ndim):
    """Draw an axis order, a (step, padding) pair per axis, and a byte offset."""
    axes = st.tuples(st.sampled_from([1, 1, 1, 1, -1, 2]), st.sampled_from([0, 0, 0, 1]))
    return (
        draw(st.just(range(ndim)) | st.permutations(range(ndim))),
        draw(st.just([(1, 0)] * ndim) | st.lists(axes, min_size=ndim, max_size=ndim)),
        draw(st.sampled_from([0, 0, 8, 16, 1])),
    )


class GuardedView:
    """A copy of `values` with the given memory layout, surrounded by guard bytes."""

    def __init__(self, values, layout):
        order, axes, offset = layout
        padded_shape = [values.shape[a] * abs(axes[a][0]) + axes[a][1] for a in order]
        self.buffer = np.full(int(np.prod(padded_shape)) * values.itemsize + 64, 0xFF, np.uint8)
        padded = np.ndarray(padded_shape, values.dtype, self.buffer, offset).transpose(
            np.argsort(order)
        )
        strided = padded[(*(slice(None, None, step) for step, _ in axes), ...)]
        self.array = strided[(*map(slice, values.shape), ...)]
        self.array[...] = values

    def extract_values(self):
        """Assert that the guard bytes are intact and return the values. Overwrites `array`."""
        values = self.array.copy()
        self.array[...] = np.frombuffer(b"\xff" * 16, self.array.dtype)[0]
        assert (self.buffer == 0xFF).all()
        return values


def assert_close(actual, expected, ulps=64):
    """Assert equality to within `ulps` epsilons of the largest magnitude in `expected`."""
    tolerance = ulps * np.finfo(expected.dtype).eps * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.tobytes() != expected.tobytes():
        np.testing.assert_array_equal(actual, expected)
        pytest.fail("arrays compare equal but differ bitwise")


def snapshot_state(opt):
    return {key: (array.shape, array.tobytes()) for key, array in opt.state_dict().items()}


@contextlib.contextmanager
def assert_unchanged(*objects):
    """Assert that the block leaves these arrays and optimizers bitwise unchanged."""

    def take_snapshot():
        return [
            snapshot_state(x) if isinstance(x, fastopt.Optimizer) else x.tobytes() for x in objects
        ]

    before = take_snapshot()
    yield
    assert take_snapshot() == before


@contextlib.contextmanager
def assert_raises_atomically(pattern, *objects, error=(TypeError, ValueError)):
    """Assert that the block raises `error` matching `pattern` and leaves `objects` unchanged."""
    with assert_unchanged(*objects), pytest.raises(error, match=pattern):
        yield


def run_python(*arguments, check=True, cwd=None, **environment):
    """Run Python in a subprocess. An environment variable whose value is None is unset."""
    env = {k: v for k, v in {**os.environ, **environment}.items() if v is not None}
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True, text=True, env=env, cwd=cwd, timeout=1200,
    )  # fmt: skip
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def run_script(code, **environment):
    """Run `code` in a subprocess with NumPy and fastopt imported, and return its stdout."""
    code = "import numpy as np, fastopt\n" + textwrap.dedent(code)
    return run_python("-c", code, **environment).stdout.strip()


@dataclasses.dataclass
class Sign(fastopt.Optimizer):
    """A minimal custom optimizer: sign gradient descent."""

    lr: float = 0.01

    def direction(self, w, g, state, t):
        return np.sign(g), {}
