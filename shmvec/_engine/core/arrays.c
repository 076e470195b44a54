/* arrays.py, and the checks on every array that the core is given. */

#include "core.h"

/* From this many elements on, the writer has a faster way to copy a strided array. */
enum { LARGE = 4096 };

/* Whether it is in one piece, aligned, and of this type in our byte order. */
static int is_plain(PyObject *given, int type, int axes) {
    Array *array = (Array *)given;
    return PyArray_CheckExact(given) && PyArray_NDIM(array) == axes && PyArray_ISCARRAY_RO(array) &&
           (PyArray_TYPE(array) == type || PyArray_EquivTypenums(PyArray_TYPE(array), type));
}

int are_ids(PyObject *given, npy_intp limit, Ids *ids) {
    *ids = (Ids){NULL, limit};
    if (given == Py_None) return 1;
    if (!is_plain(given, NPY_INT64, 1)) return 0;
    *ids = (Ids){PyArray_DATA((Array *)given), length(given)};
    for (npy_intp at = 0; at < ids->count; at++)
        if (ids->items[at] < 0 || ids->items[at] >= limit) return 0;
    return 1;
}

int read_ids(PyObject *given, npy_intp limit, Ids *ids) {
    return are_ids(given, limit, ids) ? 0 : refuse("ids");
}

/* Read the two arguments `command, env_ids`. */
int read_command(PyObject *const *args, Py_ssize_t count, npy_intp limit, int64_t *command,
                 Ids *ids) {
    if (count != 2) return refuse("arguments");
    *command = PyLong_AsLongLong(args[0]);
    if (*command < 0) return PyErr_Occurred() ? -1 : refuse("commands");
    return read_ids(args[1], limit, ids);
}

/* Return the items of a plain array that may be written, and has at least this length. */
void *vector(PyObject *given, int type, npy_intp least, const char *what) {
    if (!is_plain(given, type, 1)) return refuse(what), NULL;
    return check_rows(given, least, TO_WRITE, what) < 0 ? NULL : PyArray_DATA((Array *)given);
}

/* The same for one whose rows have at least `width` items. */
void *matrix(PyObject *given, int type, npy_intp least, npy_intp width, const char *what) {
    if (!is_plain(given, type, 2) || PyArray_DIM((Array *)given, 1) < width)
        return refuse(what), NULL;
    return check_rows(given, least, TO_WRITE, what) < 0 ? NULL : PyArray_DATA((Array *)given);
}

/* Return the size of one row of numbers, which must be all in one piece, or -1. */
npy_intp check_rows(PyObject *given, npy_intp least, int use, const char *what) {
    Array *array = (Array *)given;
    if (!PyArray_CheckExact(given) || !PyArray_NDIM(array) || !PyArray_ISNUMBER(array) ||
        length(given) < least || (use == TO_WRITE && !PyArray_ISWRITEABLE(array)))
        return refuse(what);
    npy_intp size = PyArray_ITEMSIZE(array);
    for (int axis = PyArray_NDIM(array) - 1; axis > 0; size *= PyArray_DIM(array, axis--))
        if (PyArray_DIM(array, axis) > 1 && PyArray_STRIDE(array, axis) != size &&
            PyArray_SIZE(array))
            return refuse(what);
    return size;
}

/* Whether `value`, from its axis `skip` on, is exactly like a row of `rows`. */
static int is_like_row(Array *rows, PyObject *value, int skip) {
    Array *array = (Array *)value;
    int axes = PyArray_NDIM(rows) - 1;
    if (!PyArray_CheckExact(value) || PyArray_NDIM(array) != axes + skip) return 0;
    for (int axis = 0; axis < axes; axis++)
        if (PyArray_DIM(rows, axis + 1) != PyArray_DIM(array, axis + skip)) return 0;
    return PyArray_ISNUMBER(array) && PyArray_EquivTypes(PyArray_DESCR(rows), PyArray_DESCR(array));
}

static Array *new_like(Array *like, int axes, npy_intp *shape) {
    Py_IncRef((PyObject *)PyArray_DESCR(like));
    return (Array *)PyArray_Empty(axes, shape, PyArray_DESCR(like), 0);
}

