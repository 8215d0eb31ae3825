"""The compiled engine. It is one module, so that the stages of a step can be inlined.

threadpoolctl finds it by its file name.
"""

import collections
import contextvars
import functools
import importlib.util
import operator
import os
import sys
import warnings
import weakref
from collections.abc import Mapping

import numpy as np

cimport cython
cimport numpy as cnp
from cpython.contextvars cimport PyContext_Copy, PyContext_Enter, PyContext_Exit
from cpython.dict cimport PyDict_GetItemWithError, PyDict_Next, PyDict_Size
from cpython.float cimport PyFloat_AS_DOUBLE, PyFloat_AsDouble
from cpython.frozendict cimport PyAnyDict_CheckExact
from cpython.list cimport PyList_GET_ITEM
from cpython.object cimport Py_SIZE, Py_TYPE, PyObject_GenericSetAttr, PyTypeObject
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_New
from cpython.pyport cimport PY_SSIZE_T_MAX
from cpython.pythread cimport PyThread_get_thread_ident
from cpython.ref cimport Py_CLEAR, Py_REFCNT, Py_XDECREF, Py_XINCREF, PyObject
from cpython.sequence cimport PySequence_Fast_GET_ITEM, PySequence_Fast_GET_SIZE
from cpython.tuple cimport PyTuple_Check, PyTuple_GET_ITEM
from cpython.weakref cimport PyWeakref_NewRef
from libc.float cimport DBL_MAX, DBL_MIN, FLT_MAX, FLT_MIN
from libc.math cimport (
    INFINITY, NAN, exp, exp2, fabs, floor, hypot, isfinite, isnan, log, log2, pow, sqrt,
)
from libc.stdint cimport uint64_t
from libc.stdlib cimport llabs
from libc.string cimport memcpy, memset, strcpy
from libcpp.algorithm cimport nth_element, sort, swap
from libcpp.atomic cimport atomic
from libcpp.vector cimport vector

from fastopt._engine import containers, conversion, errors, factors
from fastopt._engine.matrix_shape import MatrixShapeResolver
from fastopt._engine.overlap import find_first_overlap

from fastopt._kernels.interface cimport *

cnp.import_array()

cdef extern from "Python.h":
    PyObject* Py_None
    void* PyEval_GetFrame()

# Each file depends only on the files above it.
include "types.pxi"
include "param_group.pxi"
include "executor.pxi"
include "flatten.pxi"
include "validation.pxi"
include "lr_search.pxi"
include "tiling.pxi"
include "matrix_stack.pxi"
include "matrix_schedule.pxi"
include "plan.pxi"
include "stages.pxi"
include "allocator.pxi"
include "custom.pxi"
include "lr_sampling.pxi"
include "engine.pxi"
include "optimizer_base.pxi"
include "functional.pxi"
include "gradient_sources.pxi"
include "structured_gradient.pxi"
include "rows.pxi"
include "outer.pxi"
