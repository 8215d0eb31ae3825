"""`fastopt.torch` gives the weights of `torch.optim`, and of the NumPy optimizers."""

import copy
import dataclasses
import inspect
import pickle

import numpy as np
import pytest
from torch_models import (
    Network,
    assert_weights_close,
    compute_loss,
    flatten_weights,
    make_two_groups,
    save_and_load,
    torch,
    train,
)

import fastopt

schedulers = torch.optim.lr_scheduler
pytestmark = pytest.mark.usefixtures("torch")

TORCH_CLASS_NAMES = [
    "SGD",
    "RMSprop",
    "Adam",
    "AdamW",
    "Adagrad",
    "Adadelta",
    "Adamax",
    "NAdam",
    "RAdam",
]
CASES = [
    *((name, {}) for name in TORCH_CLASS_NAMES),
    *((name, {"weight_decay": 0.1, "maximize": True}) for name in TORCH_CLASS_NAMES),
    ("SGD", {"momentum": 0.9}),
    ("SGD", {"momentum": 0.8, "nesterov": True, "foreach": True}),
    ("RMSprop", {"lr": 0.001, "alpha": 0.9, "momentum": 0.5, "centered": True, "eps": 1e-4}),
    ("Adam", {"betas": (0.8, 0.9), "amsgrad": True, "fused": True}),
    ("Adagrad", {"initial_accumulator_value": 0.1}),
    ("Adadelta", {"rho": 0.5}),
    ("NAdam", {"momentum_decay": 0.1}),
    *(
        (name, {"weight_decay": 0.1, "decoupled_weight_decay": True})
        for name in ("Adam", "NAdam", "RAdam")
    ),
]
parametrize_cases = pytest.mark.parametrize(("name", "keywords"), CASES, ids=str)


@dataclasses.dataclass
class Signum(fastopt.Optimizer):
    lr: float = 0.01
    beta1: float = 0.9
    beta2: float = 0.5

    def initial_state(self, w):
        return {"average": np.zeros_like(w), "count": np.zeros((), np.int64)}

    def direction(self, w, g, state, t):
        average = self.beta1 * state["average"] + g
        new = {"average": average, "count": state["count"] + 1}
        return np.sign(average) * self.beta2 / new["count"], new


def assert_matches_torch(run, name, tolerance=1e-9):
    assert_weights_close(
        run(getattr(fastopt.torch, name)), run(getattr(torch.optim, name)), tolerance
    )


@pytest.mark.parametrize("name", [*TORCH_CLASS_NAMES, "Muon", "SparseAdam"])
def test_signature_has_torch_positions_and_defaults(name):
    actual = inspect.signature(getattr(fastopt.torch, name)).parameters
    for index, expected in enumerate(
        inspect.signature(getattr(torch.optim, name)).parameters.values()
    ):
        assert actual[expected.name].default == expected.default
        assert expected.kind is expected.KEYWORD_ONLY or list(actual)[index] == expected.name


def test_every_numpy_optimizer_has_torch_class():
    for name in fastopt.__all__:
        if isinstance(numpy_class := getattr(fastopt, name), type) and issubclass(
            numpy_class, fastopt.Optimizer
        ):
            assert issubclass(getattr(fastopt.torch, name), torch.optim.Optimizer)


@parametrize_cases
def test_weights_match_torch_with_groups_and_scheduler(name, keywords):
    def run(cls):
        model = Network()
        optimizer = cls(make_two_groups(model, lr=0.003, weight_decay=0.01), **keywords)
        return train(model, optimizer, range(12), schedulers.CosineAnnealingLR(optimizer, 8))

    assert_matches_torch(run, name)


@parametrize_cases
def test_torch_checkpoint_loads_and_resumes(name, keywords):
    def run(cls):
        model = Network()
        first = getattr(torch.optim, name)(model.parameters(), **keywords)
        train(model, first, range(4))
        second = cls(model.parameters())
        second.load_state_dict(save_and_load(first.state_dict()))
        return train(model, second, range(4, 8))

    assert_matches_torch(run, name)


@pytest.mark.parametrize("name", ["SGD", "RMSprop", "Adam", "AdamW", "Adamax", "RAdam", "NAdam"])
@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: schedulers.OneCycleLR(optimizer, [0.01, 0.002], total_steps=13),
        lambda optimizer: schedulers.CyclicLR(optimizer, [0, 0.001], 0.004, step_size_up=3),
    ],
    ids=["one cycle", "cyclic"],
)
def test_weights_match_torch_when_scheduler_cycles_momentum(name, schedule):
    def run(cls):
        model = Network()
        optimizer = cls(make_two_groups(model))
        return train(model, optimizer, range(12), schedule(optimizer))

    assert_matches_torch(run, name)


