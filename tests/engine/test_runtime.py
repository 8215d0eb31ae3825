"""Instruction set selection, thread counts and side effects of the import."""

import inspect
import json
import os
import re
import shutil
import sys
from importlib import metadata

import pytest
from support import ROOT, run_python, run_script

import fastopt
from fastopt._runtime import read_cgroup_quotas

KERNEL_TESTS = [
    "differential",
    "algorithms/test_schedule_free.py",
    "algorithms/test_updates.py",
    "algorithms/test_accuracy.py",
    "engine/test_layouts.py",
    "api/test_options.py",
    "gradients/test_rows.py",
    "gradients/test_outer.py",
    "algorithms/test_bfloat16.py",
    "algorithms/test_complex.py",
    "adapters/test_sklearn_epoch.py",
]
OTHER_ISAS = [isa for isa in fastopt.info()["available_isas"] if isa != fastopt.info()["isa"]]


@pytest.mark.long
@pytest.mark.parametrize("isa", OTHER_ISAS)
def test_kernel_tests_pass_on_each_other_instruction_set(isa):
    command = ["-m", "pytest", "-x", "--seeds", "0:45", *KERNEL_TESTS]
    result = run_python(*command, cwd=ROOT / "tests", FASTOPT_ISA=isa, PYTEST_ADDOPTS=None)
    assert f"'isa': '{isa}'" in result.stdout


def test_only_best_instruction_set_is_loaded():
    output = run_script("""
        import sys
        info = fastopt.info()
        print([isa for isa in info["available_isas"] if f"fastopt._kernels.{isa}" in sys.modules])
    """, FASTOPT_ISA=None)  # fmt: skip
    assert output == str(fastopt.info()["available_isas"][-1:])


@pytest.mark.parametrize(
    ("variable", "value", "pattern"),
    [
        ("FASTOPT_ISA", "sse9", "'sse9'.*baseline"),
        ("FASTOPT_NUM_THREADS", "0", "integer >= 1, not '0'"),
        ("FASTOPT_NUM_THREADS", "many", "integer >= 1, not 'many'"),
    ],
)
def test_invalid_environment_variable_raises(variable, value, pattern):
    result = run_python("-c", "import fastopt", check=False, **{variable: value})
    assert re.search(f"ValueError: {variable}.*{pattern}", result.stderr)


def get_default_thread_count(fastopt_threads, omp_threads, prelude="", **environment):
    code = f"{prelude}\nimport fastopt; print(fastopt.get_num_threads())"
    environment.update(FASTOPT_NUM_THREADS=fastopt_threads, OMP_NUM_THREADS=omp_threads)
    return int(run_python("-c", code, **environment).stdout)


def test_default_thread_count_follows_environment_and_affinity():
    assert get_default_thread_count("5", "3") == 5
    assert get_default_thread_count(None, "3,1") == 3
    assert (
        get_default_thread_count("", "junk", "import os; os.sched_getaffinity = lambda _: {0}") == 1
    )
    assert get_default_thread_count(None, None, PYTHON_CPU_COUNT="7") == 7


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="reads CPU affinity")
@pytest.mark.parametrize("imports", ["sklearn.ensemble, fastopt", "fastopt, sklearn.ensemble"])
@pytest.mark.parametrize("count", [1, 2])
def test_pool_uses_all_cpus_if_openmp_binds_main_thread(imports, count):
    allowed_cpus = sorted(os.sched_getaffinity(0))[-count:]
    if len(allowed_cpus) < count or get_default_thread_count(None, None) < count:
        pytest.skip("needs two CPUs")
    code = f"""
import os
os.sched_setaffinity(0, {allowed_cpus})  # as taskset does
import numpy as np, {imports}
before, w = set(os.listdir("/proc/self/task")), np.zeros(2_000_000)
fastopt.sgd_step(w, w + 1)
workers = [os.sched_getaffinity(int(id)) for id in set(os.listdir("/proc/self/task")) - before]
main = os.sched_getaffinity(0)
print(len(main), sorted(cpu for cpus in [main, *workers] for cpu in cpus))
"""
    unset = dict.fromkeys(["FASTOPT_NUM_THREADS", "OMP_NUM_THREADS"])
    assert (
        run_python("-c", code, OMP_PROC_BIND="true", **unset).stdout.strip() == f"1 {allowed_cpus}"
    )


def test_available_isas_lists_only_built_kernels(tmp_path):
    shutil.copytree(
        fastopt.__path__[0], tmp_path / "fastopt", ignore=shutil.ignore_patterns("avx*")
    )
    output = run_script("print(fastopt.info()['available_isas'])", cwd=tmp_path, FASTOPT_ISA=None)
    assert output == "['baseline']"


