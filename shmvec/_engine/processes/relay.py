"""Bring the log records and prints of clean workers to the caller's own handlers and streams.

A worker waits until the caller has dealt with each, so it is there by the time the step returns.
"""

from __future__ import annotations

import contextlib
import io
import logging
import pickle
import socket
import sys
import threading
from typing import TYPE_CHECKING, NamedTuple

from shmvec._base.objects.script import is_plain

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_MAX_CHARACTERS = 12_000  # of one text, so that a message fits a datagram
_BUFFER_BYTES = 1 << 18
_PATIENCE_SECONDS = 5.0


class Routes(NamedTuple):
    """The caller's logging, and which of its streams are not the process's own."""

    loggers: dict[str, tuple[int, bool, bool, bool]]  # level, propagate, disabled, has handlers
    disabled_up_to: int
    streams: list[str]

    @classmethod
    def of_caller(cls) -> Routes:
        named = list(logging.root.manager.loggerDict.items())
        loggers = {
            name: (each.level, each.propagate, each.disabled, _has_handlers(each))
            for name, each in [("", logging.root), *named]
            if isinstance(each, logging.Logger)
        }
        streams = [
            name
            for name in ("stdout", "stderr")
            if getattr(sys, name) not in (None, getattr(sys, f"__{name}__"))
        ]
        return cls(loggers, logging.root.manager.disable, streams)

    @property
    def need_a_relay(self) -> bool:
        return bool(self.streams) or any(each[3] for each in self.loggers.values())

    def install(self, descriptor: int) -> None:
        """In the template, after its imports."""
        line = _Line(descriptor) if self.need_a_relay else None
        logging.disable(self.disabled_up_to)
        for name, (level, propagate, disabled, has_handlers) in self.loggers.items():
            logger = logging.getLogger(name)
            logger.setLevel(level)
            logger.propagate, logger.disabled = propagate, disabled
            if line is not None and has_handlers:
                logger.handlers = [_Handler(line, name)]
        for name in self.streams if line is not None else ():
            stream = io.BufferedWriter(_Stream(line, name))  # type: ignore[arg-type]
            setattr(sys, name, io.TextIOWrapper(stream, "utf-8", "replace", line_buffering=True))


class Relay:
    """The caller's end: a thread. `far_end` is the workers' socket."""

    def __init__(self) -> None:
        self._socket, self.far_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        for end in (self._socket, self.far_end):
            end.setblocking(True)
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
            end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
        self._thread = threading.Thread(target=self._run, name="shmvec-relay", daemon=True)
        self._thread.start()

    def close(self, in_fork: bool = False) -> None:
        if not in_fork:
            with contextlib.suppress(OSError):
                self.far_end.send(b"", socket.MSG_DONTWAIT)
            if threading.current_thread() is not self._thread:
                self._thread.join(_PATIENCE_SECONDS)
        self._socket.close()
        self.far_end.close()

    def _run(self) -> None:
        with contextlib.suppress(OSError):
            while data := self._socket.recv(_BUFFER_BYTES):
                with contextlib.suppress(Exception):  # a broken stream must not stall the workers
                    _deliver(*pickle.loads(data))
                with contextlib.suppress(BlockingIOError):
                    self._socket.send(b".", socket.MSG_DONTWAIT)


def _deliver(name: str, content: bytes | dict[str, object]) -> None:
    if isinstance(content, bytes):
        getattr(sys, name).write(content.decode(errors="replace"))
        getattr(sys, name).flush()
        return
    record = logging.makeLogRecord(content)
    for handler in logging.getLogger(name).handlers:
        if record.levelno >= handler.level:
            handler.handle(record)


def _has_handlers(logger: logging.Logger) -> bool:
    return any(not isinstance(each, logging.NullHandler) for each in logger.handlers)


class _Line:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.settimeout(_PATIENCE_SECONDS)

    def send(self, name: str, content: bytes | dict[str, object]) -> None:
        with contextlib.suppress(OSError):  # the caller is gone or stopped
            self._socket.send(pickle.dumps((name, content)))
            self._socket.recv(1)


class _Handler(logging.Handler):
    def __init__(self, line: _Line, logger_name: str) -> None:
        super().__init__()
        self._line, self._logger_name = line, logger_name

    def emit(self, record: logging.LogRecord) -> None:
        try:
            logging.Formatter().format(record)  # this fills `message` and `exc_text`
            fields = {
                key: each if is_plain(each) else str(each) for key, each in vars(record).items()
            }
            fields |= {"args": None, "exc_info": None, "message": None}
            fields["exc_text"] = record.exc_text and record.exc_text[-_MAX_CHARACTERS:]
            for start in range(0, len(record.message) or 1, _MAX_CHARACTERS):
                part = record.message[start : start + _MAX_CHARACTERS]
                self._line.send(self._logger_name, fields | {"msg": part})
        except Exception:
            self.handleError(record)


class _Stream(io.RawIOBase):
    def __init__(self, line: _Line, name: str) -> None:
        self._line, self._name = line, name

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 1 if self._name == "stdout" else 2

    def write(self, data: ReadableBuffer) -> int:
        view = memoryview(data)
        data, size = bytes(view[: _MAX_CHARACTERS + 1]), min(len(view), _MAX_CHARACTERS)
        while 1 < size < len(data) and data[size] & 0xC0 == 0x80:  # inside a character
            size -= 1
        self._line.send(self._name, data[:size])
        return size
