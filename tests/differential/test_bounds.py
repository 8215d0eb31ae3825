"""Bounds on the step size that are independent of the formulas, and so detect errors in them.

A run consists of phases, each with gradients of one kind and scale. The optimizers use their
default hyperparameters.
"""

import math

import numpy as np
import pytest
from support import assert_unchanged

import fastopt

from .arrays import Shape, draw_values
from .hyperparameters import HYPERPARAMETER_CHOICES, CustomOptimizer
from .intervals import Array, to_real_components
from .sampler import Sampler

# The maximum RMS of a step over a parameter's real components, in units of the learning rate. For
# Adam it is (1 − β₁) / √((1 − β₂)(1 − β₁²/β₂)); without momentum it is 1 / √(1 − β₂).
MAX_STEP_RMS = {
    fastopt.RMSProp: 10,
    fastopt.Adagrad: 1,
    fastopt.Adam: 7.3,
    fastopt.AdamW: 7.3,
    fastopt.Adamax: 1,
    fastopt.NAdam: 7.3,
    fastopt.RAdam: 7.3,
    fastopt.Lion: 1,
    fastopt.ScheduleFreeAdamW: 32,
    fastopt.Muon: 0.25,  # 0.2 times the largest singular value after Newton-Schulz iteration
    fastopt.SOAP: 2,  # 1 for Adam at these betas; a basis change can concentrate the first moment
}
# Their step size is proportional to the gradient, as in RAdam's unrectified steps.
GRADIENT_PROPORTIONAL_CLASSES = fastopt.SGD, fastopt.Momentum, fastopt.Adadelta, CustomOptimizer
RADAM_UNRECTIFIED_STEPS = 5
BFLOAT16_MARGIN = 1.5

MATRIX_SHAPES = [(2, 2), (3, 2), (5, 8), (24, 24), (40, 9), (2, 401), (3, 3, 2, 4)]
EXPLICIT_MATRICIZATIONS = [
    ((2, 1), {"output_axis": 0}),
    ((3, 4, 5), {"output_axis": 1}),
    ((3, 6, 4), {"stacked": True}),
]
GRADIENT_KINDS = {"noise": 3, "constant": 2, "rank one": 3, "sparse": 3, "zeros": 3}
SCALES = [1e-12, 1e-6, 1e-3, 1e3, 1e6, 1e12]


def compute_rms(array: Array) -> float:
    return math.sqrt(np.mean(to_real_components(array, array.dtype).astype(np.float64) ** 2))