def test_tensor_hyperparameters_may_be_edited_in_place():
    def run(cls):
        model = Network()
        betas = torch.tensor(0.8), torch.tensor(0.9)
        optimizer = cls(model.parameters(), torch.tensor(0.01), betas)
        return train(model, optimizer, range(6), schedulers.ExponentialLR(optimizer, 0.5))

    assert_matches_torch(run, "Adam")


def test_weights_match_torch_when_groups_are_added_and_removed():
    def run(cls):
        model = Network()
        first, second = make_two_groups(model, lr=0.01, betas=(0.5, 0.9), maximize=True)
        optimizer = cls([first, {"params": []}])
        train(model, optimizer, range(3))
        optimizer.add_param_group(second)
        model.hidden.requires_grad_(False)
        train(model, optimizer, range(3, 6))
        model.hidden.requires_grad_(True)
        train(model, optimizer, range(6, 9))
        del optimizer.param_groups[0]
        return train(model, optimizer, range(9, 12))

    assert_matches_torch(run, "AdamW")


def test_sgd_momentum_may_be_toggled_across_resume():
    def run(cls):
        model = Network()
        optimizer = cls(make_two_groups(model, lr=0.02), lr=0.01)
        for step, momentum in enumerate([0, 0, 0.5, 0.9, 0.9, 0, 0]):
            for group in optimizer.param_groups:
                group["momentum"] = momentum
            saved, optimizer = optimizer.state_dict(), cls(make_two_groups(model))
            optimizer.load_state_dict(saved)
            train(model, optimizer, [step])
        return flatten_weights(model)

    assert_matches_torch(run, "SGD")


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize(
    ("name", "keywords"), [("SGD", {"momentum": 0.9}), ("Adagrad", {}), ("SparseAdam", {})]
)
def test_weights_match_torch_with_sparse_gradients(name, keywords):
    def run(cls):
        model = Network(sparse=True)
        return train(model, cls(model.embedding.parameters(), **keywords), range(8))

    assert_matches_torch(run, name)


def test_weights_match_torch_in_float32_channels_last():
    def run(cls):
        model = Network().float().to(memory_format=torch.channels_last)
        return train(model, cls(model.parameters(), 0.01), range(8))

    assert_matches_torch(run, "AdamW", 1e-3)


def test_complex_weights_match_torch_with_conjugated_gradients():
    results = []
    for cls in fastopt.torch.Adam, torch.optim.Adam:
        w = torch.tensor([1 + 2j, -3j], requires_grad=True)
        optimizer = cls([w], lr=0.1)
        for _ in range(3):
            w.grad = (w.detach() ** 2).conj()
            w.grad = w.grad if cls is fastopt.torch.Adam else w.grad.resolve_conj()
            optimizer.step()
        results.append(w)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("scaling", [None, "match_rms_adamw"])
def test_muon_update_matches_torch_within_bfloat16_rounding(scaling):
    """The gradients have full rank, because otherwise the iteration amplifies torch's rounding."""
    updates = []
    for cls in fastopt.torch.Muon, torch.optim.Muon:
        torch.manual_seed(0)
        matrices = [torch.randn(shape) for shape in [(8, 40), (60, 12), (1, 9), (9, 1)]]
        initial_matrices = [matrix.clone() for matrix in matrices]
        groups = [{"params": matrices[:1], "lr": 0.01}, {"params": matrices[1:]}]
        optimizer = cls(groups, 0.02, adjust_lr_fn=scaling)
        scheduler = schedulers.OneCycleLR(optimizer, [0.01, 0.03], total_steps=11)
        for _ in range(10):
            for matrix in matrices:
                matrix.grad = torch.randn_like(matrix)
            optimizer.step()
            scheduler.step()
        updates.append(
            [matrix - initial for matrix, initial in zip(matrices, initial_matrices, strict=True)]
        )
    for actual, expected in zip(*updates, strict=True):
        assert (actual - expected).norm() < 0.04 * expected.norm()


def test_muon_resumes_torch_checkpoint():
    def run(cls):
        model = Network()
        matrices = [p for p in model.parameters() if p.ndim == 2]
        first, second = torch.optim.Muon(matrices, 0.002), cls(matrices)
        train(model, first, range(3))
        second.load_state_dict(first.state_dict())
        return train(model, second, range(3, 12))

    assert_matches_torch(run, "Muon", 0.1)


