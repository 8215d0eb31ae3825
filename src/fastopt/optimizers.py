"""The element-wise optimizers.

In the formulas, w is a parameter, g its gradient and t its step count, starting at 1.
"""

import math
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal

from fastopt._docstrings import inherit_parameters
from fastopt._engine.fastopt_core import AveragingContext, Domain
from fastopt._optimizer import LearningRate, Optimizer
from fastopt._presets import Presets
from fastopt._spec import (
    SQUARE_AVG,
    VELOCITY,
    Count,
    Eps,
    FixedAfterFirstStep,
    Fraction,
    NonNegative,
    Positive,
    PositiveFraction,
    StateSpec,
    fused,
)
from fastopt._state import averaging

MomentumForm = Annotated[
    Literal["ewma", "sum", "scaled"],
    FixedAfterFirstStep("the stored velocity uses the previous form"),
]
InitialAccumulator = Annotated[
    NonNegative, FixedAfterFirstStep("the accumulator was initialized with the previous value")
]


def make_real_preset(**keywords: Any) -> dict[str, Any]:
    """Return a preset that rejects complex parameters, which its library updates differently."""
    return {**keywords, "allow_complex": False}


@inherit_parameters(Optimizer)
@fused("descent", lr_factor=0)
@dataclass(eq=False, repr=False, slots=True)
class SGD(Optimizer):
    """Stochastic gradient descent, without momentum.

    For a parameter ``w`` with gradient ``g``::

        w -= lr * g

    It has no state. `Momentum` is the equivalent of ``torch.optim.SGD(momentum=...)``.

    References
    ----------
    Robbins and Monro, "A Stochastic Approximation Method", 1951.

    Examples
    --------
    >>> w = np.zeros(2)
    >>> opt = fastopt.SGD(lr=0.5)
    >>> opt.step(w, np.array([4.0, -0.5]))
    >>> w.round(4)
    array([-2.  ,  0.25])
    """

    lr: LearningRate = 0.01

    _presets = Presets(
        textbook={},
        torch=dict(lr=0.001, decay_mode="l2"),
        optax={},
        keras={},
        sklearn=dict(lr=0.001),
    )


@inherit_parameters(Optimizer)
@fused("momentum", VELOCITY, lr_factor=0)
@dataclass(eq=False, repr=False, slots=True)
class Momentum(Optimizer):
    """Gradient descent along a moving average of the gradients.

    For a parameter ``w`` with gradient ``g``::

        v = beta * v + (1 - beta) * g
        w -= lr * v

    The state is ``velocity`` (v).

    Parameters
    ----------
    beta : float, default 0.9
        Momentum coefficient, in [0, 1).
    form : {"ewma", "sum", "scaled"}, default "ewma"
        Selects the momentum formula. ``"ewma"`` is ``v = beta * v + (1 - beta) * g``. ``"sum"``
        is ``v = beta * v + g``, as in PyTorch and optax, which gives steps ``1 / (1 - beta)``
        times as large. ``"scaled"`` is ``v = beta * v + lr * g; w -= v``, as in Keras and
        scikit-learn. It cannot change after the first step.
    nesterov : bool, default False
        Use Nesterov momentum: the step uses ``v`` updated a second time with the same gradient.
        The second update is not stored.

    References
    ----------
    Polyak, "Some Methods of Speeding Up the Convergence of Iteration Methods", 1964.

    Examples
    --------
    >>> w = np.zeros(2)
    >>> opt = fastopt.Momentum(lr=0.5, form="sum")
    >>> opt.step(w, np.array([4.0, -0.5]))
    >>> w.round(4)
    array([-2.  ,  0.25])
    """

    lr: LearningRate = 0.01
    beta: Fraction = 0.9
    _: KW_ONLY
    form: MomentumForm = "ewma"
    nesterov: bool = False

    _presets = Presets(
        textbook={},
        torch=dict(lr=0.001, form="sum", decay_mode="l2"),
        optax=dict(form="sum"),
        keras=dict(form="scaled"),
        sklearn=dict(lr=0.001, form="scaled", nesterov=True),
    )


