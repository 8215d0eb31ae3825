"""The optimizers as `torch.optim.Optimizer` subclasses, for tensors on the CPU.

A class that exists in `torch.optim` has the same keywords, defaults and results. Each class also
accepts the options of the corresponding NumPy class, such as ``clip_norm`` and ``lr="auto"``.
"""

import fastopt
from fastopt.torch._docstrings import document_keywords
from fastopt.torch._keywords import BETAS, FixedValue, KeywordMapping, KeywordSpec
from fastopt.torch._optimizer import Optimizer, ScheduleFreeBase
from fastopt.torch._tensors import convert_lazy_gradient
from fastopt.torch._variants import (
    RunningNAdam,
    Variant,
    make_muon_hyperparameters,
    select_sgd_class,
)
from fastopt.torch._wrap import wrap

__all__ = [
    "SGD",
    "SOAP",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdamWScheduleFree",
    "Adamax",
    "Lion",
    "Momentum",
    "Muon",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSProp",
    "RMSprop",
    "ScheduleFreeAdamW",
    "SparseAdam",
    "wrap",
]

_BETA = KeywordMapping(("beta",))
_DECOUPLED = {
    "decoupled_weight_decay": KeywordMapping(("decay_mode",), choices=("l2", "decoupled"))
}
_ADAM_STATE_KEYS = {
    "velocity": "exp_avg",
    "square_avg": "exp_avg_sq",
    "max_square_avg": "max_exp_avg_sq",
    "max_abs": "exp_inf",
}
_MOMENTUM_STATE_KEYS = {"velocity": "momentum_buffer"}
_ADAGRAD_STATE_KEYS = {"square_sum": "sum"}
_ADADELTA_STATE_KEYS = {"step_square_avg": "acc_delta"}


@document_keywords
class SGD(Optimizer):
    """Stochastic gradient descent with optional momentum, as `torch.optim.SGD`.

    For a parameter ``w`` with gradient ``g``::

        v = momentum * v + g
        w -= lr * v

    The state is ``momentum_buffer`` (v), which is unused while `momentum` is 0.

    Parameters
    ----------
    momentum : float, default 0
        Momentum coefficient, in [0, 1).
    dampening : float, default 0
        Must be 0. `Momentum` has dampening equal to its momentum.

    References
    ----------
    Polyak, "Some Methods of Speeding Up the Convergence of Iteration Methods", 1964.

    Examples
    --------
    >>> import torch
    >>> w = torch.zeros(2)
    >>> optimizer = fastopt.torch.SGD([w], lr=0.5, momentum=0.9)
    >>> w.grad = torch.tensor([4.0, -0.5])
    >>> optimizer.step()
    >>> w
    tensor([-2.0000,  0.2500])
    """

    _keywords = KeywordSpec(
        fastopt.Momentum,
        "lr momentum dampening weight_decay nesterov",
        {"momentum": _BETA},
        preset="torch",
        momentum=0,
        dampening=FixedValue(0, "fastopt.torch.Momentum has dampening equal to momentum"),
    )
    _variant = Variant(select_class=select_sgd_class)
    _state_keys = _MOMENTUM_STATE_KEYS


@document_keywords
class Momentum(Optimizer):
    """`fastopt.Momentum` for tensors, with its defaults. For torch's formula, use `SGD`.

    For a parameter ``w`` with gradient ``g``::

        v = momentum * v + (1 - momentum) * g
        w -= lr * v

    The state is ``momentum_buffer`` (v).

    Parameters
    ----------
    momentum : float, default 0.9
        Momentum coefficient, in [0, 1).

    References
    ----------
    Polyak, "Some Methods of Speeding Up the Convergence of Iteration Methods", 1964.

    Examples
    --------
    >>> import torch
    >>> w = torch.zeros(2)
    >>> optimizer = fastopt.torch.Momentum([w], lr=0.5)
    >>> w.grad = torch.tensor([4.0, -0.5])
    >>> optimizer.step()
    >>> w
    tensor([-0.2000,  0.0250])
    """

    _keywords = KeywordSpec(fastopt.Momentum, mappings={"momentum": _BETA})
    _state_keys = _MOMENTUM_STATE_KEYS


