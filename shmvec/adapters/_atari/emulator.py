"""ALE's emulator, with a state that comes back exactly.

ALE's own leaves out the screen, and whether a frame was cut short. Q*bert and Tetris then play on
differently. So ours is one of those from a moment ago, and the moves since, which bring the rest.
"""

from __future__ import annotations

import pickle
from collections import deque
from typing import TYPE_CHECKING, Final, TypeAlias

from shmvec._base.errors import SnapshotError
from shmvec._base.trees import digest_of

if TYPE_CHECKING:
    from ale_py import ALEState

# A stretch of play: where it began, or None for at power-on, and its moves.
_Leg: TypeAlias = "tuple[ALEState | None, bytearray]"
_Stored: TypeAlias = tuple[bytes, bytes]
_LEG_FRAMES: Final = 16
_LEGS: Final = 5
_NEW_GAME: Final = 255  # among the moves, which are otherwise ALE's actions
# ALE saves the one's counts of strokes as booleans, and rounds the other's clock.
_FROM_THE_START: Final = ("miniature_golf", "pitfall2")


class Emulator:
    """Its actions never stick, as ALE's state lacks the previous one too."""

    _game: _Leg  # the whole of it
    _legs: deque[_Leg]  # the latest, across games

    def __init__(self, rom: str, mode: int, difficulty: int, has_window: bool) -> None:
        import ale_py

        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # or each worker says hello
        self.ale = ale_py.ALEInterface()
        self.ale.setFloat("repeat_action_probability", 0.0)
        self.ale.setBool("display_screen", has_window)
        self.ale.setBool("sound", has_window)
        self._rom, self._mode, self._difficulty = rom, mode, difficulty
        self._load_rom()

    def power_on(self) -> None:
        """Forget all earlier games, some of which a new game would remember."""
        if self._game[1]:  # loading takes as long as hundreds of steps
            self._load_rom()

    def new_game(self) -> None:
        self._game = self.ale.cloneState() if self._game[1] else None, bytearray()
        self._note(_NEW_GAME)
        self.ale.reset_game()

    def act(self, action: int) -> int:
        """Play one frame, and return its points."""
        self._note(action)
        return self.ale.act(action)

    def save(self) -> dict[str, object]:
        game, *legs = ((pickle.dumps(x), bytes(moves)) for x, moves in (self._game, *self._legs))
        end = pickle.dumps(self.ale.cloneState())
        return {"game": game, "legs": legs, "end": end, "screen": digest_of(self.ale.getScreen())}

    def load(self, game: _Stored, legs: list[_Stored], end: bytes, screen: str) -> None:
        """Replay the last two legs. If that does not arrive, more of them, and at last the game.

        A try fails if the frame before it was cut short, there or here. Here, a try mends that.
        """
        whole, *recent = ((pickle.loads(x), bytearray(moves)) for x, moves in (game, *legs))
        counts = () if self._rom in _FROM_THE_START else (2, *range(2, _LEGS + 1))
        for chosen in [*(recent[-count:] for count in counts), [whole], [whole]]:
            self._replay(chosen)
            is_there = self.ale.cloneState().equals(pickle.loads(end))
            if is_there and digest_of(self.ale.getScreen()) == screen:
                self._game, self._legs = whole, deque(recent, _LEGS)
                return
        raise SnapshotError(
            "a replay did not arrive where the game was. Has a wrapper moved the emulator, or is "
            "this another version of ale-py?"
        )

    def _load_rom(self) -> None:
        from ale_py import roms

        self.ale.loadROM(str(roms.get_rom_path(self._rom)))
        if self._mode >= 0:
            self.ale.setMode(_one_of(self.ale.getAvailableModes(), "mode", self._mode))
        if self._difficulty >= 0:
            known = self.ale.getAvailableDifficulties()
            self.ale.setDifficulty(_one_of(known, "difficulty", self._difficulty))
        self._game = None, bytearray()
        self._legs = deque([(None, bytearray())], _LEGS)

    def _note(self, move: int) -> None:
        if len(self._legs[-1][1]) >= _LEG_FRAMES:
            self._legs.append((self.ale.cloneState(), bytearray()))
        self._legs[-1][1].append(move)
        self._game[1].append(move)

    def _replay(self, legs: list[_Leg]) -> None:
        if (start := legs[0][0]) is None:
            self.power_on()
        else:
            self.ale.restoreState(start)
        for move in b"".join(moves for _, moves in legs):
            if move == _NEW_GAME:
                self.new_game()
            else:
                self.act(move)


def _one_of(known: list[int], name: str, value: int) -> int:
    if value not in known:
        raise ValueError(f"this game has no {name}={value}, only {known}")
    return value
