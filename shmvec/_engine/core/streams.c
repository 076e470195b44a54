#include "core.h"

typedef struct {
    char *live;
    Array *stored;
    npy_intp size;
} Generator;

struct Streams {
    Keeper keeper;
    Generator generators[2];
    PyObject *instance, *normals;
    Py_ssize_t count, holder;
};

static PyObject *Streams_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *all_live, *all_stored;
    Streams *self = new_keeper(type, args);
    if (!self || !PyArg_ParseTuple(args, "O!O!OO!", &PyTuple_Type, &all_live, &PyTuple_Type,
                                   &all_stored, &self->instance, &PyList_Type, &self->normals))
        return abandon(self);
    self->count = PyList_Size(self->normals);
    for (int at = 0; at < 2; at++) {
        PyObject *live = PyTuple_GetItem(all_live, at), *stored = PyTuple_GetItem(all_stored, at);
        char *bytes = live && stored ? vector(live, NPY_UINT8, 0, "live") : NULL;
        if (!bytes || !matrix(stored, NPY_UINT8, self->count, length(live), "stored"))
            return abandon(self);
        self->generators[at] = (Generator){bytes, (Array *)stored, length(live)};
    }
    return (PyObject *)self;
}

int hand_to(Streams *self, Py_ssize_t index) {
    if (index == self->holder) return 0;
    if (index < 0 || index >= self->count) return refuse("envs");
    PyObject *left = PyObject_GetAttr(self->instance, names.gauss_next);
    if (!left || PyList_SetItem(self->normals, self->holder, left) < 0) return -1;
    PyObject *own = PyList_GetItem(self->normals, index);
    if (!own || (own != left && PyObject_SetAttr(self->instance, names.gauss_next, own) < 0))
        return -1;
    for (Generator *each = self->generators; each < self->generators + 2; each++) {
        memcpy(ROW(each->stored, self->holder), each->live, each->size);
        memcpy(each->live, ROW(each->stored, index), each->size);
    }
    self->holder = index;
    return 0;
}

static PyObject *Streams_hand_to(Streams *self, PyObject *given) {
    Py_ssize_t index = PyLong_AsSsize_t(given);
    return none_unless(PyErr_Occurred() || hand_to(self, index) < 0);
}

static PyMethodDef Streams_methods[] = {METHOD(Streams, hand_to, METH_O), {0}};
TYPE(Streams, {Py_tp_dealloc, dealloc});