@document_keywords
class RMSprop(Optimizer):
    """RMSprop, as `torch.optim.RMSprop`.

    For a parameter ``w`` with gradient ``g``::

        s = alpha * s + (1 - alpha) * g**2
        w -= lr * g / (sqrt(s) + eps)

    The state is ``square_avg`` (s), with ``grad_avg`` if `centered` and ``momentum_buffer`` if
    `momentum` is not 0.

    Parameters
    ----------
    alpha : float, default 0.99
        Decay rate of the second moment, in [0, 1).
    centered : bool, default False
        Use ``max(s - m**2, 0)`` instead of ``s``, where ``m = alpha * m + (1 - alpha) * g``.

    References
    ----------
    Tieleman and Hinton, "Neural Networks for Machine Learning", lecture 6.5, 2012.

    Examples
    --------
    >>> import torch
    >>> w = torch.zeros(2)
    >>> optimizer = fastopt.torch.RMSprop([w], lr=0.01)
    >>> w.grad = torch.tensor([4.0, -0.5])
    >>> optimizer.step()
    >>> w
    tensor([-0.1000,  0.1000])
    """

    _keywords = KeywordSpec(
        fastopt.RMSProp,
        "lr alpha eps weight_decay momentum centered capturable foreach maximize differentiable",
        {"alpha": _BETA},
        preset="torch",
    )
    _state_keys = _MOMENTUM_STATE_KEYS


@document_keywords
class Adam(Optimizer):
    """Adam, as `torch.optim.Adam`.

    For a parameter ``w`` with gradient ``g``, at step ``t`` (1 first)::

        v = beta1 * v + (1 - beta1) * g
        s = beta2 * s + (1 - beta2) * g**2
        w -= lr * v / (1 - beta1**t) / (sqrt(s / (1 - beta2**t)) + eps)

    The state is ``exp_avg`` (v) and ``exp_avg_sq`` (s), and ``max_exp_avg_sq`` with `amsgrad`.

    References
    ----------
    Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2015.

    Examples
    --------
    >>> import torch
    >>> w = torch.zeros(2)
    >>> optimizer = fastopt.torch.Adam([w], lr=0.1)
    >>> w.grad = torch.tensor([4.0, -0.5])
    >>> optimizer.step()
    >>> w
    tensor([-0.1000,  0.1000])
    """

    _keywords = KeywordSpec(
        fastopt.Adam, "lr betas eps weight_decay amsgrad", BETAS | _DECOUPLED, preset="torch"
    )
    _state_keys = _ADAM_STATE_KEYS


@document_keywords
class AdamW(Adam):
    """`Adam` with decoupled weight decay, as `torch.optim.AdamW`.

    For a parameter ``w`` with gradient ``g``::

        w -= lr * weight_decay * w

    It then takes the step of `Adam`, and has the same state.

    References
    ----------
    Loshchilov and Hutter, "Decoupled Weight Decay Regularization", 2019.

    Examples
    --------
    >>> import torch
    >>> w = torch.ones(2)
    >>> optimizer = fastopt.torch.AdamW([w], lr=0.1, weight_decay=0.5)
    >>> w.grad = torch.tensor([4.0, -0.5])
    >>> optimizer.step()
    >>> w
    tensor([0.8500, 1.0500])
    """

    _keywords = KeywordSpec(
        fastopt.AdamW, "lr betas eps weight_decay amsgrad", BETAS | _DECOUPLED, preset="torch"
    )
    _torch_checkpoint_overrides = frozendict(decoupled_weight_decay=True)


@document_keywords
class SparseAdam(Optimizer):
    """Adam for sparse gradients, as `torch.optim.SparseAdam`.

    For a parameter ``w`` with gradient ``g``, at step ``t`` (1 first)::

        v = beta1 * v + (1 - beta1) * g
        s = beta2 * s + (1 - beta2) * g**2
        w -= lr * v / (1 - beta1**t) * sqrt(1 - beta2**t) / (sqrt(s) + eps)

    Only the rows that are in a sparse gradient are updated, in ``w`` and in the state ``exp_avg``
    (v) and ``exp_avg_sq`` (s). A sparse gradient must have ``sparse_dim() == 1``, as that of
    ``nn.Embedding`` does. A dense gradient updates every row.

    References
    ----------
    Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2015.

    Examples
    --------
    >>> import torch
    >>> embedding = torch.nn.Embedding.from_pretrained(torch.zeros(3, 1), False, sparse=True)
    >>> optimizer = fastopt.torch.SparseAdam(embedding.parameters(), lr=0.1)
    >>> embedding(torch.tensor([1])).sum().backward()
    >>> optimizer.step()
    >>> embedding.weight.detach().flatten()
    tensor([ 0.0000, -0.1000,  0.0000])
    """

    _keywords = KeywordSpec(fastopt.Adam, "lr betas eps maximize", preset="torch", eps_mode="hat")
    _variant = Variant(convert_gradient=convert_lazy_gradient)
    _state_keys = _ADAM_STATE_KEYS


