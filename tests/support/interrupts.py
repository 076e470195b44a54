"""Ctrl-C at a chosen bytecode."""

import dis
import itertools
import os
import sys

import shmvec

PACKAGE = os.path.dirname(shmvec.__file__)


def python_checks_for_signals(frame, before):
    """Handlers run when a function starts, after a call, and when a loop goes round."""
    if dis.opname[frame.f_code.co_code[frame.f_lasti]] == "PUSH_EXC_INFO":
        return False  # the call has raised. An exception here would corrupt `sys.exc_info()`.
    name = dis.opname[frame.f_code.co_code[before]] if before is not None else "CALL"
    return name.startswith("CALL") or "BACKWARD" in name


def interrupted(operation, after, as_a_signal=False):
    """Run `operation`, raising KeyboardInterrupt before bytecode number `after` of shmvec's.

    With `as_a_signal`, only the bytecodes count before which a real handler can run.
    """
    count, pid, latest = itertools.count(), os.getpid(), {}

    def trace(frame, event, _):
        if os.getpid() != pid or not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        frame.f_trace_opcodes = True
        spinning = (
            frame.f_code.co_filename.endswith("spinner.py") or frame.f_code.co_name == "_spin"
        )
        before = latest.pop(id(frame), None)
        if event not in ("call", "return"):
            latest[id(frame)] = frame.f_lasti if event == "opcode" else before
        counts = not as_a_signal or python_checks_for_signals(frame, before)
        if event == "opcode" and not spinning and counts and next(count) == after:
            raise KeyboardInterrupt
        return trace

    try:
        sys.settrace(trace)  # inside, as a real signal may come just after it
        operation()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False
