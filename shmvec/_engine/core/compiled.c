/* What happens for every row, compiled. The Python files beside this one define the behaviour and
 * state the rules, under the same names; the comments here are only about C.
 *
 * Only exact built-in and numpy types are read, so no code of the user's runs while a raw pointer
 * is held. Every other value goes back to Python. */

#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>
#include <structmember.h>

#include <errno.h>
#include <poll.h>
#include <sched.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

/* As in words.py. */
enum { WHOLE_GROUP = (1 << 20) - 1, SLOT_SHIFT = 20, HOLD_RESET = 1 << 23, ENCODING_SHIFT = 24 };
enum { IDLE, OWED, READY, FAILED };
enum { STEP_MARK = 1, RESET_MARK = 2, STEPS = 0, RESETS = 3 };
enum { SENT = 0, ASLEEP = 8, REPLIED = 16, FINISHED = 17, CELLS = 24, AWAITED = 0, CLOSING = 8 };

typedef PyArrayObject Array;
typedef _Atomic int64_t Word;
#define LOAD(word, order) atomic_load_explicit(&(word), memory_order_##order)
#define STORE(word, value, order) atomic_store_explicit(&(word), value, memory_order_##order)
#define FENCE() atomic_thread_fence(memory_order_seq_cst)
#define ROW(array, row) (PyArray_BYTES(array) + (row) * PyArray_STRIDE(array, 0))
#define ITEM(type, array, row) (*(type *)ROW(array, row))
#define METHOD(type, name, flags) {#name, (PyCFunction)(void (*)(void))type##_##name, flags, NULL}

static struct {
    PyObject *driver, *reset_due, *obs, *slot, *step, *reset, *gauss_next;
} names;

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * (int64_t)1000000000 + now.tv_nsec;
}

static int refuse(const char *what) {
    PyErr_Format(PyExc_ValueError, "shmvec's core was given bad %s", what);
    return -1;
}

static int drop(PyObject *result) {
    Py_XDECREF(result);
    return result ? 0 : -1;
}

/* Each object keeps its constructor's arguments, and borrows its other references from them. */
#define KEEPER PyObject_HEAD PyObject *kept; void *memory;
typedef struct { KEEPER } Keeper;

static void *new_keeper(PyTypeObject *type, PyObject *arguments) {
    Keeper *self = (Keeper *)type->tp_alloc(type, 0);
    if (self) self->kept = Py_NewRef(arguments);
    return self;
}

static PyObject *abandon(void *self) {
    Py_DECREF(self);
    return PyErr_Occurred() ? NULL : PyErr_NoMemory();
}

static int traverse(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(((Keeper *)self)->kept);
    return 0;
}

static void dealloc(PyObject *self) {
    PyObject_GC_UnTrack(self);
    Py_XDECREF(((Keeper *)self)->kept);
    PyMem_Free(((Keeper *)self)->memory);
    Py_TYPE(self)->tp_free(self);
}

#define TYPE(name, ...) static PyTypeObject name##Type = { \
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shmvec._engine.core.compiled." #name, \
    .tp_basicsize = sizeof(name), .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, \
    .tp_new = name##_new, .tp_methods = name##_methods, .tp_traverse = traverse, __VA_ARGS__}

/* ---- arrays.py ---- */

typedef struct { const int64_t *items; npy_intp count; } Ids;  /* no items: 0 to count - 1 */
#define ID(ids, at) ((ids).items ? (ids).items[at] : (at))

static int are_ids(PyObject *given, npy_intp limit, Ids *ids) {
    *ids = (Ids){NULL, limit};
    if (given == Py_None) return 1;
    Array *array = (Array *)given;
    if (!PyArray_CheckExact(given) || PyArray_NDIM(array) != 1 || !PyArray_ISCARRAY_RO(array) ||
        !PyArray_ISSIGNED(array) || PyArray_ITEMSIZE(array) != 8)
        return 0;
    *ids = (Ids){PyArray_DATA(array), PyArray_DIM(array, 0)};
    for (npy_intp at = 0; at < ids->count; at++)
        if (ids->items[at] < 0 || ids->items[at] >= limit) return 0;
    return 1;
}

static int read_ids(PyObject *given, npy_intp limit, Ids *ids) {
    return are_ids(given, limit, ids) ? 0 : refuse("ids");
}

/* Return the size of one row, which must be all in one piece, or -1. */
static npy_intp row_bytes(PyObject *given) {
    Array *array = (Array *)given;
    if (!PyArray_CheckExact(given) || !PyArray_NDIM(array) || !PyArray_ISNUMBER(array))
        return refuse("rows");
    npy_intp size = PyArray_ITEMSIZE(array);
    for (int axis = PyArray_NDIM(array) - 1; axis > 0; size *= PyArray_DIM(array, axis--))
        if (PyArray_DIM(array, axis) > 1 && PyArray_STRIDE(array, axis) != size &&
            PyArray_SIZE(array))
            return refuse("rows");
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

static PyObject *new_like(Array *like, int axes, npy_intp *shape) {
    Py_INCREF(PyArray_DESCR(like));
    return PyArray_Empty(axes, shape, PyArray_DESCR(like), 0);
}

static PyObject *gather_one(PyObject *source, PyObject *env_ids) {
    Array *array = (Array *)source;
    npy_intp size = row_bytes(source), shape[NPY_MAXDIMS];
    Ids ids;
    if (size < 0 || read_ids(env_ids, PyArray_DIM(array, 0), &ids) < 0) return NULL;
    memcpy(shape, PyArray_DIMS(array), PyArray_NDIM(array) * sizeof *shape);
    shape[0] = ids.count;
    PyObject *result = new_like(array, PyArray_NDIM(array), shape);
    if (!result) return NULL;
    char *place = PyArray_BYTES((Array *)result);
    if (!ids.items && PyArray_STRIDE(array, 0) == size)
        memcpy(place, PyArray_BYTES(array), ids.count * size);
    else
        for (npy_intp at = 0; at < ids.count; at++)
            memcpy(place + at * size, ROW(array, ID(ids, at)), size);
    return result;
}

static PyObject *core_gather(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 2 || !PyTuple_Check(args[0])) return refuse("arguments"), NULL;
    PyObject *results = PyList_New(PyTuple_GET_SIZE(args[0]));
    for (Py_ssize_t at = 0; results && at < PyList_GET_SIZE(results); at++) {
        PyObject *copy = gather_one(PyTuple_GET_ITEM(args[0], at), args[1]);
        if (!copy) return abandon(results);
        PyList_SET_ITEM(results, at, copy);
    }
    return results;
}

