"""Which envs are known to be self-contained, and so may share a process and be saved as they are.

A layer is self-contained if all that it changes is in its own attributes, or in the global `random`
and `numpy.random`. It is known to be if its class says so, or if it is listed here and holds no
function from elsewhere.
"""

from __future__ import annotations

import contextlib
import enum
import gc
import sys
import types
from collections.abc import Sequence
from pathlib import PurePath
from typing import Final, NamedTuple

import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Space
from gymnasium.vector import SyncVectorEnv

from shmvec._base.objects import script

# Modules and packages. Each entry has a test that compares it with a process for each env.
LISTED: Final = (
    "gymnasium.envs.box2d",
    "gymnasium.envs.classic_control",
    "gymnasium.envs.mujoco",
    "gymnasium.envs.toy_text",
    "gymnasium.vector.sync_vector_env",
    "gymnasium.wrappers.atari_preprocessing",
    "gymnasium.wrappers.common",
    "gymnasium.wrappers.stateful_action",
    "gymnasium.wrappers.stateful_observation",
    "gymnasium.wrappers.stateful_reward",
    "gymnasium.wrappers.transform_action",
    "gymnasium.wrappers.transform_observation",
    "gymnasium.wrappers.transform_reward",
    "ale_py.env",
    "minigrid.envs",
    "minigrid.wrappers",
    "mpe2",
    "pettingzoo.classic.connect_four",  # but not chess or go, which keep tables in globals
    "pettingzoo.classic.rlcard_envs",
    "pettingzoo.classic.rps",
    "pettingzoo.classic.tictactoe",
    "pettingzoo.utils.conversions",
    "pettingzoo.utils.wrappers.assert_out_of_bounds",
    "pettingzoo.utils.wrappers.clip_out_of_bounds",
    "pettingzoo.utils.wrappers.order_enforcing",
    "pettingzoo.utils.wrappers.terminate_illegal",
    "rlcard.envs.leducholdem",
    "rlcard.envs.limitholdem",
    "rlcard.envs.nolimitholdem",
    "stable_baselines3.common.atari_wrappers",
    "stable_baselines3.common.monitor",
    "shmvec._vector.in_shard",
    "shmvec.adapters._atari.game",
    "shmvec.adapters._in_worker",
    "shmvec.adapters._pettingzoo.game",
    "shmvec.adapters._pettingzoo.joint_game",
    "shmvec.adapters._pettingzoo.turn_game",
    "shmvec.wrappers",
)
# What those are built from.
_OWN_PACKAGES = {name.partition(".")[0] for name in LISTED} | {"Box2D", "mujoco", "numpy", "pygame"}
_ATOMS = script.ATOMS | {EnvSpec}  # a spec only describes
_CONTAINERS = frozenset({list, tuple, dict})
# What listed code only reads.
_ONLY_READ = (*_CONTAINERS, np.ndarray, np.generic, np.dtype, Space, enum.Enum, PurePath)


class Doubt(NamedTuple):
    """Why an env should not share a process."""

    layer: str  # the name of its class, or nothing if the factory is the reason
    reason: str  # a clause
    cure: str  # whole sentences

    def as_advice(self, verb: str = "has") -> str:
        return f"Each env {verb} a process of its own, because {self.in_full()}"

    def in_full(self) -> str:
        check = " shmvec.check can tell." if self.layer else ""
        return f"{self.reason}. {self.cure}".rstrip() + check


def doubt_about(layers: Sequence[object]) -> Doubt | None:
    """Return why the first of an env's layers that is not known to be self-contained is not."""
    seen = set(map(id, layers))
    seen.update(id(x.env_fns) for x in layers if type(x) is SyncVectorEnv)  # they run no more
    for layer in layers:
        kind = type(layer)
        name, is_listed = kind.__name__, _is_listed(kind.__module__)
        if "self_contained" in vars(kind) and _says_so(layer):
            continue
        if "self_contained" in vars(kind) or not is_listed:
            return Doubt(
                name,
                f"{name} is not known to be self-contained",
                f"If it is, add `self_contained = True` to the class {name}, or pass "
                "self_contained=True.",
            )
        code = _patch_of(kind, seen) or _foreign_code_in(layer, seen) or _unproved_in_game(layer)
        if code is not None:
            return Doubt(
                name,
                f"{name} holds {code}, which is not known to be self-contained",
                "If it is, pass self_contained=True.",
            )
    return None


