"""Files written by earlier releases resume to the results that those releases recorded.

Run as a script, this file adds the missing files to the archive of the installed format version.
Add the number of a new format to `VERSIONS`.
"""

import collections
import dataclasses
import functools
import io
import json
import pickle
import zlib

import numpy as np
import pytest
from stored_files import add_stored_files, open_stored_file
from support import assert_close

import fastopt

Layer = collections.namedtuple("Layer", "w b")
VERSIONS = [1, 2, 3, 4]


# Pickles in tests/data refer to `is_matrix`, `warm_up`, `Signed` and `Factored` by name.
def is_matrix(key, w):
    return w.ndim == 2


def warm_up(steps):
    return 0.01 * (1 + steps)


GROUPS = {"layer.*": {"lr_scale": 0.5, "beta1": 0.5}, "*.b": {"weight_decay": 0}}
BFLOAT16 = {"state_dtype": "bfloat16"}

# The archive of a format version contains its entries and those of all earlier versions. The keys
# are file names in the archives.
OPTIMIZERS_BY_VERSION = {
    1: {
        "sgd": ("SGD", {"lr": warm_up, "clip_value": 1e-4}),
        "momentum": ("Momentum", {"form": "scaled", "nesterov": True}),
        "rmsprop": ("RMSProp", {}),
        "centered": ("RMSProp", {"centered": True, "momentum": 0.5, "initial": 1e-9}),
        "adam": ("Adam", {}),
        "adamw": ("AdamW", {"amsgrad": True, "decay_mask": is_matrix, "clip_norm": 1e-4}),
        "adagrad": ("Adagrad", {}),
    },
    2: {
        **{name.lower(): (name, {}) for name in ("Adadelta", "Adamax", "NAdam", "RAdam", "Lion")},
        "groups": ("AdamW", {"groups": GROUPS}),
        "bfloat16": ("Adam", BFLOAT16),
        "centered_bfloat16": ("RMSProp", {"centered": True, **BFLOAT16}),
        "complex": ("Adam", {}),
        "complex_bfloat16": ("Adam", BFLOAT16),
        "dataclass": ("Adam", {}),
    },
    3: {
        "each": ("Adam", {"clip_norm": 1e-4, "clip_by": "each", "allow_complex": False}),
        "schedule_free": ("ScheduleFreeAdamW", {"lr": warm_up, "warmup_steps": 5}),
        "muon": ("Muon", {"groups": {"*table*": {"as_adam": True}}}),
        "soap": ("SOAP", {"groups": {"*table*": {"as_adam": True}}}),
        "own": ("Signed", {"betas": (0.5, 0.75)}),
    },
}


def collect_up_to_version(version, entries_by_version):
    applicable = [
        entries for first_version, entries in entries_by_version.items() if first_version <= version
    ]
    return {name: entry for entries in applicable for name, entry in entries.items()}


OPTIMIZERS = collect_up_to_version(max(OPTIMIZERS_BY_VERSION), OPTIMIZERS_BY_VERSION)
CASES = [(v, name) for v in VERSIONS for name in collect_up_to_version(v, OPTIMIZERS_BY_VERSION)]


@dataclasses.dataclass
class Block:
    w: np.ndarray
    b: np.ndarray | None
    dropout: float | None = None
    sizes: tuple[int, int] | None = None


@dataclasses.dataclass
class Signed(fastopt.Optimizer):
    lr: float = 1e-3
    betas: tuple = (0.9, 0.9)

    def initial_state(self, w):
        return {"velocity": np.zeros_like(w), "power": 1.0}

    def direction(self, w, g, state, t):
        velocity, power = self.betas[0] * state["velocity"] + g, self.betas[1] * state["power"]
        return power * np.sign(velocity), {"velocity": velocity, "power": power}


def get_optimizer_class(class_name):
    return Signed if class_name == "Signed" else getattr(fastopt, class_name)


def make_tree(name, seed, scale):
    rng = np.random.default_rng(seed)
    w, b, table = (scale * rng.normal(size=shape) for shape in [(3, 2), 2, (2, 2)])
    if name.startswith("complex"):
        w = w + 1j * w[::-1]
    static_fields = (0.1, (3, 2)) if seed == 0 else ()  # seed 0 generates the parameters
    layer = Block(w, b, *static_fields) if name == "dataclass" else Layer(w, b)
    return {"layer": layer, (1, "table"): table.astype("f4")}


