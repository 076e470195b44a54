"""torch's settings that only a call shows. The values are plain, so reading them needs no torch."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple


class Switch(NamedTuple):
    get: Callable[[ModuleType], object]
    set: Callable[[ModuleType, Any], object]


def _attribute(way: str) -> Switch:
    owner, _, name = way.rpartition(".")
    owner_in = operator.attrgetter(owner)
    return Switch(operator.attrgetter(way), lambda x, value: setattr(owner_in(x), name, value))


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


# To be set in this order, as a wider switch of precision also moves the narrower ones.
SWITCHES = {
    "dtype": Switch(
        lambda x: dtype_name(x.get_default_dtype()),
        lambda x, name: x.set_default_dtype(getattr(x, name)),
    ),
    "deterministic": Switch(
        lambda x: (
            x.are_deterministic_algorithms_enabled(),
            x.is_deterministic_algorithms_warn_only_enabled(),
        ),
        lambda x, pair: x.use_deterministic_algorithms(pair[0], warn_only=pair[1]),
    ),
    "precision": Switch(
        lambda x: x.get_float32_matmul_precision(),
        lambda x, name: x.set_float32_matmul_precision(name),
    ),
} | {
    way: _attribute(way)
    for way in (
        *("backends.mkldnn.enabled", "backends.cudnn.enabled", "backends.cudnn.benchmark"),
        *("backends.cudnn.deterministic", "backends.cudnn.allow_tf32"),
        *("backends.fp32_precision", "backends.cuda.matmul.fp32_precision"),
        *(f"backends.cudnn.{x}fp32_precision" for x in ("", "conv.", "rnn.")),
        *(f"backends.mkldnn.{x}.fp32_precision" for x in ("matmul", "conv", "rnn")),
        "distributions.Distribution._validate_args",
    )
}


def read(torch: ModuleType) -> dict[str, object]:
    """Before 2.9, torch lacks `fp32_precision`. Once that is set, it hides the older switches."""
    found = {}
    for name, switch in SWITCHES.items():
        try:
            found[name] = switch.get(torch)
        except (AttributeError, RuntimeError):
            continue
    return found


def write(torch: ModuleType, values: dict[str, object]) -> None:
    """Only what differs is set, as some cost seconds of imports."""
    for name, value in values.items():
        with contextlib.suppress(AttributeError, RuntimeError):
            if SWITCHES[name].get(torch) == value:
                continue
        SWITCHES[name].set(torch, value)
