"""`optimizer.state` and `param_groups` behave as in torch when they are edited."""

import copy
import inspect
import warnings

import numpy as np
import pytest
from torch_models import Network, make_two_groups, save_and_load, torch, train

import fastopt

schedulers = torch.optim.lr_scheduler
pytestmark = pytest.mark.usefixtures("torch")


def take_steps(optimizer, step_count, params=None):
    for _ in range(step_count):
        for p in params or [p for group in optimizer.param_groups for p in group["params"]]:
            p.grad = p.detach() - 2
        optimizer.step()


def assert_matches_torch(name, run):
    torch.testing.assert_close(run(getattr(fastopt.torch, name)), run(getattr(torch.optim, name)))


def assign_data(entry):
    entry["exp_avg"].data = torch.ones(3, 2)


STATE_EDITS = {
    "step": lambda entry: entry["step"].zero_(),
    "data": assign_data,
    "set_": lambda entry: entry["exp_avg"].set_(torch.ones(2, 3).T),
    "share_memory_": lambda entry: entry["exp_avg"].share_memory_().mul_(2),
    "replace": lambda entry: entry.update(exp_avg=torch.ones(3, 2), step=torch.tensor(2.0)),
    "clear": dict.clear,
}


@pytest.mark.parametrize("edit", STATE_EDITS)
def test_next_step_uses_an_edit_of_the_state(edit):
    def run(cls):
        optimizer = cls([p := torch.zeros(3, 2)], 0.1)
        take_steps(optimizer, 7)
        STATE_EDITS[edit](optimizer.state[p])
        take_steps(optimizer, 2)
        return p, optimizer.state[p]

    assert_matches_torch("Adamax", run)


def test_bfloat16_state_is_a_bfloat16_tensor_that_torch_can_load():
    optimizer = fastopt.torch.AdamW([p := torch.zeros(4)], state_dtype="bfloat16")
    take_steps(optimizer, 1)
    optimizer.state[p]["exp_avg"].fill_(8)
    take_steps(optimizer, 1)
    assert optimizer.state[p]["exp_avg"].dtype == torch.bfloat16
    reference = torch.optim.AdamW([p])
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # about its own cast
        reference.load_state_dict(optimizer.state_dict())
    assert reference.state[p]["exp_avg"].tolist() == pytest.approx([7.0] * 4, rel=0.01)


def test_checkpoint_of_a_bfloat16_model_loads_after_conversion():
    reference = torch.optim.Adam([bfloat16_param := torch.zeros(3, dtype=torch.bfloat16)])
    take_steps(reference, 2)
    optimizer = fastopt.torch.Adam([p := bfloat16_param.float()])
    optimizer.load_state_dict(reference.state_dict())
    torch.testing.assert_close(
        optimizer.state[p]["exp_avg"], reference.state[bfloat16_param]["exp_avg"].float()
    )


def test_removed_parameter_keeps_its_state():
    def run(cls):
        optimizer = cls([p := torch.zeros(2), q := torch.ones(2)])
        take_steps(optimizer, 9)
        optimizer.param_groups[0]["params"].pop()
        take_steps(optimizer, 1)
        optimizer.param_groups[0]["params"].append(q)
        take_steps(optimizer, 1)
        return p, q, optimizer.state[q]

    assert_matches_torch("Adam", run)


def test_state_is_defaultdict_as_in_torch():
    optimizer = fastopt.torch.Adam([p := torch.zeros(2)])
    assert optimizer.state.get(p) is None
    take_steps(optimizer, 1)
    optimizer.state = optimizer.state
    assert optimizer.state[p] is optimizer.state[p]
    assert type(optimizer.state) is type(torch.optim.Adam([p]).state)


def test_parameters_and_state_may_be_swapped_in():
    if not hasattr(torch.optim, "swap_in_optimizer_params_and_state"):
        pytest.skip("this torch lacks the function")

    def run(cls):
        optimizer, q = cls([p := torch.zeros(3)], 0.1), torch.ones(3)
        take_steps(optimizer, 1)
        saved = copy.deepcopy(optimizer.state_dict())
        with torch.optim.swap_in_optimizer_params_and_state(optimizer, {"p": q}, saved):
            take_steps(optimizer, 2)
        take_steps(optimizer, 1)
        return p, q, saved["state"]

    assert_matches_torch("Adam", run)


