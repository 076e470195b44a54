"""EnvPool's Atari tasks, from ale-py and Gymnasium's preprocessing."""

from __future__ import annotations

import dataclasses
import importlib.util
from collections import deque
from typing import Any, Final

import gymnasium
import numpy as np

from shmvec._base.arguments import Options
from shmvec._base.checks import check_count
from shmvec._base.errors import needing_extra
from shmvec._base.infos import Infos
from shmvec._base.trees import Array

NEW_GAME: Final = {"new_game": True}  # reset options; without them a lost life's game goes on
_FIRE = 1


@dataclasses.dataclass(frozen=True)
class AtariOptions:
    """EnvPool's names and defaults."""

    max_episode_steps: int = 27_000
    stack_num: int = 4
    frame_skip: int = 4
    noop_max: int = 30
    img_height: int = 84
    img_width: int = 84
    gray_scale: bool = True
    episodic_life: bool = False
    reward_clip: bool = False
    use_fire_reset: bool = True
    full_action_space: bool = False
    repeat_action_probability: float = 0.0
    mode: int = -1
    difficulty: int = -1
    render_mode: str | None = None

    def __post_init__(self) -> None:
        for name in ("max_episode_steps", "stack_num", "frame_skip", "img_height", "img_width"):
            check_count(name, getattr(self, name), minimum=1)
        check_count("noop_max", self.noop_max, minimum=0)


OPTION_NAMES: Final = frozenset(field.name for field in dataclasses.fields(AtariOptions))


def is_atari(task_id: str) -> bool:
    """Return whether this is one of EnvPool's Atari ids, such as "Pong-v5"."""
    if task_id in gymnasium.registry or not task_id.endswith("-v5") or {"/", ":"} & set(task_id):
        return False
    with needing_extra("atari", "ale_py"):
        import ale_py  # noqa: F401 - it registers the games
    return _ale_id(task_id) is not None


def task_ids() -> list[str]:
    if importlib.util.find_spec("ale_py") is None:
        return []
    import ale_py  # noqa: F401

    names = [each[4:] for each in gymnasium.registry if each.startswith("ALE/")]
    return [name.replace("3D", "3d") for name in names]


def _ale_id(task_id: str) -> str | None:
    """The two spell a few names with other capitals."""
    wanted = f"ALE/{task_id}".lower()
    return next((each for each in gymnasium.registry if each.lower() == wanted), None)


class AtariTask(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, task_id: str, options: AtariOptions) -> None:
        with needing_extra("atari", "cv2"):
            import cv2  # noqa: F401 - the preprocessing needs it
        import ale_py

        game = gymnasium.make(
            _ale_id(task_id) or task_id,
            frameskip=1,
            obs_type="grayscale" if options.gray_scale else "rgb",
            full_action_space=options.full_action_space,
            repeat_action_probability=float(options.repeat_action_probability),
            mode=None if options.mode < 0 else options.mode,
            difficulty=None if options.difficulty < 0 else options.difficulty,
            max_num_frames_per_episode=None,
            render_mode=options.render_mode,
        )
        core: Any = game.unwrapped
        meanings = core.get_action_meanings()
        self._has_noop = meanings[0] == "NOOP"  # Gymnasium's no-ops need it to be an action
        self._noop, self._fire = ale_py.Action.NOOP, ale_py.Action.FIRE
        super().__init__(
            gymnasium.wrappers.AtariPreprocessing(
                game,
                noop_max=options.noop_max * self._has_noop,
                frame_skip=options.frame_skip,
                screen_size=(options.img_width, options.img_height),
                grayscale_obs=options.gray_scale,
                grayscale_newaxis=True,
            )
        )
        self._ale = core.ale
        self._options = options
        self._fires = options.use_fire_reset and meanings[_FIRE : _FIRE + 1] == ["FIRE"]
        self._frames: deque[Any] = deque(maxlen=options.stack_num)
        self._elapsed = 0
        self._only_lost_a_life = False
        self._unreported = 0.0  # points scored during a reset; the next step reports them
        channels = options.stack_num * (1 if options.gray_scale else 3)
        shape = (channels, options.img_height, options.img_width)
        self.observation_space = gymnasium.spaces.Box(0, 255, shape, np.uint8)

    def reset(self, *, seed: int | None = None, options: Options = None) -> tuple[Array, Infos]:
        goes_on = self._only_lost_a_life and seed is None and options != NEW_GAME
        self._only_lost_a_life = False
        if goes_on and self._play_on():
            self._frames.append(self._screen().transpose(2, 0, 1))
            return np.concatenate(self._frames), self._info(0.0, False)
        frame, self._elapsed, self._unreported = self.env.reset(seed=seed)[0], 0, 0.0
        if not self._has_noop and self._play_on():
            frame = self._screen()
        if self._fires:
            frame, reward, *_ = self.env.step(_FIRE)
            self._unreported += float(reward)
        self._frames.extend([frame.transpose(2, 0, 1)] * self._options.stack_num)
        return np.concatenate(self._frames), self._info(0.0, False)

    def step(self, action: int) -> tuple[Array, float, bool, bool, Infos]:
        options, lives = self._options, self._ale.lives()
        frame, points, game_over, *_ = self.env.step(action)
        reward, self._unreported = float(points) + self._unreported, 0.0
        self._frames.append(frame.transpose(2, 0, 1))
        self._elapsed += 1
        truncated = self._elapsed >= options.max_episode_steps
        # Some games show no lives left for a few frames before they are over.
        lost_a_life = options.episodic_life and 0 < self._ale.lives() < lives
        self._only_lost_a_life = lost_a_life and not (game_over or truncated)
        shown = float(np.sign(reward)) if options.reward_clip else reward
        info = self._info(reward, game_over)
        return np.concatenate(self._frames), shown, game_over or lost_a_life, truncated, info

    def _play_on(self) -> bool:
        """Play some frames of no-ops and one of FIRE, and return whether the game is still on."""
        limit = self._options.noop_max
        noops = int(self.np_random.integers(1, limit + 1)) - self._fires if limit else 0
        for action in [self._noop] * noops + [self._fire] * self._fires:
            self._unreported += self._ale.act(action)
        return not self._ale.game_over()

    def _screen(self) -> Array:
        import cv2

        options = self._options
        screen = self._ale.getScreenGrayscale() if options.gray_scale else self._ale.getScreenRGB()
        size = (options.img_width, options.img_height)
        return np.atleast_3d(cv2.resize(screen, size, interpolation=cv2.INTER_AREA))

    def _info(self, reward: float, game_over: bool) -> Infos:
        return {
            "lives": np.int32(self._ale.lives()),
            "reward": np.float32(reward),
            "terminated": np.int32(game_over),
            "ram": self._ale.getRAM(),
            "elapsed_step": np.int32(self._elapsed),
        }
