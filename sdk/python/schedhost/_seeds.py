"""Random numbers that depend on the script's own seed and differ between workers."""

from __future__ import annotations

import gc
import random
import sys
from contextlib import suppress
from typing import Any

_SEED_LIMIT = 2**31
# PyTorch starts from 64 random bits, which are almost never below this. A chosen seed is.
_LARGEST_CHOSEN_TORCH_SEED = 2**40
# The Mersenne Twister renews its state after this many bits.
_BITS_PER_STATE = 624 * 32
# This allows for about 30,000 draws by libraries between the import and the first round.
_STATES_TO_SEARCH = 100

_random_state_at_import = random.getstate()


class Seeds:
    """A record of where the script has left the global generators. Making it changes none."""

    def __init__(self) -> None:
        self._numpy = sys.modules.get("numpy")
        self._torch = sys.modules.get("torch")
        self._from_random = _peek_random()
        self._from_numpy = _peek_numpy(self._numpy) if self._numpy else 0
        self._from_torch = 0
        if self._torch:
            self._from_torch = _peek_torch(self._torch, self._torch.default_generator)

        # A generator that nobody seeded differs on every run, so it must not affect `rnd.seed`.
        seeded = []
        if _is_random_seeded():
            seeded.append(self._from_random)
        if self._numpy and _is_numpy_seeded(self._numpy):
            seeded.append(self._from_numpy)
        if self._torch and self._torch.initial_seed() < _LARGEST_CHOSEN_TORCH_SEED:
            seeded.append(self._from_torch)
        self._from_script = sum(seeded)

    def for_round(self, host_seed: int) -> int:
        """Gives `rnd.seed`, from the host's seed for this slot and round."""
        return (self._from_script + host_seed) % _SEED_LIMIT

    def reseed(self, host_seed: int) -> None:
        """Gives the global generators, and those of random samplers, this worker's own streams."""
        random.seed((self._from_random + host_seed) % _SEED_LIMIT)
        if self._numpy:
            self._numpy.random.seed((self._from_numpy + host_seed) % _SEED_LIMIT)
        if self._torch:
            self._torch.manual_seed((self._from_torch + host_seed) % _SEED_LIMIT)
            for generator in _sampler_generators(self._torch):
                own = _peek_torch(self._torch, generator)
                generator.manual_seed((own + host_seed) % _SEED_LIMIT)


def _peek_random() -> int:
    copy = random.Random()
    copy.setstate(random.getstate())
    return copy.randrange(_SEED_LIMIT)


def _peek_numpy(numpy: Any) -> int:
    state = numpy.random.get_state(legacy=False)
    value = int(numpy.random.randint(_SEED_LIMIT - 1))
    numpy.random.set_state(state)
    return value


def _peek_torch(torch: Any, generator: Any) -> int:
    copy = torch.Generator(generator.device)
    copy.set_state(generator.get_state())
    return int(torch.randint(_SEED_LIMIT, (), generator=copy, device=generator.device))


def _sampler_generators(torch: Any) -> list[Any]:
    """The generators that `DataLoader(shuffle=True, generator=...)` and its like were given.

    Other generators are left alone, since workers may share one on purpose, to split the data.
    """
    data = torch.utils.data
    kinds = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
    generators = [it.generator for it in gc.get_objects() if type(it) in kinds]
    shared = (None, torch.default_generator)
    return list({id(it): it for it in generators if it not in shared}.values())


def _is_random_seeded() -> bool:
    """Python keeps no seed, so this asks whether draws alone explain the generator's state."""
    replay = random.Random()
    replay.setstate(_random_state_at_import)
    # The last number of a state is only the position in it.
    current = random.getstate()[1][:-1]
    for _ in range(_STATES_TO_SEARCH):
        if replay.getstate()[1][:-1] == current:
            return False
        replay.getrandbits(_BITS_PER_STATE)
    return True


def _is_numpy_seeded(numpy: Any) -> bool:
    # `numpy.random.seed` discards the seed sequence that the generator got from the system.
    with suppress(AttributeError):
        return numpy.random.get_bit_generator().seed_seq is None
    # Before NumPy 1.25 the same thing has no public name.
    return numpy.random.mtrand._rand._bit_generator._seed_seq is None
