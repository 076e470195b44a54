#include "core.h"

typedef struct {
    npy_intp before, after;
} Neighbours;

struct Table {
    Keeper keeper;
    Ids starts;
    int64_t *commands, *numbers;
    uint8_t *states;
    Neighbours *queue; /* a circle of the ready envs, through the entry at `size` */
    Py_ssize_t size, in_flight, owed, ready;
};

static PyObject *Table_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *starts, *commands, *numbers, *states;
    Table *self = new_keeper(type, args);
    if (!self ||
        !PyArg_ParseTuple(args, "O!OOO", &PyArray_Type, &starts, &commands, &numbers, &states) ||
        !(self->states = vector(states, NPY_UINT8, 0, "states")))
        return abandon(self);
    npy_intp size = self->size = length(states);
    if (read_ids(starts, size + 1, &self->starts) < 0 ||
        !(self->commands = vector(commands, NPY_INT64, size, "commands")) ||
        !(self->numbers = vector(numbers, NPY_INT64, size, "numbers")) ||
        !(self->queue = self->keeper.memory = PyMem_Calloc(size + 1, sizeof(Neighbours))))
        return abandon(self);
    self->queue[size] = (Neighbours){size, size};
    return (PyObject *)self;
}

npy_intp count_groups(Table *self) { return self->starts.count - 1; }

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

void accept_ticket(Table *self, npy_intp worker, int64_t ticket) {
    npy_intp env = ticket & WHOLE_GROUP, stop = env + 1;
    if (env == WHOLE_GROUP) env = self->starts.items[worker], stop = self->starts.items[worker + 1];
    for (; env < stop && env < self->size; env++)
        if (self->states[env] == OWED && self->commands[env] == (ticket & ~(int64_t)WHOLE_GROUP))
            set_state(self, env, READY);
}

static PyObject *Table_are_idle(Table *self, PyObject *env_ids) {
    Ids ids;
    npy_intp seen = 0;
    if (!are_ids(env_ids, self->size, &ids)) return Py_NewRef(Py_False);
    for (; seen < ids.count && self->states[ID(ids, seen)] == IDLE; seen++)
        self->states[ID(ids, seen)] = FAILED; /* for a moment, so that a repeated id shows */
    for (npy_intp at = 0; at < seen; at++) self->states[ID(ids, at)] = IDLE;
    return PyBool_FromLong(seen == ids.count);
}

static PyObject *Table_enter(Table *self, PyObject *const *args, Py_ssize_t count) {
    Ids ids;
    int64_t command;
    if (read_command(args, count, self->size, &command, &ids) < 0) return NULL;
    for (npy_intp at = 0; at < ids.count; at++) {
        npy_intp env = ID(ids, at);
        self->numbers[env] += self->states[env] == IDLE;
        self->commands[env] = command;
        set_state(self, env, OWED);
    }
    return Py_NewRef(Py_None);
}

static PyObject *Table_accept(Table *self, PyObject *args) {
    Py_ssize_t worker;
    long long ticket;
    if (!PyArg_ParseTuple(args, "nL", &worker, &ticket)) return NULL;
    npy_intp env = ticket & WHOLE_GROUP;
    if (worker < 0 || worker >= count_groups(self) || (env != WHOLE_GROUP && env >= self->size))
        return refuse("tickets"), NULL;
    accept_ticket(self, worker, ticket);
    return Py_NewRef(Py_None);
}

static PyObject *set_states(Table *self, PyObject *env_ids, int state) {
    Ids ids;
    if (read_ids(env_ids, self->size, &ids) < 0) return NULL;
    for (npy_intp at = 0; at < ids.count; at++) set_state(self, ID(ids, at), state);
    return Py_NewRef(Py_None);
}

static PyObject *Table_fail(Table *self, PyObject *ids) { return set_states(self, ids, FAILED); }
static PyObject *Table_remove(Table *self, PyObject *ids) { return set_states(self, ids, IDLE); }

static PyObject *Table_oldest(Table *self, PyObject *wanted) {
    npy_intp count = PyLong_AsSsize_t(wanted), env = self->size;
    if (count < 0) return PyErr_Occurred() ? NULL : (refuse("counts"), NULL);
    count = Py_MIN(count, self->ready);
    Array *result = (Array *)PyArray_SimpleNew(1, &count, NPY_INT64);
    for (npy_intp at = 0; result && at < count; at++)
        *(int64_t *)ROW(result, at) = env = self->queue[env].after;
    return (PyObject *)result;
}

static PyMethodDef Table_methods[] = {METHOD(Table, are_idle, METH_O),
                                      METHOD(Table, enter, METH_FASTCALL),
                                      METHOD(Table, accept, METH_VARARGS),
                                      METHOD(Table, fail, METH_O),
                                      METHOD(Table, remove, METH_O),
                                      METHOD(Table, oldest, METH_O),
                                      {0}};
static PyMemberDef Table_members[] = {
    {"in_flight", T_PYSSIZET, offsetof(Table, in_flight), READONLY, NULL},
    {"owed", T_PYSSIZET, offsetof(Table, owed), READONLY, NULL},
    {"ready", T_PYSSIZET, offsetof(Table, ready), READONLY, NULL},
    {0}};
TYPE(Table, {Py_tp_dealloc, dealloc}, {Py_tp_members, Table_members});
