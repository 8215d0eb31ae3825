"""Muon: momentum with approximately orthogonalized matrix updates."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from fastopt._docstrings import inherit_parameters
from fastopt._matrix.steps import NewtonSchulz
from fastopt._optimizer import LearningRate, Optimizer
from fastopt._presets import make_unsupported_presets
from fastopt._spec import SQUARE_AVG, VELOCITY, Eps, Fraction, MatrixSpec, fused
from fastopt.optimizers import Adam, Momentum

# How an update's norm depends on the matrix shape. Only the torch adapter selects the last two.
SHAPE_SCALINGS = "match_rms_adamw", "original", "spectral_unclamped"

FOR_MATRICES = MatrixSpec(
    NewtonSchulz(),
    kernel=lambda values: Momentum._spec.kernel,
    states=(VELOCITY,),
    constants={"form": "ewma", "nesterov": True, "shape_scaling": 0, "avoids_blas": False},
)


@inherit_parameters(Adam)
@fused("adam", SQUARE_AVG, VELOCITY, for_matrices=FOR_MATRICES)
@dataclass(eq=False, repr=False, slots=True)
class Muon(Optimizer):
    """Muon: Nesterov momentum, with the update of each matrix approximately orthogonalized.

    For an ``m`` × ``n`` matrix ``w`` with gradient ``g``::

        v = beta * v + (1 - beta) * g
        X = beta * v + (1 - beta) * g
        X /= norm(X)  # Frobenius
        for _ in range(5):
            A = X @ X.T
            X = 3.4445 * X + (-4.775 * A + 2.0315 * A @ A) @ X
        w -= lr * 0.2 * sqrt(max(m, n)) * X

    The state is ``velocity`` (v). Complex matrices use the conjugate transpose.

    Pass the whole model. Matrices and the weights of 2-D convolutions get this update. Other
    arrays get `Adam` with the same learning rate, unless a group sets ``"output_axis"`` or
    ``"stacked"`` for them.

    Parameters
    ----------
    beta : float, default 0.95
        Decay rate of the momentum of matrices, in [0, 1).
    beta1 : float, default 0.9
        Decay rate of the first moment of the arrays that get `Adam`, in [0, 1).
    beta2 : float, default 0.999
        Decay rate of the second moment of the arrays that get `Adam`, in [0, 1).

    Notes
    -----
    `eps` and `eps_mode` apply only to the arrays that get `Adam`.

    The update of a matrix does not depend on the scale of its gradients. If the norm of ``X``
    before normalization exceeds 20 times that of ``g``, the update shrinks in proportion, so a
    matrix stops changing when its gradient becomes zero.

    The factor ``0.2 * sqrt(max(m, n))`` matches the size of Adam's update on gradients of full
    rank (Liu et al.). On a gradient with one dominant singular value, the update is far smaller
    than Adam's. Muon's authors recommend it for hidden layers only; the group option
    ``"as_adam"`` excludes a matrix.

    References
    ----------
    Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024.

    Liu et al., "Muon is Scalable for LLM Training", 2025.

    Examples
    --------
    Singular values that differ by a factor of 50 get updates of similar size:

    >>> w = np.zeros((2, 2))
    >>> fastopt.Muon(lr=1.0).step(w, np.diag([50.0, 1.0]))
    >>> w.diagonal().round(2)
    array([-0.2 , -0.19])
    """

    lr: LearningRate = 0.003
    beta: Fraction = 0.95
    _: KW_ONLY
    beta1: Fraction = 0.9
    beta2: Fraction = 0.999
    eps: Eps = None
    eps_mode: Literal["inside", "outside", "hat"] = "inside"

    _presets = make_unsupported_presets(
        "libraries differ in update scaling and in how they treat vectors. Muon(lr) is closest to "
        "PyTorch's with adjust_lr_fn=\"match_rms_adamw\", and to optax's with consistent_rms=0.2"
    )
