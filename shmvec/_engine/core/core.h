/* What the core's C files share. Each has a Python twin of the same name, which defines the
 * behaviour and states the rules; the comments here are only about C. The numbers in capitals that
 * no C file defines are those of words.py.
 *
 * An array is checked once, by whatever takes it. Of an env's values only exact built-in and numpy
 * types are read, so no code of the user's runs while a raw pointer is held. Every other value goes
 * back to Python. */

#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#define NPY_TARGET_VERSION NPY_1_25_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL shmvec_numpy
#ifndef IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <Python.h>
#include <numpy/arrayobject.h>
#include <structmember.h>

#include <stdatomic.h>
#include <string.h>

/* Count references only by functions, such as Py_IncRef, and never by Py_INCREF, Py_RETURN_NONE and
 * their like. Those macros have the rules of the Python that builds, and the one that runs may have
 * other immortal objects, whose counts would then drift until they overflow. */
#undef Py_NewRef
#undef Py_XNewRef

typedef PyArrayObject Array;
typedef _Atomic int64_t Word;
#define LOAD(word, order) atomic_load_explicit(&(word), memory_order_##order)
#define STORE(word, value, order) atomic_store_explicit(&(word), value, memory_order_##order)
#define ROW(array, row) (PyArray_BYTES(array) + (row) * PyArray_STRIDE(array, 0))

/* ---- compiled.c ---- */

extern struct Names {
    PyObject *driver, *reset_due, *obs, *slot, *kept_row, *step, *reset, *gauss_next;
} names;
extern PyTypeObject *TableType, *StreamsType, *StepperType;
extern PyType_Spec Table_spec, Streams_spec, Stepper_spec, Port_spec, Hub_spec;

/* The start of each of our objects, which borrows all its references from the list `kept`. */
typedef struct {
    PyObject base;
    PyObject *kept;
    void *memory;
} Keeper;

void *new_keeper(PyTypeObject *type, PyObject *arguments);
PyObject *keep(Keeper *self, PyObject *reference);
int traverse(PyObject *self, visitproc visit, void *arg);
void dealloc(PyObject *self);
PyObject *abandon(void *self);
int refuse(const char *what);

static inline int drop(PyObject *result) {
    Py_DecRef(result);
    return result ? 0 : -1;
}

static inline PyObject *none_unless(int failed) { return failed ? NULL : Py_NewRef(Py_None); }

#define METHOD(type, name, flags) {#name, (PyCFunction)(void (*)(void))type##_##name, flags, NULL}
#define TYPE(name, ...)                                                                            \
    static PyType_Slot name##_slots[] = {{Py_tp_new, name##_new},                                  \
                                         {Py_tp_methods, name##_methods},                          \
                                         {Py_tp_traverse, traverse},                               \
                                         __VA_ARGS__,                                              \
                                         {0}};                                                     \
    PyType_Spec name##_spec = {"shmvec._engine.core.compiled." #name, sizeof(name), 0,             \
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_IMMUTABLETYPE, \
                               name##_slots}

/* ---- arrays.c ---- */

typedef struct {
    const int64_t *items; /* or NULL, for 0 to count - 1 */
    npy_intp count;
} Ids;
#define ID(ids, at) ((ids).items ? (ids).items[at] : (at))
enum { TO_READ, TO_WRITE };

int are_ids(PyObject *given, npy_intp limit, Ids *ids);
int read_ids(PyObject *given, npy_intp limit, Ids *ids);
int read_command(PyObject *const *args, Py_ssize_t count, npy_intp limit, int64_t *command,
                 Ids *ids);
void *vector(PyObject *given, int type, npy_intp least, const char *what);
void *matrix(PyObject *given, int type, npy_intp least, npy_intp width, const char *what);
npy_intp check_rows(PyObject *given, npy_intp least, int use, const char *what);
PyObject *copy_row(Array *rows, npy_intp row);
int put(Array *rows, npy_intp row, PyObject *value);
int64_t put_info(PyObject *formats, npy_intp row, PyObject *info);
extern PyMethodDef array_functions[];

/* The length of an array that has been checked. */
static inline npy_intp length(PyObject *array) { return PyArray_DIM((Array *)array, 0); }

/* ---- table.c, streams.c and stepper.c ---- */

typedef struct Table Table;
typedef struct Streams Streams;
typedef struct Stepper Stepper;

npy_intp count_groups(Table *self);
void accept_ticket(Table *self, npy_intp worker, int64_t ticket);
int hand_to(Streams *self, Py_ssize_t index);
int take_quota(Stepper *self);
int answer(Stepper *self, int64_t word, PyObject **reply);

/* ---- spinner.c ---- */

typedef struct {
    int rest, misses;
    double penalty;
} Spinner;
enum { MISSED, HIT, HIT_ALONE };

int64_t nanoseconds(void);
int spin(Spinner *self, int (*has_happened)(void *), int64_t (*happened_at)(void *), void *subject);
