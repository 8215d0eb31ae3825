"""The update rules as functions, for callers that manage the optimizer state themselves.

Each function updates its parameter and state in place, and never modifies the gradient.
"""

from types import SimpleNamespace

from cpython.ref cimport PyObject

from fastopt import optimizers
from fastopt._docstrings import inherit_parameters
from fastopt._engine.fastopt_core import Domain, Kernel

from fastopt._engine.fastopt_core cimport (
    ObjectArray, convert_to_double, parse_flag, compute_tree_norm, update_single_array, update_tree,
)


cdef get_kernel_and_defaults(cls):
    """Return the kernel of an optimizer class, and its default hyperparameters."""
    fields = cls.__dataclass_fields__.values()
    return cls._spec.kernel, SimpleNamespace(**{field.name: field.default for field in fields})


cdef object SGD, MOMENTUM, RMSPROP, ADAM, ADAGRAD, ADADELTA, ADAMAX, NADAM, RADAM, LION, EWMA
cdef object sgd, momentum_, rmsprop, adam, adagrad, adadelta, adamax, nadam, radam, lion

SGD, sgd = get_kernel_and_defaults(optimizers.SGD)


def sgd_step(param, grad, *, lr=sgd.lr):
    """Apply one `SGD` update in place.

    With the default options::

        w -= lr * g

    Parameters
    ----------
    param : ndarray
        Writable float or complex array ``w``, updated in place.
    grad : array_like, Outer or Rows
        Gradient ``g`` of the loss with respect to `param`.
    lr : float, default 0.01
        Learning rate, finite and >= 0.

    References
    ----------
    Robbins and Monro, "A Stochastic Approximation Method", 1951.

    Examples
    --------
    >>> param = np.zeros(2)
    >>> grad = np.array([4.0, -0.5])
    >>> fastopt.sgd_step(param, grad, lr=0.5)
    >>> param.round(4)
    array([-2.  ,  0.25])
    """
    run_kernel(SGD, lr, 1, pack_objects(param, grad), pack_objects())


MOMENTUM, momentum_ = get_kernel_and_defaults(optimizers.Momentum)


@inherit_parameters(sgd_step, optimizers.Momentum)
def momentum_step(param, grad, velocity, *, lr=momentum_.lr, beta=momentum_.beta,
                  form=momentum_.form, nesterov=momentum_.nesterov):
    """Apply one `Momentum` update in place.

    With the default options::

        v = beta * v + (1 - beta) * g
        w -= lr * v

    Parameters
    ----------
    velocity : ndarray
        First moment ``v``, updated in place. Initialize it with ``np.zeros_like(param)``.

    References
    ----------
    Polyak, "Some Methods of Speeding Up the Convergence of Iteration Methods", 1964.

    Examples
    --------
    >>> param, velocity = np.zeros((2, 2))
    >>> grad = np.array([4.0, -0.5])
    >>> fastopt.momentum_step(param, grad, velocity, lr=1.0)
    >>> param.round(4)
    array([-0.4 ,  0.05])
    """
    run_kernel(MOMENTUM, lr, 1, pack_objects(param, grad, velocity),
               pack_objects(beta, form, nesterov))


RMSPROP, rmsprop = get_kernel_and_defaults(optimizers.RMSProp)


@inherit_parameters(sgd_step, optimizers.RMSProp)
def rmsprop_step(param, grad, square_avg, *, lr=rmsprop.lr, beta=rmsprop.beta, eps=rmsprop.eps,
                 eps_mode=rmsprop.eps_mode, centered=rmsprop.centered, momentum=rmsprop.momentum,
                 form=rmsprop.form, grad_avg=None, velocity=None):
    """Apply one `RMSProp` update in place.

    With the default options::

        s = beta * s + (1 - beta) * g**2
        w -= lr * g / sqrt(s + eps)

    Parameters
    ----------
    square_avg : ndarray
        Second moment ``s``, updated in place. Initialize it with ``np.zeros_like(param)``.
    grad_avg : ndarray or None, default None
        Moving average ``m`` of the gradient, updated in place. Required if `centered`.
    velocity : ndarray or None, default None
        Momentum buffer, updated in place. Required if `momentum` is not 0.

    References
    ----------
    Tieleman and Hinton, "Neural Networks for Machine Learning", lecture 6.5, 2012.

    Examples
    --------
    >>> param, square_avg = np.zeros((2, 2))
    >>> grad = np.array([4.0, -0.5])
    >>> fastopt.rmsprop_step(param, grad, square_avg, lr=0.01)
    >>> param.round(4)
    array([-0.1,  0.1])
    """
    check_optional_state(parse_flag("centered", centered), "centered=True", "grad_avg", grad_avg)
    if type(momentum) is not float:
        momentum = convert_to_double("momentum", momentum)
    if <double>momentum == 0:  # a schedule may pass through 0, so allow an unused velocity
        velocity = None
    elif 0 < <double>momentum < 1:
        check_optional_state(True, "momentum", "velocity", velocity)
    run_kernel(RMSPROP, lr, 1, pack_objects(param, grad, square_avg, velocity, grad_avg),
               pack_objects(beta, eps, eps_mode, momentum, form))


