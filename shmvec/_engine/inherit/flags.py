"""Carry the values of absl's flags. They refuse to be pickled, and most JAX libraries have some."""

from __future__ import annotations

import importlib
from typing import Final

from shmvec._engine.inherit.paths import Path

FLAGS: Final = Path("absl.flags", ("FLAGS",))


def read_flags() -> tuple[dict[str, object], bool]:
    return FLAGS.value().flag_values_dict(), FLAGS.value().is_parsed()


def install_flags(values: dict[str, object], are_parsed: bool) -> None:
    absl = importlib.import_module(FLAGS.module)
    for name, value in values.items():
        if name not in absl.FLAGS:  # the script's, or of a module that may yet define it again
            absl.DEFINE_string(name, None, "", allow_override=True)
        elif absl.FLAGS[name].value is value:
            continue
        absl.FLAGS[name].value, absl.FLAGS[name].using_default_value = value, False
    if are_parsed:
        absl.FLAGS.mark_as_parsed()
