"""Memory use, measured as resident set size so that C++ allocations are included."""

import sys
import textwrap

import pytest
from support import run_script

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"),
    pytest.mark.limits_memory,
]

MEASUREMENT_CODE = """
import ctypes, gc, re
def read_megabytes(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
def read_trimmed_rss():
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    return read_megabytes("VmRSS")
def measure(action):
    before = read_trimmed_rss()
    open("/proc/self/clear_refs", "w").write("5")  # resets the peak
    action()
    print(read_megabytes("VmHWM") - before, read_trimmed_rss() - before)
"""


def measure_memory(code):
    """Return the peak and retained megabytes of the action that `code` passes to `measure`."""
    output = run_script(MEASUREMENT_CODE + textwrap.dedent(code), FASTOPT_NUM_THREADS="2")
    return tuple(map(float, output.split()))


def test_measurement_detects_temporary_array():
    peak, retained = measure_memory("measure(lambda: np.ones(5_000_000).sum())")
    assert retained < 5 < 35 < peak


def test_step_does_not_copy_float_arrays():
    peak, _ = measure_memory("""
        w = np.ones((3000, 3000), "f4")  # 34 MB
        grads = [np.ones(w.shape, dtype, order) for dtype in "efd" for order in "CF"]
        optimizers = fastopt.Adam(), fastopt.Adam(clip_norm=1, on_nonfinite="skip")
        for opt in optimizers:
            opt.step(w, grads[2])
        measure(lambda: [opt.step(w, g) for opt in optimizers for g in grads])
    """)
    assert peak < 4


@pytest.mark.parametrize("order", "CF")
def test_fused_outer_does_not_store_product(order):
    peak, _ = measure_memory(f"""
        w, x = np.ones((3000, 3000), "f4", "{order}"), np.ones((32, 3000), "f4")
        opt = fastopt.Adam()
        opt.step(w, w / 2)
        measure(lambda: opt.step(w, fastopt.Outer(x, x)))
    """)
    assert peak < 4


def test_very_sparse_outer_does_not_store_product():
    peak, _ = measure_memory("""
        import scipy.sparse
        w, x, opt = np.ones((50_000, 100)), scipy.sparse.eye(200, 50_000), fastopt.SGD()
        measure(lambda: opt.step(w, fastopt.Outer(x, np.ones((200, 100)))))
    """)
    assert peak < 4


def test_bfloat16_state_uses_2_bytes_per_element():
    peak, _ = measure_memory("""
        w, g, opt = np.ones(2**22), np.ones(2**22), fastopt.Adam(state_dtype="bfloat16")
        measure(lambda: opt.step(w, g))
    """)
    assert 15 < peak < 22


def test_rows_do_not_write_other_pages_of_table():
    peak, _ = measure_memory("""
        table = np.zeros((2**26, 4), np.float32)  # 1 GB, of which only written pages count
        rows = fastopt.Rows([2**26 - 1], np.ones((1, 4)))
        measure(lambda: fastopt.SGD(1, clip_norm=10).step(table, rows))
        assert table[-2:].tolist() == [[0] * 4, [-1] * 4]
    """)
    assert peak < 10


def test_rows_memory_scales_with_unique_indices():
    peak, _ = measure_memory("""
        table = np.zeros((1000, 2), "f4")
        rows = fastopt.Rows(np.arange(10**7, dtype="i4") % 1000, np.ones((10**7, 2)))
        measure(lambda: (fastopt.SGD(1).step(table, rows), fastopt.global_norm(rows)))
        assert (table == -10**4).all()
    """)
    assert peak < 10


def test_functions_release_workspace_after_many_arrays():
    peak, retained = measure_memory("""
        arrays = [np.ones(1) for _ in range(500_000)]
        measure(lambda: fastopt.global_norm(arrays) / 1)
    """)
    assert peak < 30
    assert retained < 20  # the allocator of free-threaded Python retains some
    _, retained = measure_memory("""
        arrays, values = ([np.ones(1) for _ in range(100_000)] for _ in range(2))
        measure(lambda: fastopt.ewma_step(arrays, values))
    """)
    assert retained < 20  # the allocator of free-threaded Python retains some


def test_memory_is_constant_over_million_steps():
    _, retained = measure_memory("""
        params, opt = {"W": np.zeros((3, 2)), "b": [np.zeros(2)]}, fastopt.AdamW(clip_norm=1)
        g = np.ones((3, 2))
        def train(steps):
            for i in range(steps):
                grads = {"W": g, "b": [g[0]]}
                if i % 16 == 0:
                    params["W"] = params["W"].copy()
                    grads = {"W": fastopt.Rows([1, 1, 2], g), "b": [[1, 2]]}
                    fastopt.ewma_step(params, params)
                    try:
                        opt.step(params, {"W": g, "b": [g]})
                    except ValueError:
                        pass
                opt.step(params, grads)
        train(10_000)
        measure(lambda: train(1_000_000))
    """)
    assert retained < 0.5
