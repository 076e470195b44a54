"""Ctrl-C at a chosen bytecode."""

import itertools
import os
import sys

import shmvec

PACKAGE = os.path.dirname(shmvec.__file__)


def interrupted(operation, after):
    """Run `operation`, raising KeyboardInterrupt before bytecode number `after` of shmvec's."""
    count, pid = itertools.count(), os.getpid()

    def trace(frame, event, _):
        if os.getpid() != pid or not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        frame.f_trace_opcodes = True
        spinning = (
            frame.f_code.co_filename.endswith("spinner.py") or frame.f_code.co_name == "_spin"
        )
        if event == "opcode" and not spinning and next(count) == after:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        operation()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False
