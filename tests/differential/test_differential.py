import pytest

import fastopt

from .hyperparameters import HYPERPARAMETER_CHOICES
from .model import FORMULAS, MATRIX_FORMULAS
from .run import RandomRun

pytestmark = pytest.mark.filterwarnings("error", "ignore:this run has taken its total_steps")


def test_random_run_matches_reference_model(seed: int) -> None:
    run = RandomRun(seed)
    try:
        run.execute()
    finally:  # pytest shows this if the test fails
        print(f"pytest tests/differential --seeds {seed}", *run.log, sep="\n")


@pytest.mark.parametrize(
    "class_index",
    range(len(HYPERPARAMETER_CHOICES)),
    ids=[cls.__name__ for cls in HYPERPARAMETER_CHOICES],
)
def test_model_detects_relative_error_of_1e_minus_4(
    class_index: int, monkeypatch: pytest.MonkeyPatch
) -> None:
    """The intervals are narrow enough to detect a slightly wrong formula."""
    name = list(HYPERPARAMETER_CHOICES)[class_index].__name__
    formulas = MATRIX_FORMULAS if name in MATRIX_FORMULAS else FORMULAS
    formula = formulas[name]
    monkeypatch.setitem(formulas, name, lambda step, h: 1.0001 * formula(step, h))

    def run_seeds() -> None:
        for cycle in range(10):
            RandomRun(class_index + cycle * len(HYPERPARAMETER_CHOICES)).execute()

    with pytest.raises(AssertionError, match="is out of bounds in"):
        run_seeds()


def test_every_exported_optimizer_is_covered() -> None:
    exported = [getattr(fastopt, name) for name in fastopt.__all__]
    classes = [value for value in exported if isinstance(value, type)]
    optimizer_classes = {value for value in classes if issubclass(value, fastopt.Optimizer)}
    assert optimizer_classes - set(HYPERPARAMETER_CHOICES) == {fastopt.Optimizer}
