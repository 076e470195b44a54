"""Libraries' settings, which a fork would inherit and a clean template has to be told."""

from __future__ import annotations

import contextlib
import importlib
import logging
import operator
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, Final, TypeAlias

from shmvec._base import torch_switches
from shmvec._base.errors import NotPicklableError
from shmvec._base.objects import pickling, script
from shmvec._engine.inherit.import_hooks import when_imported
from shmvec._engine.inherit.paths import Path

_log = logging.getLogger("shmvec")
# How to read a module's settings, and how to set them.
_Access: TypeAlias = tuple[Callable[[ModuleType], object], Callable[[ModuleType, Any], object]]

FLAGS: Final = Path("absl.flags", ("FLAGS",))  # they refuse to be pickled


def _settings_of_torch(torch: ModuleType) -> tuple[bool, str, dict[str, object]]:
    return torch.is_grad_enabled(), str(torch.empty(0).device), torch_switches.read(torch)


def _set_torch(torch: ModuleType, values: tuple[bool, str, dict[str, object]]) -> None:
    gradients, device, switches = values
    torch.set_grad_enabled(gradients)
    if device != "cpu":
        torch.set_default_device(device)
    torch_switches.write(torch, switches)


def _set_jax(jax: ModuleType, values: dict[str, object]) -> None:
    own = jax.config.values
    for name in values.keys() & own.keys():
        if own[name] != values[name]:
            jax.config.update(name, values[name])


def _set_numpy(numpy: ModuleType, values: tuple[dict[str, str], dict[str, object]]) -> None:
    numpy.seterr(**values[0])
    numpy.set_printoptions(**values[1])


def _callbacks_of_mujoco(mujoco: ModuleType) -> dict[str, object]:
    getters = [name for name in dir(mujoco) if name.startswith("get_mjcb_")]
    return {name[4:]: found for name in getters if (found := getattr(mujoco, name)()) is not None}


def _set_mujoco(mujoco: ModuleType, callbacks: dict[str, object]) -> None:
    for name, callback in callbacks.items():
        getattr(mujoco, f"set_{name}")(callback)


def _plain(values: dict[str, object]) -> dict[str, object]:
    return {name: value for name, value in dict.items(values) if script.is_plain(value)}


def _table_at(way: str) -> _Access:
    """For a library that keeps its settings in one dict, and has no public way to list them."""
    table_of = operator.attrgetter(way)
    return table_of, lambda module, values: table_of(module).update(values)


_LIBRARIES: dict[str, _Access] = {
    "sys": (lambda x: x.getrecursionlimit(), lambda x, limit: x.setrecursionlimit(limit)),
    "csv": (lambda x: x.field_size_limit(), lambda x, limit: x.field_size_limit(limit)),
    "locale": (lambda x: x.setlocale(x.LC_ALL), lambda x, name: x.setlocale(x.LC_ALL, name)),
    "tempfile": (lambda x: x.tempdir, lambda x, folder: setattr(x, "tempdir", folder)),
    "socket": (lambda x: x.getdefaulttimeout(), lambda x, seconds: x.setdefaulttimeout(seconds)),
    "decimal": (lambda x: x.getcontext(), lambda x, context: x.setcontext(context)),
    "numpy": (lambda x: (x.geterr(), x.get_printoptions()), _set_numpy),
    "scipy.special": (lambda x: x.geterr(), lambda x, values: x.seterr(**values)),
    "cv2": (lambda x: x.useOptimized(), lambda x, is_on: x.setUseOptimized(is_on)),
    "mujoco": (_callbacks_of_mujoco, _set_mujoco),
    "torch": (_settings_of_torch, _set_torch),
    "jax": (lambda x: _plain(x.config.values), _set_jax),
    "sklearn": (lambda x: x.get_config(), lambda x, values: x.set_config(**values)),
    "matplotlib": (lambda x: _plain(x.rcParams), lambda x, values: dict.update(x.rcParams, values)),
    "flax": _table_at("config._values"),
    "pandas": _table_at("_config.config._global_config"),
    "omegaconf": _table_at("basecontainer.BaseContainer._resolvers"),
    "hydra.core.hydra_config": (
        lambda x: x.HydraConfig.instance().cfg,
        lambda x, config: setattr(x.HydraConfig.instance(), "cfg", config),
    ),
}


def read_settings(known: pickling.Known) -> dict[str, bytes | None]:
    """Return each loaded library's, or None for those that cannot travel."""
    found: dict[str, bytes | None] = {}
    for name in _LIBRARIES.keys() & sys.modules.keys():
        found[name] = None
        with contextlib.suppress(AttributeError, RuntimeError, NotPicklableError):
            found[name] = pickling.dumps(_LIBRARIES[name][0](sys.modules[name]), name, known=known)
    return found


def install_settings(settings: dict[str, bytes | None]) -> None:
    """Each library gets its own as it is imported, so before any code uses it."""

    def install(module: ModuleType) -> None:
        name = module.__name__
        try:
            _LIBRARIES[name][1](module, pickling.loads(settings[name] or b""))
        except Exception:
            _log.warning(
                'The workers lack the settings of %s. If the envs need them, pass context="fork".',
                name,
            )

    for name in settings:
        when_imported(name, install)


def read_flags() -> tuple[dict[str, object], bool]:
    flags = sys.modules[FLAGS.module].FLAGS
    return flags.flag_values_dict(), flags.is_parsed()


def install_flags(values: dict[str, object], are_parsed: bool) -> None:
    """After the imports, which define them. Most JAX libraries have some."""
    absl = importlib.import_module(FLAGS.module)
    for name, value in values.items():
        if name not in absl.FLAGS:  # the script's, or of a module that may yet define it again
            absl.DEFINE_string(name, None, "", allow_override=True)
        elif absl.FLAGS[name].value is value:
            continue
        absl.FLAGS[name].value, absl.FLAGS[name].using_default_value = value, False
    if are_parsed:
        absl.FLAGS.mark_as_parsed()
