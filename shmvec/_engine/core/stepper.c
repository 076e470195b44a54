/* stepper.py, and what the writer does for a usual row. Nothing is converted here. */

#include "core.h"

#include <unistd.h>

struct Stepper {
    Keeper keeper;
    PyObject *members, *observations, *outline, *finals, *actions, *action_outline, *reward_kinds;
    PyObject *frames, *kept, *doubted, *formats, *streams, *writer;
    PyObject *action_leaves[ENCODING_MASK + 1]; /* those of `actions` that have been checked */
    Word *mark;
    Array *meters;
    double *rewards;
    uint8_t *reward_types;
    npy_bool *terminated, *truncated, *first, *has_final;
    int64_t *schemas, *claims, *arrivals;
    Py_ssize_t first_id, first_row, stop_row, ring_rows, quota;
    int free_rows, checked, next_step, same_step, unusual;
};

typedef struct {
    PyObject *member;
    npy_intp index, row;
    int slot;
} Turn;

/* ---- Reading the plan. After an error, these do nothing, so one test at the end is enough. ----
 */

static PyObject *field(Stepper *self, PyObject *plan, const char *name, PyTypeObject *type) {
    PyObject *value =
        PyErr_Occurred() ? NULL : keep(&self->keeper, PyObject_GetAttrString(plan, name));
    return value && type && Py_TYPE(value) != type ? (refuse(name), NULL) : value;
}

static Py_ssize_t id_field(Stepper *self, PyObject *plan, const char *name) {
    PyObject *value = field(self, plan, name, NULL);
    Py_ssize_t number = value ? PyNumber_AsSsize_t(value, NULL) : 0;
    return number < 0 || number >= WHOLE_GROUP ? refuse(name) : number;
}

static void *vector_field(Stepper *self, PyObject *plan, const char *name, int type,
                          npy_intp least) {
    PyObject *value = field(self, plan, name, NULL);
    return value ? vector(value, type, least, name) : NULL;
}

static int check_leaves(PyObject *leaves, npy_intp least, int use, const char *what) {
    if (!PyTuple_CheckExact(leaves)) return refuse(what);
    for (Py_ssize_t at = 0; at < Py_SIZE(leaves); at++)
        if (check_rows(PyTuple_GetItem(leaves, at), least, use, what) < 0) return -1;
    return 0;
}

static int read_plan(Stepper *self, PyObject *plan) {
    self->members = field(self, plan, "members", &PyTuple_Type);
    self->first_id = id_field(self, plan, "first_id");
    self->first_row = id_field(self, plan, "first_row");
    self->checked = field(self, plan, "checked", &PyBool_Type) == Py_True;
    self->next_step = field(self, plan, "next_step", &PyBool_Type) == Py_True;
    self->same_step = field(self, plan, "same_step", &PyBool_Type) == Py_True;
    self->observations = field(self, plan, "observations", &PyTuple_Type);
    self->frames = field(self, plan, "frames", NULL);
    self->kept = field(self, plan, "kept", NULL);
    self->doubted = field(self, plan, "doubted", &PySet_Type);
    PyObject *free_rows = field(self, plan, "free_rows", &PyLong_Type);
    self->free_rows = free_rows ? (int)PyLong_AsLong(free_rows) : -1;
    self->outline = field(self, plan, "outline", NULL);
    self->finals = field(self, plan, "finals", NULL);
    self->actions = field(self, plan, "actions", NULL);
    self->action_outline = field(self, plan, "action_outline", NULL);
    self->reward_kinds = field(self, plan, "reward_kinds", &PyTuple_Type);
    self->formats = field(self, plan, "formats", &PyList_Type);
    self->streams = field(self, plan, "streams", NULL);
    self->writer = field(self, plan, "writer", NULL);
    PyObject *rewards = field(self, plan, "rewards", NULL);
    PyObject *meters = field(self, plan, "meters", NULL);
    if (PyErr_Occurred()) return -1;

    npy_intp rows = self->stop_row = self->first_row + Py_SIZE(self->members);
    int has_finals = self->finals != Py_None;
    if (self->streams != Py_None && Py_TYPE(self->streams) != StreamsType) return refuse("streams");
    if (!(self->rewards = vector(rewards, NPY_DOUBLE, rows, "rewards")) ||
        !matrix(meters, NPY_DOUBLE, rows, Py_MAX(STEPS, RESETS) + 3, "meters") ||
        (has_finals && check_rows(self->finals, rows, TO_WRITE, "finals") < 0))
        return -1;
    for (Py_ssize_t slot = 0; slot < Py_SIZE(self->observations); slot++) {
        PyObject *leaves = PyTuple_GetItem(self->observations, slot);
        if (leaves != Py_None && check_leaves(leaves, rows, TO_WRITE, "observations") < 0)
            return -1;
    }
    npy_intp slots = Py_SIZE(self->observations);
    self->ring_rows = length(rewards);
    if ((self->frames != Py_None &&
         check_leaves(self->frames, slots * self->ring_rows, TO_WRITE, "frames") < 0) ||
        (self->kept != Py_None && check_leaves(self->kept, 2 * rows, TO_WRITE, "kept") < 0))
        return -1;
    self->meters = (Array *)meters;
    self->claims = vector_field(self, plan, "claims", NPY_INT64, rows);
    self->arrivals = vector_field(self, plan, "arrivals", NPY_INT64, rows);
    self->mark = vector_field(self, plan, "mark", NPY_INT64, 1);
    self->reward_types = vector_field(self, plan, "reward_types", NPY_UINT8, rows);
    self->terminated = vector_field(self, plan, "terminated", NPY_BOOL, rows);
    self->truncated = vector_field(self, plan, "truncated", NPY_BOOL, rows);
    self->first = vector_field(self, plan, "first", NPY_BOOL, rows);
    self->has_final = vector_field(self, plan, "has_final", NPY_BOOL, rows);
    self->schemas =
        vector_field(self, plan, "schemas", NPY_INT64, rows + has_finals * self->ring_rows);
    return PyErr_Occurred() ? -1 : 0;
}

