# Loops over lists of arrays.


def find_mismatches(list templates not None, list items not None, bint allows_subclasses):
    """Return the indices of the items that are not arrays of their template's shape and dtype."""
    cdef list indices = []
    cdef Py_ssize_t i
    for i in range(len(templates)):
        item = items[i]
        is_allowed = allows_subclasses or cnp.PyArray_CheckExact(item)
        if not (is_allowed and has_same_type(templates[i], item)):
            indices.append(i)
    return indices


def copy_matching(list targets not None, list sources not None):
    """Copy each source into its target, where that is a writable array of its shape and dtype."""
    cdef Py_ssize_t i
    for i in range(len(targets)):
        target, source = targets[i], sources[i]
        if has_same_type(target, source) and cnp.PyArray_ISWRITEABLE(<cnp.ndarray>target):
            copy_array(<cnp.ndarray>target, <cnp.ndarray>source)


cdef inline int copy_array(cnp.ndarray target, cnp.ndarray source) except -1:
    if cnp.PyArray_ISCARRAY(target) and cnp.PyArray_IS_C_CONTIGUOUS(source):
        memcpy(target.data, source.data, cnp.PyArray_NBYTES(target))
        return 0
    return cnp.PyArray_CopyInto(target, source)


cdef inline bint has_same_type(first, second) noexcept:
    """Compare shape and dtype inline, as NumPy's functions would dominate the loops."""
    if not (cnp.PyArray_Check(first) and cnp.PyArray_Check(second)):
        return False
    cdef cnp.ndarray a = <cnp.ndarray>first, b = <cnp.ndarray>second
    cdef int axis
    if a.ndim != b.ndim or cnp.PyArray_TYPE(a) != cnp.PyArray_TYPE(b):
        return False
    for axis in range(a.ndim):
        if a.shape[axis] != b.shape[axis]:
            return False
    return cnp.PyArray_ISNOTSWAPPED(a) == cnp.PyArray_ISNOTSWAPPED(b)