def resume_training(name, opt):
    params = make_tree(name, 0, 1e-2)
    for seed in (4, 5, 6):
        opt.step(params, make_tree(name, seed, 1e-4))  # small enough for ε to matter
    arrays = params["layer"].w.view(float), params["layer"].b, params[1, "table"]
    return np.concatenate([w.ravel() for w in arrays])


def fit_incrementally(estimator):
    x = np.random.default_rng(0).normal(size=(20, 3))
    for _ in range(3):
        estimator.partial_fit(x, (x[:, 0] > 0).astype(int), classes=[0, 1])
    return np.concatenate([estimator.loss_curve_, estimator.coefs_[0].ravel()])


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("version", "name"), CASES)
def test_stored_optimizer_resumes_to_recorded_weights(version, name):
    class_name, keywords = OPTIMIZERS[name]
    loaded = get_optimizer_class(class_name)(**{k: v for k, v in keywords.items() if callable(v)})
    loaded.load_state_dict(np.load(open_stored_file(version, f"{name}.npz")))
    expected = np.load(open_stored_file(version, f"{name}.npy"))
    for opt in loaded, pickle.load(open_stored_file(version, f"{name}.pickle")):
        actual = resume_training(name, opt)
        assert (opt.steps, opt.groups) == (6, keywords.get("groups"))
        assert opt.state_dtype == keywords.get("state_dtype")
        if opt.state_dtype:  # later steps may round the state in the other direction
            np.testing.assert_allclose(actual, expected, rtol=0, atol=0.01 * abs(expected).max())
        else:
            has_norm_or_blas = "clip_norm" in keywords or class_name in ("Muon", "SOAP")
            assert_close(actual[:-4], expected[:-4], ulps=1e6 if has_norm_or_blas else 8)
            assert_close(actual[-4:], expected[-4:].astype("f4"), ulps=8)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("solver", ["adam", "sgd"])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_stored_estimator_resumes_to_recorded_losses_and_weights(version, solver):
    estimator = pickle.load(open_stored_file(version, f"estimator_{solver}.pickle"))
    expected = np.load(open_stored_file(version, f"estimator_{solver}.npy"))
    np.testing.assert_allclose(
        fit_incrementally(pickle.loads(pickle.dumps(estimator))), expected, rtol=1e-10
    )
    np.testing.assert_allclose(fit_incrementally(estimator), expected, rtol=1e-10)


# Longer runs on arrays of many shapes, with a comparison of the full state

# Format 3 treated every array with two or more axes as a matrix.
SHAPES = {
    "scalar": (),
    "bias": (3,),
    "empty": (0, 3),
    "single": (1, 1),
    "column": (4, 1),
    "row": (1, 4),
    "tall": (3, 2),
    "wide": (2, 3),
    "padded": (2, 1, 3),
    "longer_first": (3, 2, 2),
    "longer_last": (2, 2, 3),
    "many_outputs_first": (3, 1, 2, 2),
    "many_outputs_last": (2, 2, 1, 3),
    "few_outputs_first": (2, 1, 3, 3),
    "few_outputs_last": (3, 3, 2, 1),
    "kernel_between": (1, 2, 2, 3),
    "one_long_axis": (5, 2),
    "two_long_axes": (5, 5),
    "late": (2, 2),  # has no gradient until after the checkpoint
}
FEW_SHAPES = {key: SHAPES[key] for key in ("scalar", "bias", "column", "tall", "late")}
SHORT_AXES = {"longest_axis": 4}
BETA_GROUPS = {"groups": {"bias": {"beta1": 0.5}, "*l*": {"beta1": 0.75, "lr_scale": 2}}}
CUSTOM_GROUPS = {"groups": {"tall": {"betas": (0.25, 0.5)}, "bias": {"lr_scale": 0.5}}}
MATRICIZATION_GROUPS = {
    "groups": {"longer_first": {"stacked": True}, "longer_last": {"output_axis": 1}}
}
CHECKPOINT_STEP = 8


