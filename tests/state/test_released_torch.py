"""Stored torch checkpoints and pickled torch optimizers resume as in the release that wrote them.

Run as a script, this file adds the missing files to the archive of the installed format version.
"""

import dataclasses
import io
import pickle

import numpy as np
import pytest
from stored_files import add_stored_files, open_stored_file, serialize_arrays
from torch_models import torch

import fastopt

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SHAPES = (4, 3), (3, 3), (3,), (2, 2)  # the last parameter has no gradient before the checkpoint
RESUMED_STEP_COUNT = 5


@dataclasses.dataclass
class ScaledSign(fastopt.Optimizer):
    lr: float = 0.01
    beta: float = 0.5

    def initial_state(self, w):
        return {"velocity": np.zeros_like(w), "power": 1.0, "call_count": 0}

    def direction(self, w, g, state, t):
        velocity, power = self.beta * state["velocity"] + g, 0.9 * state["power"]
        new_state = {"velocity": velocity, "power": power, "call_count": state["call_count"] + 1}
        return power * np.sign(velocity), new_state


@dataclasses.dataclass
class Case:
    class_name: str
    keywords: dict = dataclasses.field(default_factory=dict)
    second_group: dict = dataclasses.field(default_factory=dict)
    dtype: torch.dtype = torch.float64
    step_count: int = 8
    is_searching: bool = False  # a later release may continue with other learning rates
    saves_in_eval_mode: bool = False

    def make_optimizer(self, params, **keywords):
        if self.class_name == "ScaledSign":
            cls = fastopt.torch.wrap(ScaledSign)
        else:
            cls = getattr(fastopt.torch, self.class_name)
        return cls(
            [{"params": params[:2]}, {"params": params[2:], **self.second_group}], **keywords
        )

    @property
    def tolerance(self):
        if "state_dtype" in self.keywords:
            return 1e-4  # another instruction set may round the state the other way
        return 1e-5 if self.dtype == torch.float32 or self.class_name == "SOAP" else 1e-11


BFLOAT16 = {"state_dtype": "bfloat16"}
DEFAULT_CLASSES = "SGD Momentum Adagrad Adadelta Adamax NAdam RAdam SparseAdam Lion Muon SOAP"
CASES = {
    **{name.lower(): Case(name) for name in DEFAULT_CLASSES.split()},
    "sgd_momentum": Case("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}, {"lr": 0.03}),
    "rmsprop": Case("RMSprop", {"centered": True, "momentum": 0.5}),
    "adam": Case("Adam", {"amsgrad": True, "weight_decay": 0.1}, {"betas": (0.5, 0.9)}),
    "adamw_options": Case("AdamW", {"total_steps": 40, "clip_norm": 1.0}, {"lr_scale": 0.5}),
    "adamw_bfloat16": Case("AdamW", BFLOAT16, dtype=torch.float32),
    "adam_complex_bfloat16": Case("Adam", BFLOAT16, dtype=torch.complex64),
    "nadam_float32": Case("NAdam", dtype=torch.float32),
    "soap_bfloat16": Case("SOAP", BFLOAT16),
    "schedule_free": Case("ScheduleFreeAdamW", {"lr": 0.05, "warmup_steps": 3}),
    "schedule_free_eval": Case("ScheduleFreeAdamW", {"lr": 0.05}, saves_in_eval_mode=True),
    "custom": Case("ScaledSign", {}, {"beta": 0.25}),
    "auto_finished": Case("Adam", {"lr": "auto", "total_steps": 50}, step_count=40),
    "auto_running": Case("NAdam", {"lr": "auto", "total_steps": 50}, is_searching=True),
    "sgd_auto_finished": Case("SGD", {"lr": "auto", "momentum": 0.5}, step_count=350),
    "sgd_auto_running": Case("SGD", {"lr": "auto"}, is_searching=True),
}


def get_params(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def train(optimizer, steps, param_count):
    for step in steps:
        rng = np.random.default_rng(step)
        for p in get_params(optimizer)[:param_count]:
            noise = torch.from_numpy(rng.normal(0, 0.3, p.shape)).to(p.dtype)
            p.grad = p.detach() - 1 + noise
        optimizer.step()
        optimizer.zero_grad()


def resume_training(optimizer, case):
    if case.saves_in_eval_mode:
        optimizer.train()
    train(optimizer, range(case.step_count, case.step_count + RESUMED_STEP_COUNT), len(SHAPES))
    return {f"after.{i}": p.detach().numpy() for i, p in enumerate(get_params(optimizer))}


def read_moments(optimizer):
    """The first parameter's state under torch's names, as float64 or complex128 arrays."""
    state = optimizer.state[get_params(optimizer)[0]]
    names = state.keys() & {"step", "exp_avg", "exp_avg_sq", "momentum_buffer"}
    if get_params(optimizer)[0].is_complex():
        names &= {"step"}  # a complex bfloat16 state has no torch dtype
    return {f"state.{name}": state[name].double().numpy().copy() for name in names}


def load_optimizer(version, name, container):
    if container == "pickle":
        return pickle.load(open_stored_file(version, f"torch/{name}.pickle"))
    checkpoint = torch.load(open_stored_file(version, f"torch/{name}.pt"))
    optimizer = CASES[name].make_optimizer([p.requires_grad_() for p in checkpoint["params"]])
    optimizer.load_state_dict(checkpoint["optimizer"])
    return optimizer


@pytest.mark.parametrize("version", [4, 5])
@pytest.mark.parametrize("container", ["state_dict", "pickle"])
@pytest.mark.parametrize("name", CASES)
def test_stored_optimizer_loads_and_resumes(version, name, container):
    case, optimizer = CASES[name], load_optimizer(version, name, container)
    expected = np.load(open_stored_file(version, f"torch/{name}.npz"))
    assert optimizer.current_lr == pytest.approx(expected["current_lr"], rel=1e-15)
    moments = read_moments(optimizer)
    assert moments.keys() >= {key for key in expected if key.startswith("state.exp")}
    for key in moments.keys() & expected.keys():
        np.testing.assert_array_equal(moments[key], expected[key], err_msg=key)

    before = [p.detach().clone().numpy() for p in get_params(optimizer)]
    for (key, actual), initial in zip(
        resume_training(optimizer, case).items(), before, strict=True
    ):
        if case.is_searching:
            assert np.abs(actual - 1).sum() < np.abs(initial - 1).sum()
        elif not (key == "after.3" and case.keywords.get("lr") == "auto"):  # it may warm up
            np.testing.assert_allclose(actual, expected[key], rtol=0, atol=case.tolerance)


def generate_files():
    for name, case in CASES.items():
        generator = torch.Generator().manual_seed(0)
        params = [torch.randn(shape, dtype=case.dtype, generator=generator) for shape in SHAPES]
        optimizer = case.make_optimizer([p.requires_grad_() for p in params], **case.keywords)
        train(optimizer, range(case.step_count), len(SHAPES) - 1)
        if case.saves_in_eval_mode:
            optimizer.eval()
        checkpoint = {"params": [p.detach() for p in params], "optimizer": optimizer.state_dict()}
        torch.save(checkpoint, file := io.BytesIO())
        yield f"torch/{name}.pt", file.getvalue()
        yield f"torch/{name}.pickle", pickle.dumps(optimizer, 4)
        record = {"current_lr": optimizer.current_lr, **read_moments(optimizer)}
        yield f"torch/{name}.npz", serialize_arrays(record | resume_training(optimizer, case))


if __name__ == "__main__":
    import test_released_torch  # so that pickles name this module, and not __main__

    add_stored_files(dict(test_released_torch.generate_files()))
