"""scikit-learn's training on its default settings, with each epoch a jitted `lax.scan` in JAX."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.base import is_classifier

from benchmarks.timing import Step

jax.config.update("jax_enable_x64", True)

ALPHA, LR, BETA1, BETA2, EPSILON = 1e-4, 1e-3, 0.9, 0.999, 1e-8


def compute_loss(layers: Any, x: Any, y: Any, is_classification: bool) -> Any:
    for w, b in layers[:-1]:
        x = jax.nn.relu(x @ w + b)
    scores = x @ layers[-1][0] + layers[-1][1]
    if not is_classification:
        losses = optax.l2_loss(scores, y)
    elif y.shape[1] == 1:
        losses = optax.sigmoid_binary_cross_entropy(scores, y)
    else:
        losses = optax.softmax_cross_entropy(scores, y)
    return losses.mean() + ALPHA / 2 * sum(jnp.vdot(w, w) for w, _ in layers) / len(x)


@functools.partial(jax.jit, static_argnames="is_classification", donate_argnames="state")
def run_epoch(state: Any, x: Any, y: Any, batches: Any, is_classification: bool) -> tuple[Any, Any]:
    def step(state: Any, rows: Any) -> tuple[Any, Any]:
        layers, ms, vs, t = state
        loss, grads = jax.value_and_grad(compute_loss)(layers, x[rows], y[rows], is_classification)
        ms = jax.tree.map(lambda m, g: BETA1 * m + (1 - BETA1) * g, ms, grads)
        vs = jax.tree.map(lambda v, g: BETA2 * v + (1 - BETA2) * g * g, vs, grads)
        lr = LR * jnp.sqrt(1 - BETA2**t) / (1 - BETA1**t)
        layers = jax.tree.map(lambda w, m, v: w - lr * m / (jnp.sqrt(v) + EPSILON), layers, ms, vs)
        return (layers, ms, vs, t + 1), loss

    state, losses = jax.lax.scan(step, state, batches)
    return state, losses.mean()


def make_fit(model: Any, x: Any, y: Any) -> Step:
    """Return a function that trains as `model` does, and returns the final loss.

    The batch size must divide the sample count. The data is encoded and transferred to JAX
    beforehand, which an estimator cannot do.
    """
    is_classification = is_classifier(model)
    if is_classification and y.max() > 1:
        y = np.eye(y.max() + 1)[y]
    x, y = jnp.asarray(x), jnp.asarray(y.reshape(len(y), -1), x.dtype)
    widths = [x.shape[1], *model.hidden_layer_sizes, y.shape[1]]

    def fit() -> float:
        random = np.random.RandomState(model.random_state)  # the same draws as the model
        layers = []
        for fan_in, fan_out in itertools.pairwise(widths):
            bound = np.sqrt(6 / (fan_in + fan_out))
            layers.append([random.uniform(-bound, bound, n) for n in [(fan_in, fan_out), fan_out]])
        state = layers, *(jax.tree.map(np.zeros_like, layers) for _ in "mv"), np.float64(1)
        state, order = jax.device_put(state), np.arange(len(x))
        for _ in range(model.max_iter):
            order = order[random.permutation(len(x))]
            state, loss = run_epoch(
                state, x, y, order.reshape(-1, model.batch_size), is_classification
            )
        return float(loss)

    return fit
