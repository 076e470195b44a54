"""Libraries' settings, which a fork would inherit and a clean template has to be told."""

from __future__ import annotations

import contextlib
import logging
import operator
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from shmvec._base.errors import NotPicklableError
from shmvec._base.objects import pickling, script
from shmvec._engine.inherit.import_hooks import when_imported

_log = logging.getLogger("shmvec")
_TORCH_SWITCHES = ("mkldnn.enabled", "cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic")


def _settings_of_torch(torch: ModuleType) -> dict[str, object]:
    return {
        "dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "warn only": torch.is_deterministic_algorithms_warn_only_enabled(),
        "precision": torch.get_float32_matmul_precision(),
        "gradients": torch.is_grad_enabled(),
        "device": str(torch.empty(0).device),
        "validation": torch.distributions.Distribution._validate_args,
        **{name: operator.attrgetter(name)(torch.backends) for name in _TORCH_SWITCHES},
    }


def _set_torch(torch: ModuleType, values: dict[str, object]) -> None:
    torch.set_grad_enabled(values["gradients"])
    torch.set_default_dtype(getattr(torch, str(values["dtype"])))
    torch.distributions.Distribution.set_default_validate_args(values["validation"])
    if values["device"] != "cpu":
        torch.set_default_device(values["device"])
    if values["deterministic"]:  # asking costs seconds of imports
        torch.use_deterministic_algorithms(True, warn_only=values["warn only"])
    if values["precision"] != torch.get_float32_matmul_precision():
        torch.set_float32_matmul_precision(values["precision"])
    for name in _TORCH_SWITCHES:
        backend, switch = name.split(".")
        setattr(getattr(torch.backends, backend), switch, values[name])


def _set_jax(jax: Any, values: dict[str, object]) -> None:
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


def _plain(values: Any) -> dict[str, object]:
    return {name: value for name, value in dict.items(values) if script.is_plain(value)}


# By module: how to read its settings, and how to set them.
_LIBRARIES: dict[str, tuple[Callable[[Any], object], Callable[[Any, Any], object]]] = {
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
    "flax": (lambda x: x.config._values, lambda x, values: x.config._values.update(values)),
    "torch": (_settings_of_torch, _set_torch),
    "jax": (lambda x: _plain(x.config.values), _set_jax),
    "sklearn": (lambda x: x.get_config(), lambda x, values: x.set_config(**values)),
    "matplotlib": (lambda x: _plain(x.rcParams), lambda x, values: dict.update(x.rcParams, values)),
    "pandas": (
        lambda x: x._config.config._global_config,
        lambda x, values: x._config.config._global_config.update(values),
    ),
    "omegaconf": (
        lambda x: x.basecontainer.BaseContainer._resolvers,
        lambda x, values: x.basecontainer.BaseContainer._resolvers.update(values),
    ),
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

    def install(module: Any) -> None:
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
