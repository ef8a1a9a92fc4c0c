"""Guessing a sequence's next tokens from text that the engine has seen, so that one pass can check several.

The text is every sequence's, so a guess may come from the question, the chain itself, a discarded draft or another
policy's response. A guess is kept only where the sampler chooses the same token, so it changes a result no
more than batching does. What was learnt for one `owner` is never proposed to another.
"""

from array import array
from itertools import islice
from typing import NamedTuple

_PHRASE_TOKENS = (32, 16, 8, 4, 3, 2, 1)
_MAX_PHRASES = 2**18
_MAX_STREAK = 3
_LEARNING_RATE = 1 / 32


class _Sequel(NamedTuple):
    token: int
    streak: int  # times in a row that it followed the phrase; 0 if it has just displaced another


class NgramProposer:
    """The longest known phrase names the next token. How often that proves right is learnt from every token."""

    def __init__(self) -> None:
        self._sequels: dict[int, _Sequel] = {}
        # By whether a sequence is sampled, the phrase's length and its sequel's streak.
        self._hit_rates = {
            (sampled, length, streak): (length + streak) / (length + streak + (12 if sampled else 4))
            for sampled in (False, True)
            for length in _PHRASE_TOKENS
            for streak in range(_MAX_STREAK + 1)
        }

    def read(self, keys: "array[int]", owner: int = 0) -> None:
        """Take in a prompt. It may be a chain laid out again, so what it repeats confirms nothing."""
        for index, token in enumerate(keys):
            if token >= 0:  # no image cell
                for phrase in _phrases(keys, index, owner):
                    if (known := self._sequels.get(phrase)) is None or known.token != token:
                        self._remember(phrase, _Sequel(token, 0 if known else 1))

    def learn(self, keys: "array[int]", sampled: bool, owner: int = 0) -> None:
        """The model has just written the last of `keys`."""
        token, judged = keys[-1], False
        for length, phrase in zip(_PHRASE_TOKENS, _phrases(keys, len(keys) - 1, owner), strict=True):
            if (known := self._sequels.get(phrase)) is None:
                self._remember(phrase, _Sequel(token, 1))
                continue
            hit = known.token == token
            if not judged:
                kind, judged = (sampled, length, known.streak), True
                self._hit_rates[kind] += _LEARNING_RATE * (hit - self._hit_rates[kind])
            self._remember(phrase, _Sequel(token, min(known.streak + 1, _MAX_STREAK) if hit else 0))

    def propose(self, keys: "array[int]", sampled: bool, least_chance: float, most: int, owner: int = 0) -> list[int]:
        """Up to `most` tokens, for as long as the chance that all are right is at least `least_chance`."""
        tail, chance = keys[-_PHRASE_TOKENS[0] :], 1.0
        start = len(tail)
        while len(tail) - start < most:
            sequels = zip(_PHRASE_TOKENS, map(self._sequels.get, _phrases(tail, len(tail), owner)), strict=True)
            length, sequel = next((each for each in sequels if each[1]), (0, None))
            if sequel is None or (chance := chance * self._hit_rates[sampled, length, sequel.streak]) < least_chance:
                break
            tail.append(sequel.token)
        return tail[start:].tolist()

    def _remember(self, phrase: int, sequel: _Sequel) -> None:
        if len(self._sequels) >= _MAX_PHRASES:
            self._sequels = dict(islice(self._sequels.items(), _MAX_PHRASES // 2, None))
        self._sequels[phrase] = sequel


def _phrases(keys: "array[int]", end: int, owner: int) -> list[int]:
    """A hash of each phrase that ends before `end`, longest first."""
    tail = tuple(keys[max(0, end - _PHRASE_TOKENS[0]) : end])
    return [hash((owner, length, tail[-length:])) for length in _PHRASE_TOKENS]