@dataclasses.dataclass
class Factored(fastopt.Optimizer):
    """A custom optimizer with state arrays whose shapes differ from the parameter's."""

    lr: float = 1e-3
    betas: tuple = (0.9, 0.75)

    def initial_state(self, w):
        return {"velocity": np.zeros_like(w), "squares": np.zeros(w.shape[1:]), "calls": 0}

    def direction(self, w, g, state, t):
        velocity = self.betas[0] * state["velocity"] + g
        squares = self.betas[1] * state["squares"] + np.sum(abs(g) ** 2, 0 if w.ndim else None)
        new_state = {"velocity": velocity, "squares": squares, "calls": state["calls"] + 1}
        return velocity / np.sqrt(squares * new_state["calls"]), new_state


@dataclasses.dataclass
class TrainingCase:
    cls: type
    keywords: dict
    dtype: str = "f8"
    shapes: dict = dataclasses.field(default_factory=SHAPES.copy)
    resumed_step_count: int = 5  # includes an eigenbasis update in SOAP

    def create_optimizer(self, **keywords):
        return self.cls(**self.keywords, **keywords)

    def create_params(self):
        return {key: np.zeros(shape, self.dtype) for key, shape in self.shapes.items()}

    def make_gradients(self, t):
        rng, grads = np.random.default_rng(t), {}
        for key, shape in self.shapes.items():
            real, imaginary = rng.normal(size=(2, *shape))
            g = real + 1j * imaginary if np.dtype(self.dtype).kind == "c" else real
            grads[key] = np.asarray(g, self.dtype)
        return grads if t > CHECKPOINT_STEP else grads | {"late": None}

    def train(self, opt, params, step_count):
        for _ in range(step_count):
            opt.step(params, self.make_gradients(opt.steps + 1))
        return params

    def resume_from_zero(self, opt):
        """Resume from zero weights, so that the result is the sum of the updates."""
        return get_evaluation_weights(
            opt, self.train(opt, self.create_params(), self.resumed_step_count)
        )

    def compute_fingerprints(self, opt):
        return {
            key: {name: compute_fingerprint(np.asarray(x)) for name, x in opt.state_of(key).items()}
            for key in self.shapes
        }

    def assert_same_steps(self, actual, expected, keys=None):
        for key in keys or self.shapes:
            error = np.linalg.norm(actual[key] - expected[key])
            assert error <= self.get_tolerance(key) * np.linalg.norm(expected[key]), key

    def get_tolerance(self, key):
        if "state_dtype" in self.keywords:
            return 0.1
        if np.finfo(self.dtype).bits == 64:
            return 1e-5
        # In float32, rounding error is about 1% of SOAP's first step.
        return 0.1 if self.cls is fastopt.SOAP and key == "late" else 1e-3


TRAININGS_BY_VERSION = {
    3: {
        "muon_shapes": TrainingCase(fastopt.Muon, {}),
        "muon_shapes_complex": TrainingCase(fastopt.Muon, {}, "c8"),
        "muon_shapes_bfloat16": TrainingCase(fastopt.Muon, BFLOAT16, "f4"),
        "soap_shapes": TrainingCase(fastopt.SOAP, SHORT_AXES),
        "soap_shapes_single": TrainingCase(fastopt.SOAP, SHORT_AXES | {"nesterov": False}, "f4"),
        # Format 3 transformed complex second moments incorrectly in an eigenbasis update, so this
        # case stops before one.
        "soap_shapes_complex": TrainingCase(fastopt.SOAP, SHORT_AXES, "c8", resumed_step_count=3),
        "soap_shapes_bfloat16": TrainingCase(fastopt.SOAP, SHORT_AXES | BFLOAT16, "f4"),
        "schedule_free_betas": TrainingCase(
            fastopt.ScheduleFreeAdamW, BETA_GROUPS, "f8", FEW_SHAPES
        ),
        "schedule_free_bfloat16": TrainingCase(
            fastopt.ScheduleFreeAdamW,
            BETA_GROUPS | BFLOAT16 | {"weighting": "peak_lr"},
            "c8",
            FEW_SHAPES,
        ),
        "own_groups": TrainingCase(Factored, CUSTOM_GROUPS, "f8", FEW_SHAPES),
        "own_bfloat16": TrainingCase(Factored, CUSTOM_GROUPS | BFLOAT16, "c8", FEW_SHAPES),
    },
    4: {
        "muon_readings": TrainingCase(fastopt.Muon, MATRICIZATION_GROUPS | {"total_steps": 100}),
        "soap_readings": TrainingCase(fastopt.SOAP, MATRICIZATION_GROUPS | SHORT_AXES, "c16"),
        "auto": TrainingCase(fastopt.Adam, {"lr": "auto", "total_steps": 100}, "f8", FEW_SHAPES),
    },
}