ADAM, adam = get_kernel_and_defaults(optimizers.Adam)


@inherit_parameters(sgd_step, optimizers.Adam, momentum_step, rmsprop_step)
def adam_step(param, grad, velocity, square_avg, t, *, lr=adam.lr, beta1=adam.beta1,
              beta2=adam.beta2, eps=adam.eps, eps_mode=adam.eps_mode, amsgrad=adam.amsgrad,
              max_square_avg=None):
    """Apply one `Adam` update in place.

    With the default options::

        v = beta1 * v + (1 - beta1) * g
        s = beta2 * s + (1 - beta2) * g**2
        w -= lr * v / (1 - beta1**t) / sqrt(s / (1 - beta2**t) + eps)

    Parameters
    ----------
    t : int
        Step number, starting at 1.
    max_square_avg : ndarray or None, default None
        Running maximum of ``s``, updated in place. Required if `amsgrad`.

    References
    ----------
    Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2015.

    Examples
    --------
    >>> param, velocity, square_avg = np.zeros((3, 2))
    >>> grad = np.array([4.0, -0.5])
    >>> fastopt.adam_step(param, grad, velocity, square_avg, t=1, lr=0.1)
    >>> param.round(4)
    array([-0.1,  0.1])
    """
    check_optional_state(
        parse_flag("amsgrad", amsgrad), "amsgrad=True", "max_square_avg", max_square_avg)
    run_kernel(ADAM, lr, t, pack_objects(param, grad, square_avg, velocity, max_square_avg),
               pack_objects(beta1, beta2, eps, eps_mode))


ADAGRAD, adagrad = get_kernel_and_defaults(optimizers.Adagrad)


@inherit_parameters(sgd_step, optimizers.Adagrad)
def adagrad_step(param, grad, square_sum, *, lr=adagrad.lr, eps=adagrad.eps,
                 eps_mode=adagrad.eps_mode):
    """Apply one `Adagrad` update in place.

    With the default options::

        s += g**2
        w -= lr * g / sqrt(s + eps)

    Parameters
    ----------
    square_sum : ndarray
        Sum ``s`` of squared gradients, updated in place. Initialize it with
        ``np.zeros_like(param)``.

    References
    ----------
    Duchi, Hazan and Singer, "Adaptive Subgradient Methods for Online Learning and Stochastic
    Optimization", 2011.

    Examples
    --------
    >>> param, square_sum = np.zeros((2, 2))
    >>> grad = np.array([4.0, -0.5])
    >>> fastopt.adagrad_step(param, grad, square_sum, lr=0.1)
    >>> param.round(4)
    array([-0.1,  0.1])
    """
    run_kernel(ADAGRAD, lr, 1, pack_objects(param, grad, square_sum), pack_objects(eps, eps_mode))


ADADELTA, adadelta = get_kernel_and_defaults(optimizers.Adadelta)


