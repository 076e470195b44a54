"""Join or start Ray, and decide how many actors to run and where."""

from __future__ import annotations

import math
import os
import secrets
import signal
import threading
import time
from collections import Counter
from collections.abc import Iterable
from typing import Any

from shmvec._base import machine
from shmvec._base.errors import needing_extra
from shmvec._engine.transport.ray_options import RayBackend

with needing_extra("ray", "ray"):
    import ray as ray
    from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_get, _internal_kv_put
    from ray.util.scheduling_strategies import (
        NodeAffinitySchedulingStrategy,
        PlacementGroupSchedulingStrategy,
    )

# A Ray that shmvec starts reports nothing, and the second switch keeps it on loopback.
_PRIVATE_RAY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_LEAST_ACTOR_BYTES = 50_000_000  # an interpreter with Ray and numpy
_LOOK_SECONDS = 0.2
_KEEPS_GPUS_VISIBLE = (2, 61)  # the first release that we have seen do so


class Session:
    """One pool's hold on Ray. The last to let go undoes `ray.init`, if shmvec called it."""

    _holders = 0
    _job: tuple[str, str] | None = None  # of the `ray.init` that shmvec called
    is_private = False  # whether shmvec also started the cluster

    def __init__(self, address: str | None) -> None:
        if not ray.is_initialized():
            _init(address or os.environ.get("RAY_ADDRESS"))
            Session.is_private = not (address or os.environ.get("RAY_ADDRESS"))
            Session._job, Session._holders = _job(), 0
        elif _job() != Session._job:
            Session.is_private = False
        self._own_job = _job()
        self._counted = self._own_job == Session._job
        Session._holders += self._counted

    @property
    def alive(self) -> bool:
        """False once the user has shut this Ray down. Any call would then start a new one."""
        return bool(ray.is_initialized()) and _job() == self._own_job

    def release(self) -> None:
        if self._counted and self.alive:
            self._counted = False
            Session._holders -= 1
            if not Session._holders:
                ray.shutdown()


class Cancellation:
    """A busy actor takes no call, so it looks in Ray's store, which has only private names."""

    def __init__(self) -> None:
        self._key, self._is_stored, self._look_due = f"shmvec-{secrets.token_hex(8)}", False, 0.0

    def set(self, request_id: int) -> None:
        self._is_stored = True
        _internal_kv_put(self._key, str(request_id))

    def is_set(self, request_id: int) -> bool:
        """In an actor, which has a copy."""
        if time.monotonic() < self._look_due:
            return False
        self._look_due = time.monotonic() + _LOOK_SECONDS
        return bool(_internal_kv_get(self._key) == str(request_id).encode())

    def remove(self) -> None:
        if self._is_stored:
            _internal_kv_del(self._key)


def _job() -> tuple[str, str]:
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def _init(address: str | None) -> None:
    on_terminate = signal.getsignal(signal.SIGTERM)
    added = {} if address else {k: v for k, v in _PRIVATE_RAY.items() if k not in os.environ}
    os.environ.update(added)
    constants = ray._private.ray_constants  # noqa: SLF001 - Ray has read that switch on import
    open_to_others = getattr(constants, "ENABLE_RAY_CLUSTER", True)
    try:
        if address:
            ray.init(address)
        else:
            constants.ENABLE_RAY_CLUSTER = False
            ray.init("local", num_cpus=machine.usable_cores(), include_dashboard=False)
    finally:
        constants.ENABLE_RAY_CLUSTER = open_to_others
        for name in added:
            del os.environ[name]
        if on_terminate is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_terminate)  # Ray installs a handler of its own


def reserved(settings: RayBackend) -> dict[str, float]:
    """Return what one actor reserves, by Ray's names."""
    amounts = {"CPU": settings.num_cpus, "GPU": settings.num_gpus, **(settings.resources or {})}
    return {name: amount for name, amount in amounts.items() if amount}


def runtime_env(settings: RayBackend) -> dict[str, object]:
    """Older Rays hide the GPUs from an actor that reserves none, unless told not to."""
    chosen: dict[str, Any] = dict(settings.runtime_env or {})
    release = tuple(int(part) for part in ray.__version__.split(".")[:2])
    if not settings.num_gpus and release < _KEEPS_GPUS_VISIBLE:
        keep = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
        chosen["env_vars"] = keep | dict(chosen.get("env_vars") or {})
    return chosen


def token_memory(settings: RayBackend) -> int | None:
    """Ray puts an actor that reserves nothing on a random node, whatever its strategy says.

    One byte prevents that. A placement group needs none, and its bundles may have none to give.
    """
    in_group = isinstance(settings.placement, PlacementGroupSchedulingStrategy)
    return None if in_group or reserved(settings) else 1


def beside_an_actor(settings: RayBackend, node: str) -> dict[str, object]:
    """Return the options of a small task that runs on an actor's node."""
    strategy = NodeAffinitySchedulingStrategy(node, soft=False)
    return {"num_cpus": 0, "runtime_env": runtime_env(settings), "scheduling_strategy": strategy}


def capacity(needs: dict[str, float]) -> int:
    """Return how many actors with these needs fit on the cluster when it is empty."""
    return sum(
        min(int(node["Resources"].get(name, 0) / amount + 1e-9) for name, amount in needs.items())
        for node in ray.nodes()
        if node["Alive"]
    )


def require_room(settings: RayBackend, count: int) -> None:
    """Refuse so many more actors if they cannot fit. A cluster grows only for what is reserved."""
    if Session.is_private:
        machine.require_room(count, _LEAST_ACTOR_BYTES)
    elif not reserved(settings):
        room = ray.cluster_resources().get("memory", math.inf)
        machine.require_memory(count, _LEAST_ACTOR_BYTES, room)


def default_workers(settings: RayBackend) -> int:
    """Return one for each of the cluster's CPUs, or as many as fit."""
    return max(capacity(reserved(settings) | {"CPU": max(settings.num_cpus, 1)}), 1)


def shortage(settings: RayBackend, count: int) -> str:
    def shown(amounts: dict[str, float]) -> dict[str, float]:
        return {name: amounts.get(name, 0.0) for name in ("CPU", *reserved(settings))}

    return (
        f"{count} actor(s) asked for {reserved(settings) or 'no resources'} each, with placement "
        f"{settings.placement!r}. Free in the cluster: {shown(ray.available_resources())}, "
        f"of {shown(ray.cluster_resources())}. A smaller num_workers asks for less"
    )


def placement(
    settings: RayBackend, taken: Iterable[str | None], suspect: str | None
) -> tuple[object, str | None]:
    """Return a scheduling strategy for one more actor, and its node if we chose one."""
    if settings.placement != "spread":
        return ("DEFAULT" if settings.placement == "pack" else settings.placement), None
    cpus = {
        node["NodeID"]: node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]
    }
    if reserved(settings) or not any(cpus.values()):
        return "SPREAD", None
    # Ray sees no load from actors that reserve nothing, so share them out by each node's CPUs.
    # The node where an actor has just died may be dead too, without Ray knowing yet.
    load = Counter(taken)
    chosen = min(
        (node for node in cpus if cpus[node]),
        key=lambda node: (node == suspect, load[node] / cpus[node], node),
    )
    return NodeAffinitySchedulingStrategy(chosen, soft=True), chosen
