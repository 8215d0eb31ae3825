"""The `torch.optim.Optimizer` protocol that users and training libraries rely on."""

import collections
import copy
import dataclasses
import pickle
import warnings

import numpy as np
import pytest
from support import run_python
from torch_models import (
    Network,
    assert_weights_close,
    compute_loss,
    flatten_weights,
    make_two_groups,
    nn,
    torch,
    train,
)

import fastopt

schedulers = torch.optim.lr_scheduler
pytestmark = pytest.mark.usefixtures("torch")


@pytest.fixture
def model(torch):
    return Network()


def test_importing_fastopt_does_not_import_torch():
    assert (
        run_python("-c", "import fastopt, sys; print('torch' in sys.modules)").stdout == "False\n"
    )


def test_step_runs_closure_with_grad_enabled_and_returns_loss(model):
    def closure():
        loss = compute_loss(model, 0)
        loss.backward()
        return loss

    before, expected = flatten_weights(model), compute_loss(model, 0)
    with torch.no_grad():
        assert fastopt.torch.Adam(model.parameters()).step(closure) == expected
    assert not torch.equal(flatten_weights(model), before)


class Subclass(fastopt.torch.Adam):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize("cls", [fastopt.torch.Adam, Subclass])
def test_each_hook_runs_once(model, cls):
    hooks = pytest.importorskip("torch.optim.optimizer")
    optimizer, calls = cls(model.parameters()), []
    optimizer.register_step_pre_hook(lambda *_: calls.append(len(optimizer.state)))
    optimizer.register_state_dict_post_hook(lambda _, saved: {"wrapped": saved})
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["wrapped"])
    optimizer.register_load_state_dict_post_hook(lambda _: calls.append("loaded"))
    with hooks.register_optimizer_step_post_hook(lambda *_: calls.append("stepped")):
        train(model, optimizer, [0])
    optimizer.load_state_dict(optimizer.state_dict())
    train(model, optimizer, [1])
    assert calls == [0, "stepped", "loaded", 9]


@pytest.mark.long
def test_step_is_profiled_and_skipped_by_torch_compile(model):
    optimizer, reference_model = fastopt.torch.Adam(model.parameters()), Network()
    with torch.profiler.profile() as profile:
        train(model, optimizer, [0])
    assert "Optimizer.step#Adam.step" in [event.name for event in profile.events()]
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    assert_weights_close(
        train(model, optimizer, [1, 2]),
        train(reference_model, torch.optim.Adam(reference_model.parameters()), range(3)),
    )


def test_step_increments_version_of_updated_parameters_only():
    updated, skipped = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    stale_loss, valid_loss = updated.square().sum(), skipped.square().sum()
    updated.grad = torch.ones(2)
    fastopt.torch.SGD([updated, skipped]).step()
    valid_loss.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale_loss.backward()


def test_zero_grad_zeroes_or_removes_gradients(model):
    optimizer = fastopt.torch.Adam(model.parameters())
    train(model, optimizer, [0])
    optimizer.zero_grad(set_to_none=False)
    assert not any(p.grad.any() for p in model.parameters())
    optimizer.zero_grad()
    assert all(p.grad is None for p in model.parameters())


def test_step_accepts_gradient_that_requires_grad():
    w = torch.ones(2, requires_grad=True)
    (w.grad,) = torch.autograd.grad(w.square().sum(), w, create_graph=True)
    fastopt.torch.SGD([w], lr=0.25).step()
    assert w.tolist() == [0.5, 0.5]


def make_bfloat16_gradient(w):
    w.grad_dtype = torch.bfloat16
    return torch.arange(6.0).reshape(2, 3).bfloat16()


@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize(
    "make_gradient",
    [
        lambda _: torch.arange(40.0).reshape(5, 8).T[1:5:2, 2:],
        lambda _: torch.arange(3.0).expand(2, 3),
        lambda _: (torch.arange(6.0).reshape(2, 3) * 1j).conj().imag,
        lambda _: torch.eye(2, 3).to_sparse(),
        lambda _: torch.eye(2, 3).to_sparse(1),
        lambda _: torch.zeros(2, 3).to_sparse(1),
        make_bfloat16_gradient,
    ],
    ids=["strided", "broadcast", "negated", "sparse", "rows", "no rows", "bfloat16"],
)
def test_step_accepts_any_gradient_layout_and_dtype(make_gradient, maximize):
    w, scalar, empty = torch.zeros(2, 3), torch.zeros(()), torch.zeros(0, 2)
    w.grad, scalar.grad, empty.grad = make_gradient(w), torch.ones(()), torch.zeros(0, 2)
    fastopt.torch.SGD(
        [{"params": w, "maximize": maximize}, {"params": [scalar, empty]}], lr=1
    ).step()
    assert torch.equal(w if maximize else -w, w.grad.to_dense().double())
    assert scalar == -1


