"""Functions that the pool can call on an env, inside its worker."""

from __future__ import annotations


def get_through_wrappers(env: object, name: str) -> object:
    lookup = getattr(env, "get_wrapper_attr", None)
    return getattr(env, name) if lookup is None else lookup(name)


def has_attribute(env: object, name: str) -> bool:
    try:
        get_through_wrappers(env, name)
    except AttributeError:
        return False
    return True


def call_or_get(
    env: object, name: str, args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    found = get_through_wrappers(env, name)
    return found(*args, **kwargs) if callable(found) else found


def set_through_wrappers(env: object, name: str, value: object) -> None:
    if hasattr(env, "set_wrapper_attr"):
        env.set_wrapper_attr(name, value)
    else:
        setattr(env, name, value)
