"""Threads, fork, signals, exit and memory pressure."""

import contextlib
import gc
import sys
import sysconfig
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_same_bits, run_script

import fastopt

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc and rlimits")
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="uses fork or signals")


def test_concurrent_optimizers_match_serial_results():
    def train(seed):
        w, g = np.random.default_rng(seed).normal(size=(2, 300, 100 + 100 * seed))
        opt, v = fastopt.Adam(clip_norm=5), np.zeros_like(w)
        for i in range(30):
            opt.step(w, np.asfortranarray(g) if i % 5 == 0 else g)
            fastopt.momentum_step(w, g, v)
        return w

    with ThreadPoolExecutor(8) as executor:
        for seed, actual in enumerate(executor.map(train, range(8))):
            assert_same_bits(actual, train(seed))


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs free threading")
def test_import_keeps_gil_disabled():
    assert run_script("import sys; print(sys._is_gil_enabled())", PYTHON_GIL=None) == "False"


def run_concurrently(*actions, rounds=3000):
    """Repeat each action on its own thread, with a short GIL switch interval."""
    before, barrier = sys.getswitchinterval(), threading.Barrier(len(actions))

    def repeat(action):
        barrier.wait()
        for i in range(rounds):
            action(i)

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(len(actions)) as executor:
            list(executor.map(repeat, actions))
    finally:
        sys.setswitchinterval(before)


@pytest.mark.parametrize("size", [5, 20_000])
def test_shared_optimizer_raises_or_steps_atomically(size):
    params, ones = [np.zeros(size) for _ in range(3)], np.ones(size)
    opt, completed = fastopt.Momentum(1, beta=0, groups={"*": {}}), []

    def step(i):
        with contextlib.suppress(RuntimeError):
            opt.step(params, [ones, ones, ones.astype(int) if i % 2 else ones])
            completed.append(i)

    def modify_optimizer(i):
        opt.lr, opt.groups = (lambda steps: 1) if i % 2 else 1, {"*": {"clip_value": 2 + i}}
        with contextlib.suppress(RuntimeError):
            state = opt.state_dict()
            assert (state["parameter_steps"] == state["steps"]).all()
            opt.adapt(params)

    run_concurrently(step, step, modify_optimizer, rounds=1500)
    assert (np.array(params) == -len(completed)).all()
    assert opt.steps == len(completed)


def test_step_is_atomic_while_another_thread_modifies_containers():
    w, ones = np.zeros(5), np.ones(5)
    params = {"w": w, "list": [np.zeros(5) for _ in range(9)]}
    grads, opt = {"w": ones, "list": [ones] * 9}, fastopt.SGD(1)
    opt.step(params, grads)

    def step(_):
        for call in opt.step, lambda *trees: fastopt.ewma_step(*trees, beta=1):
            with contextlib.suppress(RuntimeError, TypeError, ValueError):
                call(params, grads)

    def modify_containers(i):
        for tree in params, grads:
            tree["list"][i % 9] = np.ones(5)
            tree["list"].extend([ones] * 50)
            del tree["list"][9:]
            tree[i] = None
            tree["list"] = [np.ones(5) for _ in tree.pop("list")]
            del tree[i]

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # an array that is dropped during its step is temporary
        run_concurrently(step, modify_containers)
    assert (w == -opt.steps).all()


def test_second_thread_raises_during_step():
    step_started, done, w = threading.Event(), threading.Event(), np.zeros(1)
    opt = fastopt.SGD(lambda steps: (step_started.set(), done.wait(60), 1.0)[-1])
    with ThreadPoolExecutor(1) as executor:
        first = executor.submit(opt.step, w, [1])
        step_started.wait(60)
        for concurrent_call in lambda: opt.step(w, [1]), opt.state_dict:
            with pytest.raises(RuntimeError, match="middle of a step"):
                concurrent_call()
        done.set()
        first.result()
    assert (w[0], opt.steps) == (-1, 1)


@posix_only
@pytest.mark.parametrize(
    "save", ["opt.state_dict()", "pickle.loads(pickle.dumps(opt)).state_dict()"]
)
def test_checkpoint_in_signal_handler_matches_params(save):
    output = run_script(f"""
        import pickle, signal
        def schedule(steps):
            return sum([0] * 100, 1)
        w, opt, results = np.zeros((3, 2)), fastopt.Momentum(schedule, beta=0), []
        def save(*_):
            state = {save}
            steps = int(state["steps"])
            expected_w = -steps * (steps + 1) / 2
            results.append(w[1, 0] == expected_w and state["velocity.0"][1, 0] == steps)
        signal.signal(signal.SIGALRM, save)
        while len(results) < 50:
            if opt.steps and not signal.getitimer(signal.ITIMER_REAL)[0]:
                signal.setitimer(signal.ITIMER_REAL, 0.0003)
            opt.step(w, fastopt.Rows([1], [[opt.steps + 1] * 2]))
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(all(results))
    """)
    assert output == "True"