@document_keywords
class Adagrad(Optimizer):
    """Adagrad, as `torch.optim.Adagrad`.

    For a parameter ``w`` with gradient ``g``::

        s += g**2
        w -= lr * g / (sqrt(s) + eps)

    The state is ``sum`` (s).

    Parameters
    ----------
    lr_decay : float, default 0
        Must be 0. For the same decay, use
        ``LambdaLR(optimizer, lambda steps: 1 / (1 + lr_decay * steps))``.
    initial_accumulator_value : float, default 0.0
        Initial value of ``s``. It cannot change after the first step.

    References
    ----------
    Duchi, Hazan and Singer, "Adaptive Subgradient Methods for Online Learning and Stochastic
    Optimization", 2011.

    Examples
    --------
    >>> import torch
    >>> w = torch.zeros(2)
    >>> optimizer = fastopt.torch.Adagrad([w], lr=0.1)
    >>> w.grad = torch.tensor([4.0, -0.5])
    >>> optimizer.step()
    >>> w
    tensor([-0.1000,  0.1000])
    """

    _keywords = KeywordSpec(
        fastopt.Adagrad,
        "lr lr_decay weight_decay initial_accumulator_value eps foreach",
        {"initial_accumulator_value": KeywordMapping(("initial",))},
        preset="torch",
        lr_decay=FixedValue(0, "use LambdaLR(optimizer, lambda steps: 1 / (1 + lr_decay * steps))"),
    )
    _state_keys = _ADAGRAD_STATE_KEYS


@document_keywords
class Adadelta(Optimizer):
    """Adadelta, as `torch.optim.Adadelta`.

    For a parameter ``w`` with gradient ``g``::

        s = rho * s + (1 - rho) * g**2
        d = g * sqrt(u + eps) / sqrt(s + eps)
        u = rho * u + (1 - rho) * d**2
        w -= lr * d

    The state is ``square_avg`` (s) and ``acc_delta`` (u).

    Parameters
    ----------
    rho : float, default 0.9
        Decay rate of both moving averages, in [0, 1).

    References
    ----------
    Zeiler, "ADADELTA: An Adaptive Learning Rate Method", 2012.

    Examples
    --------
    >>> import torch
    >>> w = torch.zeros(2)
    >>> optimizer = fastopt.torch.Adadelta([w])
    >>> w.grad = torch.tensor([4.0, -0.5])
    >>> optimizer.step()
    >>> w
    tensor([-0.0032,  0.0032])
    """

    _keywords = KeywordSpec(
        fastopt.Adadelta, "lr rho eps weight_decay foreach", {"rho": _BETA}, preset="torch"
    )
    _state_keys = _ADADELTA_STATE_KEYS


@document_keywords
class Adamax(Optimizer):
    """Adam with the infinity norm, as `torch.optim.Adamax`.

    For a parameter ``w`` with gradient ``g``, at step ``t`` (1 first)::

        v = beta1 * v + (1 - beta1) * g
        u = max(beta2 * u, abs(g) + eps)
        w -= lr * v / (1 - beta1**t) / u

    The state is ``exp_avg`` (v) and ``exp_inf`` (u).

    References
    ----------
    Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2015, section 7.

    Examples
    --------
    >>> import torch
    >>> w = torch.zeros(2)
    >>> optimizer = fastopt.torch.Adamax([w], lr=0.1)
    >>> w.grad = torch.tensor([4.0, -0.5])
    >>> optimizer.step()
    >>> w
    tensor([-0.1000,  0.1000])
    """

    _keywords = KeywordSpec(fastopt.Adamax, "lr betas eps weight_decay foreach", preset="torch")
    _state_keys = _ADAM_STATE_KEYS


@document_keywords
class NAdam(Optimizer):
    """Adam with Nesterov momentum, as `torch.optim.NAdam`.

    For a parameter ``w`` with gradient ``g``, at step ``t`` (1 first)::

        v = beta1 * v + (1 - beta1) * g
        s = beta2 * s + (1 - beta2) * g**2
        mu(t) = beta1 * (1 - 0.96**(t * momentum_decay) / 2)
        P *= mu(t)
        m = mu(t + 1) * v / (1 - P * mu(t + 1)) + (1 - mu(t)) * g / (1 - P)
        w -= lr * m / (sqrt(s / (1 - beta2**t)) + eps)

    The state is ``exp_avg`` (v), ``exp_avg_sq`` (s) and ``mu_product`` (P).

    References
    ----------
    Dozat, "Incorporating Nesterov Momentum into Adam", 2016.

    Examples
    --------
    >>> import torch
    >>> w = torch.zeros(2)
    >>> optimizer = fastopt.torch.NAdam([w], lr=0.1)
    >>> w.grad = torch.tensor([4.0, -0.5])
    >>> optimizer.step()
    >>> w
    tensor([-0.1056,  0.1056])
    """

    _keywords = KeywordSpec(
        RunningNAdam,
        "lr betas eps weight_decay momentum_decay decoupled_weight_decay",
        BETAS | _DECOUPLED,
        preset="torch",
    )
    _state_keys = _ADAM_STATE_KEYS


