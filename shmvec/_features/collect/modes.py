"""What decides a policy's answers and is no part of it: the process's settings at a call."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from shmvec._base import torch_switches
from shmvec._base.objects import script
from shmvec._features.collect import constants

_Setting: TypeAlias = tuple[str, ...]  # a constant, or an owner in angle brackets and its switch

_OF_JAX = (
    *("jax_enable_x64", "jax_default_matmul_precision"),
    *("jax_default_prng_impl", "jax_threefry_partitionable"),
    *("jax_numpy_dtype_promotion", "jax_numpy_rank_promotion", "jax_debug_nans"),
)
_EXPLORATION = "tensordict.nn.probabilistic"  # the home of TorchRL's `set_exploration_type`
_NOT_HERE = (KeyError, AttributeError, RuntimeError, TypeError)  # as where it was never imported
_were_empty: set[_Setting] = set()  # None both here and in the caller, at some earlier call


def _get(setting: _Setting) -> object:
    owner, name = setting[0], setting[-1]
    if owner == "<torch>":
        return torch_switches.SWITCHES[name].get(sys.modules["torch"])
    if owner == "<jax>":
        value = getattr(sys.modules["jax"].config, name)
        return getattr(value, "value", value)  # to unpickle its enum would import JAX
    if owner == "<environ>":
        return os.environ.get(name)
    if owner == "<numpy>":
        return np.geterr()
    if owner == "<exploration>":
        return getattr(sys.modules[_EXPLORATION].interaction_type(), "value", None)
    return constants.get(setting)


def _put(setting: _Setting, value: object) -> None:
    owner, name = setting[0], setting[-1]
    if owner == "<torch>":
        torch_switches.SWITCHES[name].set(sys.modules["torch"], value)
    elif owner == "<jax>":
        sys.modules["jax"].config.update(name, value)
    elif owner == "<environ>" and value is None:
        os.environ.pop(name, None)
    elif owner == "<environ>":
        os.environ[name] = str(value)
    elif owner == "<numpy>":
        np.seterr(**value)  # type: ignore[arg-type]
    elif owner == "<exploration>":
        sys.modules[_EXPLORATION].set_interaction_type(value).__enter__()
    else:
        constants.put(setting, value)


@functools.lru_cache(maxsize=1)
def _environment(_encoded: object) -> dict[str, str]:
    """To decode it takes a microsecond or two for each variable."""
    return os.environ.copy()


class _OfTorch(NamedTuple):
    """Dtypes go by name, so that a worker imports torch only for a policy that uses it."""

    grad: bool
    inference: bool
    autocast: str | None

    @classmethod
    def now(cls) -> _OfTorch | None:
        if not (torch := sys.modules.get("torch")):
            return None
        autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        narrow = torch_switches.dtype_name(autocast) if autocast else None
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), narrow)


class Modes(NamedTuple):
    torch: _OfTorch | None  # None if it has not been imported
    values: dict[_Setting, object]

    @classmethod
    def now(cls, environment: Mapping[str, str], read: Mapping[_Setting, object]) -> Modes:
        """A worker's environment is its own, but for what has changed since `environment`."""
        current = _environment(tuple(getattr(os.environ, "_data", os.environ).items()))
        switches: list[_Setting] = [("<numpy>",)]
        switches += [("<environ>", name) for name, _ in current.items() ^ environment.items()]
        switches += [("<exploration>",)] if _EXPLORATION in sys.modules else []
        switches += [("<jax>", name) for name in _OF_JAX if "jax" in sys.modules]
        values = {each: _get(each) for each in switches}
        if torch := sys.modules.get("torch"):
            values |= {("<torch>", x): y for x, y in torch_switches.read(torch).items()}
        return cls(_OfTorch.now(), {**values, **read})

    def unlike_here(self) -> Modes | None:
        """Return those that this process must switch. An object that it has put in the place of
        a None, such as a model loaded on first use, is its own."""
        values = {}
        for setting, value in self.values.items():
            try:
                own = _get(setting)
            except _NOT_HERE:
                continue
            if own is None and value is None:
                _were_empty.add(setting)
            elif type(own) in script.ATOMS or script.is_plain(own):
                if own != value:
                    values[setting] = value
            elif value is not None or setting not in _were_empty:
                values[setting] = value
        torch = None if _OfTorch.now() in (None, self.torch) else self.torch
        return Modes(torch, values) if torch or values else None

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """What the policy assigns to a constant, it finds again when they are next held."""
        with contextlib.ExitStack() as stack:
            for setting, value in self.values.items():
                stack.callback(_put, setting, _get(setting))
                _put(setting, value)
            if self.torch is not None:
                torch, (grad, inference, autocast) = sys.modules["torch"], self.torch
                stack.enter_context(torch.inference_mode(inference))
                stack.enter_context(torch.set_grad_enabled(grad))
                narrow = autocast and getattr(torch, autocast)
                stack.enter_context(torch.autocast("cpu", narrow, enabled=bool(autocast)))
            yield
            self.values.update({x: _get(x) for x in self.values if not x[0].startswith("<")})