@inherit_parameters(Optimizer, Momentum)
@fused(
    "rmsprop",
    StateSpec("square_avg", initial_value_name="initial", is_nonnegative=True),
    StateSpec("velocity", when="momentum"),
    # The variance is a small difference of two states, which bfloat16 rounding would destroy.
    StateSpec("grad_avg", when="centered", disables_bfloat16=True),
    lr_factor=0.25,  # there is no momentum to average out the gradient noise
)
@dataclass(eq=False, repr=False, slots=True)
class RMSProp(Optimizer):
    """Gradient descent divided by the moving root mean square of the gradients.

    For a parameter ``w`` with gradient ``g``::

        s = beta * s + (1 - beta) * g**2
        w -= lr * g / sqrt(s + eps)

    The state is ``square_avg`` (s), with ``grad_avg`` if `centered` and ``velocity`` if `momentum`.

    Parameters
    ----------
    beta : float, default 0.99
        Decay rate of the second moment, in [0, 1).
    eps : float or None, default None
        Term that keeps the denominator positive. None means 1e-16 with ``eps_mode="inside"`` and
        1e-8 otherwise, so that the denominator is at least 1e-8.
    eps_mode : {"inside", "outside"}, default "inside"
        Selects the denominator: ``sqrt(s + eps)``, or ``sqrt(s) + eps`` as in PyTorch.
    centered : bool, default False
        Use ``max(s - m**2, 0)`` instead of ``s``, where ``m = beta * m + (1 - beta) * g``.
    momentum : float, default 0.0
        Momentum coefficient applied to ``g / sqrt(s + eps)``, in [0, 1). At 0 the velocity is
        neither used nor updated.
    initial : float, default 0.0
        Initial value of ``s``. It cannot change after the first step.

    References
    ----------
    Tieleman and Hinton, "Neural Networks for Machine Learning", lecture 6.5, 2012.

    Examples
    --------
    >>> w = np.zeros(2)
    >>> opt = fastopt.RMSProp(lr=0.01)
    >>> opt.step(w, np.array([4.0, -0.5]))
    >>> w.round(4)
    array([-0.1,  0.1])
    """

    lr: LearningRate = 0.001
    beta: Fraction = 0.99
    eps: Eps = None
    _: KW_ONLY
    eps_mode: Literal["inside", "outside"] = "inside"
    centered: bool = False
    momentum: Fraction = 0.0
    form: MomentumForm = "ewma"
    initial: InitialAccumulator = 0.0

    _presets = Presets(
        textbook=dict(beta=0.999, eps=1e-8),
        torch=dict(lr=0.01, eps=1e-8, eps_mode="outside", form="sum", decay_mode="l2"),
        optax=make_real_preset(beta=0.9, eps=1e-8, form="scaled"),
        keras=make_real_preset(beta=0.9, eps=1e-7, form="scaled"),
    )


@inherit_parameters(Optimizer)
@fused(
    "adam", SQUARE_AVG, VELOCITY, StateSpec("max_square_avg", when="amsgrad", is_nonnegative=True)
)
@dataclass(eq=False, repr=False, slots=True)
class Adam(Optimizer):
    """Adam: bias-corrected moving averages of the gradient and of its square.

    For a parameter ``w`` with gradient ``g``, at step ``t`` (starting at 1)::

        v = beta1 * v + (1 - beta1) * g
        s = beta2 * s + (1 - beta2) * g**2
        v_hat, s_hat = v / (1 - beta1**t), s / (1 - beta2**t)
        w -= lr * v_hat / sqrt(s_hat + eps)

    The state is ``velocity`` (v) and ``square_avg`` (s), and ``max_square_avg`` with `amsgrad`.

    Parameters
    ----------
    beta1 : float, default 0.9
        Decay rate of the first moment, in [0, 1).
    beta2 : float, default 0.999
        Decay rate of the second moment, in [0, 1).
    eps : float or None, default None
        Term that keeps the denominator positive. None means 1e-16 with ``eps_mode="inside"`` and
        1e-8 otherwise, so that the denominator is at least 1e-8.
    eps_mode : {"inside", "outside", "hat"}, default "inside"
        Selects the denominator. ``"inside"`` is ``sqrt(s_hat + eps)``. ``"outside"`` is
        ``sqrt(s_hat) + eps``, as in the Adam paper, PyTorch and optax. ``"hat"`` is
        ``(sqrt(s) + eps) / sqrt(1 - beta2**t)``, as in Keras and scikit-learn.
    amsgrad : bool, default False
        Use the running maximum of ``s``, taken before bias correction, instead of ``s``.

    References
    ----------
    Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2015.

    Examples
    --------
    >>> params = {"W": np.ones((2, 2)), "b": np.zeros(2)}
    >>> opt = fastopt.Adam(lr=0.1)
    >>> opt.step(params, {"W": np.ones((2, 2)), "b": np.array([4.0, -0.5])})
    >>> params["b"]
    array([-0.1,  0.1])
    """

    lr: LearningRate = 0.001
    beta1: Fraction = 0.9
    beta2: Fraction = 0.999
    eps: Eps = None
    _: KW_ONLY
    eps_mode: Literal["inside", "outside", "hat"] = "inside"
    amsgrad: bool = False

    _presets = Presets(
        textbook=dict(eps=1e-8),
        torch=dict(eps=1e-8, eps_mode="outside", decay_mode="l2"),
        optax=make_real_preset(eps=1e-8, eps_mode="outside"),
        keras=make_real_preset(eps=1e-7, eps_mode="hat"),
        sklearn=make_real_preset(eps=1e-8, eps_mode="hat"),
    )


