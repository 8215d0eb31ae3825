"""Reads tensor metadata through DLPack's C interface, which is faster than the Python API."""

import numpy as np
import torch

cimport cython
cimport numpy as cnp
from cpython.dict cimport PyDict_Check, PyDict_Next
from cpython.exc cimport PyErr_Clear
from cpython.object cimport PyObject, PyObject_TypeCheck, PyTypeObject
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libcpp.vector cimport vector

cnp.import_array()


# These two structs and the first three constants follow the DLPack 1 ABI.
cdef struct DLTensor:
    char* data
    int32_t device_type, device_id, ndim
    uint8_t type_code, bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides  # in elements
    uint64_t byte_offset

cdef struct DLPackExchangeAPI:
    uint32_t major_version, minor_version
    void* unused_fields[4]
    int (*read_dltensor)(void* tensor, DLTensor* out) noexcept  # nonzero sets an error

cdef enum:
    DLPACK_MAJOR_VERSION = 1
    DEVICE_CPU = 1
    TYPE_FLOAT = 2
    MAX_AXES = 64

# NumPy's dtype kind for each DLPack type code. bfloat16 is viewed as its bits.
cdef dict NUMPY_KINDS = {0: "i", 1: "u", 2: "f", 4: "u", 5: "c", 6: "b"}

cdef object Tensor = torch.Tensor
cdef object strided = torch.strided

if not hasattr(Tensor, "__dlpack_c_exchange_api__"):
    raise ImportError(f"fastopt.torch needs torch 2.15 or later, not {torch.__version__}")
cdef DLPackExchangeAPI* exchange_api = <DLPackExchangeAPI*>PyCapsule_GetPointer(
    Tensor.__dlpack_c_exchange_api__, "dlpack_exchange_api")
if exchange_api.major_version != DLPACK_MAJOR_VERSION:
    raise ImportError(f"torch {torch.__version__} has a newer DLPack, and needs a newer fastopt")


cdef inline bint read_dltensor(tensor, DLTensor* out) noexcept:
    """Return False for anything but a tensor with dense storage."""
    if not PyObject_TypeCheck(tensor, <PyTypeObject*>Tensor):
        return False
    if exchange_api.read_dltensor(<void*>tensor, out) != 0:
        PyErr_Clear()
        return False
    return True


cdef inline uint64_t mix_hash(uint64_t digest, uint64_t number) noexcept:
    digest = (digest ^ number) * 0x9E3779B97F4A7C15ULL
    return digest ^ (digest >> 32)


cdef inline uint64_t hash_layout(value) noexcept:
    cdef DLTensor tensor
    cdef uint64_t digest = mix_hash(1, <size_t><void*>value)
    cdef int axis
    if read_dltensor(value, &tensor):
        digest = mix_hash(digest, <size_t>tensor.data + tensor.byte_offset)
        digest = mix_hash(digest, tensor.type_code * 256 + tensor.bits)
        for axis in range(tensor.ndim):
            digest = mix_hash(mix_hash(digest, tensor.shape[axis]), tensor.strides[axis])
    return digest


cpdef uint64_t compute_entry_fingerprint(entry, frozenset state_keys) except? 0:
    """Hash the identity and memory layout of the values of one parameter's state dict."""
    cdef uint64_t digest = 0
    cdef Py_ssize_t position = 0
    cdef PyObject* key
    cdef PyObject* value
    while PyDict_Next(entry, &position, &key, &value):
        if <object>key in state_keys:
            digest += mix_hash(hash_layout(<object>value), <size_t>key)
    return digest


def compute_fingerprint(groups, state, frozenset state_keys):
    """Views of the parameters and of the named states are valid while this hash stays the same.

    `state` is iterated, because hashing a tensor would run Python code.
    """
    cdef uint64_t digest = 1, entry_digest
    cdef Py_ssize_t position = 0
    cdef PyObject* param
    cdef PyObject* entry
    if not PyDict_Check(state):
        raise TypeError(f"optimizer.state must be a dict, not {type(state).__name__}")
    for group in groups:
        for tensor in group["params"]:
            digest = mix_hash(digest, hash_layout(tensor))
        digest = mix_hash(digest, 1)
    while PyDict_Next(state, &position, &param, &entry):
        entry_digest = compute_entry_fingerprint(<object>entry, state_keys)
        if entry_digest:  # a lookup in a defaultdict adds an empty entry, which changes nothing
            digest = mix_hash(mix_hash(digest, <size_t>param), entry_digest)
    return digest