def test_tied_weight_is_updated_once():
    first, second = nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)
    second.weight = first.weight
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = fastopt.torch.SGD(
            [*first.named_parameters("a"), *second.named_parameters("b")], lr=1
        )
    second(first(torch.ones(2))).sum().backward()
    expected = first.weight - first.weight.grad
    optimizer.step()
    assert torch.equal(second.weight, expected)
    assert optimizer.state_dict()["param_groups"][0]["param_names"] == ["a.weight"]


def replace_data(model):
    for p in model.parameters():
        p.data = p.data.clamp(-0.5, 0.5)


def transpose_in_place(model):
    model.convolution.weight.data = model.convolution.weight.data.transpose(2, 3)


@pytest.mark.parametrize(
    "change_storage", [replace_data, transpose_in_place, nn.Module.share_memory]
)
def test_state_survives_change_of_parameter_storage(change_storage):
    def run(cls):
        model = Network()
        optimizer = cls(model.parameters(), lr=0.01)
        for step in range(5):
            train(model, optimizer, [step])
            change_storage(model)
        return flatten_weights(model)

    assert_weights_close(run(fastopt.torch.Adam), run(torch.optim.Adam))


def test_state_survives_change_of_parameter_dtype(model):
    reference_model = Network()
    expected = train(reference_model, torch.optim.Adam(reference_model.parameters()), range(6))
    optimizer = fastopt.torch.Adam(model.parameters())
    train(model.float(), optimizer, range(3))
    assert_weights_close(train(model.double(), optimizer, range(3, 6)), expected, 1e-3)


def test_lazy_parameter_may_be_initialized_after_construction():
    layer = nn.LazyLinear(2)
    optimizer = fastopt.torch.Muon(layer.parameters())
    layer(torch.ones(3)).sum().backward()
    optimizer.step()
    assert optimizer.state[layer.weight]["momentum_buffer"].shape == (2, 3)


def test_state_matches_torch_and_may_be_replaced(model):
    reference_model = Network()
    optimizer, reference = (
        fastopt.torch.Adam(model.parameters()),
        torch.optim.Adam(reference_model.parameters()),
    )
    assert optimizer.state[model.head.weight] == {}
    for current_optimizer, network in (optimizer, model), (reference, reference_model):
        train(network, current_optimizer, range(2))
        current_optimizer.state[network.head.weight]["exp_avg"].zero_()
        train(network, current_optimizer, [2])
    torch.testing.assert_close(
        optimizer.state[model.head.weight], reference.state[reference_model.head.weight]
    )
    optimizer.state, reference.state = collections.defaultdict(dict), collections.defaultdict(dict)
    assert_weights_close(train(model, optimizer, [3]), train(reference_model, reference, [3]))


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (lambda: torch.ones(2, device="meta"), "parameter w is on meta"),
        (lambda: torch.ones(2).half(), "float16.*autocast"),
        (lambda: torch.ones(2).bfloat16(), "bfloat16.*autocast"),
        (lambda: torch.ones(2).to_sparse(), "sparse"),
    ],
)
def test_unsupported_parameter_raises_unless_frozen(tensor, message):
    with pytest.raises(TypeError, match=message):
        fastopt.torch.Adam([("w", tensor().requires_grad_())])
    unsupported, supported = tensor(), torch.ones(1)
    optimizer = fastopt.torch.SGD([("w", unsupported), ("b", supported)], lr=1)
    supported.grad = torch.ones(1)
    optimizer.step()
    unsupported.grad = tensor()
    with pytest.raises(TypeError, match=message):
        optimizer.step()
    assert supported == 0


