"""Open what shmvec 0.3 saved. It named our private code and attributes as they were called then."""

from __future__ import annotations

import functools
import io
import pickle
from typing import Any, Final

from shmvec._base.leaves import join_leaves, take_leaf
from shmvec._base.store import Columns
from shmvec._base.trees import Tree, in_dicts, outline_of
from shmvec._snapshot import code, earlier, names
from shmvec._snapshot.blobs import Blobs
from shmvec._snapshot.earlier import Old
from shmvec._snapshot.loading import Loading, Unpickler

# For each of our classes in names.py: its state by its old attributes, and its old machinery.
ATTRIBUTES: Final[dict[str, tuple[dict[str, str], str]]] = {
    "shard": ({"over": "_over", "obs": "_obs"}, "*"),
    "game": ({"shown": "_shown", "columns": "_columns", "playing": "_playing"}, "*"),
    "wrapper": ({}, "env _mode _obstacle"),
    "batch wrapper": (
        {"resets due": "_tracker._due"},
        "_padded _inner_tree _kept _repeats _everyone _latest",
    ),
    "normalizer": ({}, "_pending"),
    "normalize observation": ({}, "_restored_obs"),
    "normalize reward": ({"gamma": "_gamma", "returns": "_returns"}, ""),
    "episode statistics": (
        {
            "complete": "_complete",
            "returns": "_returns",
            "lengths": "_lengths",
            "started": "_started",
        },
        "",
    ),
    "transitions": (
        {
            "steps": "_steps",
            "observations": "_observations.batches",
            "sends": "_sends.batches",
            "paths of extras": "_extra_paths",
            "shown at": "_shown_at",
            "sent at": "_sent_at",
        },
        "_before_sending _action_tree _split",
    ),
    "model rollout": (
        {
            "model": "_model",
            "reward function": "_reward_fn",
            "termination function": "_termination_fn",
            "generator": "_rng",
            "starts": "_starts",
            "size": "_size",
            "row numbers": "_numbers",
            "horizons": "_horizons",
            "states": "_state",
            "steps": "_steps",
            "due": "_due",
            "were reset": "_real.were_reset",
        },
        "_dynamics _tree _split _env_rewards _env_terminates _limits _queue _errors _holds_resets "
        "_everyone _first",
    ),
}