def test_storage_may_be_offloaded_between_steps():
    def run(cls):
        optimizer = cls([p := torch.zeros(5), other := torch.zeros(1)], momentum=0.5)
        take_steps(optimizer, 2)
        values, storage, p.grad = p.clone(), p.untyped_storage(), None
        storage.resize_(0)
        take_steps(optimizer, 1, [other])
        storage.resize_(values.nbytes)
        p.copy_(values)
        take_steps(optimizer, 2)
        return p

    assert_matches_torch("SGD", run)


def test_groups_may_differ_in_amsgrad():
    def run(cls):
        groups = [{"params": [torch.zeros(2)], "amsgrad": amsgrad} for amsgrad in (False, True)]
        optimizer = cls(groups, 0.5, betas=(0.5, 0.5))
        take_steps(optimizer, 9)
        return [group["params"] for group in groups]

    assert_matches_torch("Adam", run)


def test_adamw_keeps_decoupled_decay_under_a_checkpoint_of_adam():
    def run(cls):
        optimizer = cls([p := torch.ones(2)])
        optimizer.load_state_dict(torch.optim.Adam([p], weight_decay=0.5).state_dict())
        take_steps(optimizer, 3)
        return p

    assert_matches_torch("AdamW", run)


def test_sparse_adam_raises_for_sparse_columns():
    optimizer = fastopt.torch.SparseAdam([p := torch.zeros(2, 2, requires_grad=True)], lr=0.5)
    torch.gather(p, 1, torch.tensor([[0], [0]]), sparse_grad=True).sum().backward()
    with pytest.raises(ValueError, match="sparse_dim"):
        optimizer.step()
    assert not p.any()


@pytest.mark.parametrize("scaling", [None, "spectral_unclamped"])
@pytest.mark.parametrize("shape", [(32, 32, 1, 5), (6, 6, 9, 9)])
def test_muon_takes_axis_0_for_the_outputs_of_a_convolution(shape, scaling):
    torch.manual_seed(0)
    kernel, matrix = torch.zeros(shape), torch.zeros(shape).flatten(1)
    kernel.grad = torch.randn(shape)
    matrix.grad = kernel.grad.flatten(1)
    fastopt.torch.Muon([kernel], adjust_lr_fn=scaling).step()
    torch.optim.Muon([matrix], adjust_lr_fn=scaling).step()
    assert (kernel.flatten(1) - matrix).norm() < 0.05 * matrix.norm()


def test_assigning_the_displayed_value_ends_the_search():
    optimizer = fastopt.torch.RMSprop([torch.zeros(3)], "auto")
    optimizer.param_groups[0]["lr"] = 2e-4
    optimizer.add_param_group({"params": [torch.zeros(1)]})
    take_steps(optimizer, 50)
    assert [group["lr"] for group in optimizer.param_groups] == [2e-4] * 2
    assert optimizer.current_lr == 2e-4


@pytest.mark.parametrize("lr", ["auto", 0.01])
def test_plateau_reduction_does_not_apply_the_decay_twice(lr):
    optimizer = fastopt.torch.Adam([torch.zeros(3)], lr, total_steps=400)
    take_steps(optimizer, 200)
    before, plateau = optimizer.current_lr, schedulers.ReduceLROnPlateau(optimizer, patience=0)
    plateau.step(1)
    plateau.step(2)
    assert optimizer.current_lr == pytest.approx(0.1 * before)


def test_group_shows_the_decayed_learning_rate():
    optimizer = fastopt.torch.SGD([torch.zeros(3)], 0.4, total_steps=20)
    take_steps(optimizer, 15)
    assert optimizer.param_groups[0]["lr"] == optimizer.current_lr == pytest.approx(0.4 * 5 / 19)