PyObject *copy_row(Array *rows, npy_intp row) {
    if (PyArray_NDIM(rows) == 1)
        return PyArray_Scalar(ROW(rows, row), PyArray_DESCR(rows), (PyObject *)rows);
    Array *copy = new_like(rows, PyArray_NDIM(rows) - 1, PyArray_DIMS(rows) + 1);
    if (copy) memcpy(PyArray_DATA(copy), ROW(rows, row), PyArray_NBYTES(copy));
    return (PyObject *)copy;
}

static PyObject *gather_one(PyObject *source, PyObject *env_ids) {
    Array *array = (Array *)source;
    npy_intp size = check_rows(source, 0, TO_READ, "sources"), shape[NPY_MAXDIMS];
    Ids ids;
    if (size < 0 || read_ids(env_ids, length(source), &ids) < 0) return NULL;
    memcpy(shape, PyArray_DIMS(array), PyArray_NDIM(array) * sizeof *shape);
    shape[0] = ids.count;
    Array *result = new_like(array, PyArray_NDIM(array), shape);
    if (!result) return NULL;
    char *place = PyArray_BYTES(result);
    if (!ids.items && PyArray_STRIDE(array, 0) == size)
        memcpy(place, PyArray_BYTES(array), ids.count * size);
    else
        for (npy_intp at = 0; at < ids.count; at++)
            memcpy(place + at * size, ROW(array, ID(ids, at)), size);
    return (PyObject *)result;
}

static PyObject *core_gather(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 2 || !PyTuple_Check(args[0])) return refuse("arguments"), NULL;
    PyObject *results = PyList_New(Py_SIZE(args[0]));
    for (Py_ssize_t at = 0; results && at < Py_SIZE(args[0]); at++) {
        PyObject *copy = gather_one(PyTuple_GetItem(args[0], at), args[1]);
        if (!copy) return abandon(results);
        PyList_SetItem(results, at, copy);
    }
    return results;
}

static PyObject *core_scatter(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 3) return refuse("arguments"), NULL;
    Array *target = (Array *)args[0];
    npy_intp size = check_rows(args[0], 0, TO_WRITE, "targets");
    Ids ids;
    if (size < 0 || read_ids(args[2], length(args[0]), &ids) < 0) return NULL;
    if (!is_like_row(target, args[1], 1) || length(args[1]) != ids.count)
        return Py_NewRef(Py_False);
    Array *source = PyArray_GETCONTIGUOUS((Array *)args[1]);
    if (!source) return NULL;
    for (npy_intp at = 0; at < ids.count; at++)
        memcpy(ROW(target, ID(ids, at)), PyArray_BYTES(source) + at * size, size);
    Py_DecRef((PyObject *)source);
    return Py_NewRef(Py_True);
}

static PyObject *core_line_up(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return refuse("arguments"), NULL;
    Ids ids;
    int64_t *claims = vector(args[0], NPY_INT64, 0, "claims"), first = INT64_MAX, last = 0;
    int64_t *envs = claims ? vector(args[1], NPY_INT64, 0, "ids") : NULL;
    if (!envs || read_ids(args[1], length(args[0]), &ids) < 0) return NULL;
    for (npy_intp at = 0; at < ids.count; at++)
        first = Py_MIN(first, claims[envs[at]]), last = Py_MAX(last, claims[envs[at]]);
    if (!ids.count || first <= 0 || last - first >= ids.count) return PyLong_FromLong(0);
    /* Each swap puts one id in its place, so this ends even if two claims are the same. */
    for (npy_intp at = 0, swaps = 0; at < ids.count && swaps < ids.count;) {
        int64_t env = envs[at];
        uint64_t place = (uint64_t)claims[env] - first;
        if (place <= (uint64_t)at || place >= (uint64_t)ids.count)
            at++;
        else
            envs[at] = envs[place], envs[place] = env, swaps++;
    }
    return PyLong_FromLongLong(first);
}