def _unproved_in_game(layer: object) -> str | None:
    if _package_of(layer) == "mpe2":
        if _package_of(scenario := getattr(layer, "scenario", None)) != "mpe2":
            return f"a {type(scenario).__qualname__}"
    elif not type(layer).__module__.startswith("pettingzoo.classic.rps"):
        return None
    is_drawn = getattr(layer, "render_mode", None) is not None  # any game's `close` frees all fonts
    return "a font for its render_mode" if is_drawn else None


def _says_so(layer: object) -> bool:
    """The class's word may be a property, and an instance may take it back."""
    with contextlib.suppress(Exception):
        return object.__getattribute__(layer, "self_contained") is True
    return False


def _is_listed(module: str) -> bool:
    return f"{module}.".startswith(tuple(f"{name}." for name in LISTED))


def _patch_of(kind: type, seen: set[int]) -> str | None:
    """Return a function from elsewhere that has been put into a listed class."""
    for cls in kind.__mro__:
        if id(cls) in seen or _package_of(cls) not in _OWN_PACKAGES:
            continue
        seen.add(id(cls))
        for value in vars(cls).values():
            if type(value) is types.FunctionType and _is_foreign(value):
                return _name_of(value)
    return None


def _foreign_code_in(layer: object, seen: set[int]) -> str | None:
    """Others' data does not count, as a wrapper may keep what an env returns.

    It does not use `vars`, which gives the layer a real dict, and so slows each of its steps.
    """
    waiting = gc.get_referents(layer)
    while waiting:
        found = waiting.pop()
        kind = type(found)
        if kind in _ATOMS or id(found) in seen or issubclass(kind, types.ModuleType):
            continue
        seen.add(id(found))
        if not (callable(found) or issubclass(kind, _ONLY_READ)) and _is_a_modules(found):
            return f"a module's {kind.__name__}"
        if kind not in _CONTAINERS and _is_foreign(found):
            if callable(found):
                return _name_of(found)
            if _stands_for_an_env(found):
                return f"a {kind.__qualname__}"
        elif kind is types.FunctionType:
            waiting += found.__closure__, found.__defaults__, found.__kwdefaults__
        elif not issubclass(kind, type):
            waiting += gc.get_referents(found)
    return None


def _is_a_modules(found: object) -> bool:
    """Ask this last: it reads every module, and a worker then has its own copy of their pages."""
    home = script.users_objects().get(id(found))
    return home is not None and script.holds(home, found)


def _stands_for_an_env(found: object) -> bool:
    """A proxy is not among the layers, as only its instances have the methods."""
    with contextlib.suppress(Exception):
        return not hasattr(type(found), "step") and callable(getattr(found, "step", None))
    return False


def _is_foreign(found: object) -> bool:
    package = _package_of(found)
    if package == "ctypes":  # its functions are another library's
        return True
    return package not in _OWN_PACKAGES and package not in sys.stdlib_module_names


def _package_of(found: object) -> str:
    if type(found) is types.FunctionType:  # its `__module__` may be borrowed, by `functools.wraps`
        module = found.__globals__.get("__name__")
    elif type(found) is types.BuiltinFunctionType:
        module = found.__module__ or _package_of(found.__self__)
    else:
        kind = found if issubclass(type(found), type) else type(found)
        module = getattr(kind, "__module__", "builtins")  # SWIG's have none
    return str(module).partition(".")[0]


def _name_of(code: object) -> str:
    if isinstance(code, type | types.FunctionType | types.BuiltinFunctionType):
        return f"the function {code.__qualname__}"
    return f"a callable {type(code).__qualname__}"