@inherit_parameters(Adam)
@fused("adam", *Adam._spec.states)
@dataclass(eq=False, repr=False, slots=True)
class AdamW(Adam):
    """`Adam` with decoupled weight decay enabled by default.

    With ``v_hat`` and ``s_hat`` as in `Adam`::

        w -= lr * (v_hat / sqrt(s_hat + eps) + weight_decay * w)

    References
    ----------
    Loshchilov and Hutter, "Decoupled Weight Decay Regularization", 2019.

    Examples
    --------
    >>> params = {"W": np.ones((1, 2)), "b": np.ones(2)}
    >>> opt = fastopt.AdamW(lr=0.5, decay_mask=lambda key, param: param.ndim > 1)
    >>> opt.step(params, {"W": np.zeros((1, 2)), "b": np.zeros(2)})
    >>> params
    {'W': array([[0.995, 0.995]]), 'b': array([1., 1.])}
    """

    _: KW_ONLY
    weight_decay: NonNegative = 0.01

    _presets = Presets(
        textbook=dict(eps=1e-8),
        torch=dict(eps=1e-8, eps_mode="outside"),
        optax=make_real_preset(eps=1e-8, eps_mode="outside", weight_decay=1e-4),
        keras=make_real_preset(eps=1e-7, eps_mode="hat", weight_decay=0.004),
    )


@inherit_parameters(RMSProp)
@fused("adagrad", StateSpec("square_sum", initial_value_name="initial", is_nonnegative=True))
@dataclass(eq=False, repr=False, slots=True)
class Adagrad(Optimizer):
    """Gradient descent divided by the square root of the sum of all squared gradients.

    For a parameter ``w`` with gradient ``g``::

        s += g**2
        w -= lr * g / sqrt(s + eps)

    The state is ``square_sum`` (s).

    Parameters
    ----------
    eps : float or None, default None
        Term that keeps the denominator positive. None means 1e-20 with ``eps_mode="inside"`` and
        1e-10 otherwise, so that the denominator is at least 1e-10.

    References
    ----------
    Duchi, Hazan and Singer, "Adaptive Subgradient Methods for Online Learning and Stochastic
    Optimization", 2011.

    Examples
    --------
    >>> w = np.zeros(2)
    >>> opt = fastopt.Adagrad(lr=0.1)
    >>> opt.step(w, np.array([4.0, -0.5]))
    >>> w.round(4)
    array([-0.1,  0.1])
    """

    lr: LearningRate = 0.01
    eps: Eps = None
    _: KW_ONLY
    eps_mode: Literal["inside", "outside"] = "inside"
    initial: InitialAccumulator = 0.0

    _presets = Presets(
        textbook=dict(eps=1e-10),
        torch=dict(eps=1e-10, eps_mode="outside", decay_mode="l2"),
        optax=make_real_preset(eps=1e-7, initial=0.1),
        keras=make_real_preset(lr=0.001, eps=1e-7, initial=0.1),
    )


