"""Random sequences of steps, edits, saves and loads give the same result as in `torch.optim`."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_models import save_and_load, torch

import fastopt

pytestmark = pytest.mark.usefixtures("torch")

CLASSES = {
    "SGD": {"momentum": 0.5},
    "RMSprop": {"momentum": 0.5},
    "Adam": {"amsgrad": True},
    **{name: {} for name in ["AdamW", "Adadelta", "Adamax", "NAdam", "RAdam"]},
}
SHAPES = (3, 2), (4,), (), (2, 2)


class TrainingRun:
    def __init__(self, library, name):
        self.cls = getattr(library, name)
        self.params = [torch.full(shape, 0.5) for shape in SHAPES]
        groups = [{"params": self.params[:2]}, {"params": self.params[2:3]}]
        self.optimizer = self.cls(groups, 0.05, **CLASSES[name])

    def get_entry(self, argument):
        return self.optimizer.state.get(self.params[argument % len(SHAPES)], {})

    def get_group(self, argument):
        return self.optimizer.param_groups[argument % len(self.optimizer.param_groups)]

    def take_step(self, argument):
        generator = torch.Generator().manual_seed(argument)
        for i, p in enumerate(self.params):
            p.grad = None if i == argument else p + torch.randn(p.shape, generator=generator)
        self.optimizer.step()

    def scale_state(self, argument):
        for key, tensor in self.get_entry(argument).items():
            if key not in ("step", "mu_product"):
                tensor.mul_(0.5)

    def replace_state(self, argument):
        entry = self.get_entry(argument)
        entry.update({key: tensor.t().contiguous().t().clone() for key, tensor in entry.items()})

    def advance_step_count(self, argument):
        if "step" in (entry := self.get_entry(argument)):
            entry["step"] += 10

    def delete_state(self, argument):
        self.optimizer.state.pop(self.params[argument % len(SHAPES)], None)

    def replace_data(self, argument):
        p = self.params[argument % len(SHAPES)]
        p.data = p.clamp(-0.4, 0.4)

    def edit_group(self, argument):
        group = self.get_group(argument)
        edits = {
            "lr": 0.01 * argument,
            "weight_decay": 0.1 * (argument % 2),
            "maximize": argument > 5,
        }
        edits |= {"betas": (0.1 * argument, 0.99), "momentum": 0.1 * argument or 0.3}
        key = list(edits)[argument % len(edits)]
        if key in group:
            group[key] = edits[key]

    def toggle_last_group(self, argument):
        if len(self.optimizer.param_groups) == 2:
            self.optimizer.add_param_group({"params": self.params[3:], "lr": 0.01 * argument})
        else:
            self.optimizer.state.pop(self.optimizer.param_groups.pop()["params"][0], None)

    def reload_checkpoint(self, argument):
        saved = save_and_load(self.optimizer.state_dict())
        if argument % 2:
            groups = [{"params": group["params"]} for group in self.optimizer.param_groups]
            self.optimizer = self.cls(groups)
        self.optimizer.load_state_dict(saved)

    def copy_optimizer(self, argument):
        self.params, self.optimizer = copy.deepcopy((self.params, self.optimizer))


ACTIONS = [name for name in vars(TrainingRun) if not name.startswith(("_", "get_"))]
action_lists = st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 9)), max_size=14)


@pytest.mark.parametrize("name", CLASSES)
@settings(max_examples=25, derandomize=True, deadline=None)
@given(actions=action_lists)
def test_random_actions_match_torch(name, actions):
    actual, expected = TrainingRun(fastopt.torch, name), TrainingRun(torch.optim, name)
    for action, argument in actions:
        for run in actual, expected:
            getattr(run, action)(argument)
            run.take_step(argument)
        torch.testing.assert_close(actual.params, expected.params, rtol=1e-6, atol=1e-8)
        for i in range(len(SHAPES)):
            entry = expected.get_entry(i)
            actual_entry = {key: actual.get_entry(i)[key] for key in entry}
            torch.testing.assert_close(actual_entry, entry, rtol=1e-6, atol=1e-8)