static PyObject *core_scatter(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 3) return refuse("arguments"), NULL;
    Array *target = (Array *)args[0];
    npy_intp size = row_bytes(args[0]);
    Ids ids;
    if (size < 0) return NULL;
    if (!is_like_row(target, args[1], 1)) Py_RETURN_FALSE;
    Array *source = PyArray_GETCONTIGUOUS((Array *)args[1]);
    if (!source || read_ids(args[2], PyArray_DIM(target, 0), &ids) < 0)
        return source ? abandon(source) : NULL;
    int fits = PyArray_DIM(source, 0) == ids.count;
    for (npy_intp at = 0; fits && at < ids.count; at++)
        memcpy(ROW(target, ID(ids, at)), PyArray_BYTES(source) + at * size, size);
    Py_DECREF(source);
    return PyBool_FromLong(fits);
}

/* This and the other `put` functions return 1 if written, 0 if unusual, and -1 on an error. */
static int put(PyObject *target, npy_intp row, PyObject *value) {
    Array *rows = (Array *)target;
    npy_intp size = row_bytes(target);
    if (size < 0 || row >= PyArray_DIM(rows, 0)) return size < 0 ? -1 : refuse("rows");
    if (is_like_row(rows, value, 0)) {
        if (!PyArray_IS_C_CONTIGUOUS((Array *)value) && PyArray_SIZE((Array *)value) > 4096)
            return 0;
        Array *source = PyArray_GETCONTIGUOUS((Array *)value);
        if (source) memcpy(ROW(rows, row), PyArray_BYTES(source), size);
        return drop((PyObject *)source) < 0 ? -1 : 1;
    }
    union { npy_bool flag; int64_t whole; double real; npy_clongdouble widest; } number;
    int overflow = 0;
    if (PyArray_NDIM(rows) != 1 || !PyArray_ISNOTSWAPPED(rows)) return 0;
    if (Py_TYPE(value) == PyArray_DESCR(rows)->typeobj)
        PyArray_ScalarAsCtype(value, &number);
    else if (PyBool_Check(value) && PyArray_TYPE(rows) == NPY_BOOL)
        number.flag = value == Py_True;
    else if (PyFloat_CheckExact(value) && PyArray_TYPE(rows) == NPY_DOUBLE)
        number.real = PyFloat_AS_DOUBLE(value);
    else if (PyLong_CheckExact(value) && PyArray_ISSIGNED(rows) && size == 8)
        number.whole = PyLong_AsLongLongAndOverflow(value, &overflow);
    else
        return 0;
    if (!overflow) memcpy(ROW(rows, row), &number, size);
    return !overflow;
}

static int put_fields(PyObject *fields, npy_intp row, PyObject *info) {
    PyObject *key, *value;
    Py_ssize_t position = 0;
    int done = PyTuple_GET_SIZE(fields) == PyDict_GET_SIZE(info);
    for (Py_ssize_t at = 0; done > 0 && at < PyTuple_GET_SIZE(fields); at++) {
        PyObject **field = &PyTuple_GET_ITEM(PyTuple_GET_ITEM(fields, at), 0);
        if (!PyDict_Next(info, &position, &key, &value) || (PyObject *)Py_TYPE(value) != field[1] ||
            (key != field[0] && (!PyUnicode_CheckExact(key) || PyUnicode_Compare(key, field[0]))))
            return 0;
        Py_INCREF(value);
        done = put(field[2], row, value);
        Py_DECREF(value);
    }
    return done;
}

