"""EnvPool's Atari tasks, frame for frame, on ale-py's emulator."""

from __future__ import annotations

import dataclasses
import importlib.util
import operator
from collections import deque
from typing import TYPE_CHECKING, Any, Final, cast

import gymnasium
import numpy as np

from shmvec._base.arguments import Options
from shmvec._base.checks import check_count
from shmvec._base.errors import SnapshotError, is_number, needing_extra
from shmvec._base.infos import Infos
from shmvec._base.trees import Array
from shmvec.adapters._atari.emulator import Emulator

if TYPE_CHECKING:
    from ale_py import ALEInterface

NEW_GAME: Final = {"new_game": True}  # reset options; without them a lost life's game goes on
_NOOP, _FIRE = 0, 1  # as ALE numbers them
_RENDER_MODES = ("human", "rgb_array")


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
        least = {"noop_max": 0, "mode": -1, "difficulty": -1}
        for field in dataclasses.fields(self):
            name, value = field.name, getattr(self, field.name)
            if field.type == "int":
                if value is None:
                    raise ValueError(f"{name} must be an integer, not None")
                check_count(name, value, minimum=least.get(name, 1))
            elif field.type == "bool" and value not in (True, False):
                raise ValueError(f"{name} must be True or False, not {value!r}")
        if not (is_number(chance := self.repeat_action_probability) and 0 <= chance <= 1):
            raise ValueError(f"repeat_action_probability must be from 0 to 1, not {chance!r}")
        if self.render_mode not in (None, *_RENDER_MODES):
            raise ValueError(f"render_mode must be in {_RENDER_MODES}, not {self.render_mode!r}")


OPTION_NAMES: Final = frozenset(field.name for field in dataclasses.fields(AtariOptions))


def game_of(task_id: str) -> str | None:
    """Return ALE's name for the game, if this is one of EnvPool's Atari ids, such as "Pong-v5"."""
    if task_id in gymnasium.registry or not task_id.endswith("-v5") or {"/", ":"} & set(task_id):
        return None
    with needing_extra("atari", "ale_py"):
        import ale_py  # noqa: F401 - it registers the games
    wanted = f"ALE/{task_id}".lower()  # the two spell a few names with other capitals
    found = (x.kwargs["game"] for name, x in gymnasium.registry.items() if name.lower() == wanted)
    return next(found, None)


def task_ids() -> list[str]:
    if importlib.util.find_spec("ale_py") is None:
        return []
    import ale_py  # noqa: F401

    names = [each[4:] for each in gymnasium.registry if each.startswith("ALE/")]
    return [name.replace("3D", "3d") for name in names]


@dataclasses.dataclass
class _Progress:
    """Of one whole game. Snapshots store these names."""

    steps: int = 0
    score: float = 0.0
    unpaid: float = 0.0  # points scored between two lives, which the next step pays
    held: int = _NOOP  # the action of the latest frame
    is_over: bool = False
    next_life: Array | None = None  # its first frame, once a life is lost
    last_picture: Array | None = None  # and what `render` shows until it starts


