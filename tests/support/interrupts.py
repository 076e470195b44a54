"""Ctrl-C at a chosen bytecode."""

import dis
import functools
import itertools
import os
import sys

import shmvec

PACKAGE = os.path.dirname(shmvec.__file__)


@functools.cache
def python_checks_for_signals(code, now, before):
    """Handlers run when a function starts, after a call, and when a loop goes round."""
    if dis.opname[code[now]] == "PUSH_EXC_INFO":
        return False  # the call has raised. An exception here would corrupt `sys.exc_info()`.
    name = dis.opname[code[before]] if before is not None else "CALL"
    return name.startswith("CALL") or "BACKWARD" in name


def interrupted(operation, after, as_a_signal=False):
    """Run `operation`, raising KeyboardInterrupt before bytecode number `after` of shmvec's.

    With `as_a_signal`, only the bytecodes count before which a real handler can run.
    """
    count, pid = itertools.count(), os.getpid()

    def trace(frame, _event, _):
        file, code, before = frame.f_code.co_filename, frame.f_code.co_code, None
        is_spinning = file.endswith("spinner.py") or frame.f_code.co_name == "_spin"
        if os.getpid() != pid or not file.startswith(PACKAGE) or is_spinning:
            return None

        def step(frame, event, _):
            nonlocal before
            if event == "opcode":
                earlier, before = before, frame.f_lasti
                counts = not as_a_signal or python_checks_for_signals(code, before, earlier)
                if counts and next(count) == after and os.getpid() == pid:
                    raise KeyboardInterrupt
            return step

        frame.f_trace, frame.f_trace_opcodes, frame.f_trace_lines = step, True, False
        return step

    def attempt():
        """A generator has an `exc_info` of its own. An interrupt as an `except` begins or ends,
        where no signal can land, leaves that set, and it would hold the pool's frames."""
        try:
            sys.settrace(trace)  # inside, as a real signal may come just after it
            operation()
        except KeyboardInterrupt:
            was_interrupted = True
        else:
            was_interrupted = False
        finally:
            sys.settrace(None)
        yield was_interrupted

    (was_interrupted,) = attempt()
    return was_interrupted
