"""The MNIST example, in which one worker after another is killed in every EVERY-th round."""

import os
import signal
from collections.abc import Iterator
from typing import Any

from mnist import evaluate, make_batches, make_model, make_optimizer  # noqa: F401

import schedhost._worker
from schedhost import Round

EVERY = int(os.environ["EVERY"])
undisturbed = schedhost._worker.rounds


def disturbed(*arguments: Any, **options: Any) -> Iterator[Round]:
    for rnd in undisturbed(*arguments, **options):
        yield rnd
        if EVERY and rnd.number % EVERY == 0 and rnd.rank == rnd.number // EVERY % rnd.world_size:
            os.kill(os.getpid(), signal.SIGKILL)


schedhost._worker.rounds = disturbed