def fields(old: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a `Snapshot`."""
    for env in old["envs"]:
        stack = env["kind"]["stack of wrappers and env"]
        # It did not count a proxy or what that wraps as layers, but saved them as an attribute.
        env["recipe"], env["is new"] = _recipe(env["recipe"]) | {"count": len(stack) or None}, False
        if old["pool"]["kind of pool"] != "env":  # the first was our own, around a shard or a game
            env["kind"] = env["kind"] | {"stack of wrappers and env": stack[1:]}
    for wrapper in old["wrappers"]:
        wrapper["recipe"] = _recipe(wrapper["recipe"])
    return old | {"collector": old["collector"] and _recipe(old["collector"])}


def entries(old: list[tuple[int, str, Any]], layers: list[object]) -> list[tuple[int, str, Any]]:
    """Return the entries that format 2 would have had. Ours are under the name `names.OWN`."""
    new = [(at, name, _beside(name, value)) for at, name, value in old if at < 0]
    for at, layer in enumerate(layers):
        attributes = {name: value for owner, name, value in old if owner == at}
        stored = filter(None, map(names.stored_class, type(layer).__mro__))
        tables = [] if "" in attributes else [ATTRIBUTES[x] for x in stored if x in ATTRIBUTES]
        paths = {name: path for state, _ in tables for name, path in state.items()}
        own = {name: _at(attributes, path) for name, path in paths.items()}
        ours = {name for _, machinery in tables for name in machinery.split()}
        ours |= {path.partition(".")[0] for path in paths.values()}
        new += [(at, x, y) for x, y in attributes.items() if x not in ours and "*" not in ours]
        if attributes and "" not in attributes:  # it did not say, so all that it lacks goes
            new.append((at, names.ABSENT, list(getattr(layer, "__dict__", ()))))
        if tables:
            state = {name: value for name, value in own.items() if value is not Old}
            new.append((at, names.OWN, state if "*" in ours else {"logic": _logic(state, old)}))
    return new


def replayable(old: tuple[Any, ...]) -> dict[str, Any]:
    """Return the state of a `Replayable`."""
    start, moves, arrival, plain = old
    start = start | {
        "recipe": _recipe(start["recipe"]),
        "blobs": Blobs(start["blobs"]),
        "torch": None,
    }
    moves = [("seed np_random" if kind == "seed" else kind, value) for kind, value in moves]
    return {"start": start, "moves": moves, "arrival": arrival, "plain": plain, "attributes": {}}


class OldLoading(Loading):
    def unpickler(self, file: io.BytesIO) -> pickle.Unpickler:
        return _OldUnpickler(file, self)

    def class_from(self, by_value: bytes) -> type:
        return super().class_from(by_value[1:])  # after a tag

    def resolve(self, reference: tuple[Any, ...]) -> object:
        is_globals = reference[0] == "globals"
        return code.space_of(reference[1]) if is_globals else super().resolve(reference)


class _OldUnpickler(Unpickler):
    def find_class(self, module: str, name: str) -> object:
        if module.partition(".")[0] != "shmvec":
            return super().find_class(module, name)
        stored = earlier.NAMES.get(f"{module}:{name}")
        if stored == "class":
            return functools.partial(names.named(stored), self.loading)
        return names.named(stored) if stored else Old


def _recipe(pieces: list[bytes]) -> dict[str, Any]:
    return {"format": 1, "pieces": pieces}


def _at(attributes: dict[str, Any], path: str) -> object:
    """Return `Old` for what is not there."""
    first, _, rest = path.partition(".")
    found = attributes.get(first, Old)
    return getattr(found, rest, Old) if rest else found


def _logic(state: dict[str, Any], entries: list[tuple[int, str, Any]]) -> dict[str, Any]:
    """Return the state of a vector wrapper's stage."""
    if "started" in state:
        clocks = [value for at, name, value in entries if (at, name) == (-1, "clock") and value]
        return state | {
            "ages": max(clocks or state["started"]) - state["started"]
        }  # a shard has none
    if "sends" not in state:
        return state
    # Transitions were places in two logs of batches.
    seen, sent = (
        [join_leaves(parts) for parts in zip(*(leaves for _, leaves in state[x]), strict=True)]
        for x in ("observations", "sends")
    )
    steps = [
        [
            *flags,
            *(
                take_leaf(x, at)
                for xs, at in ((seen, obs), (seen, after), (sent, action))
                for x in xs
            ),
        ]
        for *flags, obs, after, action in state["steps"]
    ]
    paths, stores = state["paths of extras"], {}
    outline = outline_of(in_dicts((path, None) for path in paths))
    order = [paths.index(leaf.path) - len(paths) for leaf in Tree.of(outline).leaves]
    for each in (*steps, sent) if sent and order else ():
        each[-len(order) :] = [each[at] for at in order]
    for name, log in (("shown", seen), ("sent", sent)):
        stores[name] = Columns(name, state[f"{name} at"].shape)
        stores[name].put(slice(None), [take_leaf(x, state[f"{name} at"].clip(0)) for x in log])
    known = {"has obs": state["shown at"] >= 0, "has action": state["sent at"] >= 0}
    return (
        state
        | known
        | {x: y.stores for x, y in stores.items()}
        | {"steps": steps, "extras": outline}
    )


def _beside(name: str, old: Any) -> object:  # noqa: ANN401 - whatever was stored
    if name == "generators":
        return old and pickle.dumps(old)
    if name == "row":
        obs, info, final, has_ended = old
        last_info = final[1] if final else info
        is_lost = type(last_info) is dict and last_info.keys() == {"restarted"}
        return obs, info, final, has_ended, bool(final), is_lost and last_info["restarted"] is True
    if name != "collector":
        return old
    position, totals, noise, pending = old
    sums = [{"leaves": x["leaves"], "counts": x["_counts"], "sums": x["_sums"]} for x in pending]
    return {**position, **totals, "noise": noise, "pending": sums}