static PyObject *Stepper_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *plan;
    Stepper *self = new_keeper(type, args);
    if (!self || !PyArg_ParseTuple(args, "O", &plan) || read_plan(self, plan) < 0)
        return abandon(self);
    return (PyObject *)self;
}

/* The plan makes each encoding's arrays on first use, so that is when they are checked. */
static PyObject *action_leaves(Stepper *self, int encoding) {
    if (self->action_leaves[encoding]) return self->action_leaves[encoding];
    PyObject *key = PyLong_FromLong(encoding);
    PyObject *leaves = key ? PyObject_GetItem(self->actions, key) : NULL;
    Py_DecRef(key);
    if (!leaves || check_leaves(leaves, self->stop_row, TO_READ, "actions") < 0)
        return abandon(leaves);
    return self->action_leaves[encoding] = keep(&self->keeper, leaves);
}

/* ---- Usual rows ---- */

static PyObject *read_action(PyObject *outline, PyObject *leaves, int *next, npy_intp row) {
    if (outline == Py_None) {
        PyObject *rows = PyTuple_GetItem(leaves, (*next)++);
        return rows ? copy_row((Array *)rows, row) : NULL;
    }
    int is_tuple = PyTuple_CheckExact(outline);
    PyObject *key, *child, *nest = is_tuple ? PyTuple_New(Py_SIZE(outline)) : PyDict_New();
    for (Py_ssize_t at = 0; nest && is_tuple && at < Py_SIZE(outline); at++) {
        PyObject *item = read_action(PyTuple_GetItem(outline, at), leaves, next, row);
        if (!item || PyTuple_SetItem(nest, at, item) < 0) return abandon(nest);
    }
    for (Py_ssize_t at = 0; nest && !is_tuple && PyDict_Next(outline, &at, &key, &child);) {
        PyObject *item = read_action(child, leaves, next, row);
        int failed = !item || PyDict_SetItem(nest, key, item) < 0;
        Py_DecRef(item);
        if (failed) return abandon(nest);
    }
    return nest;
}