@pytest.mark.parametrize(
    ("name", "keywords", "message"),
    [
        ("SGD", {"dampening": 0.1}, "dampening=0.1 is not supported"),
        ("Adagrad", {"lr_decay": 0.1}, "LambdaLR"),
        ("Adam", {"capturable": True}, "capturable=True is not supported"),
        ("Adam", {"differentiable": True}, "differentiable=True is not supported"),
        ("Adam", {"betas": 0.9}, r"betas must be \(beta1, beta2\)"),
        ("Adam", {"betas": (0.9, 0.99), "beta1": 0.5}, "only one"),
        ("Adam", {"decay_mode": "L2"}, "decay_mode must be"),
        ("Adam", {"lr": -1}, "lr must be"),
        ("Adam", {"momentum": 0.9}, "Adam.*unexpected keyword argument 'momentum'"),
        ("Adam", {"groups": {}}, "torch's parameter groups"),
        ("Muon", {"ns_steps": 3}, "ns_steps=3 is not supported"),
        ("Muon", {"adjust_lr_fn": "other"}, "adjust_lr_fn must be"),
        ("ScheduleFreeAdamW", {"r": 1}, "r=1 is not supported"),
    ],
)
def test_constructor_raises_for_unsupported_keyword(model, name, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(fastopt.torch, name)(model.parameters(), **keywords)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clip_norm": 1}, "the same in every"),
        ({"total_steps": 10}, "the same in every"),
        ({"lr": "auto"}, "lr_scale"),
        ({"lr": -1}, "lr must be"),
        ({"eps": -1}, "eps must be"),
    ],
)
def test_add_param_group_changes_nothing_when_it_raises(model, options, message):
    reference_model = Network()
    optimizer, reference = (
        fastopt.torch.Adam(make_two_groups(model)[:1]),
        torch.optim.Adam(make_two_groups(reference_model)[:1]),
    )
    train(model, optimizer, [0])
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group(make_two_groups(model, **options)[1])
    assert_weights_close(train(model, optimizer, [1]), train(reference_model, reference, [0, 1]))


def test_step_raises_for_numpy_keyword_in_group(model):
    optimizer = fastopt.torch.Adam(model.parameters())
    optimizer.param_groups[0]["beta1"] = 0.5
    with pytest.raises(ValueError, match="holds beta1 as 'betas'"):
        optimizer.step()


def test_lr_search_restarts_when_state_is_cleared(model):
    optimizer, reference_model = fastopt.torch.Adam(model.parameters(), lr="auto"), Network()
    train(model, optimizer, range(3))
    model.load_state_dict(reference_model.state_dict())
    optimizer.state.clear()
    expected = train(
        reference_model, fastopt.torch.Adam(reference_model.parameters(), lr="auto"), range(3)
    )
    for pair in copy.deepcopy((model, optimizer)), (model, optimizer):
        assert torch.equal(train(*pair, range(3)), expected)


def test_invalid_group_edit_raises_until_corrected(model):
    optimizer = fastopt.torch.Adam(model.parameters())
    optimizer.param_groups[0]["betas"] = 0.9, 2
    for _ in range(2):
        with pytest.raises(ValueError, match="beta2"):
            optimizer.step()
    optimizer.param_groups[0]["betas"] = 0.9, 0.999
    reference_model = Network()
    assert_weights_close(
        train(model, optimizer, [0]),
        train(reference_model, torch.optim.Adam(reference_model.parameters()), [0]),
    )


@pytest.mark.parametrize("source", [fastopt.torch, torch.optim], ids=["fastopt", "torch"])
def test_load_state_dict_changes_nothing_for_incompatible_checkpoint(source):
    def make_stepped_optimizer(cls, size):
        w = torch.ones(size)
        w.grad = torch.ones(size)
        optimizer = cls([w], lr=size)
        optimizer.step()
        return optimizer

    optimizer = make_stepped_optimizer(fastopt.torch.Adam, 2)
    with pytest.raises(ValueError, match=r"shape \(3,\) in the checkpoint"):
        optimizer.load_state_dict(make_stepped_optimizer(source.Adam, 3).state_dict())
    with pytest.raises(ValueError, match="saved by"):
        optimizer.load_state_dict(make_stepped_optimizer(source.RMSprop, 2).state_dict())
    assert optimizer.current_lr == 2
    assert [state["step"] for state in optimizer.state.values()] == [1]