@pytest.mark.parametrize("factor", [1, 0.5])
@pytest.mark.parametrize("keywords", [{"lr": "auto"}, {"total_steps": 30}, {"lr": lambda _: 0.01}])
def test_scheduler_factor_multiplies_the_learning_rate_across_a_resume(keywords, factor):
    model, saved = Network(), None
    for steps in range(4), range(4, 9):
        optimizer = fastopt.torch.Adam(make_two_groups(model), **keywords)
        scheduler = schedulers.LambdaLR(optimizer, lambda _: factor)
        if saved:
            optimizer.load_state_dict(saved)
        actual = train(model, optimizer, steps, scheduler)
        saved = save_and_load(optimizer.state_dict())
    model = Network()
    groups = [group | {"lr_scale": factor} for group in make_two_groups(model)]
    assert torch.equal(actual, train(model, fastopt.torch.Adam(groups, **keywords), range(9)))


def test_number_that_would_multiply_the_search_is_an_error():
    optimizer = fastopt.torch.Adam([p := torch.zeros(3)], "auto")
    schedulers.StepLR(optimizer, 5)
    optimizer.param_groups[0]["lr"] = 0.01
    with pytest.raises(ValueError, match="50 times"):
        take_steps(optimizer, 1)
    assert not p.any()


def test_max_lr_bounds_the_search_and_needs_auto():
    optimizer = fastopt.torch.Adam([torch.zeros(3)], "auto", max_lr=0.003)
    take_steps(optimizer, 30)
    assert 0.002 < copy.deepcopy(optimizer).current_lr <= 0.003
    with pytest.raises(ValueError, match="max_lr"):
        fastopt.torch.Adam([torch.zeros(3)], 0.1, max_lr=1)


def test_constructor_signature_has_the_keywords():
    parameters = inspect.signature(fastopt.torch.NAdam.__init__).parameters
    assert list(parameters)[:3] == ["self", "params", "lr"]
    assert parameters["momentum_decay"].default == 0.004


def test_warnings_point_at_the_caller():
    optimizer = fastopt.torch.Adam([p := torch.zeros(3)], total_steps=1)
    schedulers.LambdaLR(optimizer, lambda _: 1)
    p.grad = torch.full((3,), torch.nan)
    for message in "NaN", "total_steps":
        with pytest.warns((RuntimeWarning, UserWarning), match=message) as caught:
            optimizer.step()
        assert {warning.filename for warning in caught} == {__file__}
        p.grad.zero_()


def test_wrap_raises_for_class_that_overrides_step():
    class Projected(fastopt.SGD):
        def step(self, params, grads):
            raise NotImplementedError

    with pytest.raises(TypeError, match="overrides step"):
        fastopt.torch.wrap(Projected)


@pytest.mark.parametrize(("state_dtype", "tolerance"), [(None, 1e-12), ("bfloat16", 2e-3)])
def test_schedule_free_eval_accounts_for_projection_since_last_step(state_dtype, tolerance):
    p, flatten_weights = torch.tensor([0.0, 1.0, 3.0]), np.array([0.0, 1.0, 3.0])
    keywords = {"lr": 0.3, "eps": 1e-8, "state_dtype": state_dtype}
    optimizer = fastopt.torch.ScheduleFreeAdamW([p], **keywords)
    reference = fastopt.ScheduleFreeAdamW(**keywords)
    for _ in range(8):
        take_steps(optimizer, 1)
        reference.step(flatten_weights, flatten_weights - 2)
        p.clamp_(max=1.5)
        flatten_weights.clip(max=1.5, out=flatten_weights)
        optimizer.eval()
        np.testing.assert_allclose(p, reference.averaged(flatten_weights), rtol=0, atol=tolerance)
        optimizer.train()
        np.testing.assert_allclose(p, flatten_weights, rtol=0, atol=tolerance)


@pytest.mark.parametrize("adds_group", [False, True])
def test_new_parameter_warns_if_checkpoint_lost_decay_mask(adds_group):
    params = [torch.ones(2), torch.ones(2)]
    saved = fastopt.torch.AdamW(params, decay_mask=lambda index, _: index == 1).state_dict()
    optimizer = fastopt.torch.AdamW(params)
    optimizer.load_state_dict(saved)
    take_steps(optimizer, 1)
    assert params[0][0] > params[1][0]
    if adds_group:
        optimizer.add_param_group({"params": [torch.ones(2)]})
    else:
        optimizer.param_groups[0]["params"].append(torch.ones(2))
    name = r"params\[1\]\[0\]" if adds_group else r"params\[0\]\[2\]"
    with pytest.warns(UserWarning, match=f"decay_mask.*{name}"):
        take_steps(optimizer, 1)


