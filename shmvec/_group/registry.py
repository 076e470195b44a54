"""Give a worker the caller's Gymnasium registrations, without importing what they refer to."""

from __future__ import annotations

import warnings
from typing import Any, TypeAlias

from gymnasium.envs.registration import EnvSpec, registry

from shmvec._data import pickling

# By env id: the fields that Gymnasium reads when it searches, and the pickled spec or why not.
Registrations: TypeAlias = "dict[str, tuple[dict[str, Any], bytes | str]]"

_SEARCH_FIELDS = ("id", "namespace", "name", "version")


class RegistrationError(Exception):
    """A registration that the caller made cannot be had in this process."""


def export_registrations() -> Registrations:
    exported: Registrations = {}
    for env_id, spec in list(registry.items()):
        try:
            content: bytes | str = pickling.dumps(spec, f"the registration of {env_id}")
        except Exception as error:
            content = str(error)
        exported[env_id] = ({name: getattr(spec, name) for name in _SEARCH_FIELDS}, content)
    return exported


def install_registrations(registrations: Registrations) -> None:
    for env_id, (fields, content) in registrations.items():
        spec = object.__new__(_LazySpec)
        object.__getattribute__(spec, "__dict__").update(fields, _content=content)
        registry[env_id] = spec
    # Importing an env's package registers its ids a second time.
    warnings.filterwarnings("ignore", message=".*Overriding environment .* already in registry")


class _LazySpec(EnvSpec):
    """Turns into the real spec on first use: unpickling one may import a large package."""

    def __getattribute__(self, name: str) -> Any:
        fields = object.__getattribute__(self, "__dict__")
        if name in _SEARCH_FIELDS:
            return fields[name]
        content = fields["_content"]
        if isinstance(content, str):
            raise RegistrationError(content)
        try:
            spec = pickling.loads(content)
        except Exception as error:
            raise RegistrationError(f"the registration of {fields['id']}: {error!r}") from error
        fields.clear()
        fields.update(vars(spec))
        self.__class__ = type(spec)
        return getattr(self, name)
