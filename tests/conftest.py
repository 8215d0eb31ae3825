import gc
import os
import warnings

# Must be set before NumPy is imported. On a loaded machine, BLAS's spin-waiting threads make small
# matrix products ten times slower.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from support import ROOT, SPURIOUS_WARNINGS

import fastopt

pytest.register_assert_rewrite("differential")

# Subprocesses started by the tests import shared modules such as `support`.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")])
)


def parse_seed_range(text):
    first, _, stop = text.partition(":")
    return range(int(first), int(stop or int(first) + 1))


def pytest_addoption(parser):
    parser.addoption(
        "--long", action="store_true", help="run tests marked long, and more random examples"
    )
    parser.addoption("--huge", action="store_true", help="also test 2**31 elements (needs 9 GB)")
    parser.addoption(
        "--seeds", type=parse_seed_range, help="seeds of the differential tests: N or FIRST:STOP"
    )


def pytest_configure(config):
    is_long = config.getoption("long")
    if config.option.seeds is None:
        config.option.seeds = range(270 if is_long else 90)
    settings.register_profile(
        "seeded",
        max_examples=300 if is_long else 60,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("long") and not item.config.getoption("long"):
        pytest.skip("needs --long")


def pytest_report_header():
    return f"fastopt: {fastopt.info()}, NumPy {np.__version__}"


@pytest.fixture(autouse=True, scope="module")
def _freeze_existing_objects():
    """Exclude collected tests and imported libraries from later `gc.collect()` traversals."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _ignore_spurious_warnings():
    """Set in a fixture so that it takes precedence over a test's `filterwarnings` mark."""
    for message in SPURIOUS_WARNINGS:
        warnings.filterwarnings("ignore", message, RuntimeWarning)


@pytest.fixture(autouse=True)
def _use_three_threads():
    """Exercise the thread pool regardless of the CPU count."""
    original_thread_count = fastopt.get_num_threads()
    fastopt.set_num_threads(3)
    yield
    fastopt.set_num_threads(original_thread_count)


@pytest.fixture(params=[np.float32, np.float64])
def dtype(request):
    return request.param


@pytest.fixture
def torch():
    """Default to float64: some torch optimizers store scalar state in the default dtype."""
    torch = pytest.importorskip("torch")
    torch.set_default_dtype(torch.float64)
    yield torch
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
