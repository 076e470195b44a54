"""What decides a policy's answers and is no part of it: the process's settings at a call."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from shmvec._base import torch_switches
from shmvec._base.objects import script
from shmvec._features.collect.constants import Constant

_OF_JAX = (
    *("jax_enable_x64", "jax_default_matmul_precision"),
    *("jax_default_prng_impl", "jax_threefry_partitionable"),
    *("jax_numpy_dtype_promotion", "jax_numpy_rank_promotion", "jax_debug_nans"),
)
_EXPLORATION = "tensordict.nn.probabilistic"  # the home of TorchRL's `set_exploration_type`
_NOT_HERE = (KeyError, AttributeError, RuntimeError, TypeError)  # as where it was never imported


class _Switch(NamedTuple):
    owner: str  # "environ", or a module
    name: str = ""

    def get(self) -> object:
        if self.owner == "environ":
            return os.environ.get(self.name)
        if self.owner == "numpy":
            return np.geterr()
        if self.owner == _EXPLORATION:
            return getattr(sys.modules[_EXPLORATION].interaction_type(), "value", None)
        if self.owner == "jax":
            return getattr(sys.modules["jax"].config, self.name)
        return torch_switches.SWITCHES[self.name].get(sys.modules["torch"])

    def set(self, value: object) -> None:
        if self.owner == "environ" and value is None:
            os.environ.pop(self.name, None)
        elif self.owner == "environ":
            os.environ[self.name] = str(value)
        elif self.owner == "numpy":
            np.seterr(**value)  # type: ignore[arg-type]
        elif self.owner == _EXPLORATION:
            sys.modules[_EXPLORATION].set_interaction_type(value).__enter__()
        elif self.owner == "jax":
            sys.modules["jax"].config.update(self.name, value)
        else:
            torch_switches.SWITCHES[self.name].set(sys.modules["torch"], value)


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
    values: dict[_Switch | Constant, object]

    @classmethod
    def now(cls, environment: Mapping[str, str], constants: Mapping[Constant, object]) -> Modes:
        """A worker's environment is its own, but for what has changed since `environment`."""
        changed = {name for name, _ in os.environ.items() ^ environment.items()}
        switches = [_Switch("environ", name) for name in changed]
        switches += [_Switch(owner) for owner in ("numpy", _EXPLORATION) if owner in sys.modules]
        switches += [_Switch("jax", name) for name in _OF_JAX if "jax" in sys.modules]
        values = {each: each.get() for each in switches}
        if torch := sys.modules.get("torch"):
            values |= {_Switch("torch", x): y for x, y in torch_switches.read(torch).items()}
        return cls(_OfTorch.now(), dict([*values.items(), *constants.items()]))

    def unlike_here(self) -> Modes | None:
        """Return those that this process must switch."""
        values = {}
        for setting, value in self.values.items():
            with contextlib.suppress(*_NOT_HERE):
                if not (script.is_plain(own := setting.get()) and own == value):
                    values[setting] = value
        torch = None if _OfTorch.now() in (None, self.torch) else self.torch
        return Modes(torch, values) if torch or values else None

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for setting, value in self.values.items():
                stack.callback(setting.set, setting.get())
                setting.set(value)
            if self.torch is not None:
                torch, (grad, inference, autocast) = sys.modules["torch"], self.torch
                stack.enter_context(torch.inference_mode(inference))
                stack.enter_context(torch.set_grad_enabled(grad))
                narrow = autocast and getattr(torch, autocast)
                stack.enter_context(torch.autocast("cpu", narrow, enabled=bool(autocast)))
            yield
