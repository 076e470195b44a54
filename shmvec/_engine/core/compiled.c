/* The module, and the life of its objects. */

#define IMPORTS_NUMPY
#include "core.h"

struct Names names;
PyTypeObject *TableType, *StreamsType, *StepperType;

int refuse(const char *what) {
    PyErr_Format(PyExc_ValueError, "shmvec's core was given bad %s", what);
    return -1;
}

/* Give up an object that is half made. Where no error is set, an allocation failed. */
PyObject *abandon(void *self) {
    Py_DecRef((PyObject *)self);
    return PyErr_Occurred() ? NULL : PyErr_NoMemory();
}

void *new_keeper(PyTypeObject *type, PyObject *arguments) {
    Keeper *self = (Keeper *)PyType_GenericAlloc(type, 0);
    if (self) self->kept = PySequence_List(arguments);
    return self && self->kept ? (void *)self : abandon(self);
}

/* Take over a new reference, or NULL, and return it as a borrowed one. */
PyObject *keep(Keeper *self, PyObject *reference) {
    int failed = !reference || PyList_Append(self->kept, reference) < 0;
    Py_DecRef(reference);
    return failed ? NULL : reference;
}

int traverse(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(((Keeper *)self)->kept);
    return 0;
}

void dealloc(PyObject *self) {
    PyObject *type = (PyObject *)Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    Py_DecRef(((Keeper *)self)->kept);
    PyMem_Free(((Keeper *)self)->memory);
    PyObject_GC_Del(self);
    Py_DecRef(type);
}

static PyTypeObject *add_type(PyObject *module, PyType_Spec *spec) {
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(spec);
    return type && PyModule_AddType(module, type) == 0 ? type : NULL;
}

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "shmvec._engine.core.compiled",
                                 .m_size = -1, .m_methods = array_functions};

#define INTERN(name) (names.name = PyUnicode_InternFromString(#name))

PyMODINIT_FUNC PyInit_compiled(void) {
    import_array();
    if (!(INTERN(driver) && INTERN(reset_due) && INTERN(obs) && INTERN(slot) && INTERN(kept_row) &&
          INTERN(step) && INTERN(reset) && INTERN(gauss_next)))
        return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (!module || PyModule_AddIntConstant(module, "STAMP", STAMP) < 0 ||
        !(TableType = add_type(module, &Table_spec)) ||
        !(StreamsType = add_type(module, &Streams_spec)) ||
        !(StepperType = add_type(module, &Stepper_spec)) || !add_type(module, &Port_spec) ||
        !add_type(module, &Hub_spec))
        return abandon(module);
    return module;
}