@inherit_parameters(Optimizer)
@fused("adadelta", SQUARE_AVG, StateSpec("step_square_avg", is_nonnegative=True), lr_factor=0)
@dataclass(eq=False, repr=False, slots=True)
class Adadelta(Optimizer):
    """RMSProp scaled by the moving root mean square of its own updates.

    For a parameter ``w`` with gradient ``g``::

        s = beta * s + (1 - beta) * g**2
        d = g * sqrt(u + eps) / sqrt(s + eps)
        u = beta * u + (1 - beta) * d**2
        w -= lr * d

    The state is ``square_avg`` (s) and ``step_square_avg`` (u).

    Parameters
    ----------
    beta : float, default 0.9
        Decay rate of both moving averages, in [0, 1). Other libraries call it ``rho``.
    eps : float, default 1e-6
        Term added under both square roots, > 0. It determines the size of the first updates.

    References
    ----------
    Zeiler, "ADADELTA: An Adaptive Learning Rate Method", 2012.

    Examples
    --------
    >>> w = np.zeros(2)
    >>> opt = fastopt.Adadelta()
    >>> opt.step(w, np.array([4.0, -0.5]))
    >>> w.round(4)
    array([-0.0032,  0.0032])
    """

    lr: LearningRate = 1.0
    beta: Fraction = 0.9
    eps: Positive = 1e-6

    _presets = Presets(
        textbook={},
        torch=dict(decay_mode="l2"),
        optax=make_real_preset(decay_mode="l2"),
        keras=make_real_preset(lr=0.001, beta=0.95, eps=1e-7),
    )


@inherit_parameters(Adam)
@fused("adamax", StateSpec("max_abs", is_nonnegative=True), VELOCITY)
@dataclass(eq=False, repr=False, slots=True)
class Adamax(Optimizer):
    """Adam with a decaying maximum of the gradient magnitude instead of the second moment.

    For a parameter ``w`` with gradient ``g``, at step ``t`` (starting at 1)::

        v = beta1 * v + (1 - beta1) * g
        u = max(beta2 * u, abs(g) + eps)
        w -= lr * v / (1 - beta1**t) / u

    The state is ``velocity`` (v) and ``max_abs`` (u).

    Parameters
    ----------
    beta2 : float, default 0.999
        Decay rate of the maximum, in [0, 1).
    eps : float, default 1e-8
        Term that keeps the denominator positive.
    eps_mode : {"inside", "outside"}, default "inside"
        ``"inside"`` adds `eps` inside the maximum. ``"outside"`` divides by ``u + eps`` instead,
        as in Keras.

    References
    ----------
    Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2015, section 7.

    Examples
    --------
    >>> w = np.zeros(2)
    >>> opt = fastopt.Adamax(lr=0.1)
    >>> opt.step(w, np.array([4.0, -0.5]))
    >>> w.round(4)
    array([-0.1,  0.1])
    """

    lr: LearningRate = 0.002
    beta1: Fraction = 0.9
    beta2: Fraction = 0.999
    eps: Positive = 1e-8
    _: KW_ONLY
    eps_mode: Literal["inside", "outside"] = "inside"

    _presets = Presets(
        textbook={},
        torch=dict(decay_mode="l2"),
        optax=make_real_preset(),
        keras=make_real_preset(lr=0.001, eps=1e-7, eps_mode="outside"),
    )


@inherit_parameters(Adam)
@fused("nadam", SQUARE_AVG, VELOCITY)
@dataclass(eq=False, repr=False, slots=True)
class NAdam(Optimizer):
    """Adam with Nesterov momentum.

    With ``v``, ``s_hat`` and the state as in `Adam`::

        mu(t) = beta1 * (1 - 0.96**(t * momentum_decay) / 2)
        P(t) = mu(1) * ... * mu(t)
        m = mu(t + 1) * v / (1 - P(t + 1)) + (1 - mu(t)) * g / (1 - P(t))
        w -= lr * m / (sqrt(s_hat) + eps)

    Parameters
    ----------
    momentum_decay : float, default 0.004
        How fast ``mu`` rises from ``beta1 / 2`` to `beta1`, >= 0. Keras uses 1. With inf, as in
        optax, ``mu`` is always `beta1`.

    References
    ----------
    Dozat, "Incorporating Nesterov Momentum into Adam", 2016.

    Examples
    --------
    >>> w = np.zeros(2)
    >>> opt = fastopt.NAdam(lr=0.1)
    >>> opt.step(w, np.array([4.0, -0.5]))
    >>> w.round(4)
    array([-0.1056,  0.1056])
    """

    lr: LearningRate = 0.002
    beta1: Fraction = 0.9
    beta2: Fraction = 0.999
    eps: Eps = None
    _: KW_ONLY
    eps_mode: Literal["inside", "outside", "hat"] = "outside"
    momentum_decay: Annotated[float, Domain(">= 0", 0, math.inf)] = 0.004

    _presets = Presets(
        textbook={},
        torch=dict(eps=1e-8, decay_mode="l2"),
        optax=make_real_preset(eps=1e-8, momentum_decay=math.inf),
        keras=make_real_preset(lr=0.001, eps=1e-7, momentum_decay=1.0),
    )