def test_schedule_free_matches_reference_package_in_both_modes():
    package = pytest.importorskip("schedulefree")

    def run(cls):
        model = Network()
        optimizer = cls(make_two_groups(model, lr=0.001), 0.01, weight_decay=0.1, warmup_steps=3)
        optimizer.train()
        train(model, optimizer, range(6))
        optimizer.eval()
        optimizer.eval()
        saved, optimizer = save_and_load(optimizer.state_dict()), cls(make_two_groups(model))
        optimizer.load_state_dict(saved)
        with pytest.raises(Exception, match="train"):
            optimizer.step()
        optimizer.train()
        training = train(model, optimizer, range(6, 10))
        optimizer.eval()
        return training, flatten_weights(model)

    for actual, expected in zip(
        run(fastopt.torch.AdamWScheduleFree), run(package.AdamWScheduleFree), strict=True
    ):
        assert_weights_close(actual, expected)


FASTOPT_CASES = [
    (fastopt.torch.SOAP, fastopt.SOAP, {"beta1": 0.8, "renew_every": 4}),
    (fastopt.torch.SOAP, fastopt.SOAP, {"lr": "auto", "total_steps": 40}),
    (fastopt.torch.Lion, fastopt.Lion, {"weight_decay": 1, "decay_mask": lambda _, p: p.ndim > 1}),
    (
        fastopt.torch.Momentum,
        fastopt.Momentum,
        {"beta": 0.5, "lr": lambda steps: 0.1 / (1 + steps)},
    ),
    (
        fastopt.torch.Adam,
        fastopt.Adam,
        {"eps": 1e-8, "eps_mode": "inside", "clip_norm": 0.1, "lr": "auto"},
    ),
    (fastopt.torch.Lion, fastopt.Lion, {"state_dtype": "bfloat16", "total_steps": 40}),
    (fastopt.torch.wrap(Signum), Signum, {"beta2": 0.3}),
    (fastopt.torch.wrap(fastopt.Muon), fastopt.Muon, {}),
    (fastopt.torch.wrap(fastopt.ScheduleFreeAdamW), fastopt.ScheduleFreeAdamW, {"lr": "auto"}),
]


@pytest.mark.parametrize(("cls", "numpy_class", "keywords"), FASTOPT_CASES)
def test_weights_equal_numpy_optimizer_with_fastopt_options(cls, numpy_class, keywords):
    model = Network()
    optimizer = cls(make_two_groups(model, lr_scale=0.5), **keywords)
    result = train(model, optimizer, range(12))

    model, numpy_optimizer = Network(), numpy_class(**keywords, groups={"1.*": {"lr_scale": 0.5}})
    tensors = [group["params"] for group in make_two_groups(model)]
    for step in range(12):
        model.zero_grad()
        compute_loss(model, step).backward()
        arrays = [[p.detach().numpy() for p in group] for group in tensors]
        numpy_optimizer.step(arrays, [[p.grad.numpy() for p in group] for group in tensors])
    assert torch.equal(result, flatten_weights(model))
    assert (optimizer.current_lr, optimizer.last_norm) == (
        numpy_optimizer.current_lr,
        numpy_optimizer.last_norm,
    )


@pytest.mark.parametrize("checkpoint_step", [0, 5])
@pytest.mark.parametrize(
    ("cls", "keywords"),
    [
        *(
            (getattr(fastopt.torch, name), {})
            for name in [*TORCH_CLASS_NAMES, "Muon", "ScheduleFreeAdamW"]
        ),
        *((cls, keywords) for cls, _, keywords in FASTOPT_CASES),
    ],
)
def test_resume_is_bit_exact(cls, keywords, checkpoint_step):
    functions = {name: value for name, value in keywords.items() if callable(value)}
    model = Network().float()
    optimizer = cls(make_two_groups(model, lr_scale=0.5), **keywords)
    train(model, optimizer, range(checkpoint_step))
    saved = optimizer.state_dict()
    loaded_model = copy.deepcopy(model)
    copies = [copy.deepcopy((model, optimizer))]
    if not functions:
        copies.append(pickle.loads(pickle.dumps((model, optimizer))))
    expected = train(model, optimizer, range(checkpoint_step, 9))

    loaded = cls(make_two_groups(loaded_model), **functions)
    loaded.load_state_dict(save_and_load(saved))
    for pair in (loaded_model, loaded), *copies:
        assert torch.equal(train(*pair, range(checkpoint_step, 9)), expected)


def test_scheduled_run_matches_torch_across_resume():
    def run(cls):
        model, saved = Network(), None
        for steps in range(5), range(5, 10):
            optimizer = cls(make_two_groups(model))
            scheduler = schedulers.OneCycleLR(optimizer, [0.01, 0.002], total_steps=11)
            if saved:
                optimizer.load_state_dict(saved[0])
                scheduler.load_state_dict(saved[1])
            train(model, optimizer, steps, scheduler)
            saved = save_and_load([optimizer.state_dict(), scheduler.state_dict()])
        return flatten_weights(model)

    assert_matches_torch(run, "AdamW")