/* Return the schema's id, 0 for an empty info, or -1: unusual, unless an error is set. */
static int64_t put_info(PyObject *formats, npy_intp row, PyObject *info) {
    if (!PyDict_CheckExact(info)) return -1;
    if (!PyDict_GET_SIZE(info)) return 0;
    for (Py_ssize_t at = 0; at < PyList_GET_SIZE(formats); at++) {
        PyObject *format = Py_NewRef(PyList_GET_ITEM(formats, at));
        int done = put_fields(PyTuple_GET_ITEM(format, 1), row, info);
        int64_t id = done > 0 ? PyLong_AsLongLong(PyTuple_GET_ITEM(format, 0)) : -1;
        Py_DECREF(format);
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

/* ---- table.py ---- */

typedef struct { npy_intp before, after; } Neighbours;
typedef struct {
    KEEPER
    int64_t *commands, *numbers, *starts;
    uint8_t *states;
    Neighbours *queue;  /* a circle of the ready envs, through the entry at `size` */
    Py_ssize_t size, groups, in_flight, owed, ready;
} Table;

static PyObject *Table_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    Array *starts, *commands, *numbers, *states;
    if (!PyArg_ParseTuple(args, "O!O!O!O!", &PyArray_Type, &starts, &PyArray_Type, &commands,
                          &PyArray_Type, &numbers, &PyArray_Type, &states))
        return NULL;
    Table *self = new_keeper(type, args);
    if (!self) return NULL;
    self->starts = PyArray_DATA(starts), self->groups = PyArray_SIZE(starts) - 1;
    self->commands = PyArray_DATA(commands), self->numbers = PyArray_DATA(numbers);
    self->states = PyArray_DATA(states), self->size = PyArray_SIZE(states);
    self->queue = self->memory = PyMem_Calloc(self->size + 1, sizeof(Neighbours));
    if (!self->queue) return abandon(self);
    self->queue[self->size] = (Neighbours){self->size, self->size};
    return (PyObject *)self;
}

static void set_state(Table *self, npy_intp env, int state) {
    Neighbours *queue = self->queue;
    int old = self->states[env];
    if (old == READY) {
        queue[queue[env].before].after = queue[env].after;
        queue[queue[env].after].before = queue[env].before;
    }
    if (state == READY) {
        queue[env] = (Neighbours){queue[self->size].before, self->size};
        queue[queue[env].before].after = queue[self->size].before = env;
    }
    self->in_flight += (state != IDLE) - (old != IDLE);
    self->owed += (state == OWED) - (old == OWED);
    self->ready += (state == READY) - (old == READY);
    self->states[env] = (uint8_t)state;
}

static void accept_ticket(Table *self, npy_intp worker, int64_t ticket) {
    npy_intp env = ticket & WHOLE_GROUP, stop = env + 1;
    if (env == WHOLE_GROUP) env = self->starts[worker], stop = self->starts[worker + 1];
    for (; env < stop && env < self->size; env++)
        if (self->states[env] == OWED && self->commands[env] == (ticket & ~(int64_t)WHOLE_GROUP))
            set_state(self, env, READY);
}

static PyObject *Table_are_idle(Table *self, PyObject *env_ids) {
    Ids ids;
    npy_intp seen = 0;
    if (!are_ids(env_ids, self->size, &ids)) Py_RETURN_FALSE;
    for (; seen < ids.count && self->states[ID(ids, seen)] == IDLE; seen++)
        self->states[ID(ids, seen)] = FAILED;  /* for a moment, so that a repeated id shows */
    for (npy_intp at = 0; at < seen; at++) self->states[ID(ids, at)] = IDLE;
    return PyBool_FromLong(seen == ids.count);
}

static PyObject *Table_enter(Table *self, PyObject *const *args, Py_ssize_t count) {
    Ids ids;
    int64_t command = count == 2 ? PyLong_AsLongLong(args[0]) : refuse("arguments");
    if (command < 0 || read_ids(args[1], self->size, &ids) < 0) return NULL;
    for (npy_intp at = 0; at < ids.count; at++) {
        npy_intp env = ID(ids, at);
        self->numbers[env] += self->states[env] == IDLE;
        self->commands[env] = command;
        set_state(self, env, OWED);
    }
    Py_RETURN_NONE;
}

static PyObject *Table_accept(Table *self, PyObject *args) {
    Py_ssize_t worker;
    long long ticket;
    if (!PyArg_ParseTuple(args, "nL", &worker, &ticket)) return NULL;
    if (worker < 0 || worker >= self->groups) return refuse("workers"), NULL;
    accept_ticket(self, worker, ticket);
    Py_RETURN_NONE;
}

static PyObject *set_states(Table *self, PyObject *env_ids, int state) {
    Ids ids;
    if (read_ids(env_ids, self->size, &ids) < 0) return NULL;
    for (npy_intp at = 0; at < ids.count; at++) set_state(self, ID(ids, at), state);
    Py_RETURN_NONE;
}

static PyObject *Table_fail(Table *self, PyObject *ids) { return set_states(self, ids, FAILED); }
static PyObject *Table_remove(Table *self, PyObject *ids) { return set_states(self, ids, IDLE); }

static PyObject *Table_oldest(Table *self, PyObject *wanted) {
    npy_intp count = PyLong_AsSsize_t(wanted), env = self->size;
    if (count < 0) return PyErr_Occurred() ? NULL : (refuse("counts"), NULL);
    count = Py_MIN(count, self->ready);
    PyObject *result = PyArray_SimpleNew(1, &count, NPY_INT64);
    for (npy_intp at = 0; result && at < count; at++)
        ITEM(int64_t, (Array *)result, at) = env = self->queue[env].after;
    return result;
}

static PyMethodDef Table_methods[] = {
    METHOD(Table, are_idle, METH_O), METHOD(Table, enter, METH_FASTCALL),
    METHOD(Table, accept, METH_VARARGS), METHOD(Table, fail, METH_O),
    METHOD(Table, remove, METH_O), METHOD(Table, oldest, METH_O), {0}};
static PyMemberDef Table_members[] = {
    {"in_flight", T_PYSSIZET, offsetof(Table, in_flight), READONLY, NULL},
    {"owed", T_PYSSIZET, offsetof(Table, owed), READONLY, NULL},
    {"ready", T_PYSSIZET, offsetof(Table, ready), READONLY, NULL}, {0}};
TYPE(Table, .tp_dealloc = dealloc, .tp_members = Table_members);

/* ---- streams.py ---- */

typedef struct {
    KEEPER
    Array *live[2], *stored[2];
    PyObject *instance, *normals;
    Py_ssize_t holder;
} Streams;

static PyObject *Streams_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    Streams *self = new_keeper(type, args);
    if (self && !PyArg_ParseTuple(args, "(O!O!)(O!O!)OO!", &PyArray_Type, &self->live[0],
            &PyArray_Type, &self->live[1], &PyArray_Type, &self->stored[0], &PyArray_Type,
            &self->stored[1], &self->instance, &PyList_Type, &self->normals))
        return abandon(self);
    return (PyObject *)self;
}

static int hand_to(Streams *self, Py_ssize_t index) {
    if (index == self->holder) return 0;
    if (index < 0 || index >= PyList_GET_SIZE(self->normals)) return refuse("envs");
    PyObject *left = PyObject_GetAttr(self->instance, names.gauss_next);
    PyObject *own = PyList_GET_ITEM(self->normals, index);
    if (!left || PyList_SetItem(self->normals, self->holder, left) < 0) return -1;
    if (own != left && PyObject_SetAttr(self->instance, names.gauss_next, own) < 0) return -1;
    for (int at = 0; at < 2; at++) {
        Array *live = self->live[at];
        memcpy(ROW(self->stored[at], self->holder), PyArray_DATA(live), PyArray_DIM(live, 0));
        memcpy(PyArray_DATA(live), ROW(self->stored[at], index), PyArray_DIM(live, 0));
    }
    self->holder = index;
    return 0;
}