@pytest.mark.filterwarnings("error::UserWarning")
def test_group_without_decay_mask_loads_without_warning():
    masked, unmasked, frozen = torch.ones(2), torch.ones(2), torch.ones(2).half()
    groups = [{"params": [masked], "decay_mask": lambda *_: False}, {"params": [unmasked, frozen]}]
    optimizer = fastopt.torch.SGD([{"params": group["params"]} for group in groups])
    optimizer.load_state_dict(fastopt.torch.SGD(groups, 0.5, weight_decay=1).state_dict())
    take_steps(optimizer, 1, [masked, unmasked])
    assert (masked.tolist(), unmasked.tolist()) == ([1.5, 1.5], [1, 1])


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32])
def test_unsigned_tensor_in_state_survives_checkpoint(dtype):
    optimizer = fastopt.torch.Adam([p := torch.zeros(2)])
    optimizer.state[p]["seeds"] = expected = torch.tensor([1, 2], dtype=dtype)
    optimizer.load_state_dict(optimizer.state_dict())
    torch.testing.assert_close(optimizer.state[p]["seeds"], expected)


def test_scheduler_does_not_evaluate_total_steps_factor():
    optimizer = fastopt.torch.Adam([torch.zeros(2)], total_steps=10)
    scheduler = schedulers.StepLR(optimizer, 1)
    take_steps(optimizer, 1)
    optimizer._client._schedule_options = None  # evaluating this raises TypeError
    scheduler.step()
    take_steps(optimizer, 1)
    assert optimizer.current_lr == pytest.approx(0.1 * 0.001 * 8 / 9.5)


def test_list_of_betas_may_be_edited_in_place():
    def run(cls):
        optimizer = cls([p := torch.zeros(3)], 0.1)
        optimizer.param_groups[0]["betas"] = betas = [0.9, 0.99]
        for betas[0] in 0.5, 0.7, 0.0, 0.8:
            take_steps(optimizer, 2)
        return p

    assert_matches_torch("Adam", run)


def test_edit_of_an_unknown_group_key_does_not_reconfigure_the_engine():
    optimizer = fastopt.torch.Adam([{"params": [torch.zeros(3)], "epoch": 0}])
    take_steps(optimizer, 2)
    options = optimizer._client.engine.options
    optimizer.param_groups[0].update(epoch=1, lr=0.5, betas=(0.5, 0.6))
    take_steps(optimizer, 1)
    assert optimizer._client.engine.options is options


def test_state_is_valid_after_a_bad_edit_is_reverted():
    def run(cls):
        optimizer = cls([p := torch.zeros(3), q := torch.ones(3)], 0.1)
        take_steps(optimizer, 2)
        if cls is fastopt.torch.Adam:
            data, exp_avg = p.data, optimizer.state[q]["exp_avg"]
            p.data, optimizer.state[q]["exp_avg"] = p.clone(), torch.zeros(2)
            with pytest.raises(ValueError, match="shape"):
                optimizer.step()
            p.data, optimizer.state[q]["exp_avg"] = data, exp_avg
        take_steps(optimizer, 2)
        return p, q

    assert_matches_torch("Adam", run)


@pytest.mark.parametrize("name", ["Adam", "ScheduleFreeAdamW"])
def test_checkpoint_of_another_optimizer_raises_without_step_key(name):
    params = [torch.zeros(3)]
    if name == "Adam":
        source = torch.optim.SGD(params, momentum=0.9)
    else:
        source = pytest.importorskip("schedulefree").AdamWScheduleFree(params)
        source.train()
    take_steps(source, 2)
    with pytest.raises(ValueError, match="another optimizer"):
        getattr(fastopt.torch, name)(params).load_state_dict(source.state_dict())


def test_torch_sgd_checkpoint_loads_with_unused_momentum_buffer():
    def run(cls):
        source = torch.optim.SGD([p := torch.zeros(3)], 0.1, momentum=0.9)
        take_steps(source, 2)
        source.param_groups[0]["momentum"] = 0
        optimizer = cls([p])
        optimizer.load_state_dict(source.state_dict())
        take_steps(optimizer, 1)
        return p

    assert_matches_torch("SGD", run)
