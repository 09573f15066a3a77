"""Random numbers that depend on the script's own seed and differ between workers."""

from __future__ import annotations

import gc
import random
import re
import sys
from typing import Any

from ._data_loaders import group_samplers, instances_of, reshuffle_iterators, sampler_generators
from ._group import Group
from ._mersenne_twister import WORDS, state_words, was_seeded

_SEED_LIMIT = 2**31
# PyTorch's default seed is 64 random bits, so a seed below this was almost surely chosen.
_LARGEST_CHOSEN_TORCH_SEED = 2**40
# The same holds for NumPy, whose default seed is 128 random bits.
_LARGEST_CHOSEN_NUMPY_SEED = 2**96
# This allows for about 30,000 draws by libraries from a generator that nobody seeded.
_TWISTS_TO_SEARCH = 100
# Searching backwards is slower, so it allows for about 6,000 draws after the seed was set.
_TWISTS_TO_UNDO = 20

_random_state_at_import = random.getstate()


class Seeds:
    """The script's seed: `given`, or else inferred from its generators without changing them."""

    def __init__(self, given: int | None) -> None:
        self._numpy = sys.modules.get("numpy")
        self._torch = sys.modules.get("torch")
        if given is not None:
            self.from_script = mix("script", given)
            self._from_random = mix("random", given)
            self._from_numpy = mix("numpy", given)
            self._from_torch = mix("torch", given)
            self._for_samplers = self._from_torch
            return
        self._for_samplers = 0
        self._from_random = _peek_random(random.getstate())
        self._from_numpy = _peek_numpy(self._numpy) if self._numpy else 0
        self._from_torch = 0
        if self._torch:
            self._from_torch = _peek_torch(self._torch, self._torch.default_generator)
        # A generator that nobody seeded differs on every run, so it must not affect `rnd.seed`.
        seeds = self._global_seeds() + self._script_generator_seeds() or _whole_number_arguments()
        self.from_script = mix(*seeds) if seeds else 0

    def for_round(self, host_seed: int) -> int:
        """Returns `rnd.seed`, from the host's seed for this slot and round."""
        return (self.from_script + host_seed) % _SEED_LIMIT

    def reseed(self, worker_seed: int, group: Group) -> None:
        """Gives the global generators, and those of random samplers, this process's own streams.

        Other generators are left alone, since workers may share one on purpose, to split the data.
        """
        host_seed = process_seed(worker_seed, group)
        random.seed((self._from_random + host_seed) % _SEED_LIMIT)
        if self._numpy:
            self._numpy.random.seed((self._from_numpy + host_seed) % _SEED_LIMIT)
        if self._torch:
            self._torch.manual_seed((self._from_torch + host_seed) % _SEED_LIMIT)
            objects = gc.get_objects()
            for generator in sampler_generators(self._torch, objects):
                sampler_seed = _peek_torch(self._torch, generator) + self._for_samplers
                generator.manual_seed((sampler_seed + host_seed) % _SEED_LIMIT)
            # The processes of a worker split one order among them, so they need the same seed.
            for sampler in group_samplers(self._torch, objects, group):
                sampler.seed = (sampler.seed + worker_seed) % _SEED_LIMIT
            reshuffle_iterators(self._torch, objects)

    def _global_seeds(self) -> list[int]:
        seeds = []
        if _is_random_seeded():
            seeds.append(self._from_random)
        if self._numpy and _is_numpy_seeded(self._numpy):
            seeds.append(self._from_numpy)
        if self._torch and self._torch.initial_seed() < _LARGEST_CHOSEN_TORCH_SEED:
            seeds.append(self._from_torch)
        return seeds

    def _script_generator_seeds(self) -> list[int]:
        """Returns a number for each seeded generator that the script has made and still holds."""
        # Unreachable generators must not count, since the time of their collection varies by run.
        gc.collect()
        objects = gc.get_objects()
        seeds = {
            _peek_random(random.Random.getstate(generator))
            for generator in instances_of(objects, random.Random)
            if generator is not random._inst and was_seeded(state_words(generator), _TWISTS_TO_UNDO)
        }
        if self._numpy:
            seeds.update(_numpy_generator_seeds(self._numpy, objects))
        if self._torch:
            # The garbage collector lists only the objects that refer to PyTorch's generators.
            generators = instances_of(gc.get_referents(*objects), self._torch.Generator)
            initial = (generator.initial_seed() for generator in generators)
            seeds.update(seed for seed in initial if seed < _LARGEST_CHOSEN_TORCH_SEED)
        return sorted(seeds)


def process_seed(worker_seed: int, group: Group) -> int:
    """Returns the host's seed for a worker, made different for each of its processes."""
    return mix(worker_seed, group.rank) if group.rank else worker_seed


def mix(*parts: object) -> int:
    return random.Random(repr(parts)).randrange(_SEED_LIMIT)


def _whole_number_arguments() -> list[int]:
    """Returns the script's whole-number arguments, since one of them may be a seed."""
    values = (argument.rpartition("=")[2] for argument in sys.argv[1:])
    return [int(value) for value in values if re.fullmatch("[0-9]{1,40}", value)]


def _peek_random(state: tuple[Any, ...]) -> int:
    """Returns the number that a generator would draw next, as the other `_peek` functions do."""
    copy = random.Random()
    copy.setstate(state)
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


def _is_random_seeded() -> bool:
    if was_seeded(_random_state_at_import[1], _TWISTS_TO_UNDO):
        return True
    return not _draws_lead_to(random.getstate()[1], _random_state_at_import[1])


def _is_numpy_seeded(numpy: Any) -> bool:
    generator = numpy.random.mtrand._rand._bit_generator
    # `numpy.random.seed` discards the seed sequence that the generator got from the system.
    if generator._seed_seq is None:
        return True
    if not isinstance(generator, numpy.random.MT19937):
        return False
    # `numpy.random.set_state` keeps the sequence, so the state is compared with its first state.
    first = numpy.random.MT19937(generator._seed_seq)
    now = tuple(generator.state["state"]["key"].tolist())
    start = tuple(first.state["state"]["key"].tolist())
    return not _draws_lead_to(now, start)


def _draws_lead_to(state: tuple[int, ...], start: tuple[int, ...]) -> bool:
    """Returns whether draws alone take a Mersenne Twister from `start` to `state`."""
    replay = random.Random()
    replay.setstate((random.Random.VERSION, (*start[:WORDS], WORDS), None))
    for _ in range(_TWISTS_TO_SEARCH):
        if state_words(replay) == state[:WORDS]:
            return True
        replay.getrandbits(32 * WORDS)
    return False


def _numpy_generator_seeds(numpy: Any, objects: list[Any]) -> list[int]:
    seeds = []
    for generator in instances_of(objects, numpy.random.BitGenerator):
        sequence = generator._seed_seq
        if sequence is None and isinstance(generator, numpy.random.MT19937):
            # `RandomState(seed)` keeps only its state.
            seeds.append(mix(generator.state["state"]["key"].tolist()))
        elif isinstance(sequence, numpy.random.SeedSequence):
            entropy = numpy.ravel(sequence.entropy).tolist()
            if all(int(part) < _LARGEST_CHOSEN_NUMPY_SEED for part in entropy):
                seeds.append(mix(entropy, sequence.spawn_key))
    return seeds
