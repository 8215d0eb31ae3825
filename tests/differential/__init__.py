"""Differential tests: random sequences of optimizer calls, compared with a NumPy reference model.

    pytest tests/differential                    the default seeds
    pytest tests/differential --seeds 0:20000    a range of seeds
    pytest tests/differential --seeds 137        reproduce one seed

`run.py` defines the actions, and draws their inputs from `hyperparameters.py`, `arrays.py` and
`gradients.py`. `model.py` computes the expected weights and state after each action, using
`formulas.py`, `matrices.py` and `matricization.py`. A new optimizer needs an entry in
`hyperparameters.HYPERPARAMETER_CHOICES` and in `model.FORMULAS`.

`test_bounds.py` does not use the model: it checks invariants such as bounds on the step size.

Errors do not accumulate, because the model starts each step from the optimizer's actual weights and
state. There is no fixed tolerance: the model uses interval arithmetic (`intervals.py`) to bound the
rounding error of each element, so an interval is wide only where the element is ill-conditioned.
"""
