"""Plots the trajectories of four optimizers on an ill-conditioned quadratic.

Usage: python paths.py [output.svg]
Without an argument, the plot is saved in a temporary directory.
"""

import os
import sys
import tempfile

import numpy as np
from matplotlib.figure import Figure

import fastopt

CURVATURE = np.array([1.0, 30.0])  # the loss is sum(CURVATURE * w**2) / 2
STEP_COUNT = 40


def create_optimizers():
    return {
        "SGD oscillates": fastopt.SGD(lr=0.063),
        "Momentum damps the oscillation": fastopt.Momentum(lr=0.063, beta=0.6),
        "RMSProp rescales each coordinate": fastopt.RMSProp(lr=0.25, beta=0.9),
        "Adam does both": fastopt.Adam(lr=0.3, beta1=0.6),
    }


def compute_trajectory(opt):
    w = np.array([-7.0, 2.0])
    points = [w.copy()]
    for _ in range(STEP_COUNT):
        opt.step(w, CURVATURE * w)
        points.append(w.copy())
    return np.array(points)


def plot_trajectories(output_path):
    figure = Figure(figsize=(9, 5), layout="constrained")
    angle = np.linspace(0, 2 * np.pi, 61)
    circle = np.column_stack([np.cos(angle), np.sin(angle)])
    for axes, (title, opt) in zip(
        figure.subplots(2, 2).flat, create_optimizers().items(), strict=True
    ):
        for radius in (1, 3, 5, 7, 9, 11, 13):
            axes.plot(*(radius * circle / np.sqrt(CURVATURE)).T, color="0.85", linewidth=1)
        axes.plot(*compute_trajectory(opt).T, ".-", linewidth=1)
        axes.plot(0, 0, "k+")
        axes.set(title=title, xlim=(-8, 2), ylim=(-2.4, 2.4), xticks=[], yticks=[])
    figure.savefig(output_path)
    print(f"Saved the plot to {output_path}", file=sys.stderr)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        plot_trajectories(sys.argv[1])
    else:
        plot_trajectories(os.path.join(tempfile.mkdtemp(), "paths.svg"))