cdef make_array(const DLTensor* tensor, int type_number, owner):
    cdef cnp.npy_intp shape[MAX_AXES]
    cdef cnp.npy_intp strides[MAX_AXES]
    cdef int axis
    for axis in range(tensor.ndim):
        shape[axis], strides[axis] = tensor.shape[axis], tensor.strides[axis] * (tensor.bits // 8)
    array = cnp.PyArray_New(
        cnp.ndarray, tensor.ndim, shape, type_number, strides, tensor.data + tensor.byte_offset, 0,
        cnp.NPY_ARRAY_WRITEABLE, None)
    cnp.set_array_base(array, owner)
    return array


cdef inline bint is_viewable(const DLTensor* tensor) noexcept:
    return tensor.data != NULL and tensor.device_type == DEVICE_CPU and tensor.ndim <= MAX_AXES


def view_as_array(tensor):
    """Return an array that holds the tensor's storage, or None if it has no memory on the CPU.

    Unlike `Tensor.numpy`, this leaves the storage resizable.
    """
    cdef DLTensor dltensor
    storage = tensor.untyped_storage()
    if not read_dltensor(tensor, &dltensor) or dltensor.type_code not in NUMPY_KINDS:
        return None
    dtype = np.dtype(f"{NUMPY_KINDS[dltensor.type_code]}{dltensor.bits // 8}")
    if tensor.numel() == 0:
        return np.empty(tensor.shape, dtype)
    if not is_viewable(&dltensor) or storage.nbytes() == 0:
        return None
    return make_array(&dltensor, dtype.num, storage)


def collect_gradients(list groups, list updated_params, convert, bint holds_storage):
    """Return a list of arrays for each list of parameters.

    Parameters that have a gradient are appended to `updated_params`. `convert` handles gradients
    that are not dense float32 or float64. With `holds_storage` it handles all, because the fast
    view would dangle if user code replaced `grad.data` during the step.
    """
    cdef list gradients = [], group_gradients
    for tensors in groups:
        group_gradients = []
        for tensor in <list?>tensors:
            gradient = tensor.grad
            if gradient is not None:
                updated_params.append(tensor)
                array = None if holds_storage else view_real_gradient(gradient)
                gradient = convert(gradient) if array is None else array
            group_gradients.append(gradient)
        gradients.append(group_gradients)
    return gradients


cdef view_real_gradient(tensor):
    cdef DLTensor dltensor
    if type(tensor) is not Tensor or tensor.layout is not strided or tensor.is_neg():
        return None
    if not (read_dltensor(tensor, &dltensor) and is_viewable(&dltensor)):
        return None
    if dltensor.type_code != TYPE_FLOAT or dltensor.bits not in (32, 64):
        return None
    return make_array(
        &dltensor, cnp.NPY_FLOAT if dltensor.bits == 32 else cnp.NPY_DOUBLE, tensor)


cdef struct Counter:
    void* address  # or NULL
    bint is_double
    double last_value


cdef inline double read_counter(const Counter* counter) noexcept:
    return (<double*>counter.address)[0] if counter.is_double else (<float*>counter.address)[0]


@cython.final
cdef class StepCounters:
    """Each parameter's "step" tensor, given as a view of one float32 or float64, or as None."""

    cdef list arrays
    cdef vector[Counter] counters

    def __init__(self, list arrays not None):
        cdef Counter counter
        self.arrays = arrays
        for array in arrays:
            counter = Counter(NULL, False, 0)
            if array is not None:
                counter.address = cnp.PyArray_DATA(<cnp.ndarray?>array)
                counter.is_double = array.itemsize == 8
                counter.last_value = read_counter(&counter)
            self.counters.push_back(counter)

    def has_edits(self):
        cdef Counter counter
        for counter in self.counters:
            if counter.address != NULL and read_counter(&counter) != counter.last_value:
                return True
        return False

    def write(self, list states not None):
        cdef Counter* counter
        cdef size_t i
        for i in range(self.counters.size()):
            counter = &self.counters[i]
            if counter.address == NULL:
                continue
            if counter.is_double:
                (<double*>counter.address)[0] = states[i].steps
            else:
                (<float*>counter.address)[0] = states[i].steps
            counter.last_value = read_counter(counter)