def test_groups_display_auto_lr_until_number_is_assigned(model):
    optimizer = fastopt.torch.Adam(make_two_groups(model)[:1], lr="auto")
    assert type(optimizer.param_groups[0]["lr"]) is float
    train(model, optimizer, range(3))
    optimizer.add_param_group(make_two_groups(model)[1])
    learning_rates = set()
    for step in range(3, 8):
        train(model, optimizer, [step])
        assert [group["lr"] for group in optimizer.param_groups] == [optimizer.current_lr] * 2
        learning_rates.add(optimizer.current_lr)
    assert len(learning_rates) > 1

    auto_lr, plateau = (
        optimizer.current_lr,
        schedulers.ReduceLROnPlateau(optimizer, patience=0, eps=0),
    )
    plateau.step(1)
    plateau.step(2)
    train(model, optimizer, range(3))
    assert optimizer.current_lr == auto_lr * 0.1


@pytest.mark.parametrize("keywords", [{"lr": "auto"}, {"total_steps": 9}, {"lr": lambda _: 0.1}])
def test_one_cycle_raises_with_dynamic_lr(model, keywords):
    optimizer = fastopt.torch.Adam(model.parameters(), **keywords)
    schedulers.OneCycleLR(optimizer, 0.1, 10)
    with pytest.raises(ValueError, match="torch scheduler"):
        optimizer.step()


def test_load_state_dict_warns_of_lost_lr_function(model):
    saved = fastopt.torch.Adam(model.parameters(), lambda _: 0.25).state_dict()
    with pytest.warns(UserWarning, match="lr stays at 0.25"):
        fastopt.torch.Adam(model.parameters()).load_state_dict(saved)


def test_blas_thread_count_is_one_during_step_and_restored_after(model):
    threadpoolctl = pytest.importorskip("threadpoolctl")
    blas = threadpoolctl.ThreadpoolController().select(threading_layer="pthreads")
    if not blas.lib_controllers:
        pytest.skip("this BLAS has no threads of its own")
    thread_counts = set()

    class ThreadCountRecorder(fastopt.SGD):
        def direction(self, w, g, state, t):
            thread_counts.add(min(pool["num_threads"] for pool in blas.info()))
            return g, {}

    with blas.limit(limits=2):
        train(model, fastopt.torch.wrap(ThreadCountRecorder)(model.parameters()), [0])
        assert {pool["num_threads"] for pool in blas.info()} == {2}
    assert thread_counts == {1}


def test_wrap_validates_its_argument_and_returns_picklable_class():
    with pytest.raises(TypeError, match=r"subclass of fastopt\.Optimizer"):
        fastopt.torch.wrap(torch.optim.Adam)

    class NonDataclass(fastopt.Adam):
        def __init__(self, learning_rate):
            super().__init__(learning_rate)

    with pytest.raises(TypeError, match="make it a dataclass"):
        fastopt.torch.wrap(NonDataclass)
    assert pickle.loads(pickle.dumps(fastopt.torch.wrap(fastopt.Lion))) is fastopt.torch.wrap(
        fastopt.Lion
    )


def make_dataset(rng):
    x = rng.normal(size=(64, 3))
    return x, np.sin(x).sum(1, keepdims=True)


def make_mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1))


@pytest.mark.long
def test_skorch_training_matches_torch_and_resumes(rng, tmp_path):
    skorch = pytest.importorskip("skorch")
    x, y = make_dataset(rng)

    def make_estimator(cls, **keywords):
        options = {"max_epochs": 3, "batch_size": 16, "train_split": None, "verbose": 0}
        options["torch_load_kwargs"] = {"weights_only": False}  # which skorch's deepcopy needs
        return skorch.NeuralNetRegressor(make_mlp(), optimizer=cls, **options, **keywords)

    def run(cls):
        keywords = {
            "optimizer__param_groups": [("*.bias", {"weight_decay": 0, "lr": 0.02})],
            "callbacks": [skorch.callbacks.LRScheduler("StepLR", step_size=2)],
        }
        net = make_estimator(cls, **keywords).fit(x, y)
        files = {f"f_{part}": tmp_path / part for part in ("params", "optimizer")}
        net.save_params(**files)
        resumed = make_estimator(cls, **keywords).initialize()
        resumed.load_params(**files)
        resumed.set_params(optimizer__weight_decay=0.5)
        return copy.deepcopy(resumed.partial_fit(x, y)).predict(x)

    np.testing.assert_allclose(run(fastopt.torch.AdamW), run(torch.optim.AdamW), atol=1e-9)
    losses = (
        make_estimator(fastopt.torch.SOAP, lr="auto")
        .set_params(max_epochs=40)
        .fit(x, y)
        .history[:, "train_loss"]
    )
    assert losses[-1] < losses[0] / 5