static PyObject *Streams_hand_to(Streams *self, PyObject *given) {
    Py_ssize_t index = PyLong_AsSsize_t(given);
    return PyErr_Occurred() || hand_to(self, index) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef Streams_methods[] = {METHOD(Streams, hand_to, METH_O), {0}};
TYPE(Streams, .tp_dealloc = dealloc);

/* ---- stepper.py ---- */

typedef struct {
    KEEPER
    PyObject *members, *observations, *outline, *finals, *actions, *action_outline, *reward_kinds;
    PyObject *formats, *streams, *writer;
    Array *mark, *rewards, *reward_types, *terminated, *truncated, *first, *has_final, *meters;
    Array *schemas;
    Py_ssize_t first_id, first_row, quota;
    int checked, next_step, same_step, unusual;
} Stepper;
typedef struct { PyObject *member; npy_intp index, row; int slot; } Turn;

static PyObject *Stepper_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *plan;
    if (!PyArg_ParseTuple(args, "O!", &PyTuple_Type, &plan)) return NULL;
    Stepper *self = new_keeper(type, args);
    PyTypeObject *array = &PyArray_Type, *tuple = &PyTuple_Type;
    if (self && !PyArg_ParseTuple(plan, "O!nnO!O!O!O!O!O!O!O!O!O!OOOOO!O!pppOO",
            tuple, &self->members, &self->first_id, &self->first_row, array, &self->mark,
            array, &self->rewards, array, &self->reward_types, array, &self->terminated,
            array, &self->truncated, array, &self->first, array, &self->has_final,
            array, &self->meters, array, &self->schemas, tuple, &self->observations,
            &self->outline, &self->finals, &self->actions, &self->action_outline,
            tuple, &self->reward_kinds, &PyList_Type, &self->formats, &self->checked,
            &self->next_step, &self->same_step, &self->streams, &self->writer))
        return abandon(self);
    if (self && self->streams != Py_None && Py_TYPE(self->streams) != &StreamsType)
        return refuse("streams"), abandon(self);
    return (PyObject *)self;
}

static int put_tree(PyObject *outline, PyObject *value, PyObject *leaves, int *next, npy_intp row) {
    if (outline == Py_None) return put(PyTuple_GET_ITEM(leaves, (*next)++), row, value);
    if (Py_TYPE(value) != Py_TYPE(outline)) return 0;
    int done = 1;
    if (PyTuple_CheckExact(outline)) {
        done = PyTuple_GET_SIZE(value) == PyTuple_GET_SIZE(outline);
        for (Py_ssize_t at = 0; done > 0 && at < PyTuple_GET_SIZE(outline); at++)
            done = put_tree(PyTuple_GET_ITEM(outline, at), PyTuple_GET_ITEM(value, at), leaves,
                            next, row);
        return done;
    }
    PyObject *key, *child;
    for (Py_ssize_t position = 0; done > 0 && PyDict_Next(outline, &position, &key, &child);) {
        PyObject *item = Py_XNewRef(PyDict_GetItemWithError(value, key));
        done = item ? put_tree(child, item, leaves, next, row) : PyErr_Occurred() ? -1 : 0;
        Py_XDECREF(item);
    }
    return done;
}

static PyObject *read_action(PyObject *outline, PyObject *leaves, int *next, npy_intp row) {
    if (outline == Py_None) {
        Array *rows = (Array *)PyTuple_GET_ITEM(leaves, (*next)++);
        if (PyArray_NDIM(rows) == 1)
            return PyArray_Scalar(ROW(rows, row), PyArray_DESCR(rows), (PyObject *)rows);
        Array *action = (Array *)new_like(rows, PyArray_NDIM(rows) - 1, PyArray_DIMS(rows) + 1);
        if (action) memcpy(PyArray_DATA(action), ROW(rows, row), PyArray_NBYTES(action));
        return (PyObject *)action;
    }
    int is_tuple = PyTuple_CheckExact(outline);
    PyObject *key, *child, *nest = is_tuple ? PyTuple_New(PyTuple_GET_SIZE(outline)) : PyDict_New();
    for (Py_ssize_t at = 0; nest && is_tuple && at < PyTuple_GET_SIZE(outline); at++) {
        PyObject *item = read_action(PyTuple_GET_ITEM(outline, at), leaves, next, row);
        if (!item) return abandon(nest);
        PyTuple_SET_ITEM(nest, at, item);
    }
    for (Py_ssize_t at = 0; nest && !is_tuple && PyDict_Next(outline, &at, &key, &child);) {
        PyObject *item = read_action(child, leaves, next, row);
        int failed = !item || PyDict_SetItem(nest, key, item) < 0;
        Py_XDECREF(item);
        if (failed) return abandon(nest);
    }
    return nest;
}

/* Neighbouring workers share these cache lines, so an unchanged value is not written. */
#define UPDATE(type, array, row, value) \
    do if (ITEM(type, array, row) != (value)) ITEM(type, array, row) = (value); while (0)

static void put_scalars(Stepper *self, npy_intp row, double reward, int ends, int cuts, int first) {
    ITEM(double, self->rewards, row) = reward;
    UPDATE(npy_bool, self->terminated, row, ends);
    UPDATE(npy_bool, self->truncated, row, cuts);
    UPDATE(npy_bool, self->first, row, first);
    UPDATE(npy_bool, self->has_final, row, 0);
}

static int put_info_row(Stepper *self, npy_intp row, PyObject *info) {
    int64_t id = put_info(self->formats, row, info);
    if (id < 0) return PyErr_Occurred() ? -1 : 0;
    UPDATE(int64_t, self->schemas, row, id);
    return 1;
}

static int put_view(Stepper *self, Turn turn, PyObject *obs, PyObject *info) {
    PyObject *leaves = PyTuple_GET_ITEM(self->observations, turn.slot);
    if (leaves == Py_None || !(self->checked || PyArray_CheckExact(obs))) return 0;
    int next = 0, done = put_info_row(self, turn.row, info);
    if (done > 0) done = put_tree(self->outline, obs, leaves, &next, turn.row);
    if (done <= 0) return done;
    PyObject *slot = PyLong_FromLong(turn.slot);
    int failed = !slot || PyObject_SetAttr(turn.member, names.obs, obs) < 0 ||
                 PyObject_SetAttr(turn.member, names.slot, slot) < 0;
    Py_XDECREF(slot);
    return failed ? -1 : 1;
}

/* Call the env's `step`, or with no action its `reset`. */
static PyObject *run_env(Stepper *self, Turn turn, PyObject *action, PyObject *kwargs) {
    STORE(ITEM(Word, self->mark, 0),
          (self->first_id + turn.index) << 3 | (action ? STEP_MARK : RESET_MARK), relaxed);
    if (self->streams != Py_None && hand_to((Streams *)self->streams, turn.index) < 0) return NULL;
    PyObject *driver = PyObject_GetAttr(turn.member, names.driver), *result;
    if (!driver) return NULL;
    int64_t started = nanoseconds();
    if (action) {
        result = PyObject_CallMethodOneArg(driver, names.step, action);
    } else {
        PyObject *reset = PyObject_GetAttr(driver, names.reset);
        result = reset ? PyObject_VectorcallDict(reset, NULL, 0, kwargs) : NULL;
        Py_XDECREF(reset);
    }
    double seconds = (nanoseconds() - started) * 1e-9;
    double *meter = &ITEM(double, self->meters, turn.row) + (action ? STEPS : RESETS);
    meter[0] += 1, meter[1] += seconds, meter[2] = Py_MAX(meter[2], seconds);
    Py_DECREF(driver);
    return result;
}