@inherit_parameters(sgd_step, optimizers.Adadelta, rmsprop_step)
def adadelta_step(param, grad, square_avg, step_square_avg, *, lr=adadelta.lr, beta=adadelta.beta,
                  eps=adadelta.eps):
    """Apply one `Adadelta` update in place.

    With the default options::

        s = beta * s + (1 - beta) * g**2
        d = g * sqrt(u + eps) / sqrt(s + eps)
        u = beta * u + (1 - beta) * d**2
        w -= lr * d

    Parameters
    ----------
    step_square_avg : ndarray
        Moving average ``u`` of squared updates, updated in place. Initialize it with
        ``np.zeros_like(param)``.

    References
    ----------
    Zeiler, "ADADELTA: An Adaptive Learning Rate Method", 2012.

    Examples
    --------
    >>> param, square_avg, step_square_avg = np.zeros((3, 2))
    >>> grad = np.array([4.0, -0.5])
    >>> fastopt.adadelta_step(param, grad, square_avg, step_square_avg, lr=1.0)
    >>> param.round(4)
    array([-0.0032,  0.0032])
    """
    run_kernel(ADADELTA, lr, 1, pack_objects(param, grad, square_avg, step_square_avg),
               pack_objects(beta, eps))


ADAMAX, adamax = get_kernel_and_defaults(optimizers.Adamax)


@inherit_parameters(sgd_step, optimizers.Adamax, adam_step)
def adamax_step(param, grad, velocity, max_abs, t, *, lr=adamax.lr, beta1=adamax.beta1,
                beta2=adamax.beta2, eps=adamax.eps, eps_mode=adamax.eps_mode):
    """Apply one `Adamax` update in place.

    With the default options::

        v = beta1 * v + (1 - beta1) * g
        u = max(beta2 * u, abs(g) + eps)
        w -= lr * v / (1 - beta1**t) / u

    Parameters
    ----------
    max_abs : ndarray
        Decaying maximum ``u`` of the gradient magnitude, updated in place. Initialize it with
        ``np.zeros_like(param)``.

    References
    ----------
    Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2015, section 7.

    Examples
    --------
    >>> param, velocity, max_abs = np.zeros((3, 2))
    >>> grad = np.array([4.0, -0.5])
    >>> fastopt.adamax_step(param, grad, velocity, max_abs, t=1, lr=0.1)
    >>> param.round(4)
    array([-0.1,  0.1])
    """
    run_kernel(ADAMAX, lr, t, pack_objects(param, grad, max_abs, velocity),
               pack_objects(beta1, beta2, eps, eps_mode))


NADAM, nadam = get_kernel_and_defaults(optimizers.NAdam)


@inherit_parameters(sgd_step, optimizers.NAdam, adam_step)
def nadam_step(param, grad, velocity, square_avg, t, *, lr=nadam.lr, beta1=nadam.beta1,
               beta2=nadam.beta2, eps=nadam.eps, eps_mode=nadam.eps_mode,
               momentum_decay=nadam.momentum_decay):
    """Apply one `NAdam` update in place.

    With the default options::

        v = beta1 * v + (1 - beta1) * g
        s = beta2 * s + (1 - beta2) * g**2
        mu(t) = beta1 * (1 - 0.96**(t * momentum_decay) / 2)
        P(t) = mu(1) * ... * mu(t)
        m = mu(t + 1) * v / (1 - P(t + 1)) + (1 - mu(t)) * g / (1 - P(t))
        w -= lr * m / (sqrt(s / (1 - beta2**t)) + eps)

    References
    ----------
    Dozat, "Incorporating Nesterov Momentum into Adam", 2016.

    Examples
    --------
    >>> param, velocity, square_avg = np.zeros((3, 2))
    >>> grad = np.array([4.0, -0.5])
    >>> fastopt.nadam_step(param, grad, velocity, square_avg, t=1, lr=0.1)
    >>> param.round(4)
    array([-0.1056,  0.1056])
    """
    run_kernel(NADAM, lr, t, pack_objects(param, grad, square_avg, velocity),
               pack_objects(beta1, beta2, eps, eps_mode, momentum_decay))


RADAM, radam = get_kernel_and_defaults(optimizers.RAdam)


