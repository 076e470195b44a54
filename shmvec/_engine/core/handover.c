/* Orderings. A count is stored with release after its cell and rows are written, and loaded with
 * acquire before they are read. Sleeping and waking each store one word and then load the other,
 * with a sequentially consistent fence between, so at least one side sees the other's store.
 *
 * AWAITED is here a countdown of replies, and whoever takes it to zero rings, unless it then
 * finds the caller spinning. The caller takes that word back before it sets AWAITED for a sleep.
 * No worker holds anything between two instructions, and the caller sets it anew for each wait. */

#include "core.h"

#include <poll.h>
#include <sched.h>
#include <semaphore.h>
#include <stdlib.h>
#include <unistd.h>

typedef struct {
    Word *words;
    int64_t cells, sent, read;
    sem_t *semaphore;
    int is_named;
} Line;

#define FENCE() atomic_thread_fence(memory_order_seq_cst)
/* Without a sign, so that no count in shared memory can lead outside the line. */
#define CELL(line, number) ((uint64_t)(number) % (line)->cells)
#define REQUEST(line, number) (line)->words[CELLS + CELL(line, number)]
#define REPLY(line, number) ((line)->words + CELLS + (line)->cells + CELL(line, number) * 2)

#define IN_LINE(line) ((sem_t *)(void *)((line)->words + SEMAPHORE))
_Static_assert(sizeof(sem_t) <= (REPLIED - SEMAPHORE) * sizeof(Word), "a semaphore must fit");

static int own_core(void) {
#ifdef __linux__
    return Py_MAX(sched_getcpu(), 0) + 1;
#else
    return 1;
#endif
}

static int open_line(Line *line, PyObject *lines, Py_ssize_t worker) {
    PyObject *words = PyTuple_GetItem(lines, worker);
    if (!words || !(line->words = vector(words, NPY_INT64, CELLS + 3, "lines"))) return -1;
    line->cells = (length(words) - CELLS) / 3;
    return 0;
}

static void close_semaphore(Line *line) {
    if (line->semaphore && line->is_named) sem_close(line->semaphore);
    line->semaphore = NULL;
}

static int open_semaphore(Line *line, const char *name) {
    sem_t *semaphore = *name ? sem_open(name, 0) : IN_LINE(line);
    if (semaphore == SEM_FAILED) return PyErr_SetFromErrno(PyExc_OSError), -1;
    close_semaphore(line);
    line->semaphore = semaphore, line->is_named = *name != 0;
    line->sent = LOAD(line->words[SENT], acquire);
    line->read = LOAD(line->words[REPLIED], acquire);
    return 0;
}

/* ---- A worker's end ---- */

typedef struct {
    Keeper keeper;
    Line line; /* its `sent` counts the requests taken */
    Line relays_to[FAN];
    int relays;
    Word *tally;
    int bell;
    PyObject *write_message, *tick;
    int64_t replied_at, tick_due;
    Spinner spinner;
} Port;

static PyObject *Port_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *tally, *lines;
    Py_ssize_t worker;
    const char *name;
    Port *self = new_keeper(type, args);
    if (!self ||
        !PyArg_ParseTuple(args, "OO!nsiOO", &tally, &PyTuple_Type, &lines, &worker, &name,
                          &self->bell, &self->write_message, &self->tick) ||
        !(self->tally = vector(tally, NPY_INT64, TALLY_WORDS, "tallies")) ||
        open_line(&self->line, lines, worker) < 0 || open_semaphore(&self->line, name) < 0)
        return abandon(self);
    if (!*name && sem_init(self->line.semaphore, 1, 0) < 0)
        return PyErr_SetFromErrno(PyExc_OSError), abandon(self);
    npy_intp stop = *name ? 0 : Py_MIN(FAN * (worker + 2), Py_SIZE(lines));
    for (npy_intp at = FAN * (worker + 1); at < stop; at++)
        if (open_line(&self->relays_to[self->relays++], lines, at) < 0) return abandon(self);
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
        PyObject *result =
            PyObject_CallFunction(self->write_message, "LO", (long long)number, reply);
        urgent = result == Py_True, word = MESSAGE;
        if (drop(result) < 0) return -1;
    }
    if (finishes) STORE(words[FINISHED], LOAD(words[FINISHED], relaxed) + 1, release);
    Word *cell = REPLY(&self->line, number);
    self->replied_at = nanoseconds();
    STORE(cell[0], word, relaxed);
    STORE(cell[1], self->replied_at, relaxed);
    STORE(words[REPLIED], number + 1, release);
    FENCE();
    Word *awaited = self->tally + AWAITED;
    int64_t left = LOAD(*awaited, relaxed) > 0 ? atomic_fetch_sub(awaited, 1) - 1 : -1;
    int64_t spins_on = LOAD(self->tally[SPINS_ON], relaxed);
    if (spins_on && left <= 0 && spins_on == own_core()) sched_yield();
    if (urgent || (!left && !spins_on)) {
        uint64_t one = 1;
        if (write(self->bell, &one, sizeof one) < 0) return 0; /* a full pipe is ringing already */
    }
    return 0;
}

