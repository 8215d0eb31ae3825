"""Policy gradients, whose data depend on the parameters."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.learning.losses import compute_squared_error
from benchmarks.learning.networks import Array, initialize_layers, run_tanh_network
from benchmarks.learning.programs.program import Program, softmax
from benchmarks.workloads import Arrays

# REINFORCE with a table of logits, on a random deterministic decision process.
STATE_COUNT, ACTION_COUNT, EPISODE_LENGTH, EPISODE_COUNT = 30, 4, 6, 16
_rng = np.random.default_rng(0)
NEXT_STATES = _rng.integers(STATE_COUNT, size=(STATE_COUNT, ACTION_COUNT))
REWARDS = _rng.random((STATE_COUNT, ACTION_COUNT)) ** 3


def iterate_episodes(params: Arrays, rng: np.random.Generator) -> Iterator[Any]:
    while True:
        thresholds = softmax(params[0]).cumsum(axis=1)[:, :-1]
        states = np.empty((EPISODE_LENGTH + 1, EPISODE_COUNT), int)
        actions = np.empty((EPISODE_LENGTH, EPISODE_COUNT), int)
        states[0] = rng.integers(STATE_COUNT, size=EPISODE_COUNT)
        for t, draws in enumerate(rng.random((EPISODE_LENGTH, EPISODE_COUNT, 1))):
            actions[t] = (draws > thresholds[states[t]]).sum(axis=1)
            states[t + 1] = NEXT_STATES[states[t], actions[t]]
        returns = REWARDS[states[:-1], actions][::-1].cumsum(axis=0)[::-1]
        yield states[:-1], actions, returns - returns.mean(axis=1, keepdims=True)


def compute_reinforce_loss(params: Arrays, batch: Any) -> tuple[float, Arrays]:
    states, actions, advantages = batch
    policy, weights = softmax(params[0]), np.zeros_like(params[0])
    np.add.at(weights, (states, actions), advantages / EPISODE_COUNT)
    loss = -np.vdot(weights, np.log(policy + 1e-300))
    return loss, [policy * weights.sum(axis=1, keepdims=True) - weights]


def compute_regret(params: Arrays) -> float:
    policy, (values, best_values) = softmax(params[0]), np.zeros((2, STATE_COUNT))
    for _ in range(EPISODE_LENGTH):
        values = (policy * (REWARDS + values[NEXT_STATES])).sum(axis=1)
        best_values = (REWARDS + best_values[NEXT_STATES]).max(axis=1)
    return (best_values - values).mean()


REINFORCE = Program(
    steps=300,
    initialize_params=lambda rng: [np.zeros((STATE_COUNT, ACTION_COUNT))],
    objective=compute_reinforce_loss,
    iterate_batches=iterate_episodes,
    evaluate=compute_regret,
)

# PPO with a Gaussian policy and a value network, which balances an inverted pendulum.
HORIZON, ENVIRONMENT_COUNT, EPOCH_COUNT, MINIBATCH_COUNT = 24, 16, 4, 4
TIME_STEP, DISCOUNT, CLIP_RANGE = 0.1, 0.9, 0.2


def initialize_ppo(rng: np.random.Generator) -> Arrays:
    actor, critic = (
        initialize_layers(rng, (2, 32, 1), gain=2),
        initialize_layers(rng, (2, 32, 1), gain=2),
    )
    actor[2] *= 0.01
    return [*actor, *critic, np.zeros(1, np.float32)]  # the last is the log of the policy's std


def simulate_pendulum(actor: Arrays, states: Array, noise: Array) -> tuple[Array, Array, Array]:
    """Return the states, the actions and the costs, by time step."""
    trajectory = []
    for exploration in noise:
        action = run_tanh_network(actor, states)[0][:, 0] + exploration
        angle, speed = states.T
        torque = action.clip(-2, 2)
        trajectory.append((states, action, 1 - np.cos(angle) + 0.02 * torque**2))
        speed = 0.98 * speed + TIME_STEP * (2 * np.sin(angle) + 2 * torque)
        states = np.stack([angle + TIME_STEP * speed, speed], axis=1)
    return tuple(np.array(column) for column in zip(*trajectory, strict=True))


def iterate_ppo_batches(params: Arrays, rng: np.random.Generator) -> Iterator[Any]:
    discounts = np.triu(DISCOUNT ** (np.arange(HORIZON) - np.arange(HORIZON)[:, None]))
    while True:
        starts = rng.uniform(-1, 1, (ENVIRONMENT_COUNT, 2)).astype(np.float32)
        noise = rng.standard_normal((HORIZON, ENVIRONMENT_COUNT), np.float32)
        states, actions, costs = simulate_pendulum(params[:4], starts, np.exp(params[8]) * noise)
        states, returns = states.reshape(-1, 2), -(discounts @ costs).astype(np.float32).ravel()
        advantages = returns - run_tanh_network(params[4:8], states)[0][:, 0]
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        log_densities = -(noise.ravel() ** 2) / 2 - params[8]
        rollout = states, actions.ravel(), log_densities, advantages, returns
        for _ in range(EPOCH_COUNT):
            for indices in rng.permutation(len(states)).reshape(MINIBATCH_COUNT, -1):
                yield [column[indices] for column in rollout]


def compute_ppo_loss(params: Arrays, batch: Any) -> tuple[float, Arrays]:
    states, actions, old_log_densities, advantages, returns = batch
    means, actor_backward = run_tanh_network(params[:4], states)
    values, critic_backward = run_tanh_network(params[4:8], states)
    std = np.exp(params[8])
    z = (actions - means[:, 0]) / std
    ratios = np.exp(-(z**2) / 2 - params[8] - old_log_densities)
    gains, clipped_gains = (
        advantages * ratios,
        advantages * ratios.clip(1 - CLIP_RANGE, 1 + CLIP_RANGE),
    )
    d_log_density = -np.where(gains <= clipped_gains, gains, 0) / len(states)
    value_loss, d_values = compute_squared_error(values, returns[:, None])
    loss = value_loss / 2 - np.minimum(gains, clipped_gains).mean()
    d_log_std = (d_log_density * (z**2 - 1)).sum(keepdims=True)
    actor_grads = actor_backward((d_log_density * z / std)[:, None])
    return loss, [*actor_grads, *critic_backward(d_values / 2), d_log_std]


def compute_control_cost(params: Arrays) -> float:
    starts = np.random.default_rng(0).uniform(-1, 1, (200, 2)).astype(np.float32)
    return simulate_pendulum(params[:4], starts, np.zeros((HORIZON, 1), np.float32))[2].mean()


PPO = Program(300, initialize_ppo, compute_ppo_loss, iterate_ppo_batches, compute_control_cost)
