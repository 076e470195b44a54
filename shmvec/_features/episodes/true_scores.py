"""Refuse Atari envs that are set up for training, whose returns would pass for the games' scores.

Layers are known by their names, as SB3, CleanRL and Tianshou each have their own copies.
"""

from __future__ import annotations

from typing import Final

from shmvec._base.envs.layers import layers_of
from shmvec._vector.face import Envs, layers
from shmvec._vector.members import members_of

_GAMES: Final = frozenset({"AtariGame", "AtariEnv"})
_LIVES, _CLIPS = "an episode is one life", "the rewards are clipped"
_LEAVE_OUT = "no {} (for SB3's AtariWrapper, {}=False)"
_WRAPPERS: Final = {
    "EpisodicLifeEnv": (_LIVES, _LEAVE_OUT.format("EpisodicLifeEnv", "terminal_on_life_loss")),
    "ClipRewardEnv": (_CLIPS, _LEAVE_OUT.format("ClipRewardEnv", "clip_reward")),
    "ClipReward": (_CLIPS, "no ClipReward"),
}
# Other envs need not be asked. Hooks hide the names beneath them.
_SIGNS: Final = frozenset({*_GAMES, *_WRAPPERS, "AtariPreprocessing", "Replayable"})


def require_true_scores(envs: Envs) -> None:
    members = members_of(envs)
    if members is None or any(type(x).__name__ == "ModelRollout" for x in layers(envs)):
        return
    described = enumerate(members.pool.descriptions)
    ids = [env_id for env_id, env in described if _SIGNS.intersection(env.layers)]
    found = members.each(_faults_of, ids, "a look at its layers") if ids else []
    if faults := dict.fromkeys(fault for each in found for fault in each):
        causes, cures = (" and ".join(dict.fromkeys(x)) for x in zip(*faults, strict=True))
        raise ValueError(
            f"in these Atari envs {causes}, so the results would not be the games' scores. For "
            f"evaluate and FiniteEpisodes, make other envs, with {cures}."
        )


def _faults_of(env: object) -> list[tuple[str, str]]:
    """Return each cause with its cure."""
    faults, is_atari = [], False
    for layer in layers_of(env, beneath_hooks=True):
        names = {cls.__name__ for cls in type(layer).__mro__}
        is_atari |= not names.isdisjoint(_GAMES)
        faults += [fault for name, fault in _WRAPPERS.items() if name in names]
        if "AtariPreprocessing" in names and getattr(layer, "terminal_on_life_loss", False):
            faults.append((_LIVES, "terminal_on_life_loss=False"))
        options = getattr(layer, "options", None) if "AtariGame" in names else None
        for option, cause in (("episodic_life", _LIVES), ("reward_clip", _CLIPS)):
            if getattr(options, option, False):
                faults.append((cause, f"{option}=False"))
    return faults if is_atari else []
