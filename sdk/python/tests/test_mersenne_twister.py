"""Whether a generator of `random` was seeded can be read from its state."""

import random

import pytest

from schedhost import _mersenne_twister


@pytest.mark.parametrize("draws", [0, 1, 5000])
@pytest.mark.parametrize("seed", [None, 0, 42, 2**70, "trial 3"])
def test_only_a_chosen_seed_is_recognised(seed, draws):
    generator = random.Random(seed)
    for _ in range(draws):
        generator.random()
    assert _mersenne_twister.was_seeded(_mersenne_twister.state_words(generator), 20) == (
        seed is not None
    )