static int reset_env(Stepper *self, Turn turn, PyObject *kwargs) {
    PyObject *result = run_env(self, turn, NULL, kwargs);
    if (!result) return -1;
    int done = PyObject_SetAttr(turn.member, names.reset_due, Py_False);
    if (!done && PyTuple_CheckExact(result) && PyTuple_GET_SIZE(result) == 2)
        done = put_view(self, turn, PyTuple_GET_ITEM(result, 0), PyTuple_GET_ITEM(result, 1));
    if (!done) {
        self->unusual = 1;
        done = drop(PyObject_CallMethod(self->writer, "write_reset", "OiO", turn.member, turn.slot,
                                        result));
    }
    Py_DECREF(result);
    return done;
}

static int as_flag(PyObject *value) {
    return PyBool_Check(value) || Py_TYPE(value) == &PyBoolArrType_Type ? PyObject_IsTrue(value) : -1;
}

static int put_step(Stepper *self, Turn turn, int64_t command, PyObject *result) {
    if (!PyTuple_CheckExact(result) || PyTuple_GET_SIZE(result) != 5) return 0;
    PyObject **parts = &PyTuple_GET_ITEM(result, 0);
    int ends = as_flag(parts[2]), cuts = as_flag(parts[3]), kind = 0, done;
    int kinds = (int)PyTuple_GET_SIZE(self->reward_kinds);
    while (kind < kinds && PyTuple_GET_ITEM(self->reward_kinds, kind) != (PyObject *)Py_TYPE(parts[1]))
        kind++;
    if (ends < 0 || cuts < 0 || kind == kinds) return 0;
    double reward = PyFloat_AsDouble(parts[1]);
    if (reward == -1 && PyErr_Occurred()) return PyErr_Clear(), 0;
    put_scalars(self, turn.row, reward, ends, cuts, 0);
    UPDATE(uint8_t, self->reward_types, turn.row, kind);
    if (!(ends || cuts) || !self->same_step || command & HOLD_RESET) {
        done = put_view(self, turn, parts[0], parts[4]);
        int due = done > 0 && (ends || cuts) && self->next_step;
        return due && PyObject_SetAttr(turn.member, names.reset_due, Py_True) < 0 ? -1 : done;
    }
    if (self->finals == Py_None || !PyArray_CheckExact(parts[0])) return 0;
    done = put_info_row(self, turn.row + PyArray_DIM(self->rewards, 0), parts[4]);
    if (done > 0) done = put(self->finals, turn.row, parts[0]);
    if (done <= 0) return done;
    ITEM(npy_bool, self->has_final, turn.row) = 1;
    return reset_env(self, turn, NULL) < 0 ? -1 : 1;
}

static int step_env(Stepper *self, Turn turn, int64_t command, PyObject *leaves, PyObject *given) {
    PyObject *due = PyObject_GetAttr(turn.member, names.reset_due);
    int next = 0, resets = due == Py_True;
    if (drop(due) < 0) return -1;
    if (resets) return put_scalars(self, turn.row, 0, 0, 0, 1), reset_env(self, turn, NULL);
    PyObject *action =
        given ? Py_NewRef(given) : read_action(self->action_outline, leaves, &next, turn.row);
    PyObject *result = action ? run_env(self, turn, action, NULL) : NULL;
    int done = result ? put_step(self, turn, command, result) : -1;
    if (!done) {
        self->unusual = 1;
        done = drop(PyObject_CallMethod(self->writer, "write_step", "OOLO", self, turn.member,
                                        (long long)command, result));
    }
    Py_XDECREF(action);
    Py_XDECREF(result);
    return done;
}

static int report_failure(Stepper *self, Turn turn) {
    PyObject *type, *error, *traceback;
    if (!PyErr_ExceptionMatches(PyExc_Exception)) return -1;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    self->unusual = 1;
    int done = drop(PyObject_CallMethod(self->writer, "fail", "OO", turn.member, error));
    Py_XDECREF(type);
    Py_XDECREF(error);
    Py_XDECREF(traceback);
    return done;
}

static int find_turn(Stepper *self, int64_t word, npy_intp index, Turn *turn) {
    int slot = word >> SLOT_SHIFT & 7;
    if (index < 0 || index >= PyTuple_GET_SIZE(self->members) ||
        slot >= PyTuple_GET_SIZE(self->observations))
        return refuse("commands");
    *turn = (Turn){PyTuple_GET_ITEM(self->members, index), index, self->first_row + index, slot};
    return 0;
}

/* Return whether the writer was called, or -1. `actions` is a tuple, or NULL for the ring's. */
static int step_word(Stepper *self, int64_t word, PyObject *actions) {
    int whole = (word & WHOLE_GROUP) == WHOLE_GROUP, done = 0;
    npy_intp start = whole ? 0 : (word & WHOLE_GROUP) - self->first_id;
    npy_intp count = whole ? PyTuple_GET_SIZE(self->members) : 1;
    if (actions && PyTuple_GET_SIZE(actions) != count) return refuse("actions");
    PyObject *code = PyLong_FromLong(word >> ENCODING_SHIFT & 15);
    PyObject *leaves = !code ? NULL : actions ? Py_NewRef(Py_None) : PyObject_GetItem(self->actions, code);
    Py_XDECREF(code);
    if (!leaves) return -1;
    self->unusual = 0;
    for (npy_intp at = 0; done >= 0 && at < count; at++) {
        Turn turn;
        PyObject *given = actions ? PyTuple_GET_ITEM(actions, at) : NULL;
        done = find_turn(self, word, start + at, &turn);
        if (!done && step_env(self, turn, word & ~(int64_t)WHOLE_GROUP, leaves, given) < 0)
            done = report_failure(self, turn);
    }
    Py_DECREF(leaves);
    if (done < 0) return -1;
    STORE(ITEM(Word, self->mark, 0), 0, relaxed);
    return self->unusual;
}

