"""The switches of torch and JAX that decide what a policy computes."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import NamedTuple

_OF_JAX = (
    *("jax_enable_x64", "jax_default_matmul_precision"),
    *("jax_default_prng_impl", "jax_threefry_partitionable"),
)


class _OfTorch(NamedTuple):
    """Dtypes go by name, so that a worker imports torch only for a policy that uses it."""

    grad: bool
    inference: bool
    autocast: str | None
    dtype: str


class Modes(NamedTuple):
    """None is for a framework that has not been imported."""

    torch: _OfTorch | None
    jax: tuple[object, ...] | None  # the values of `_OF_JAX`

    @classmethod
    def now(cls) -> Modes:
        of_torch, of_jax = None, None
        if jax := sys.modules.get("jax"):
            of_jax = tuple(getattr(jax.config, name) for name in _OF_JAX)
        if torch := sys.modules.get("torch"):
            autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
            of_torch = _OfTorch(
                *(torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
                _name(autocast) if autocast else None,
                _name(torch.get_default_dtype()),
            )
        return cls(of_torch, of_jax)

    def unlike_here(self) -> Modes | None:
        """Return those that this process must switch."""
        pairs = zip(self, Modes.now(), strict=True)
        found = Modes(*[None if own is None or x == own else x for x, own in pairs])  # type: ignore[arg-type]
        return None if found == (None, None) else found

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name, value in zip(_OF_JAX, self.jax or (), strict=False):
                config = sys.modules["jax"].config
                stack.callback(config.update, name, getattr(config, name))
                config.update(name, value)
            if self.torch is not None:
                torch, (grad, inference, autocast, dtype) = sys.modules["torch"], self.torch
                stack.enter_context(torch.inference_mode(inference))
                stack.enter_context(torch.set_grad_enabled(grad))
                narrow = autocast and getattr(torch, autocast)
                stack.enter_context(torch.autocast("cpu", narrow, enabled=bool(autocast)))
                stack.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(getattr(torch, dtype))
            yield


def _name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