class AtariGame(gymnasium.Env[Array, int]):
    """An episode is a game, or with `episodic_life` a life.

    A reset right after a lost life goes on with the game, unless it has a seed or `NEW_GAME`. With
    `tells_scores`, a game's last step has `info["episode"]`. `seed` is for a first reset with none.
    """

    def __init__(
        self, game: str, options: AtariOptions, tells_scores: bool = False, seed: int | None = None
    ) -> None:
        with needing_extra("atari", "cv2"):
            import cv2  # noqa: F401
        self.metadata = {"render_modes": [*_RENDER_MODES], "render_fps": 60 / options.frame_skip}
        self.rom, self.options, self.render_mode = game, options, options.render_mode
        self._tells_scores, self._first_seed = tells_scores, seed
        has_window = options.render_mode == "human"
        self._emulator = Emulator(game, options.mode, options.difficulty, has_window)
        ale, is_full = self.ale, options.full_action_space
        actions = ale.getLegalActionSet() if is_full else ale.getMinimalActionSet()
        self._actions: dict[int, int] = dict(enumerate(each.value for each in actions))
        self._meanings = [each.name for each in actions]
        self._fires = bool(options.use_fire_reset) and _FIRE in self._actions.values()
        self._frames = deque[Array](maxlen=int(options.stack_num))
        self._now = _Progress()
        channels = options.stack_num * (1 if options.gray_scale else 3)
        shape = (channels, options.img_height, options.img_width)
        self.observation_space = gymnasium.spaces.Box(0, 255, shape, np.uint8)
        self.action_space = cast("gymnasium.Space[int]", gymnasium.spaces.Discrete(len(actions)))

    @property
    def _saved_kwargs(self) -> dict[str, object]:
        """Where Gymnasium's wrappers keep their arguments, and an evaluation's log looks."""
        return {"game": self.rom, **vars(self.options)}

    @property
    def ale(self) -> ALEInterface:
        return self._emulator.ale

    @property
    def was_real_done(self) -> bool:
        """False right after a lost life, as on SB3's `EpisodicLifeEnv`."""
        return self._now.next_life is None

    def get_action_meanings(self) -> list[str]:
        return list(self._meanings)

    def reset(self, *, seed: int | None = None, options: Options = None) -> tuple[Array, Infos]:
        seed, self._first_seed = self._first_seed if seed is None else seed, None
        super().reset(seed=seed)
        if seed is not None:
            self._emulator.power_on()
        now = self._now
        if now.next_life is None or seed is not None or (options or {}).get("new_game"):
            self._emulator.new_game()
            self._now = _Progress()
            self._warm_up()
            self._frames.extend([self._shrunk(self._screen())] * self.options.stack_num)
        else:
            self._frames.append(now.next_life)
            now.next_life = now.last_picture = None
        return np.concatenate(self._frames), self._info(0.0)

    def step(self, action: int) -> tuple[Array, float, bool, bool, Infos]:
        if (move := self._actions.get(operator.index(action))) is None:
            raise ValueError(f"the action {action} is not in {self.action_space}")
        options, now, ale = self.options, self._now, self.ale
        lives, was_over, points, screens = ale.lives(), now.is_over, now.unpaid, []
        now.unpaid, now.next_life, now.last_picture = 0.0, None, None
        for left in reversed(range(options.frame_skip)):
            points += self._act(move)
            if left < 2:
                screens.append(self._screen())
            if ale.game_over():
                break
        if len(screens) == 2:  # objects flicker
            np.maximum(screens[0], screens[1], out=screens[0])
        self._frames.append(self._shrunk(screens[0]) if screens else self._frames[-1])
        now.steps += 1
        truncated = now.steps >= options.max_episode_steps
        now.is_over = truncated or ale.game_over()
        info = self._info(points)
        # Some games show no lives left for a few frames before they are over.
        lost_a_life = bool(options.episodic_life) and 0 < ale.lives() < lives
        if lost_a_life and not now.is_over:
            self._go_to_next_life()
            if now.is_over:
                points += now.unpaid
                info |= {"reward": np.float32(points), "terminated": np.int32(True)}
        if now.is_over and self._tells_scores and not was_over:
            info["episode"] = {"r": now.score, "l": now.steps}
        reward = float(np.sign(points)) if options.reward_clip else points
        terminated = (now.is_over or lost_a_life) and not truncated
        return np.concatenate(self._frames), reward, terminated, truncated, info

    def render(self) -> Array | None:
        if self.render_mode != "rgb_array":
            return None
        picture = self._now.last_picture
        return self.ale.getScreenRGB() if picture is None else picture.copy()

    def save_state(self) -> dict[str, object]:
        return {
            "task": self._task(),
            "emulator": self._emulator.save(),
            "frames": list(self._frames),
            "progress": dataclasses.asdict(self._now),
            "generator": self.np_random.bit_generator.state,
            "seed": self.np_random_seed,
            "first seed": self._first_seed,
        }

    def load_state(self, state: dict[str, Any]) -> None:
        for name, own in self._task().items():
            if (saved := state["task"].get(name, own)) != own:
                raise SnapshotError(f"it was saved with {name}={saved!r}, but here that is {own!r}")
        self._emulator.load(**state["emulator"])
        self._frames = deque(state["frames"], self._frames.maxlen)
        self._now, self._first_seed = _Progress(**state["progress"]), state["first seed"]
        self.np_random.bit_generator.state = state["generator"]
        self._np_random_seed = state["seed"]

    def _task(self) -> dict[str, object]:
        return {"game": self.rom, **dataclasses.asdict(self.options), "render_mode": None}

    def _act(self, action: int) -> int:
        now, sticks = self._now, self.options.repeat_action_probability
        if not sticks or self.np_random.random() >= sticks:
            now.held = action
        now.score += (points := self._emulator.act(now.held))
        return points

    def _warm_up(self) -> int:
        """Play up to `noop_max` frames of no-ops, the last being FIRE, and return their points."""
        limit = self.options.noop_max
        noops = int(self.np_random.integers(1, limit + 1)) - self._fires if limit else 0
        return sum(map(self._act, [_NOOP] * noops + [_FIRE] * self._fires))

    def _go_to_next_life(self) -> None:
        """Not left to the reset: the game may end on the way, and only a step can tell of that."""
        now, picture = self._now, self.render()
        now.unpaid, now.last_picture = float(self._warm_up()), picture
        now.is_over = self.ale.game_over()
        now.next_life = None if now.is_over else self._shrunk(self._screen())

    def _screen(self) -> Array:
        return self.ale.getScreenGrayscale() if self.options.gray_scale else self.ale.getScreenRGB()

    def _shrunk(self, screen: Array) -> Array:
        import cv2

        size = (self.options.img_width, self.options.img_height)
        small = cv2.resize(screen, size, interpolation=cv2.INTER_AREA)
        return np.atleast_3d(small).transpose(2, 0, 1)

    def _info(self, reward: float) -> Infos:
        ale = self.ale
        return {
            "lives": np.int32(ale.lives()),
            "reward": np.float32(reward),
            "terminated": np.int32(ale.game_over()),
            "ram": ale.getRAM(),
            "elapsed_step": np.int32(self._now.steps),
        }