static PyObject *Port_publish(Port *self, PyObject *reply) {
    return none_unless(send_reply(self, reply, 0, 0) < 0);
}

static PyObject *Port_finish(Port *self, PyObject *reply) {
    return none_unless(send_reply(self, reply, 0, 1) < 0);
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
        PyThreadState *thread = PyEval_SaveThread();
        if (spun) {
            STORE(self->line.words[ASLEEP], 1, relaxed);
            FENCE();
            if (!has_request(self)) sem_wait(self->line.semaphore);
            STORE(self->line.words[ASLEEP], 0, relaxed);
        } else {
            spin(&self->spinner, has_request, NULL, self);
        }
        PyEval_RestoreThread(thread);
    }
    return -1;
}

static void relay(Port *self) {
    FENCE();
    for (Line *line = self->relays_to; line < self->relays_to + self->relays; line++)
        if (LOAD(line->words[ASLEEP], relaxed)) sem_post(IN_LINE(line));
}

static PyObject *Port_next_request(Port *self, PyObject *given) {
    Stepper *stepper = Py_TYPE(given) == StepperType ? (Stepper *)given : NULL;
    int found;
    while ((found = await_request(self)) > 0) {
        int64_t number = self->line.sent++, word = LOAD(REQUEST(&self->line, number), relaxed);
        if (self->relays && (word & WHOLE_GROUP) == WHOLE_GROUP) relay(self);
        if (word == MESSAGE || !stepper || !take_quota(stepper))
            return Py_BuildValue("LL", (long long)number, (long long)word);
        PyObject *reply;
        int failed = answer(stepper, word, &reply) < 0 || send_reply(self, reply, word, 1) < 0;
        Py_DecRef(reply);
        if (failed) return NULL;
        if (self->replied_at > self->tick_due) {
            self->tick_due = self->replied_at + TICK_NS;
            if (drop(PyObject_CallNoArgs(self->tick)) < 0) return NULL;
        }
    }
    return none_unless(found < 0);
}

static PyMethodDef Port_methods[] = {METHOD(Port, publish, METH_O),
                                     METHOD(Port, finish, METH_O),
                                     METHOD(Port, next_request, METH_O),
                                     {0}};
TYPE(Port, {Py_tp_dealloc, Port_dealloc});

/* ---- The caller's end ---- */

typedef struct {
    int64_t time, number, word;
    npy_intp worker;
} Arrival;

typedef struct {
    Keeper keeper;
    Line *lines;
    Arrival *arrivals; /* with room for every cell */
    Word *tally;
    Ids worker_of;
    Py_ssize_t workers, wanted;
    int bell, left_some, by_groups;
    PyObject *on_idle;
    Spinner spinner;
} Hub;

static PyObject *Hub_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *tally, *lines, *worker_of;
    npy_intp cells = 0;
    Hub *self = new_keeper(type, args);
    if (!self ||
        !PyArg_ParseTuple(args, "OO!O!iO", &tally, &PyTuple_Type, &lines, &PyArray_Type, &worker_of,
                          &self->bell, &self->on_idle) ||
        !(self->tally = vector(tally, NPY_INT64, TALLY_WORDS, "tallies")) ||
        read_ids(worker_of, Py_SIZE(lines), &self->worker_of) < 0 ||
        !(self->lines = self->keeper.memory = PyMem_Calloc(Py_SIZE(lines), sizeof(Line))))
        return abandon(self);
    self->workers = Py_SIZE(lines);
    for (npy_intp at = 0; at < self->workers; cells += self->lines[at++].cells)
        if (open_line(&self->lines[at], lines, at) < 0) return abandon(self);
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
    if (line && !name) close_semaphore(line);
    return none_unless(!line || (name && open_semaphore(line, name) < 0));
}

static PyObject *Hub_nudge(Hub *self, PyObject *unused) {
    for (npy_intp at = 0; at < self->workers; at++)
        if (self->lines[at].semaphore) sem_post(self->lines[at].semaphore);
    return Py_NewRef(Py_None);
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
    return Py_NewRef(Py_None);
}

static PyObject *Hub_post_steps(Hub *self, PyObject *const *args, Py_ssize_t count) {
    Ids ids;
    int64_t command;
    if (read_command(args, count, self->worker_of.count, &command, &ids) < 0) return NULL;
    for (npy_intp at = 0; ids.items && at < ids.count; at++)
        stage(&self->lines[self->worker_of.items[ids.items[at]]], command | ids.items[at]);
    self->by_groups = !ids.items;
    self->left_some |= self->by_groups && self->workers > FAN;
    for (npy_intp at = self->workers; at--;) {
        Line *line = &self->lines[at];
        if (!ids.items) stage(line, command | WHOLE_GROUP);
        if (ids.items || at < FAN || line->is_named)
            flush(line);
        else if (line->semaphore)
            STORE(line->words[SENT], line->sent, release);
    }
    return Py_NewRef(Py_None);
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
    do { /* a reply that came in between may have missed the countdown */
        seen = now;
        STORE(self->tally[AWAITED], Py_MAX(self->wanted - seen, 0), relaxed);
        FENCE();
    } while (seen < self->wanted && (now = unread(self)) != seen);
    return seen < self->wanted;
}