static PyObject *Stepper_step(Stepper *self, PyObject *args) {
    long long word;
    PyObject *actions = NULL;
    if (!PyArg_ParseTuple(args, "L|O!", &word, &PyTuple_Type, &actions)) return NULL;
    int unusual = step_word(self, word, actions);
    return unusual < 0 ? NULL : PyBool_FromLong(unusual);
}

static PyObject *Stepper_reset(Stepper *self, PyObject *args) {
    long long word;
    PyObject *kwargs;
    int first;
    Turn turn;
    if (!PyArg_ParseTuple(args, "LO!p", &word, &PyDict_Type, &kwargs, &first) ||
        find_turn(self, word, (word & WHOLE_GROUP) - self->first_id, &turn) < 0)
        return NULL;
    if (first) put_scalars(self, turn.row, 0, 0, 0, 1);
    return reset_env(self, turn, kwargs) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef Stepper_methods[] = {
    METHOD(Stepper, step, METH_VARARGS), METHOD(Stepper, reset, METH_VARARGS), {0}};
static PyMemberDef Stepper_members[] = {
    {"quota", T_PYSSIZET, offsetof(Stepper, quota), 0, NULL}, {0}};
TYPE(Stepper, .tp_dealloc = dealloc, .tp_members = Stepper_members);

/* ---- spinner.py ---- */

typedef struct { int rest, misses; double penalty; } Spinner;
typedef struct { int (*has_happened)(void *); int64_t (*when)(void *); } Event;
enum { MISSED, HIT, HIT_ALONE };

/* This runs without the GIL. */
static int spin(Spinner *self, Event event, void *subject) {
    if (self->rest) return self->rest--, event.has_happened(subject);
    int64_t spent = 0, now = nanoseconds();
    for (int laps = 1; spent < 1000000; laps++) {
        int64_t before = now;
        sched_yield();
        now = nanoseconds();
        if (event.has_happened(subject)) {
            if (now - before > 1200000 && now - (event.when ? event.when(subject) : 0) > 300000) {
                self->penalty = Py_MIN(2 * self->penalty + 0.25, 2048);
                return self->rest = (int)self->penalty, HIT;
            }
            self->penalty *= 0.97, self->misses = 0;
            return laps > 32 ? HIT_ALONE : HIT;
        }
        spent += Py_MIN(now - before, 50000);
    }
    self->misses = Py_MIN(self->misses + 1, 3 + 8);
    if (self->misses > 3) self->rest = 1 << (self->misses - 3);
    return MISSED;
}

/* ---- handover.py ----
 *
 * Orderings. A count is stored with release after its cell and rows are written, and loaded with
 * acquire before they are read. Sleeping and waking each store one word and then load the other,
 * with a sequentially consistent fence between, so at least one side sees the other's store.
 *
 * AWAITED is here a countdown of replies, and whoever takes it to zero rings. No worker holds
 * anything between two instructions, and the caller sets it anew for each wait. */

typedef struct { Word *words; npy_intp cells; int64_t sent, read; sem_t *semaphore; } Line;
#define REQUEST(line, number) (line)->words[CELLS + (number) % (line)->cells]
#define REPLY(line, number) ((line)->words + CELLS + (line)->cells + (number) % (line)->cells * 2)

static int open_line(Line *line, PyObject *words) {
    if (!PyArray_CheckExact(words) || PyArray_NBYTES((Array *)words) < (CELLS + 3) * 8)
        return refuse("lines");
    line->words = PyArray_DATA((Array *)words);
    line->cells = (PyArray_NBYTES((Array *)words) / 8 - CELLS) / 3;
    return 0;
}

static void close_semaphore(Line *line) {
    if (line->semaphore) sem_close(line->semaphore);
    line->semaphore = NULL;
}

static int open_semaphore(Line *line, const char *name) {
    sem_t *semaphore = sem_open(name, 0);
    if (semaphore == SEM_FAILED) return PyErr_SetFromErrno(PyExc_OSError), -1;
    close_semaphore(line);
    line->semaphore = semaphore;
    line->sent = LOAD(line->words[SENT], acquire);
    line->read = LOAD(line->words[REPLIED], acquire);
    return 0;
}

typedef struct {
    KEEPER
    Line line;  /* its `sent` counts the requests taken */
    Word *tally;
    int bell;
    PyObject *write_message, *tick;
    int64_t tick_due;
    Spinner spinner;
} Port;

static PyObject *Port_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *lines;
    Array *tally;
    Py_ssize_t worker;
    const char *name;
    Port *self = new_keeper(type, args);
    if (!self) return NULL;
    if (!PyArg_ParseTuple(args, "O!O!nsiOO", &PyArray_Type, &tally, &PyTuple_Type, &lines, &worker,
                          &name, &self->bell, &self->write_message, &self->tick) ||
        !PyTuple_GetItem(lines, worker) || open_line(&self->line, PyTuple_GetItem(lines, worker)) < 0 ||
        open_semaphore(&self->line, name) < 0)
        return abandon(self);
    self->tally = PyArray_DATA(tally);
    STORE(self->line.words[FINISHED], self->line.sent, relaxed);
    return (PyObject *)self;
}

static void Port_dealloc(PyObject *self) {
    close_semaphore(&((Port *)self)->line);
    dealloc(self);
}

/* `reply` is a message or a ticket, or NULL for the ticket `word`. */
static int send_reply(Port *self, PyObject *reply, int64_t word, int finishes) {
    Word *words = self->line.words;
    int64_t number = LOAD(words[REPLIED], relaxed);
    int urgent = 0;
    if (reply && PyLong_CheckExact(reply)) {
        if ((word = PyLong_AsLongLong(reply)) == -1 && PyErr_Occurred()) return -1;
    } else if (reply) {
        PyObject *answer = PyObject_CallFunction(self->write_message, "LO", (long long)number, reply);
        urgent = answer == Py_True, word = 0;
        if (drop(answer) < 0) return -1;
    }
    if (finishes) STORE(words[FINISHED], LOAD(words[FINISHED], relaxed) + 1, release);
    STORE(REPLY(&self->line, number)[0], word, relaxed);
    STORE(REPLY(&self->line, number)[1], nanoseconds(), relaxed);
    STORE(words[REPLIED], number + 1, release);
    FENCE();
    if (urgent || (LOAD(self->tally[AWAITED], relaxed) > 0 &&
                   atomic_fetch_sub(&self->tally[AWAITED], 1) == 1)) {
        uint64_t one = 1;
        if (write(self->bell, &one, sizeof one) < 0) return 0;  /* a full pipe is ringing already */
    }
    return 0;
}