@document_keywords
class RAdam(Optimizer):
    """Rectified Adam, as `torch.optim.RAdam`.

    For a parameter ``w`` with gradient ``g``, at step ``t`` (1 first)::

        n = 2 / (1 - beta2) - 1
        p = n - 2 * t * beta2**t / (1 - beta2**t)
        if p > threshold:
            r = sqrt((p - 4) * (p - 2) * n / ((n - 4) * (n - 2) * p))
            w -= lr * r * v / (1 - beta1**t) * sqrt(1 - beta2**t) / (sqrt(s) + eps)
        else:
            w -= lr * v / (1 - beta1**t)

    The state is ``exp_avg`` (v) and ``exp_avg_sq`` (s), which are updated as in `Adam`.

    References
    ----------
    Liu et al., "On the Variance of the Adaptive Learning Rate and Beyond", 2020.

    Examples
    --------
    >>> import torch
    >>> w = torch.zeros(2)
    >>> optimizer = fastopt.torch.RAdam([w], lr=0.1)
    >>> w.grad = torch.tensor([4.0, -0.5])
    >>> optimizer.step()
    >>> w
    tensor([-0.4000,  0.0500])
    """

    _keywords = KeywordSpec(
        fastopt.RAdam,
        "lr betas eps weight_decay decoupled_weight_decay",
        BETAS | _DECOUPLED,
        preset="torch",
    )
    _state_keys = _ADAM_STATE_KEYS


@document_keywords
class Muon(Optimizer):
    """Muon, as `torch.optim.Muon`, but in the precision of the weights instead of bfloat16.

    For a matrix ``w`` with gradient ``g``::

        v = momentum * v + (1 - momentum) * g
        w -= lr * scale * newton_schulz(momentum * v + (1 - momentum) * g)

    The state is ``momentum_buffer`` (v). `fastopt.Muon` gives the Newton-Schulz iteration.

    Unlike torch's class, it accepts a whole model: ``Conv2d`` weights are treated as matrices, and
    other tensors get Adam with `beta1`, `beta2` and `eps_mode`.

    Parameters
    ----------
    momentum : float, default 0.95
        Decay rate of the momentum of matrices, in [0, 1).
    nesterov : bool, default True
        Must be True.
    ns_coefficients : tuple, default (3.4445, -4.775, 2.0315)
        Coefficients of the Newton-Schulz iteration. Only the default is supported.
    eps : float, default 1e-07
        Unused. Only the default is accepted.
    ns_steps : int, default 5
        Number of Newton-Schulz iterations. Only the default is supported.
    adjust_lr_fn : {None, "original", "match_rms_adamw", "spectral_unclamped"}, default None
        Selects ``scale`` for a matrix with ``m`` outputs and ``n`` inputs. None and ``"original"``
        give ``sqrt(max(1, m / n))``, ``"match_rms_adamw"`` gives ``0.2 * sqrt(max(m, n))``, and
        ``"spectral_unclamped"`` gives ``sqrt(m / n)``.

    References
    ----------
    Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024.

    Liu et al., "Muon is Scalable for LLM Training", 2025.

    Examples
    --------
    >>> import torch
    >>> w = torch.zeros(2, 2)
    >>> optimizer = fastopt.torch.Muon([w], lr=1.0)
    >>> w.grad = torch.tensor([50.0, 1.0]).diag()
    >>> optimizer.step()
    >>> w.diagonal().round(decimals=2)
    tensor([-0.7000, -0.6800])
    """

    _keywords = KeywordSpec(
        fastopt.Muon,
        "lr weight_decay momentum nesterov ns_coefficients eps ns_steps adjust_lr_fn",
        {"momentum": _BETA},
        lr=0.001,
        weight_decay=0.1,
        nesterov=FixedValue(True, "only Nesterov momentum is implemented"),
        ns_coefficients=FixedValue(
            (3.4445, -4.775, 2.0315), "the Newton-Schulz iteration is fixed"
        ),
        ns_steps=FixedValue(5, "the Newton-Schulz iteration is fixed"),
        eps=FixedValue(1e-7, "the norm needs no lower bound"),
        adjust_lr_fn=None,
    )
    _variant = Variant(make_extra_hyperparameters=make_muon_hyperparameters)
    _state_keys = _MOMENTUM_STATE_KEYS


