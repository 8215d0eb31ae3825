"""Trains a small network on several MPI ranks, each of which holds one shard of the data.

Usage: mpiexec -n 2 python -m mpi4py data_parallel.py [weights.npz]
"""

import sys

import numpy as np
from mpi4py import MPI

import fastopt
from fastopt.mpi import DataParallel

FEATURE_COUNT, HIDDEN_SIZE, SAMPLE_COUNT, BATCH_SIZE = 10, 64, 6000, 60
comm = MPI.COMM_WORLD

rng = np.random.default_rng(0)
inputs = rng.normal(size=(SAMPLE_COUNT, FEATURE_COUNT))
targets = np.tanh(inputs @ rng.normal(0, 0.5, (FEATURE_COUNT, 1)))
params = {
    "W1": rng.normal(0, FEATURE_COUNT**-0.5, (FEATURE_COUNT, HIDDEN_SIZE)),
    "b1": np.zeros(HIDDEN_SIZE),
    "W2": rng.normal(0, HIDDEN_SIZE**-0.5, (HIDDEN_SIZE, 1)),
}
inputs, targets = inputs[comm.rank :: comm.size], targets[comm.rank :: comm.size]


def forward(x):
    hidden = np.maximum(x @ params["W1"] + params["b1"], 0)
    return hidden, hidden @ params["W2"]


parallel_opt = DataParallel(fastopt.AdamW(lr=0.01, clip_norm=1.0), params)
local_batch_size = BATCH_SIZE // comm.size
for _ in range(3):
    for start in range(0, len(inputs), local_batch_size):
        x, y = inputs[start : start + local_batch_size], targets[start : start + local_batch_size]
        hidden, output = forward(x)
        d_output = 2 * (output - y) / len(x)
        d_hidden = (d_output @ params["W2"].T) * (hidden > 0)
        grads = {
            "W1": fastopt.Outer(x, d_hidden),
            "b1": d_hidden.sum(axis=0),
            "W2": fastopt.Outer(hidden, d_output),
        }
        parallel_opt.step(params, grads)

loss = comm.allreduce(np.mean((forward(inputs)[1] - targets) ** 2)) / comm.size
if comm.rank == 0:
    print(f"mean squared error on {comm.size} ranks: {loss:.5f}")
    if len(sys.argv) > 1:
        np.savez(sys.argv[1], **params, **parallel_opt.optimizer.state_dict("optimizer/"))
