"""Bar chart of each peer's time for an Adam step, as a multiple of fastopt's."""

from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from benchmarks.adam import LIBRARIES, TORCH_KERNEL, Measurement
from benchmarks.report import compute_speedup

# Each label's color, and the prefixes of the peers whose fastest it shows.
SERIES = {
    "naive NumPy": ("#b0b0b0", ["naive"]),
    "fastest library": ("#e69f00", list(LIBRARIES)),
    "hand-written (Numba, or torch's kernel)": ("#0072b2", ["Numba inside", TORCH_KERNEL]),
}


def draw_speedup_chart(measurements: list[Measurement], output_path: Path) -> None:
    figure = Figure(figsize=(9, 5), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, dtype in zip(panels, ("float32", "float64"), strict=True):
        rows = [each for each in measurements if each.dtype == dtype]
        for i, (label, (color, prefixes)) in enumerate(SERIES.items()):
            speedups = np.array(
                [
                    compute_speedup(row.get_best_times(*prefixes), row.times["fastopt inside"])
                    for row in rows
                ]
            )
            positions = np.arange(len(rows)) + 0.28 * (i - 1)
            bars = axes.barh(positions, speedups - 1, 0.26, left=1, color=color, label=label)
            axes.bar_label(bars, [f"{x:.{int(x < 10)}f}×" for x in speedups], padding=2, fontsize=8)
        axes.set(title=dtype, xscale="log", xlim=(0.45, 220))
        axes.set_xticks([1, 3, 10, 30, 100], ["1×", "3×", "10×", "30×", "100×"])
        axes.set_yticks(range(len(rows)), [row.workload for row in rows])
        axes.axvline(1, color="black", linewidth=1)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle("Time per Adam step, as a multiple of fastopt's")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(output_path)