def test_large_step_releases_gil():
    output = run_script("""
        import sys, threading
        sys.setswitchinterval(1000)  # the main thread runs only if the GIL is released
        w, opt, results = np.zeros(4_000_000), fastopt.SGD(), []
        g = w.copy()
        opt.step(w, g)
        def train():
            while not results and opt.steps < 1000:
                opt.step(w, g)
        thread = threading.Thread(target=train)
        thread.start()
        results.append(opt.steps)
        thread.join()
        print(results[0] < 1000)
    """)
    assert output == "True"


def test_optimizer_keeps_no_reference_to_params_or_grads():
    opt = fastopt.Adam(clip_norm=1)
    w, g = np.ones(3), np.ones(3)
    references = weakref.ref(w), weakref.ref(g)
    for _ in range(3):
        opt.step({"a": [w]}, {"a": [g]})
    fastopt.ewma_step([w], [g])
    del w, g
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@posix_only
def test_fork_during_step_sees_complete_step():
    output = run_script("""
        import os, threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # for fork with threads
        fastopt.set_num_threads(3)
        w, g, opt, stop = np.zeros(500_000), np.ones(500_000), fastopt.SGD(1), threading.Event()
        def train():
            while not stop.is_set():
                opt.step(w, g)
        thread = threading.Thread(target=train)
        thread.start()
        exit_codes = set()
        for _ in range(30):
            if (child := os.fork()) == 0:
                opt.step(w, g)
                os._exit(int((w != -opt.steps).any()))
            exit_codes.add(os.waitpid(child, 0)[1])
        stop.set()
        thread.join()
        print(exit_codes, (w == -opt.steps).all())
    """)
    assert output == "{0} True"


def test_interpreter_exits_while_daemon_thread_steps():
    output = run_script("""
        import threading, time
        fastopt.set_num_threads(4)
        w, g, opt = np.zeros(500_000), np.ones(500_000), fastopt.Adam()
        def train():
            while True:
                opt.step(w, g)
        threading.Thread(target=train, daemon=True).start()
        while opt.steps < 5:
            time.sleep(0.001)
        print("exiting")
    """)
    assert output == "exiting"


@posix_only
def test_keyboard_interrupt_never_leaves_partial_step():
    output = run_script("""
        import signal, timeit
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        params = [np.zeros(20_000) for _ in range(20)]
        grads = [np.ones(20_000, dtype) for dtype in ("f8", "i4") * 10]  # ints run Python code
        opt, is_atomic = fastopt.Momentum(lambda steps: 1, beta=0), []
        duration = timeit.timeit(lambda: opt.step(params, grads), number=3) / 3
        for i in range(1, 60):  # at many points within the next two steps
            try:
                signal.setitimer(signal.ITIMER_REAL, duration * i / 30)
                while True:
                    opt.step(params, grads)
            except KeyboardInterrupt:
                counts = opt.state_dict()["parameter_steps"]
                params_match = (np.array(params) == -opt.steps).all()
                is_atomic.append(params_match and (counts == opt.steps).all())
        print(sum(is_atomic))
    """)
    assert output == "59"


LIMIT_MEMORY = """
        import os, resource
        def limit_memory(free_bytes):
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + free_bytes if free_bytes else -1, -1))
"""


@linux_only
@pytest.mark.limits_memory
def test_step_runs_serially_if_thread_creation_fails():
    output = run_script(LIMIT_MEMORY + """
        import ctypes
        attributes, libc = ctypes.create_string_buffer(256), ctypes.CDLL(None)
        libc.pthread_attr_init(attributes)
        libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(8 << 20))
        libc.pthread_setattr_default_np(attributes)
        fastopt.set_num_threads(4)
        w, g, opt = np.zeros(500_000), np.ones(500_000), fastopt.SGD(1)
        before = len(os.listdir("/proc/self/task"))
        for free_bytes in (1 << 20, None):  # too little for a thread stack, then unlimited
            limit_memory(free_bytes)
            opt.step(w, g)
            print(w.min(), w.max(), len(os.listdir("/proc/self/task")) - before)
    """)  # fmt: skip
    assert output.splitlines() == ["-1.0 -1.0 0", "-2.0 -2.0 3"]


@linux_only
@pytest.mark.limits_memory
def test_optimizer_is_usable_after_state_allocation_fails():
    output = run_script(LIMIT_MEMORY + """
        params, opt = [np.zeros(3), np.zeros(8_000_000)], fastopt.Adam(1, eps=3)
        grads = [w + 1 for w in params]
        limit_memory(100 << 20)  # enough for only one of the two states
        try:
            opt.step(params, grads)
        except MemoryError:
            print(opt.steps, any(w.any() for w in params))
        limit_memory(None)
        opt.step(params, grads)
        print(opt.steps, all(np.allclose(w, -0.5) for w in params))
    """)  # fmt: skip
    assert output.splitlines() == ["0 False", "1 True"]
