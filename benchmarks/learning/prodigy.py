"""Prodigy (Mishchenko and Defazio, 2024) from `prodigyopt`, behind fastopt's interface."""

import numpy as np

from benchmarks.workloads import Arrays

# On runs this short, Prodigy converges more slowly with its defaults.
SETTINGS = {"d0": 1e-3, "use_bias_correction": True}


class Prodigy:
    def __init__(self, _lr: str, total_steps: int) -> None:
        self.steps, self.total_steps = 0, total_steps

    def step(self, params: Arrays, grads: Arrays) -> None:
        import prodigyopt
        import torch

        if self.steps == 0:
            torch.set_num_threads(1)
            self.peer = prodigyopt.Prodigy(list(map(torch.from_numpy, params)), **SETTINGS)
        (group,) = self.peer.param_groups
        group["lr"] = 1 - self.steps / self.total_steps
        for tensor, w, g in zip(group["params"], params, grads, strict=True):
            tensor.grad = torch.from_numpy((np.zeros_like(w) + g).astype(w.dtype))
        self.peer.step()
        self.steps += 1