@inherit_parameters(sgd_step, optimizers.RAdam, adam_step)
def radam_step(param, grad, velocity, square_avg, t, *, lr=radam.lr, beta1=radam.beta1,
               beta2=radam.beta2, eps=radam.eps, eps_mode=radam.eps_mode,
               threshold=radam.threshold):
    """Apply one `RAdam` update in place.

    With the default options::

        v = beta1 * v + (1 - beta1) * g
        s = beta2 * s + (1 - beta2) * g**2
        w -= lr * r * v / (1 - beta1**t) * sqrt(1 - beta2**t) / (sqrt(s) + eps)

    `RAdam` defines the rectification ``r``, and the first steps, which do not divide by ``s``.

    References
    ----------
    Liu et al., "On the Variance of the Adaptive Learning Rate and Beyond", 2020.

    Examples
    --------
    >>> param, velocity, square_avg = np.zeros((3, 2))
    >>> grad = np.array([4.0, -0.5])
    >>> fastopt.radam_step(param, grad, velocity, square_avg, t=1, lr=0.5)
    >>> param.round(4)
    array([-2.  ,  0.25])
    """
    run_kernel(RADAM, lr, t, pack_objects(param, grad, square_avg, velocity),
               pack_objects(beta1, beta2, eps, eps_mode, threshold))


LION, lion = get_kernel_and_defaults(optimizers.Lion)


@inherit_parameters(sgd_step, optimizers.Lion, momentum_step)
def lion_step(param, grad, velocity, *, lr=lion.lr, beta1=lion.beta1, beta2=lion.beta2):
    """Apply one `Lion` update in place.

    With the default options::

        w -= lr * sign(beta1 * v + (1 - beta1) * g)
        v = beta2 * v + (1 - beta2) * g

    References
    ----------
    Chen et al., "Symbolic Discovery of Optimization Algorithms", 2023.

    Examples
    --------
    >>> param, velocity = np.zeros((2, 2))
    >>> grad = np.array([4.0, -0.5])
    >>> fastopt.lion_step(param, grad, velocity, lr=0.1)
    >>> param.round(4)
    array([-0.1,  0.1])
    """
    run_kernel(LION, lr, 1, pack_objects(param, grad, velocity), pack_objects(beta1, beta2))


EWMA = Kernel("ewma", {"beta": Domain("in [0, 1]", 0, 1)}, {})


def ewma_step(average, value, *, beta=0.9):
    """Update an exponentially weighted moving average in place, such as that of a model's weights.

    For each array::

        average = beta * average + (1 - beta) * value

    Parameters
    ----------
    average : ndarray or container of ndarray
        The moving average, updated in place.
    value : ndarray or container of ndarray
        The new sample, with the structure of `average`. None skips an array.
    beta : float, default 0.9
        Decay rate, in [0, 1].

    Examples
    --------
    >>> average = {"w": np.zeros(2)}
    >>> fastopt.ewma_step(average, {"w": np.ones(2)}, beta=0.75)
    >>> average["w"]
    array([0.25, 0.25])
    """
    cdef ObjectArray operands = pack_objects(average, value), hyperparameters = pack_objects(beta)
    update_tree(EWMA, &operands, &hyperparameters, ("average", "value"))


def global_norm(grads):
    """Return the Euclidean norm of all gradients together.

    The result is accurate even if the squares would overflow or underflow.

    Parameters
    ----------
    grads : array_like, Outer, Rows or container of them
        The gradients, as passed to ``step``. A float field of a dataclass counts as a gradient
        unless it equals the field's default.

    Returns
    -------
    float
        The norm. It is not finite if any element is not finite.

    Examples
    --------
    >>> fastopt.global_norm({"W": np.array([3.0]), "b": np.array([4.0]), "frozen": None})
    5.0
    """
    return compute_tree_norm(grads)


cdef inline ObjectArray pack_objects(a=None, b=None, c=None, d=None, e=None, f=None) noexcept:
    """Hold borrowed references, since building a tuple would add 10% to a small step."""
    cdef ObjectArray result
    result.items = [
        <PyObject*>a, <PyObject*>b, <PyObject*>c, <PyObject*>d, <PyObject*>e, <PyObject*>f]
    return result


cdef inline int run_kernel(
        kernel, lr, t, ObjectArray operands, ObjectArray hyperparameters) except -1:
    """The states and the hyperparameters must be in the order of `register_kernel`."""
    return update_single_array(kernel, &operands, &hyperparameters, lr, t)


cdef inline int check_optional_state(bint is_required, str option, str name, state) except -1:
    if is_required and state is None:
        raise TypeError(f"{option} needs more state: pass {name}=np.zeros_like(param), and keep it")
    if not is_required and state is not None:
        raise TypeError(f"{name} is used only with {option}; pass both or neither")
    return 0