TRAININGS = collect_up_to_version(max(TRAININGS_BY_VERSION), TRAININGS_BY_VERSION)
TRAINING_CASES = [
    (v, name) for v in VERSIONS for name in collect_up_to_version(v, TRAININGS_BY_VERSION)
]


def get_evaluation_weights(opt, params):
    return opt.averaged(params) if hasattr(opt, "averaged") else params


def format_hyperparameters(opt):
    """Return `repr(opt)` with lists as tuples: format 3 stored a group's tuples as lists."""
    return repr(opt).replace("[", "(").replace("]", ")")


def compute_fingerprint(array):
    if array.dtype.kind == "i":  # the integer width depends on the platform
        return array.tolist()
    return [array.dtype.name, list(array.shape), zlib.crc32(array.tobytes())]


def load_record(version, name):
    """Load the results that the release recorded. Numbers are stored as strings."""
    record = json.load(open_stored_file(version, f"{name}.json"))
    for stage in record.keys() - {"state"}:
        record[stage] = {
            key: np.array([complex(x) for x in values]).reshape(SHAPES[key])
            for key, values in record[stage].items()
        }
    return record


def load_checkpoint(cls, file):
    opt = cls()
    opt.load_state_dict(np.load(file))
    return opt


def save_checkpoint(opt):
    np.savez(file := io.BytesIO(), **opt.state_dict())
    return io.BytesIO(file.getvalue())


def make_format_3_groups(shapes):
    matrices = {key: shape for key, shape in shapes.items() if len(shape) > 1}
    return {key: {"output_axis": 0 if s[0] >= s[-1] else -1} for key, s in matrices.items()}


def apply_action(opt, action, training):
    """Apply a user action that must not affect later steps."""
    if action == "save":
        return load_checkpoint(training.cls, save_checkpoint(opt))
    if action == "pickle":
        return pickle.loads(pickle.dumps(opt))
    if action == "adapt":
        opt.adapt(training.create_params())
    else:
        opt.groups = {**(opt.groups or {}), "*": {"clip_value": 1e6}}
    return opt


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "actions", ["", "save", "pickle", "adapt", "regroup", "regroup adapt save"]
)
@pytest.mark.parametrize(("version", "name"), TRAINING_CASES)
def test_stored_run_restores_full_state_and_resumes(version, name, actions):
    training, record = TRAININGS[name], load_record(version, name)
    loaded = load_checkpoint(training.cls, open_stored_file(version, f"{name}.npz"))
    for opt in loaded, pickle.load(open_stored_file(version, f"{name}.pickle")):
        assert format_hyperparameters(opt) == format_hyperparameters(training.create_optimizer())
        for action in actions.split():
            opt = apply_action(opt, action, training)
        actual = training.compute_fingerprints(opt)
        for key, state in record["state"].items():
            assert {name: actual[key].get(name) for name in state} == state, key
        assert opt.steps == CHECKPOINT_STEP
        training.assert_same_steps(
            get_evaluation_weights(opt, training.create_params()), record["shipped"]
        )
        if (version, name) != (4, "auto"):  # test_released_objects.py covers a running search
            training.assert_same_steps(training.resume_from_zero(opt), record["after"])