class PhasedRun:
    def __init__(self, cls: type[fastopt.Optimizer], seed: int) -> None:
        self.cls = cls
        self.sampler = sampler = Sampler(seed, np.random.default_rng(seed), prefers_fast_path=True)
        self.shape: Shape = sampler.choice(MATRIX_SHAPES)
        group = {}
        if cls in (fastopt.Muon, fastopt.SOAP) and sampler.draw_bool(0.25):
            self.shape, group = sampler.choice(EXPLICIT_MATRICIZATIONS)
        self.dtype = np.dtype(sampler.choice(["f4", "f4", "f8", "c8", "c16"]))
        self.params = {"w": np.zeros(self.shape, self.dtype), "b": np.zeros(3, np.float32)}
        self.opt = cls(
            1.0,
            weight_decay=0.0,
            groups={"w": group},
            state_dtype=sampler.choice([None, None, "bfloat16"]),
            on_nonfinite=sampler.choice(["skip", "raise"]),
        )
        self.max_gradient_rms = self.max_step_rms = 0.0
        print(f"{self.opt!r} on {self.dtype} {self.shape}")

    def execute(self) -> None:
        for _ in range(self.sampler.choice([1, 1, 2, 3, 4, 6])):
            self.run_phase(self.sampler.choose_weighted(GRADIENT_KINDS))
            if self.sampler.draw_bool(0.4):
                self.run_invalid_step()
        self.run_phase("zeros")

    def run_phase(self, kind: str) -> None:
        sampler = self.sampler
        scale = sampler.choice(SCALES) if sampler.draw_bool(0.4) else 1
        step_count = sampler.choice([1, 1, 1, 2, 5, 20])
        is_real = sampler.draw_bool(0.3 if self.opt.steps else 0.8)
        print(f"{step_count} steps on {kind} times {scale}{', real' * is_real}")
        dtype = self.params["w"].real.dtype if is_real else self.dtype
        constant_grad = draw_values(sampler, self.shape, dtype)
        vectors = [draw_values(sampler, (length,), dtype) for length in self.shape]
        for _ in range(step_count):
            g = np.zeros(self.shape, dtype)
            if kind == "noise":
                g = draw_values(sampler, self.shape, dtype)
            elif kind == "constant":
                g = constant_grad
            elif kind == "rank one":
                g = draw_values(sampler, (), dtype) * math.prod(np.ix_(*vectors))
            elif kind == "sparse":
                components = g.reshape(-1).view(g.real.dtype)
                values = sampler.value_rng.normal(size=2)
                components[sampler.value_rng.integers(components.size, size=2)] = values
            self.run_step((scale * g).astype(self.dtype))

    def run_step(self, g: Array) -> float:
        """Step from zero weights, so that rounding cannot absorb the update. Return its RMS."""
        self.params["w"][...] = 0
        steps_before = self.opt.steps
        self.opt.step(self.params, {"w": g, "b": np.ones(3, np.float32)})
        assert self.opt.steps == steps_before + 1, "a finite step was skipped"

        step_rms = compute_rms(self.params["w"])
        self.max_gradient_rms = max(self.max_gradient_rms, compute_rms(g))
        assert step_rms <= BFLOAT16_MARGIN * self.get_step_bound(), "step RMS exceeds its bound"
        if not g.any() and self.cls is not fastopt.RAdam:  # RAdam's steps grow during its warmup
            assert step_rms <= 5 * self.max_step_rms, "a zero gradient caused a step spike"
        self.max_step_rms = max(self.max_step_rms, step_rms)
        return step_rms

    def get_step_bound(self) -> float:
        is_unrectified = self.cls is fastopt.RAdam and self.opt.steps <= RADAM_UNRECTIFIED_STEPS
        if is_unrectified or self.cls in GRADIENT_PROPORTIONAL_CLASSES:
            return self.max_gradient_rms
        return MAX_STEP_RMS[self.cls]

    def assert_steps_decay(self) -> None:
        if self.cls is fastopt.Lion:
            return  # Lion takes a full step for any nonzero momentum
        print("zero gradients for the remaining steps")
        zeros = np.zeros(self.shape, self.dtype)
        for _ in range(250):
            self.opt.step(self.params, {"w": zeros, "b": None})
        assert self.run_step(zeros) <= 0.01 * self.get_step_bound(), "steps did not decay to zero"

    def run_invalid_step(self) -> None:
        grads = {
            "w": draw_values(self.sampler, self.shape, self.dtype),
            "b": np.ones(3, np.float32),
        }
        fault = self.sampler.choice(["a NaN", "an overflow", "an overflow", "another shape"])
        print(f"a step with {fault}")
        if fault == "a NaN":
            grads["b"][1] = np.nan
        elif fault == "an overflow":
            self.opt.lr = 1e60  # detected only after the update is computed
        else:
            grads["b"] = np.ones(4)
        with assert_unchanged(self.opt, *self.params.values()):
            if fault == "another shape" or self.opt.on_nonfinite == "raise":
                with pytest.raises((ValueError, FloatingPointError), match=r"shape|NaN"):
                    self.opt.step(self.params, grads)
            else:
                self.opt.step(self.params, grads)
        self.opt.lr = 1.0


def test_step_size_is_bounded_and_decays_on_zero_gradients(seed: int) -> None:
    run = PhasedRun(list(HYPERPARAMETER_CHOICES)[seed % len(HYPERPARAMETER_CHOICES)], seed)
    run.execute()
    run.assert_steps_decay()


def test_soap_step_size_is_bounded_in_short_runs(seed: int) -> None:
    """SOAP's bases change most in the first steps, and few sequences approach the bound."""
    for i in range(10):
        PhasedRun(fastopt.SOAP, 10 * seed + i).execute()


@pytest.mark.parametrize("nonfinite_state", ["first", "second"])
def test_nonfinite_element_in_any_custom_state_skips_step(nonfinite_state: str) -> None:
    class TwoStates(fastopt.Optimizer):
        def initial_state(self, w):
            return {"first": np.zeros_like(w), "second": np.zeros_like(w)}

        def direction(self, w, g, state, t):
            return g, {"first": g, "second": g, nonfinite_state: g * [1, np.inf, 1]}

    w, opt = np.ones(3), TwoStates(0.1, on_nonfinite="skip")
    with assert_unchanged(opt, w):
        opt.step(w, np.ones(3))