static int put_tree(PyObject *outline, PyObject *value, PyObject *leaves, int *next, npy_intp row) {
    if (outline == Py_None) {
        PyObject *rows = PyTuple_GetItem(leaves, (*next)++);
        return rows ? put((Array *)rows, row, value) : -1;
    }
    if (Py_TYPE(value) != Py_TYPE(outline)) return 0;
    int done = 1;
    if (PyTuple_CheckExact(outline)) {
        done = Py_SIZE(value) == Py_SIZE(outline);
        for (Py_ssize_t at = 0; done > 0 && at < Py_SIZE(outline); at++)
            done = put_tree(PyTuple_GetItem(outline, at), PyTuple_GetItem(value, at), leaves, next,
                            row);
        return done;
    }
    PyObject *key, *child;
    for (Py_ssize_t position = 0; done > 0 && PyDict_Next(outline, &position, &key, &child);) {
        PyObject *item = Py_XNewRef(PyDict_GetItemWithError(value, key));
        done = item ? put_tree(child, item, leaves, next, row) : PyErr_Occurred() ? -1 : 0;
        Py_DecRef(item);
    }
    return done;
}

/* Neighbouring workers share these cache lines, so an unchanged value is not written. */
#define UPDATE(place, value) ((place) != (value) ? (void)((place) = (value)) : (void)0)

static void put_scalars(Stepper *self, npy_intp row, double reward, int ends, int cuts, int first) {
    self->rewards[row] = reward;
    UPDATE(self->terminated[row], ends);
    UPDATE(self->truncated[row], cuts);
    UPDATE(self->first[row], first);
    UPDATE(self->has_final[row], 0);
}

static int put_info_row(Stepper *self, npy_intp row, PyObject *info) {
    int64_t id = put_info(self->formats, row, info);
    if (id < 0) return PyErr_Occurred() ? -1 : 0;
    UPDATE(self->schemas[row], id);
    return 1;
}

/* Return the env's row of the frames, or -1. */
static npy_intp claim(Stepper *self, npy_intp row) {
    int64_t *own = self->claims + row;
    if (!*own && read(self->free_rows, own, sizeof *own) <= 0) return row;
    npy_intp place = (uint64_t)*own % LAP;
    return place < Py_SIZE(self->observations) * self->ring_rows ? place : refuse("claims");
}

/* Return whether nothing else refers to a value that `put_tree` took, so that none can change it.
 */
static int is_ours(PyObject *outline, PyObject *value) {
    if (!value) return 0;
    if (outline == Py_None && !PyArray_Check(value)) return 1;
    int ours = Py_REFCNT(value) == 1;
    if (outline == Py_None) return ours && PyArray_CHKFLAGS((Array *)value, NPY_ARRAY_OWNDATA);
    PyObject *key, *child;
    if (PyTuple_CheckExact(outline))
        for (Py_ssize_t at = 0; ours && at < Py_SIZE(outline); at++)
            ours = is_ours(PyTuple_GetItem(outline, at), PyTuple_GetItem(value, at));
    else
        for (Py_ssize_t at = 0; ours && PyDict_Next(outline, &at, &key, &child);)
            ours = is_ours(child, PyDict_GetItem(value, key));
    return ours;
}

static int set_number(PyObject *member, PyObject *name, npy_intp value) {
    PyObject *number = PyLong_FromSsize_t(value);
    int failed = !number || PyObject_SetAttr(member, name, number) < 0;
    Py_DecRef(number);
    return failed ? -1 : 1;
}

/* Write what the env shows: the observation and the info, which are the ends of its result. */
static int put_view(Stepper *self, Turn turn, PyObject *result) {
    PyObject *obs = PyTuple_GetItem(result, 0);
    int queues = turn.slot == QUEUE;
    PyObject *leaves = queues ? self->frames : PyTuple_GetItem(self->observations, turn.slot);
    if (leaves == Py_None || !(self->checked || PyArray_CheckExact(obs))) return 0;
    int done = put_info_row(self, turn.row, PyTuple_GetItem(result, Py_SIZE(result) - 1));
    if (done <= 0) return done;
    npy_intp row = queues ? claim(self, turn.row) : turn.row;
    done = row < 0 ? -1 : put_tree(self->outline, obs, leaves, &(int){0}, row);
    int slot = queues && !self->claims[turn.row] ? 0 : turn.slot;
    if (done > 0 && self->kept != Py_None) {
        row = 2 * turn.row + !(self->arrivals[turn.row] & 1);
        done = put_tree(self->outline, obs, self->kept, &(int){0}, row);
        if (done > 0 && slot) done = set_number(turn.member, names.kept_row, row);
    } else if (done > 0 && slot && PySet_Size(self->doubted) &&
               !(Py_REFCNT(result) == 1 && is_ours(self->outline, obs))) {
        leaves = PyTuple_GetItem(self->observations, slot = 0);
        done = put_tree(self->outline, obs, leaves, &(int){0}, turn.row);
    }
    if (done <= 0) return done;
    if (PyObject_SetAttr(turn.member, names.obs, obs) < 0) return -1;
    return set_number(turn.member, names.slot, slot);
}