static PyObject *Port_publish(Port *self, PyObject *reply) {
    return send_reply(self, reply, 0, 0) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *Port_finish(Port *self, PyObject *reply) {
    return send_reply(self, reply, 0, 1) < 0 ? NULL : Py_NewRef(Py_None);
}

static int has_request(void *port) {
    Line *line = &((Port *)port)->line;
    return LOAD(line->words[SENT], acquire) > line->sent;
}

/* Return 1 once there is a request, 0 if the pool is closing, and -1 if a handler raised. */
static int await_request(Port *self) {
    for (int spun = 0; PyErr_CheckSignals() == 0; spun = 1) {
        if (has_request(self)) return 1;
        if (LOAD(self->tally[CLOSING], acquire)) return has_request(self);
        Py_BEGIN_ALLOW_THREADS
        if (spun) {
            STORE(self->line.words[ASLEEP], 1, relaxed);
            FENCE();
            if (!has_request(self)) sem_wait(self->line.semaphore);
            STORE(self->line.words[ASLEEP], 0, relaxed);
        } else {
            spin(&self->spinner, (Event){has_request, NULL}, self);
        }
        Py_END_ALLOW_THREADS
    }
    return -1;
}

static PyObject *Port_next_request(Port *self, PyObject *given) {
    Stepper *stepper = Py_TYPE(given) == &StepperType ? (Stepper *)given : NULL;
    for (int found; (found = await_request(self));) {
        if (found < 0) return NULL;
        int64_t number = self->line.sent++, word = LOAD(REQUEST(&self->line, number), relaxed);
        if (!word || !stepper || stepper->quota <= 0)
            return Py_BuildValue("LL", (long long)number, (long long)word);
        stepper->quota--;
        PyObject *reply = NULL;
        int done = step_word(stepper, word, NULL);
        if (done > 0 && !(reply = PyObject_CallMethod(stepper->writer, "reply", "L", (long long)word)))
            return NULL;
        done = done < 0 ? -1 : send_reply(self, reply, word, 1);
        Py_XDECREF(reply);
        if (done < 0) return NULL;
        int64_t now = LOAD(REPLY(&self->line, LOAD(self->line.words[REPLIED], relaxed) - 1)[1], relaxed);
        if (now > self->tick_due) {
            self->tick_due = now + 2000000;
            if (drop(PyObject_CallNoArgs(self->tick)) < 0) return NULL;
        }
    }
    Py_RETURN_NONE;
}

static PyMethodDef Port_methods[] = {
    METHOD(Port, publish, METH_O), METHOD(Port, finish, METH_O), METHOD(Port, next_request, METH_O), {0}};
TYPE(Port, .tp_dealloc = Port_dealloc);

typedef struct { int64_t time, number, word; npy_intp worker; } Arrival;
typedef struct {
    KEEPER
    Line *lines;
    Arrival *arrivals;  /* with room for every cell */
    Word *tally;
    Array *worker_of;
    Py_ssize_t workers, wanted;
    int bell;
    PyObject *on_idle;
    Spinner spinner;
} Hub;

static PyObject *Hub_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *lines;
    Array *tally;
    npy_intp cells = 0;
    Hub *self = new_keeper(type, args);
    if (!self) return NULL;
    if (!PyArg_ParseTuple(args, "O!O!O!iO", &PyArray_Type, &tally, &PyTuple_Type, &lines,
                          &PyArray_Type, &self->worker_of, &self->bell, &self->on_idle) ||
        !(self->lines = self->memory = PyMem_Calloc(PyTuple_GET_SIZE(lines), sizeof(Line))))
        return abandon(self);
    self->tally = PyArray_DATA(tally), self->workers = PyTuple_GET_SIZE(lines);
    for (npy_intp at = 0; at < self->workers; cells += self->lines[at++].cells)
        if (open_line(&self->lines[at], PyTuple_GET_ITEM(lines, at)) < 0) return abandon(self);
    self->arrivals = PyMem_Calloc(cells, sizeof(Arrival));
    return self->arrivals ? (PyObject *)self : abandon(self);
}

static void Hub_dealloc(PyObject *object) {
    Hub *self = (Hub *)object;
    for (npy_intp at = 0; at < self->workers; at++) close_semaphore(&self->lines[at]);
    PyMem_Free(self->arrivals);
    dealloc(object);
}

static Line *line_of(Hub *self, Py_ssize_t worker) {
    return worker >= 0 && worker < self->workers ? &self->lines[worker] : (refuse("workers"), NULL);
}

static PyObject *Hub_connect(Hub *self, PyObject *args) {
    Py_ssize_t worker;
    const char *name;
    Line *line = PyArg_ParseTuple(args, "nz", &worker, &name) ? line_of(self, worker) : NULL;
    if (!line || (name && open_semaphore(line, name) < 0)) return NULL;
    if (!name) close_semaphore(line);
    Py_RETURN_NONE;
}

static PyObject *Hub_nudge(Hub *self, PyObject *unused) {
    for (npy_intp at = 0; at < self->workers; at++)
        if (self->lines[at].semaphore) sem_post(self->lines[at].semaphore);
    Py_RETURN_NONE;
}

static void stage(Line *line, int64_t word) {
    if (!line->semaphore) return;
    STORE(REQUEST(line, line->sent), word, relaxed);
    line->sent++;
}

static void flush(Line *line) {
    if (!line->semaphore || LOAD(line->words[SENT], relaxed) == line->sent) return;
    STORE(line->words[SENT], line->sent, release);
    FENCE();
    if (LOAD(line->words[ASLEEP], relaxed)) sem_post(line->semaphore);
}

static PyObject *Hub_post(Hub *self, PyObject *args) {
    Py_ssize_t worker;
    long long word;
    Line *line = PyArg_ParseTuple(args, "nL", &worker, &word) ? line_of(self, worker) : NULL;
    if (!line) return NULL;
    stage(line, word);
    flush(line);
    Py_RETURN_NONE;
}