@inherit_parameters(Adam)
@fused("radam", SQUARE_AVG, VELOCITY, lr_factor=0)  # its first steps scale with the gradient
@dataclass(eq=False, repr=False, slots=True)
class RAdam(Optimizer):
    """Rectified Adam, which shortens the steps while the second moment has few samples.

    With ``v_hat`` and the state as in `Adam`::

        n = 2 / (1 - beta2) - 1
        p = n - 2 * t * beta2**t / (1 - beta2**t)
        if p > threshold:
            r = sqrt((p - 4) * (p - 2) * n / ((n - 4) * (n - 2) * p))
            w -= lr * r * v_hat * sqrt(1 - beta2**t) / (sqrt(s) + eps)
        else:
            w -= lr * v_hat

    Parameters
    ----------
    threshold : float, default 5.0
        Value of ``p`` above which the adaptive step is used, >= 4. The paper uses 4, and PyTorch
        and optax use 5.

    References
    ----------
    Liu et al., "On the Variance of the Adaptive Learning Rate and Beyond", 2020.

    Examples
    --------
    >>> w = np.zeros(2)
    >>> opt = fastopt.RAdam(lr=0.5)
    >>> opt.step(w, np.array([4.0, -0.5]))
    >>> w.round(4)
    array([-2.  ,  0.25])
    """

    lr: LearningRate = 0.001
    beta1: Fraction = 0.9
    beta2: Fraction = 0.999
    eps: Eps = None
    _: KW_ONLY
    eps_mode: Literal["inside", "outside", "hat"] = "hat"
    threshold: Annotated[float, Domain(">= 4", 4, math.inf)] = 5.0

    _presets = Presets(
        textbook=dict(threshold=4.0),
        torch=dict(eps=1e-8, decay_mode="l2"),
        optax=make_real_preset(eps=1e-8, eps_mode="outside"),
    )


@inherit_parameters(Optimizer)
@fused("lion", VELOCITY, lr_factor=0)  # its step size does not shrink near an optimum
@dataclass(eq=False, repr=False, slots=True)
class Lion(Optimizer):
    """Steps of constant size along the sign of the momentum.

    For a parameter ``w`` with gradient ``g``::

        w -= lr * sign(beta1 * v + (1 - beta1) * g)
        v = beta2 * v + (1 - beta2) * g

    The state is ``velocity`` (v). However small it is, its sign gives a full step, so a weight
    keeps moving for thousands of steps after its gradient becomes 0. Pass None as the gradient of
    an unused parameter.

    Parameters
    ----------
    beta1 : float, default 0.9
        Weight of the velocity in the update direction, in [0, 1).
    beta2 : float, default 0.99
        Decay rate of the velocity, in [0, 1).

    References
    ----------
    Chen et al., "Symbolic Discovery of Optimization Algorithms", 2023.

    Examples
    --------
    >>> w = np.zeros(2)
    >>> opt = fastopt.Lion(lr=0.1)
    >>> opt.step(w, np.array([4.0, -0.5]))
    >>> w.round(4)
    array([-0.1,  0.1])
    """

    lr: LearningRate = 1e-4
    beta1: Fraction = 0.9
    beta2: Fraction = 0.99

    _presets = Presets(
        textbook={}, optax=make_real_preset(weight_decay=1e-3), keras=make_real_preset(lr=0.001)
    )