@pytest.mark.parametrize("name", ["muon_shapes", "soap_shapes"])
def test_format_3_matricization_persists_through_steps_and_dtype_change(name):
    training = TRAININGS[name]
    opt = load_checkpoint(training.cls, open_stored_file(3, f"{name}.npz"))
    params = training.train(opt, training.create_params(), 2)
    opt = load_checkpoint(training.cls, save_checkpoint(opt))
    float32_training = dataclasses.replace(training, dtype="f4")
    params = {key: w.astype("f4") for key, w in params.items()}
    opt.adapt(params)
    float32_training.train(opt, params, training.resumed_step_count - 2)
    float32_training.assert_same_steps(params, load_record(3, name)["after"])


@pytest.mark.parametrize("name", ["muon_shapes", "soap_shapes"])
def test_format_3_checkpoint_resumes_with_equivalent_output_axis_groups(name):
    training = TRAININGS[name]
    opt = load_checkpoint(training.cls, open_stored_file(3, f"{name}.npz"))
    opt.groups = make_format_3_groups(SHAPES)
    training.assert_same_steps(training.resume_from_zero(opt), load_record(3, name)["after"])


@pytest.mark.parametrize("name", ["muon_shapes", "muon_shapes_complex", "soap_shapes"])
def test_output_axis_groups_reproduce_format_3_steps_in_new_run(name):
    training, record = TRAININGS[name], load_record(3, name)
    opt = training.create_optimizer(groups=make_format_3_groups(SHAPES))
    params = training.create_params()
    training.assert_same_steps(training.train(opt, params, 1), record["first"])
    training.train(opt, params, CHECKPOINT_STEP - 1)
    # If a gradient's null space has two or more dimensions, SOAP's first eigenbasis depends on
    # rounding.
    rank_deficient_keys = {"column", "row"} if training.cls is fastopt.SOAP else set()
    training.assert_same_steps(params, record["before"], SHAPES.keys() - rank_deficient_keys)


# Writing the files


def write_training(name, training, add_file):
    def format_arrays(arrays):
        return {key: [f"{x:.9g}" for x in w.ravel().tolist()] for key, w in arrays.items()}

    opt, params = training.create_optimizer(), training.create_params()
    record = {"first": format_arrays(training.train(opt, params, 1))}
    record["before"] = format_arrays(training.train(opt, params, CHECKPOINT_STEP - 1))
    record["shipped"] = format_arrays(get_evaluation_weights(opt, training.create_params()))
    record["state"] = training.compute_fingerprints(opt)
    add_file(f"{name}.npz", save_checkpoint(opt).read())
    add_file(f"{name}.pickle", pickle.dumps(opt, 4))
    record["after"] = format_arrays(training.resume_from_zero(opt))
    add_file(f"{name}.json", json.dumps(record))


def write_files(version, add_file):
    def add_pickle_and_result(name, stored_object, resume_function):
        add_file(f"{name}.pickle", pickle.dumps(stored_object, 4))
        np.save(file := io.BytesIO(), resume_function(stored_object))
        add_file(f"{name}.npy", file.getvalue())

    for name, training in collect_up_to_version(version, TRAININGS_BY_VERSION).items():
        write_training(name, training, add_file)
    for name, (class_name, keywords) in collect_up_to_version(
        version, OPTIMIZERS_BY_VERSION
    ).items():
        opt, params = get_optimizer_class(class_name)(**keywords), make_tree(name, 0, 1e-2)
        for seed in (1, 2, 3):  # the bias has no gradient until after the checkpoint
            grads = make_tree(name, seed, 1e-4)
            opt.step(params, {**grads, "layer": type(grads["layer"])(grads["layer"].w, None)})
        add_file(f"{name}.npz", save_checkpoint(opt).read())
        add_pickle_and_result(name, opt, functools.partial(resume_training, name))
    for solver in ("adam", "sgd"):
        estimator = fastopt.sklearn.MLPClassifier(
            (2,), solver=solver, learning_rate_init=0.1, shuffle=False, random_state=0
        )
        fit_incrementally(estimator)
        del estimator._random_state  # each fit recreates it, and older NumPy cannot unpickle it
        add_pickle_and_result(f"estimator_{solver}", estimator, fit_incrementally)


if __name__ == "__main__":
    import test_released_files  # so that pickles refer to this module instead of __main__

    version = int(fastopt.SGD().state_dict()["format_version"])
    test_released_files.write(version, lambda name, content: add_stored_files({name: content}))