@document_keywords
class ScheduleFreeAdamW(ScheduleFreeBase):
    """Schedule-free AdamW, as ``schedulefree.AdamWScheduleFree``.

    For a parameter ``w`` with gradient ``g``, at step ``t`` (1 first)::

        z -= lr * (g / (sqrt(s / (1 - beta2**t)) + eps) + weight_decay * w)
        x += c * (z - x)
        w = beta1 * x + (1 - beta1) * z

    ``s`` is the second moment, as in `Adam`, and ``c`` is this step's ``lr**2`` divided by the sum
    over all steps. Call `eval` to put the average ``x`` into the parameters, and `train` to
    continue. Unlike the package's class, it starts in training mode.

    Parameters
    ----------
    betas : tuple of (float, float), default (0.9, 0.999)
        The interpolation weight ``beta1``, in (0, 1), and the decay rate ``beta2`` of the second
        moment, in [0, 1).
    r : float, default 0
        Must be 0.
    weight_lr_power : float, default 2
        Must be 2.

    References
    ----------
    Defazio et al., "The Road Less Scheduled", 2024.

    Examples
    --------
    >>> import torch
    >>> w = torch.zeros(1)
    >>> optimizer = fastopt.torch.ScheduleFreeAdamW([w], lr=0.1)
    >>> for _ in range(3):
    ...     w.grad = torch.ones(1)
    ...     optimizer.step()
    >>> optimizer.eval()
    >>> w
    tensor([-0.2000])
    """

    _keywords = KeywordSpec(
        fastopt.ScheduleFreeAdamW,
        "lr betas eps weight_decay warmup_steps r weight_lr_power foreach",
        preset="torch",
        r=FixedValue(0, "the average weights each step by lr**2 only"),
        weight_lr_power=FixedValue(2, "the average weights each step by lr**2"),
    )


@document_keywords
class Lion(Optimizer):
    """`fastopt.Lion` for tensors, with its defaults.

    For a parameter ``w`` with gradient ``g``::

        w -= lr * sign(beta1 * v + (1 - beta1) * g)
        v = beta2 * v + (1 - beta2) * g

    The state is ``velocity`` (v).

    Parameters
    ----------
    betas : tuple of (float, float), default (0.9, 0.99)
        Weights ``(beta1, beta2)`` of ``v`` in the update and in its moving average, each in [0, 1).

    References
    ----------
    Chen et al., "Symbolic Discovery of Optimization Algorithms", 2023.

    Examples
    --------
    >>> import torch
    >>> w = torch.zeros(2)
    >>> optimizer = fastopt.torch.Lion([w], lr=0.1)
    >>> w.grad = torch.tensor([4.0, -0.5])
    >>> optimizer.step()
    >>> w
    tensor([-0.1000,  0.1000])
    """

    _keywords = KeywordSpec(fastopt.Lion, "lr betas weight_decay")


@document_keywords
class SOAP(Optimizer):
    """`fastopt.SOAP` for tensors, with its defaults.

    For a matrix ``w`` with gradient ``g``::

        w -= lr * QL @ adam_direction(QL.T @ g @ QR) @ QR.T

    ``QL`` and ``QR`` are the eigenbases of moving averages of ``g @ g.T`` and ``g.T @ g``.
    `fastopt.SOAP` gives the full algorithm and the state. Tensors that are not matrices get Adam.

    References
    ----------
    Vyas et al., "SOAP: Improving and Stabilizing Shampoo using Adam", 2024.

    Examples
    --------
    >>> import torch
    >>> w = torch.zeros(2, 2, requires_grad=True)
    >>> optimizer = fastopt.torch.SOAP([w], lr=0.1, total_steps=100)
    >>> for _ in range(100):
    ...     optimizer.zero_grad()
    ...     (w - torch.eye(2)).square().sum().backward()
    ...     optimizer.step()
    >>> torch.allclose(w, torch.eye(2), atol=0.05)
    True
    """

    _keywords = KeywordSpec(fastopt.SOAP)


RMSProp = RMSprop
AdamWScheduleFree = ScheduleFreeAdamW