@inherit_parameters(Adam)
@fused(
    "schedule_free",
    SQUARE_AVG,
    StateSpec("offset", is_shared_by_rows=True),
    StateSpec("last_weights", is_exact=True),  # detects external edits, such as a projection
    StateSpec("lr_square_sum", is_nonnegative=True, is_per_weight=False, is_shared_by_rows=True),
    StateSpec("peak_lr", is_nonnegative=True, is_per_weight=False),
    StateSpec("last_beta1", is_nonnegative=True, is_per_weight=False),
    lr_factor=1.4,
    averages_weights=True,
)
@dataclass(eq=False, repr=False, slots=True)
class ScheduleFreeAdamW(Optimizer):
    """AdamW that averages its weights instead of decaying the learning rate.

    Compute gradients at the parameters ``w`` as usual, and evaluate and deploy the average ``x``,
    which `averaged` returns. Recompute any batch normalization statistics for the average. With
    ``s_hat`` as in `Adam`, and ``x`` and ``z`` starting at the initial weights::

        z -= lr * (g / (sqrt(s_hat) + eps) + weight_decay * w)
        c = lr**2 / (the sum of lr**2 over all steps)
        x += c * (z - x)
        w = beta1 * x + (1 - beta1) * z

    Parameters
    ----------
    beta1 : float, default 0.9
        Weight of the average ``x`` in ``w``, in (0, 1).
    warmup_steps : int, default 0
        Number of steps over which the learning rate increases linearly to `lr`.
    weighting : {"lr", "peak_lr"}, default "lr"
        With ``"peak_lr"``, ``c`` uses the largest learning rate so far, as the ``schedulefree``
        package does. The two differ only if the learning rate decreases.

    Notes
    -----
    ``w`` may be clipped, projected or overwritten between steps. The state holds ``z - w`` and a
    copy of the last ``w``, which reveals the edit. An edit that opposes ``z - w`` moves ``z`` and
    leaves ``x`` unchanged, until all three coincide. Any other edit shifts ``x`` and ``z`` with
    ``w``.

    All rows of an array share one ``c``. Lazy `Rows` therefore raise an error, and an array that
    gains rows in `adapt` restarts its average from ``w``.

    References
    ----------
    Defazio et al., "The Road Less Scheduled", 2024.

    Examples
    --------
    >>> w = np.zeros(1)
    >>> opt = fastopt.ScheduleFreeAdamW(lr=0.1)
    >>> for _ in range(2):
    ...     opt.step(w, np.ones(1))
    >>> w, opt.averaged(w)
    (array([-0.155]), array([-0.15]))
    """

    lr: LearningRate = 0.0025
    beta1: PositiveFraction = 0.9
    beta2: Fraction = 0.999
    warmup_steps: Count = 0
    _: KW_ONLY
    eps: Eps = None
    eps_mode: Literal["inside", "outside", "hat"] = "outside"
    weighting: Literal["lr", "peak_lr"] = "lr"

    _presets = Presets(
        textbook={},
        torch=make_real_preset(eps=1e-8, weighting="peak_lr"),
        optax="it weights the average by the next step's learning rate, and starts its warm-up "
        "at 0. With a constant lr and no warm-up, ScheduleFreeAdamW(lr) has its formula",
        keras="it weights all steps of the average equally, and applies weight decay outside the "
        "step. With a constant lr, no warm-up and no decay, ScheduleFreeAdamW(lr) has its formula",
    )

    def averaged[P](self, params: P) -> P:
        """Return the averaged weights, for evaluation and deployment.

        Parameters
        ----------
        params : ndarray or container of ndarray
            The parameters that are passed to `step`. They are not modified.

        Returns
        -------
        ndarray or container of ndarray
            New arrays, in the same structure as `params`.

        Examples
        --------
        >>> w = np.zeros(1)
        >>> opt = fastopt.ScheduleFreeAdamW(lr=0.1)
        >>> for _ in range(2):
        ...     opt.step(w, np.ones(1))
        >>> opt.averaged(w)
        array([-0.15])
        """
        return self._engine.run_exclusive(
            lambda: averaging.compute_averaged_tree(
                params, self._get_state(), self._averaged_identities
            ),
            is_read_only=True,
        )

    def averaging(self, params: Any) -> AbstractContextManager[None]:
        """Return a context manager that temporarily writes the averaged weights into `params`.

        On exit, the arrays are restored bit for bit. Taking a step or saving a checkpoint inside
        the block raises RuntimeError.

        Parameters
        ----------
        params : ndarray or container of ndarray
            The parameters that are passed to `step`.

        Returns
        -------
        context manager

        Examples
        --------
        >>> w = np.zeros(1)
        >>> opt = fastopt.ScheduleFreeAdamW(lr=0.1)
        >>> for _ in range(2):
        ...     opt.step(w, np.ones(1))
        >>> with opt.averaging(w):
        ...     print(w)
        [-0.15]
        >>> print(w)
        [-0.155]
        """
        return AveragingContext(
            self,
            lambda: averaging.pair_with_averages(
                params, self._get_state(), self._averaged_identities
            ),
        )
