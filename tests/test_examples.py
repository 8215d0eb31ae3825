"""Runs every example, and every Python block of the README and the docs."""

import re
import runpy

import numpy as np
import pytest
from launch import run_on_ranks
from support import ROOT, SPURIOUS_WARNINGS, run_python

import fastopt

EXAMPLES = ROOT / "examples"


def test_digits_example_reaches_accuracy_with_each_optimizer():
    rows = re.findall(r"(\w+) +(\w+) +accuracy (\S+)%", run_python(EXAMPLES / "digits.py").stdout)
    accuracy = {
        (algorithm, implementation): float(percent) for algorithm, implementation, percent in rows
    }
    assert len(accuracy) == 8
    assert min(accuracy.values()) > 93
    assert accuracy["Adam", "fastopt"] >= 96


@pytest.mark.parametrize("algorithm", ["SGD", "Momentum", "RMSProp", "Adam"])
def test_digits_loss_curve_matches_reference(algorithm):
    digits = runpy.run_path(EXAMPLES / "digits.py")
    lr, train = digits["LEARNING_RATES"][algorithm], digits["train"]
    actual, expected = (
        train(opt, np.float64)[0]
        for opt in (getattr(fastopt, algorithm)(lr), digits["NumPyOptimizer"](algorithm, lr))
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_paths_example_plots_shorter_adaptive_trajectories(tmp_path):
    pytest.importorskip("matplotlib")
    paths = runpy.run_path(EXAMPLES / "paths.py")
    paths["plot_trajectories"](tmp_path / "paths.svg")
    assert "<svg" in (tmp_path / "paths.svg").read_text(encoding="utf-8")
    sgd, momentum, rmsprop, adam = (
        np.linalg.norm(np.diff(paths["compute_trajectory"](opt), axis=0), axis=1).sum()
        for opt in paths["create_optimizers"]().values()
    )
    assert sgd > 2 * momentum > 2 * max(rmsprop, adam)


def test_autograd_example_converges():
    pytest.importorskip("autograd")
    assert float(run_python(EXAMPLES / "autograd_network.py").stdout.split()[-1]) < 0.01


@pytest.mark.long
def test_physics_informed_example_matches_exact_solution():
    pytest.importorskip("torch")
    output = run_python(EXAMPLES / "physics_informed.py", OMP_NUM_THREADS="1").stdout
    adam, soap = map(float, re.findall(r"error (\S+)", output))
    assert soap < min(adam, 0.003)


def test_fit_example_reaches_lower_error_with_soap_than_adam(tmp_path):
    pytest.importorskip("matplotlib")
    output = run_python(EXAMPLES / "fit_a_function.py", tmp_path / "curves.svg").stdout
    adam, soap = map(float, re.findall(r"error (\S+)", output))
    assert soap < adam / 5 < 1e-3
    assert "<svg" in (tmp_path / "curves.svg").read_text(encoding="utf-8")


def test_embeddings_example_reaches_lower_error_without_lazy_rows():
    lines = run_python(EXAMPLES / "embeddings.py").stdout.splitlines()
    lazy, eager = (float(line.split()[-1]) for line in lines)
    assert 1.5 * eager < lazy < 0.25


def test_fine_tuning_example_converges_and_resumes_exactly():
    resume_line, error_line = run_python(EXAMPLES / "fine_tuning.py").stdout.splitlines()
    assert resume_line.endswith("True")
    assert float(error_line.split()[-1]) < 0.05


def test_data_parallel_example_matches_one_process_on_two_ranks(tmp_path):
    for rank_count in 1, 2:
        output = run_on_ranks(
            [{}] * rank_count, EXAMPLES / "data_parallel.py", tmp_path / f"{rank_count}.npz"
        )
        assert f"on {rank_count} ranks" in output
        assert float(output.split()[-1]) < 0.03
    with np.load(tmp_path / "1.npz") as one_rank, np.load(tmp_path / "2.npz") as two_ranks:
        np.testing.assert_allclose(two_ranks["W1"], one_rank["W1"], atol=1e-9)


CODE_BLOCKS_BY_PAGE = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("page", CODE_BLOCKS_BY_PAGE)
def test_docs_code_blocks_run_without_errors(page, tmp_path):
    """A page's code blocks run in order in one process, and contain their own assertions."""
    if page == "mpi.md":
        pytest.importorskip("mpi4py")
    if page == "torch.md":
        pytest.importorskip("torch")
    filters = ["-Werror::RuntimeWarning", *(f"-Wignore:{message}" for message in SPURIOUS_WARNINGS)]
    result = run_python(*filters, "-c", "\n".join(CODE_BLOCKS_BY_PAGE[page]), cwd=tmp_path)
    assert "Traceback" not in result.stderr