@pytest.mark.parametrize("controllers", ["cpu,cpuacct", "cpuacct,cpu"])
def test_cgroup_quotas_are_read_from_v1_and_v2(controllers, tmp_path):
    files = {
        "memberships": f"0::/a/b\n3:{controllers}:/old\n2:memory:/old\n",
        "cpuset/cpu.cfs_quota_us": "900000\n",
        "a/b/cpu.max": "max 100000\n",
        "a/cpu.max": "250000 100000\n",
        "cpu,cpuacct/old/cpu.cfs_quota_us": "-1\n",
        "cpu,cpuacct/old/cpu.cfs_period_us": "100000\n",
        "cpu,cpuacct/cpu.cfs_quota_us": "50000\n",
        "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(read_cgroup_quotas(tmp_path / "memberships", tmp_path)) == [3, 1]
    assert list(read_cgroup_quotas(tmp_path / "absent", tmp_path)) == []


def test_set_num_threads_validates_and_updates_info():
    fastopt.set_num_threads(7)
    for bad_value, error in (0, ValueError), (1.5, TypeError):
        with pytest.raises(error):
            fastopt.set_num_threads(bad_value)
    assert fastopt.get_num_threads() == fastopt.info()["threads"] == 7
    assert fastopt.info()["version"] == metadata.version("fastopt")


def test_import_loads_no_adapter_and_preserves_float_mode():
    output = run_script("""
        import sys
        print({"mpi4py", "scipy", "sklearn"} & set(sys.modules), sys.float_info.min / 2 > 0)
    """)
    assert output == "set() True"


@pytest.mark.parametrize("initial_value", [None, "FALSE"])
def test_import_does_not_modify_environment(initial_value):
    code = """import os, sys, numpy
before = dict(os.environ)
import fastopt
print("threadpoolctl" in sys.modules, os.environ == before)"""
    assert run_python("-c", code, KMP_DUPLICATE_LIB_OK=initial_value).stdout.split() == [
        "True",
        "True",
    ]


@pytest.mark.parametrize("imports", ["fastopt, threadpoolctl", "threadpoolctl, fastopt"])
def test_threadpoolctl_limits_pool(imports):
    code = f"""import {imports}
with threadpoolctl.threadpool_limits(1):
    print(fastopt.get_num_threads())
print([x["num_threads"] for x in threadpoolctl.threadpool_info() if x["user_api"] == "fastopt"])
"""
    assert run_python("-c", code, FASTOPT_NUM_THREADS="4").stdout.split() == ["1", "[4]"]


def test_threadpoolctl_command_lists_pool():
    pools = json.loads(run_python("-m", "threadpoolctl", "-i", "fastopt").stdout)
    assert [pool["user_api"] for pool in pools].count("fastopt") == 1


def test_import_needs_no_threadpoolctl_or_import_hook():
    code = """import sys, numpy
sys.modules["threadpoolctl"], before = None, list(sys.meta_path)
import fastopt
print(sys.meta_path == before)"""
    assert run_python("-c", code).stdout.strip() == "True"


def test_joblib_workers_do_not_oversubscribe():
    output = run_script("""
        import joblib
        jobs = (joblib.delayed(lambda: fastopt.get_num_threads())() for _ in range(4))
        print(max(joblib.Parallel(2)(jobs)) <= max(joblib.cpu_count() // 2, 1))
    """, FASTOPT_NUM_THREADS=None, OMP_NUM_THREADS=None)  # fmt: skip
    assert output == "True"


def test_main_module_reports_equal_loss_and_speedup(tmp_path):
    output = run_python("-m", "fastopt", cwd=tmp_path).stdout
    numpy_loss, fastopt_loss = map(float, re.findall(r"loss (\S+)", output))
    assert fastopt_loss == pytest.approx(numpy_loss, rel=0.05)
    assert fastopt_loss < 1
    assert re.search(rf"times as fast.*on the {fastopt.info()['isa']} kernels.*threads?\.$", output)


def test_signatures_are_introspectable():
    assert list(inspect.signature(fastopt.AdamW).parameters)[:4] == ["lr", "beta1", "beta2", "eps"]
    assert str(inspect.signature(fastopt.SGD().step)) == "(params, grads, *, grad_scale=1.0)"


def test_threadpoolctl_limits_pool_under_lazy_imports():
    code = """
        import threadpoolctl
        fastopt.set_num_threads(3)
        with threadpoolctl.threadpool_limits(2):
            print(fastopt.get_num_threads())
    """
    assert run_script(code, PYTHON_LAZY_IMPORTS="all") == "2"
