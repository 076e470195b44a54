#include "core.h"

#include <sched.h>
#include <time.h>

int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * (int64_t)1000000000 + now.tv_nsec;
}

/* This runs without the GIL. */
int spin(Spinner *self, int (*has_happened)(void *), int64_t (*happened_at)(void *),
         void *subject) {
    if (self->rest) return self->rest--, has_happened(subject);
    int64_t spent = 0, now = nanoseconds();
    for (int laps = 1; spent < SPIN_NS; laps++) {
        int64_t before = now;
        sched_yield();
        now = nanoseconds();
        if (has_happened(subject)) {
            if (now - before > SLICE_NS && (!happened_at || now - happened_at(subject) > LATE_NS)) {
                self->penalty = Py_MIN(2 * self->penalty + LEAST_PENALTY, MOST_PENALTY);
                return self->rest = (int)self->penalty, HIT;
            }
            self->penalty *= FORGIVEN_BY, self->misses = 0;
            return laps > IDLE_LAPS ? HIT_ALONE : HIT;
        }
        spent += Py_MIN(now - before, OWN_LAP_NS);
    }
    self->misses = Py_MIN(self->misses + 1, MOST_MISSES);
    if (self->misses > FORGIVEN_MISSES) self->rest = 1 << (self->misses - FORGIVEN_MISSES);
    return MISSED;
}
