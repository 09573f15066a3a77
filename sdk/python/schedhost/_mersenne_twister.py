"""Detects whether a script seeded a Mersenne Twister, or the system filled it at random.

Python's `random` keeps no seed. But it makes its state from a key of 624 words, which is random if
the system supplied it, and is the seed's few words over and over if a script did. The steps of the
reference algorithm (mt19937ar.c) can be undone, so the key can be read back from the state.
"""

from __future__ import annotations

import random
from functools import cache

# These are the constants N, M and MATRIX_A of the reference algorithm.
WORDS = 624
_MIDDLE = 397
_MATRIX = 0x9908B0DF
_TOP_BIT = 1 << 31
_MASK = (1 << 32) - 1


def was_seeded(generator_state: tuple[int, ...], max_twists: int) -> bool:
    """Returns whether a state came from a chosen seed, at most `max_twists` twists ago.

    A twist replaces the whole state, which happens once for every 624 words that are drawn.
    """
    state = list(generator_state[:WORDS])
    for _ in range(max_twists + 1):
        key = _recover_key(state)
        # The key of a chosen seed repeats a few words, and a random key has almost no repeats.
        if len(set(key)) < len(key) / 2:
            return True
        _undo_twist(state)
    return False


def state_words(generator: random.Random) -> tuple[int, ...]:
    """Returns the generator's state without its last number, which is only the position in it."""
    return tuple(random.Random.getstate(generator)[1][:WORDS])


def _recover_key(state: list[int]) -> list[int]:
    """Undoes `init_by_array`, apart from the first words, which that function writes twice."""
    start = _state_before_key()
    keyed = {
        i: ((state[i] + i) & _MASK) ^ _scramble(state[i - 1], 1566083941) for i in range(3, WORDS)
    }
    return [
        (keyed[i] - (start[i] ^ _scramble(keyed[i - 1], 1664525))) & _MASK for i in range(4, WORDS)
    ]


@cache
def _state_before_key() -> list[int]:
    state = [19650218]
    for i in range(1, WORDS):
        state.append((_scramble(state[-1], 1812433253) + i) & _MASK)
    return state


def _scramble(word: int, factor: int) -> int:
    return ((word ^ (word >> 30)) * factor) & _MASK


def _undo_twist(state: list[int]) -> None:
    def joined(i: int) -> int:
        """Returns the top bit of the old word `i`, with the other bits of the next one."""
        twisted = state[i] ^ state[(i + _MIDDLE) % WORDS]
        return ((twisted ^ _MATRIX) << 1 | 1) if twisted & _TOP_BIT else twisted << 1

    for i in reversed(range(WORDS)):
        state[i] = joined(i) & _TOP_BIT | joined(i - 1) & (_TOP_BIT - 1)