static int as_flag(PyObject *value) {
    if (PyBool_Check(value)) return value == Py_True;
    return Py_TYPE(value) == &PyBoolArrType_Type ? PyObject_IsTrue(value) : -1;
}

static int reset_env(Stepper *self, Turn turn, PyObject *kwargs);

static int put_step(Stepper *self, Turn turn, int64_t word, PyObject *result) {
    if (!PyTuple_CheckExact(result) || Py_SIZE(result) != 5) return 0;
    PyObject *obs = PyTuple_GetItem(result, 0), *paid = PyTuple_GetItem(result, 1);
    int ends = as_flag(PyTuple_GetItem(result, 2)), cuts = as_flag(PyTuple_GetItem(result, 3));
    PyObject *info = PyTuple_GetItem(result, 4);
    Py_ssize_t kind = 0, kinds = Py_SIZE(self->reward_kinds);
    while (kind < kinds && PyTuple_GetItem(self->reward_kinds, kind) != (PyObject *)Py_TYPE(paid))
        kind++;
    if (ends < 0 || cuts < 0 || kind == kinds) return 0;
    double reward = PyFloat_AsDouble(paid);
    if (reward == -1 && PyErr_Occurred()) return PyErr_Clear(), 0;
    put_scalars(self, turn.row, reward, ends, cuts, 0);
    UPDATE(self->reward_types[turn.row], kind);
    if (!(ends || cuts) || !self->same_step || word & HOLD_RESET) {
        int done = put_view(self, turn, result);
        int due = done > 0 && (ends || cuts) && self->next_step;
        return due && PyObject_SetAttr(turn.member, names.reset_due, Py_True) < 0 ? -1 : done;
    }
    if (self->finals == Py_None || !PyArray_CheckExact(obs)) return 0;
    int done = put_info_row(self, turn.row + self->ring_rows, info);
    if (done > 0) done = put((Array *)self->finals, turn.row, obs);
    if (done <= 0) return done;
    self->has_final[turn.row] = 1;
    return reset_env(self, turn, NULL) < 0 ? -1 : 1;
}

/* ---- Stepping ---- */

static PyObject *call_reset(PyObject *driver, PyObject *kwargs) {
    if (!kwargs) return PyObject_CallMethodObjArgs(driver, names.reset, NULL);
    PyObject *reset = PyObject_GetAttr(driver, names.reset), *nothing = PyTuple_New(0);
    PyObject *result = reset && nothing ? PyObject_Call(reset, nothing, kwargs) : NULL;
    Py_DecRef(reset);
    Py_DecRef(nothing);
    return result;
}

/* Call the env's `step`, or with no action its `reset`. */
static PyObject *run_env(Stepper *self, Turn turn, PyObject *action, PyObject *kwargs) {
    int operation = action ? STEP_MARK : RESET_MARK;
    STORE(*self->mark, (self->first_id + turn.index) << MARK_SHIFT | operation, relaxed);
    if (self->streams != Py_None && hand_to((Streams *)self->streams, turn.index) < 0) return NULL;
    PyObject *driver = PyObject_GetAttr(turn.member, names.driver);
    if (!driver) return NULL;
    int64_t started = nanoseconds();
    PyObject *result = action ? PyObject_CallMethodObjArgs(driver, names.step, action, NULL)
                              : call_reset(driver, kwargs);
    double seconds = (nanoseconds() - started) * 1e-9;
    double *meter = (double *)ROW(self->meters, turn.row) + (action ? STEPS : RESETS);
    meter[0] += 1, meter[1] += seconds, meter[2] = Py_MAX(meter[2], seconds);
    Py_DecRef(driver);
    return result;
}