static PyObject *Hub_arm(Hub *self, PyObject *wanted) {
    FENCE();
    for (npy_intp at = FAN; self->left_some && at < self->workers; at++) {
        Line *line = &self->lines[at];
        if (line->semaphore && LOAD(line->words[ASLEEP], relaxed) &&
            LOAD(line->words[FINISHED], relaxed) != line->sent)
            sem_post(line->semaphore);
    }
    self->left_some = 0;
    self->wanted = PyLong_AsSsize_t(wanted);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(arm(self));
}

static PyObject *Hub_wait(Hub *self, PyObject *const *args, Py_ssize_t count) {
    self->wanted = count == 3 ? PyLong_AsSsize_t(args[0]) : refuse("arguments");
    int milliseconds = PyErr_Occurred() ? 0 : (int)PyLong_AsLong(args[2]);
    if (PyErr_Occurred()) return NULL;
    if (has_replies(self)) return Py_NewRef(Py_True);
    int outcome = MISSED, spins = args[1] == Py_True;
    PyThreadState *thread = PyEval_SaveThread();
    if (spins && self->by_groups) { /* a worker that has answered then yields anyway */
        outcome = spin(&self->spinner, has_replies, last_reply_time, self);
    } else if (spins) {
        STORE(self->tally[SPINS_ON], own_core(), relaxed);
        STORE(self->tally[AWAITED], self->wanted - unread(self), release);
        outcome = spin(&self->spinner, has_replies, last_reply_time, self);
        STORE(self->tally[AWAITED], 0, relaxed);
        STORE(self->tally[SPINS_ON], 0, relaxed);
        FENCE();
    }
    if (outcome == MISSED) {
        struct pollfd bell = {self->bell, POLLIN, 0};
        char rings[4096];
        outcome = !arm(self) ||
                  (poll(&bell, 1, milliseconds) > 0 && read(self->bell, rings, sizeof rings) > 0);
        STORE(self->tally[AWAITED], 0, relaxed);
    }
    PyEval_RestoreThread(thread);
    if (PyErr_CheckSignals() < 0) return NULL;
    if (outcome == HIT_ALONE && drop(PyObject_CallNoArgs(self->on_idle)) < 0) return NULL;
    return PyBool_FromLong(outcome);
}

static int by_time(const void *one, const void *other) {
    const Arrival *a = one, *b = other;
    if (a->time != b->time) return a->time < b->time ? -1 : 1;
    if (a->worker != b->worker) return a->worker < b->worker ? -1 : 1;
    return a->number < b->number ? -1 : 1;
}

static PyObject *Hub_take(Hub *self, PyObject *given) {
    Table *table = (Table *)given;
    if (Py_TYPE(given) != TableType || count_groups(table) != self->workers)
        return refuse("tables"), NULL;
    Arrival *end = self->arrivals, *next = end;
    for (npy_intp worker = 0; worker < self->workers; worker++) {
        Line *line = &self->lines[worker];
        int64_t stop = line->semaphore ? LOAD(line->words[REPLIED], acquire) : 0;
        for (stop = Py_MIN(stop, line->read + line->cells); line->read < stop; line->read++) {
            Word *cell = REPLY(line, line->read);
            *end++ = (Arrival){LOAD(cell[1], relaxed), line->read, LOAD(cell[0], relaxed), worker};
        }
    }
    int is_lock_step = 1; /* whose tickets need no order */
    for (Arrival *each = next; each < end; each++)
        is_lock_step &= (each->word & WHOLE_GROUP) == WHOLE_GROUP;
    if (!is_lock_step) qsort(next, end - next, sizeof *next, by_time);
    for (; next < end && next->word != MESSAGE; next++)
        accept_ticket(table, next->worker, next->word);
    PyObject *rest = PyList_New(end - next);
    for (Py_ssize_t at = 0; rest && next < end; at++, next++) {
        PyObject *item =
            Py_BuildValue("nLL", next->worker, (long long)next->number, (long long)next->word);
        if (!item) return abandon(rest);
        PyList_SetItem(rest, at, item);
    }
    return rest;
}

static PyMethodDef Hub_methods[] = {
    METHOD(Hub, connect, METH_VARARGS), METHOD(Hub, nudge, METH_NOARGS),
    METHOD(Hub, post, METH_VARARGS),    METHOD(Hub, post_steps, METH_FASTCALL),
    METHOD(Hub, arm, METH_O),           METHOD(Hub, wait, METH_FASTCALL),
    METHOD(Hub, take, METH_O),          {0}};
TYPE(Hub, {Py_tp_dealloc, Hub_dealloc});
