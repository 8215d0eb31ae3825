"""mypy accepts the documented usage, and rejects misspelled attributes and values."""

import pytest
from support import run_python

PROGRAM = """
import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

import fastopt
from fastopt import Outer, Rows

Array = NDArray[np.float64]
w: Array = np.zeros((3, 2))
x: Array = np.ones((4, 3))
dy: Array = np.ones((4, 2))

opt = fastopt.AdamW(np.float32(0.1), clip_norm=1, groups={"": {"lr_scale": 2}})
opt.lr /= 10
opt.lr = lambda steps: 1 / (1 + steps)
opt.groups = {**opt.groups, "*": {"beta1": 0.5}}
opt.state_dtype = "bfloat16"
opt.adapt(w, rows={"": [0, 1, -1]})
opt.lrr = 3  # type: ignore[attr-defined]
opt.eps_mode = "between"  # type: ignore[assignment]

w += Rows([0], dy[:1])
w -= 0.1 * Outer(x, dy)
total: Outer = (Outer(x, dy) + Outer(x, dy) - Outer(dy, x).T) / 4
mixed: NDArray[Any] = total + Rows([0], dy[:1])
opt.step(w, -total, grad_scale=np.float32(2))
fastopt.adam_step(w, total, w.copy(), w.copy(), np.int64(1), lr=np.float32(0.1))
average: list[Array] = fastopt.ScheduleFreeAdamW().averaged([w])


@dataclasses.dataclass
class Sign(fastopt.Optimizer):
    lr: float = 1e-3

    def direction(
        self, w: Array, g: Array, state: dict[str, Array], t: int
    ) -> tuple[Array, dict[str, Array]]:
        return np.sign(g), {}


Sign(lr=0.1, clip_norm=1.0).step(w, w)
"""


def test_documented_usage_passes_strict_mypy(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "program.py").write_text(PROGRAM, "utf-8")
    result = run_python(
        "-m", "mypy", "--strict", "--follow-imports=silent", "program.py", cwd=tmp_path
    )
    assert result.stdout.startswith("Success")