static PyObject *Hub_post_steps(Hub *self, PyObject *const *args, Py_ssize_t count) {
    Ids ids;
    int64_t command = count == 2 ? PyLong_AsLongLong(args[0]) : refuse("arguments");
    if (command < 0 || read_ids(args[1], PyArray_DIM(self->worker_of, 0), &ids) < 0) return NULL;
    for (npy_intp at = 0; args[1] != Py_None && at < ids.count; at++)
        stage(&self->lines[ITEM(int64_t, self->worker_of, ids.items[at])], command | ids.items[at]);
    for (npy_intp at = 0; at < self->workers; at++) {
        if (args[1] == Py_None) stage(&self->lines[at], command | WHOLE_GROUP);
        flush(&self->lines[at]);
    }
    Py_RETURN_NONE;
}

static int64_t unread(Hub *self) {
    int64_t count = 0;
    for (Line *line = self->lines; line < self->lines + self->workers; line++)
        if (line->semaphore) count += LOAD(line->words[REPLIED], acquire) - line->read;
    return count;
}

static int has_replies(void *hub) { return unread(hub) >= ((Hub *)hub)->wanted; }

static int64_t last_reply_time(void *hub) {
    Hub *self = hub;
    int64_t time = 0;
    for (Line *line = self->lines; line < self->lines + self->workers; line++) {
        int64_t count = LOAD(line->words[REPLIED], acquire);
        if (count > line->read) time = Py_MAX(time, LOAD(REPLY(line, count - 1)[1], relaxed));
    }
    return time;
}

static int arm(Hub *self) {
    int64_t seen, now = unread(self);
    do {  /* a reply that came in between may have missed the countdown */
        seen = now;
        STORE(self->tally[AWAITED], Py_MAX(self->wanted - seen, 0), relaxed);
        FENCE();
    } while (seen < self->wanted && (now = unread(self)) != seen);
    return seen < self->wanted;
}

static PyObject *Hub_arm(Hub *self, PyObject *wanted) {
    self->wanted = PyLong_AsSsize_t(wanted);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(arm(self));
}

static PyObject *Hub_wait(Hub *self, PyObject *const *args, Py_ssize_t count) {
    self->wanted = count == 3 ? PyLong_AsSsize_t(args[0]) : refuse("arguments");
    int milliseconds = PyErr_Occurred() ? 0 : (int)PyLong_AsLong(args[2]);
    if (PyErr_Occurred()) return NULL;
    if (has_replies(self)) Py_RETURN_TRUE;
    int outcome = MISSED, spins = args[1] == Py_True;
    Py_BEGIN_ALLOW_THREADS
    if (spins) outcome = spin(&self->spinner, (Event){has_replies, last_reply_time}, self);
    if (outcome == MISSED) {
        struct pollfd bell = {self->bell, POLLIN, 0};
        char rings[4096];
        outcome = !arm(self) || (poll(&bell, 1, milliseconds) > 0 &&
                                 read(self->bell, rings, sizeof rings) > 0);
        STORE(self->tally[AWAITED], 0, relaxed);
    }
    Py_END_ALLOW_THREADS
    if (PyErr_CheckSignals() < 0) return NULL;
    if (outcome == HIT_ALONE && drop(PyObject_CallNoArgs(self->on_idle)) < 0) return NULL;
    return PyBool_FromLong(outcome);
}

static int by_time(const void *one, const void *other) {
    const Arrival *a = one, *b = other;
    if (a->time != b->time) return a->time < b->time ? -1 : 1;
    return a->worker != b->worker ? (a->worker < b->worker ? -1 : 1) : a->number < b->number ? -1 : 1;
}

static PyObject *Hub_take(Hub *self, PyObject *given) {
    Table *table = (Table *)given;
    if (Py_TYPE(given) != &TableType || table->groups != self->workers) return refuse("tables"), NULL;
    Arrival *end = self->arrivals, *next = end;
    for (npy_intp worker = 0; worker < self->workers; worker++) {
        Line *line = &self->lines[worker];
        int64_t stop = line->semaphore ? LOAD(line->words[REPLIED], acquire) : 0;
        for (stop = Py_MIN(stop, line->read + line->cells); line->read < stop; line->read++) {
            Word *cell = REPLY(line, line->read);
            *end++ = (Arrival){LOAD(cell[1], relaxed), line->read, LOAD(cell[0], relaxed), worker};
        }
    }
    qsort(next, end - next, sizeof *next, by_time);
    for (; next < end && next->word; next++) accept_ticket(table, next->worker, next->word);
    PyObject *rest = PyList_New(end - next);
    for (Py_ssize_t at = 0; rest && next < end; at++, next++) {
        PyObject *item =
            Py_BuildValue("nLL", next->worker, (long long)next->number, (long long)next->word);
        if (!item) return abandon(rest);
        PyList_SET_ITEM(rest, at, item);
    }
    return rest;
}

static PyMethodDef Hub_methods[] = {
    METHOD(Hub, connect, METH_VARARGS), METHOD(Hub, nudge, METH_NOARGS),
    METHOD(Hub, post, METH_VARARGS), METHOD(Hub, post_steps, METH_FASTCALL),
    METHOD(Hub, arm, METH_O), METHOD(Hub, wait, METH_FASTCALL), METHOD(Hub, take, METH_O), {0}};
TYPE(Hub, .tp_dealloc = Hub_dealloc);

/* ---- the module ---- */

static PyMethodDef functions[] = {
    METHOD(core, gather, METH_FASTCALL), METHOD(core, scatter, METH_FASTCALL),
    METHOD(core, put_info, METH_VARARGS), {0}};
static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "shmvec._engine.core.compiled", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit_compiled(void) {
    import_array();
#define INTERN(name) (names.name = PyUnicode_InternFromString(#name))
    if (!(INTERN(driver) && INTERN(reset_due) && INTERN(obs) && INTERN(slot) && INTERN(step) &&
          INTERN(reset) && INTERN(gauss_next)))
        return NULL;
    PyObject *module = PyModule_Create(&definition);
    PyTypeObject *types[] = {&TableType, &StreamsType, &StepperType, &PortType, &HubType};
    for (size_t at = 0; module && at < Py_ARRAY_LENGTH(types); at++)
        if (PyModule_AddType(module, types[at]) < 0) return abandon(module);
    return module;
}
