"""Detects edits of a parameter group. It is compiled because every step runs it for every group."""

import torch

cimport cython
from cpython.dict cimport PyDict_Next
from cpython.list cimport PyList_GET_ITEM
from cpython.object cimport PyObject

cdef object Tensor = torch.Tensor


cpdef to_plain_value(value):
    """Convert one-element tensors to numbers and copy lists, which a scheduler may edit in place.

    An immutable value is returned itself.
    """
    if type(value) is float:
        return value
    if type(value) is list:
        return [to_plain_value(item) for item in <list>value]
    if type(value) is tuple:
        for item in <tuple>value:
            if to_plain_value(item) is not item:
                return tuple(to_plain_value(list(value)))
        return value
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value


cpdef bint is_different(first, second) except -1:
    """A custom hyperparameter may be an array, whose comparison has no single truth value."""
    try:
        return first is not second and first != second
    except (RuntimeError, ValueError):
        return True


@cython.final
cdef class GroupSnapshot:
    """The keys and values of a parameter group when it was last read.

    `watched_keys` maps each key whose value matters to the `Hyperparameter` objects that can take
    a new value in place: one, one for each item of a sequence such as `betas`, or none.
    """

    cdef object group
    cdef list keys, values
    cdef dict watched_keys

    def __init__(self, group, dict watched_keys not None):
        self.group, self.watched_keys, self.keys = group, watched_keys, list(group)
        self.values = [to_plain_value(value) if key in watched_keys else value
                       for key, value in group.items()]

    def try_apply_edits(self):
        """Assign edited values in place. Return False if the group must be translated again."""
        cdef Py_ssize_t position = 0, index
        cdef PyObject* key
        cdef PyObject* value
        if len(self.group) != len(self.keys):
            return False
        for index in range(len(self.keys)):  # compares addresses, so it loads no unchanged object
            if not PyDict_Next(self.group, &position, &key, &value):
                return False
            if key != PyList_GET_ITEM(self.keys, index):
                return False
            if value != PyList_GET_ITEM(self.values, index):
                if not self.try_apply_value(index, <object>value):
                    return False
        return True

    cdef bint try_apply_value(self, Py_ssize_t index, value) except -1:
        hyperparameters = self.watched_keys.get(self.keys[index])
        if hyperparameters is not None:
            value = to_plain_value(value)
            if is_different(value, self.values[index]):
                self.values[index] = NotImplemented  # a failed assignment may be partial
                if not try_assign(hyperparameters, value):
                    return False
        self.values[index] = value
        return True


cdef bint try_assign(tuple hyperparameters, value) except -1:
    if len(hyperparameters) == 1:
        return hyperparameters[0].assign(value)
    if not (hyperparameters and isinstance(value, (tuple, list))):
        return False
    if len(value) != len(hyperparameters):
        return False
    for index in range(len(hyperparameters)):
        if not hyperparameters[index].assign(value[index]):
            return False
    return True