@pytest.mark.long
def test_lightning_training_matches_torch_and_resumes(rng, tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")
    warnings.simplefilter("ignore", UserWarning)  # about worker counts and directories
    dataset = torch.utils.data.TensorDataset(*map(torch.from_numpy, make_dataset(rng)))

    class Module(lightning.LightningModule):
        def __init__(self, configure):
            super().__init__()
            self.network, self.configure = make_mlp(), configure

        def training_step(self, batch):
            return nn.functional.mse_loss(self.network(batch[0]), batch[1])

        def configure_optimizers(self):
            return self.configure(self.parameters())

    def fit(configure, epoch_limits):
        checkpoint = None
        for epochs in epoch_limits:
            module, monitor = (
                Module(configure),
                lightning.callbacks.LearningRateMonitor("step", True),
            )
            trainer = lightning.Trainer(
                accelerator="cpu",
                precision="64-true",
                max_epochs=epochs,
                gradient_clip_val=1,
                callbacks=[monitor],
                logger=lightning.loggers.CSVLogger(tmp_path),
                log_every_n_steps=1,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
            )
            trainer.fit(module, torch.utils.data.DataLoader(dataset, 16), ckpt_path=checkpoint)
            trainer.save_checkpoint(checkpoint := tmp_path / "last.ckpt")
        (learning_rates,) = monitor.lrs.values()
        return flatten_weights(module), learning_rates[-1]

    def configure_one_cycle(cls):
        def configure(params):
            optimizer = cls(params)
            return [optimizer], [
                {"scheduler": schedulers.OneCycleLR(optimizer, 0.01, 17), "interval": "step"}
            ]

        return configure

    def configure_auto_lr(params):
        return fastopt.torch.SOAP(params, lr="auto", total_steps=16)

    torch.testing.assert_close(
        fit(configure_one_cycle(fastopt.torch.AdamW), [2, 4]),
        fit(configure_one_cycle(torch.optim.AdamW), [4]),
    )
    torch.testing.assert_close(
        fit(configure_auto_lr, [2, 4]), fit(configure_auto_lr, [4]), rtol=0, atol=0
    )


def test_eval_does_not_write_a_parameter_without_state(tmp_path):
    np.save(tmp_path / "frozen.npy", np.ones(5))
    with pytest.warns(UserWarning, match="not writable"):
        frozen = torch.from_numpy(np.load(tmp_path / "frozen.npy", mmap_mode="r"))
    p = torch.zeros(5)
    optimizer = fastopt.torch.ScheduleFreeAdamW([p, frozen])
    p.grad = p - 2
    optimizer.step()
    optimizer.eval()
    optimizer.train()
    assert frozen.tolist() == [1] * 5


@pytest.mark.parametrize("callback", ["lr", "decay_mask"])
def test_callback_may_replace_the_storage_of_a_gradient(callback):
    p = torch.zeros(5_000_000)  # large enough for the allocator to unmap it

    def replace_storage(*_):
        if p.grad is not None:
            p.grad.data = p.grad.clone()
        return 0.5

    optimizer = fastopt.torch.SGD([p], **{"lr": 0.5, callback: replace_storage})
    p.grad = p - 2
    optimizer.step()
    assert (p == 1).all()


def test_float32_nadam_checkpoint_loads_into_torch_without_a_cast():
    p = torch.zeros(5, dtype=torch.float32)
    optimizer, reference = fastopt.torch.NAdam([p]), torch.optim.NAdam([p])
    p.grad = p - 2
    optimizer.step()
    reference.load_state_dict(optimizer.state_dict())  # a FutureWarning fails the test
    assert reference.state[p]["mu_product"] == pytest.approx(0.45, rel=1e-3)


def test_wrap_accepts_an_annotation_for_type_checkers_only():
    @dataclasses.dataclass
    class Annotated(fastopt.SGD):
        option: OnlyForTypeCheckers = None  # noqa: F821

    assert fastopt.torch.wrap(Annotated)([torch.ones(1)], option=3).defaults["option"] == 3
