"""Build the extension modules, with one kernel module for each instruction set."""

import os
import platform
import re
import shutil
import sys
import sysconfig
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

PACKAGE = Path("src/fastopt")
ENGINE = PACKAGE / "_engine" / "fastopt_core.pyx"
KERNELS = PACKAGE / "_kernels" / "kernels.pyx"
MSVC = sysconfig.get_platform().startswith("win")
TARGET = sysconfig.get_platform()
if sys.platform == "darwin":  # build one architecture unless ARCHFLAGS is set
    TARGET = os.environ["ARCHFLAGS"] = os.environ.get("ARCHFLAGS") or f"-arch {platform.machine()}"
# Not MinGW, whose GCC misaligns AVX values on the stack (its bug 54412).
X86 = TARGET.strip().endswith(("x86_64", "amd64")) and not re.search("arm|mingw", TARGET)

# Contraction is off so that only explicit multiply-adds are fused. Otherwise the compiler could
# round a loop and its tail differently.
if MSVC:
    FLAGS = ["/std:c++17", "/O2", "/fp:precise", "/utf-8"]
    FLAGS += ["/D_DISABLE_CONSTEXPR_MUTEX_CONSTRUCTOR"]  # it crashes on an older msvcp140.dll
    ISAS = {"avx2": (32, ["/arch:AVX2"]), "avx512": (64, ["/arch:AVX512"])}
    KERNEL_FLAGS = FLAGS
else:
    FLAGS = ["-std=c++17", "-O3", "-g0", "-fno-fast-math", "-ffp-contract=off", "-fno-math-errno"]
    FLAGS += ["-fvisibility=hidden", "-pthread"]
    # The kernels run with exceptions masked. Without this flag, GCC does not hoist loop-invariant
    # arithmetic out of a branch, which costs up to 20% in a loop with run-time options.
    KERNEL_FLAGS = [*FLAGS, "-fno-trapping-math"]
    AVX2 = ["-mavx2", "-mfma", "-mprfchw"]  # Haswell has no prefetchw, but skips it
    ISAS = {"avx2": (32, AVX2), "avx512": (64, [*AVX2, "-mavx512f", "-mavx512dq"])}
ISAS = {"baseline": (16, []), **(ISAS if X86 else {})}


def make_extension(source: Path) -> Extension:
    return Extension(
        ".".join(source.relative_to("src").with_suffix("").parts),
        [source.as_posix()],
        language="c++",
        include_dirs=[numpy.get_include(), str(KERNELS.parent), str(ENGINE.parent)],
        depends=[header.as_posix() for header in PACKAGE.rglob("*.h")],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
        extra_compile_args=FLAGS,
        extra_link_args=[] if MSVC else ["-pthread"],
    )


def make_kernel_extension(generated_source: Path, name: str) -> Extension:
    """Return the kernel module for the instruction set `name`, from a copy of the generated C++."""
    vector_bytes, flags = ISAS[name]
    module = make_extension(KERNELS.with_stem(name))
    module.sources = [shutil.copy2(generated_source, generated_source.with_stem(name)).as_posix()]
    module.extra_compile_args = KERNEL_FLAGS + flags
    module.define_macros += [
        ("FASTOPT_VECTOR_BYTES", str(vector_bytes)),
        ("PyInit_kernels", f"PyInit_{name}"),
    ]
    return module


def read_long_description() -> str:
    """Return the README without relative links, which do not resolve on a package index."""
    readme = Path("README.md").read_text(encoding="utf-8")
    relative_link = r"\[([^]]*)\]\((?!\w+:|#)([^)#]+)[^)]*\)"  # captures the text and the path
    readme = re.sub(f"!{relative_link}\n*", "", readme)
    readme = re.sub(relative_link, r"\1 (`\2`)", readme)
    return f"{readme}\nThe files that this page names are in the source distribution.\n"


def cythonize_extensions() -> list[Extension]:
    """Return all extensions, slowest to compile first, to balance a parallel build."""
    engine, kernels, *others = cythonize(
        [
            make_extension(path)
            for path in dict.fromkeys([ENGINE, KERNELS, *PACKAGE.rglob("*.pyx")])
        ],
        build_dir="build",
        include_path=["src"],
        nthreads=min(os.cpu_count() or 1, 4),
        compiler_directives={
            "language_level": 3,
            "cdivision": True,
            "auto_pickle": False,
            "freethreading_compatible": True,
        },
    )
    return [
        engine,
        *(make_kernel_extension(Path(kernels.sources[0]), name) for name in ISAS),
        *others,
    ]


if __name__ == "__main__":  # as Cython's other processes may import this file
    setup(
        long_description=read_long_description(),
        long_description_content_type="text/markdown",
        ext_modules=cythonize_extensions(),
        options={"build_ext": {"parallel": os.cpu_count()}},
    )