static int reset_env(Stepper *self, Turn turn, PyObject *kwargs) {
    PyObject *result = run_env(self, turn, NULL, kwargs);
    if (!result) return -1;
    int done = PyObject_SetAttr(turn.member, names.reset_due, Py_False);
    if (!done && PyTuple_CheckExact(result) && Py_SIZE(result) == 2)
        done = put_view(self, turn, result);
    if (!done) {
        self->unusual = 1;
        done = drop(PyObject_CallMethod(self->writer, "write_reset", "OiO", turn.member, turn.slot,
                                        result));
    }
    Py_DecRef(result);
    return done;
}

static int step_env(Stepper *self, Turn turn, int64_t word, PyObject *leaves, PyObject *given) {
    PyObject *due = PyObject_GetAttr(turn.member, names.reset_due);
    int next = 0, resets = due == Py_True;
    if (drop(due) < 0) return -1;
    if (resets) return put_scalars(self, turn.row, 0, 0, 0, 1), reset_env(self, turn, NULL);
    PyObject *action =
        given ? Py_NewRef(given) : read_action(self->action_outline, leaves, &next, turn.row);
    PyObject *result = action ? run_env(self, turn, action, NULL) : NULL;
    int done = result ? put_step(self, turn, word, result) : -1;
    if (!done) {
        self->unusual = 1;
        done = drop(PyObject_CallMethod(self->writer, "write_step", "OOLO", self, turn.member,
                                        word & ~(long long)WHOLE_GROUP, result));
    }
    Py_DecRef(action);
    Py_DecRef(result);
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
    Py_DecRef(type);
    Py_DecRef(error);
    Py_DecRef(traceback);
    return done;
}

static int find_turn(Stepper *self, int64_t word, npy_intp index, Turn *turn) {
    int slot = word >> SLOT_SHIFT & SLOT_MASK;
    int is_slot = slot == QUEUE || slot < Py_SIZE(self->observations);
    if (index < 0 || index >= Py_SIZE(self->members) || !is_slot) return refuse("commands"), -1;
    *turn = (Turn){PyTuple_GetItem(self->members, index), index, self->first_row + index, slot};
    return 0;
}

/* Return whether the writer was called, or -1. `actions` is a tuple, or NULL for the ring's. */
static int step_word(Stepper *self, int64_t word, PyObject *actions) {
    int whole = (word & WHOLE_GROUP) == WHOLE_GROUP;
    npy_intp start = whole ? 0 : (word & WHOLE_GROUP) - self->first_id;
    npy_intp count = whole ? Py_SIZE(self->members) : 1;
    if (actions && Py_SIZE(actions) != count) return refuse("actions");
    PyObject *leaves = actions ? NULL : action_leaves(self, word >> ENCODING_SHIFT & ENCODING_MASK);
    if (!actions && !leaves) return -1;
    self->unusual = 0;
    for (npy_intp at = 0; at < count; at++) {
        Turn turn;
        PyObject *given = actions ? PyTuple_GetItem(actions, at) : NULL;
        if (find_turn(self, word, start + at, &turn) < 0) return -1;
        if (step_env(self, turn, word, leaves, given) < 0 && report_failure(self, turn) < 0)
            return -1;
    }
    STORE(*self->mark, 0, relaxed);
    return self->unusual;
}

int take_quota(Stepper *self) { return self->quota > 0 && self->quota--; }

/* Step for a port. `reply` gets the writer's reply, or NULL if the word itself is the ticket. */
int answer(Stepper *self, int64_t word, PyObject **reply) {
    int unusual = step_word(self, word, NULL);
    *reply = unusual > 0 ? PyObject_CallMethod(self->writer, "reply", "L", (long long)word) : NULL;
    return unusual && !*reply ? -1 : 0;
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
    return none_unless(reset_env(self, turn, kwargs) < 0);
}

static PyMethodDef Stepper_methods[] = {
    METHOD(Stepper, step, METH_VARARGS), METHOD(Stepper, reset, METH_VARARGS), {0}};
static PyMemberDef Stepper_members[] = {{"quota", T_PYSSIZET, offsetof(Stepper, quota), 0, NULL},
                                        {0}};
TYPE(Stepper, {Py_tp_dealloc, dealloc}, {Py_tp_members, Stepper_members});
