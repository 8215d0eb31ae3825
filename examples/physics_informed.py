"""A physics-informed network in PyTorch, trained twice. Only the optimizer differs.

It learns the motion of a damped oscillator from its equation: u'' + 2·d·u' + w²·u = 0.
"""

import math
import time

import torch
from torch import nn

import fastopt.torch

DAMPING, FREQUENCY, STEP_COUNT = 1.0, 12.0, 1000


def compute_position(network, t):
    """Return u(t). The initial conditions u(0) = 1 and u'(0) = 0 hold for any weights."""
    return 1 + t.mul(FREQUENCY).tanh().square() * network(4 * t - 2)


def compute_residual(network, t):
    u = compute_position(network, t)
    (velocity,) = torch.autograd.grad(u.sum(), t, create_graph=True)
    (acceleration,) = torch.autograd.grad(velocity.sum(), t, create_graph=True)
    return (acceleration + 2 * DAMPING * velocity) / FREQUENCY**2 + u


def compute_exact_solution(t):
    w = math.sqrt(FREQUENCY**2 - DAMPING**2)
    return torch.exp(-DAMPING * t) * (torch.cos(w * t) + DAMPING / w * torch.sin(w * t))


def train(make_optimizer):
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
    )
    opt = make_optimizer(network.parameters())
    t = torch.linspace(0, 1, 100)[:, None].requires_grad_()
    start = time.perf_counter()
    for _ in range(STEP_COUNT):
        opt.zero_grad()
        compute_residual(network, t).square().mean().backward()
        opt.step()
    seconds = time.perf_counter() - start

    t = torch.rand(1000, 1)
    error = (
        compute_position(network, t) - compute_exact_solution(t)
    ).norm() / compute_exact_solution(t).norm()
    print(f"{type(opt).__name__}: {seconds:.1f} s, relative error {error:.1e}")


train(lambda params: torch.optim.Adam(params, lr=0.03))  # the best of 0.001, 0.003, 0.01 and 0.03
train(lambda params: fastopt.torch.SOAP(params, lr="auto", total_steps=STEP_COUNT))