/* This and the other `put` functions return 1 if written, 0 if unusual, and -1 on an error. */
int put(Array *rows, npy_intp row, PyObject *value) {
    if (is_like_row(rows, value, 0)) {
        if (!PyArray_IS_C_CONTIGUOUS((Array *)value) && PyArray_SIZE((Array *)value) > LARGE)
            return 0;
        Array *source = PyArray_GETCONTIGUOUS((Array *)value);
        if (source) memcpy(ROW(rows, row), PyArray_BYTES(source), PyArray_NBYTES(source));
        return drop((PyObject *)source) < 0 ? -1 : 1;
    }
    union {
        npy_bool flag;
        int64_t whole;
        double real;
        npy_clongdouble widest;
    } number;
    int overflow = 0;
    if (PyArray_NDIM(rows) != 1 || !PyArray_ISNOTSWAPPED(rows)) return 0;
    if (Py_TYPE(value) == PyArray_DESCR(rows)->typeobj)
        PyArray_ScalarAsCtype(value, &number);
    else if (PyBool_Check(value) && PyArray_TYPE(rows) == NPY_BOOL)
        number.flag = value == Py_True;
    else if (PyFloat_CheckExact(value) && PyArray_TYPE(rows) == NPY_DOUBLE)
        number.real = PyFloat_AsDouble(value);
    else if (PyLong_CheckExact(value) && PyArray_ISSIGNED(rows) && PyArray_ITEMSIZE(rows) == 8)
        number.whole = PyLong_AsLongLongAndOverflow(value, &overflow);
    else
        return 0;
    if (!overflow) memcpy(ROW(rows, row), &number, PyArray_ITEMSIZE(rows));
    return !overflow;
}

static int is_tuple_of(PyObject *given, Py_ssize_t size) {
    return PyTuple_Check(given) && Py_SIZE(given) == size;
}

/* The writer adds formats as it goes, so these arrays are checked at each use. */
static int put_fields(PyObject *fields, npy_intp row, PyObject *info) {
    PyObject *key, *value;
    if (!PyTuple_CheckExact(fields)) return refuse("formats");
    int done = Py_SIZE(fields) == PyDict_Size(info);
    for (Py_ssize_t at = 0, position = 0; done > 0 && at < Py_SIZE(fields); at++) {
        PyObject *field = PyTuple_GetItem(fields, at);
        if (!is_tuple_of(field, 3)) return refuse("formats");
        PyObject *name = PyTuple_GetItem(field, 0), *column = PyTuple_GetItem(field, 2);
        if (!PyDict_Next(info, &position, &key, &value) ||
            (PyObject *)Py_TYPE(value) != PyTuple_GetItem(field, 1) ||
            (key != name && (!PyUnicode_CheckExact(key) || PyUnicode_Compare(key, name))))
            return 0;
        if (check_rows(column, 0, TO_WRITE, "columns") < 0) return -1;
        if (row < 0 || row >= length(column)) return refuse("rows");
        Py_IncRef(value);
        done = put((Array *)column, row, value);
        Py_DecRef(value);
    }
    return done;
}

/* Return the schema's id, 0 for an empty info, or -1: unusual, unless an error is set. */
int64_t put_info(PyObject *formats, npy_intp row, PyObject *info) {
    if (!PyDict_CheckExact(info)) return -1;
    if (!PyDict_Size(info)) return 0;
    for (Py_ssize_t at = 0; at < PyList_Size(formats); at++) {
        PyObject *format = Py_NewRef(PyList_GetItem(formats, at));
        int done = is_tuple_of(format, 2) ? put_fields(PyTuple_GetItem(format, 1), row, info)
                                          : refuse("formats");
        int64_t id = done > 0 ? PyLong_AsLongLong(PyTuple_GetItem(format, 0)) : -1;
        Py_DecRef(format);
        if (done) return id;
    }
    return -1;
}

static PyObject *core_put_info(PyObject *module, PyObject *args) {
    PyObject *formats, *info;
    Py_ssize_t row;
    if (!PyArg_ParseTuple(args, "O!nO", &PyList_Type, &formats, &row, &info)) return NULL;
    int64_t id = put_info(formats, row, info);
    return PyErr_Occurred() ? NULL : PyLong_FromLongLong(id);
}

PyMethodDef array_functions[] = {METHOD(core, gather, METH_FASTCALL),
                                 METHOD(core, scatter, METH_FASTCALL),
                                 METHOD(core, line_up, METH_FASTCALL),
                                 METHOD(core, put_info, METH_VARARGS),
                                 {0}};
