"""Trains a job module: `python3 -m schedhost.job SCRIPT`.

The script defines two functions, and may define three more:

    make_model()                                a torch.nn.Module
    make_batches(rank, world_size, batch_size)  (inputs, targets) pairs; called again when they end
    loss(outputs, targets)                      by default cross-entropy
    make_optimizer(model, lr)                   by default SGD
    evaluate(model)                             a dict of metrics, or the accuracy

The model and the batches are moved to CUDA where there is one, and a GPU that was assigned but
cannot be used is an error. The leader calls `evaluate` at the end, in eval mode and without
gradients.
"""

from __future__ import annotations

import argparse
import importlib.util
import math
import sys
from pathlib import Path
from types import ModuleType

from ._error import Error
from ._worker import DEFAULT_LOCAL_STEPS, DEFAULT_ROUNDS


def main() -> None:
    options = _parse_arguments()
    try:
        if importlib.util.find_spec("torch") is None:
            raise Error(
                f"a job module needs PyTorch, which {sys.executable} lacks; "
                "add torch to the project's requirements.txt"
            )
        script = _import(options.script)
        # The trainer is imported after the script, which may set variables that PyTorch reads on
        # import.
        from ._trainer import train

        train(
            script,
            lr=options.lr,
            batch_size=options.batch_size,
            rounds=options.rounds,
            local_steps=options.local_steps,
        )
    except Error as error:
        sys.exit(f"schedhost: {error}")


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python3 -m schedhost.job",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("script", type=Path)
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--batch-size", type=int, default=64)
    alone = parser.add_argument_group("when it runs alone")
    alone.add_argument("--rounds", type=int, default=DEFAULT_ROUNDS)
    alone.add_argument("--local-steps", type=int, default=DEFAULT_LOCAL_STEPS)
    options = parser.parse_args()
    if not options.script.is_file():
        parser.error(f"there is no file {options.script}; give the path of a job module")
    if not 0 <= options.lr < math.inf:
        parser.error(f"--lr is {options.lr}; give a finite number, 0 or more")
    for name in ("batch_size", "rounds", "local_steps"):
        if (value := getattr(options, name)) < 1:
            parser.error(f"--{name.replace('_', '-')} is {value}; give 1 or more")
    return options


def _import(path: Path) -> ModuleType:
    """Runs the script as Python would, except for its `if __name__ == "__main__"` block."""
    # multiprocessing runs the main script as `__mp_main__` in a child. Under that name, the
    # script's classes unpickle in DataLoader workers whatever the file is called.
    script = ModuleType("__mp_main__")
    script.__file__ = str(path.resolve())
    sys.modules["__main__"] = sys.modules[script.__name__] = script
    sys.path.insert(0, str(path.resolve().parent))
    sys.argv = [str(path)]
    exec(compile(path.read_bytes(), script.__file__, "exec", dont_inherit=True), vars(script))
    return script


if __name__ == "__main__":
    main()
