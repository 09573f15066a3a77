"""The host's end of the worker protocol, on the real safetensors package."""

import json
import os
import platform
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

SDK = Path(__file__).resolve().parents[1]
EXAMPLES = SDK.parents[1] / "examples"
TIMEOUT = 120
# On a platform with no embedded agent, the one that cargo builds for the other tests is used.
AGENT = SDK.parents[1] / f"host/fleet/agents/{platform.system().lower()}-{platform.machine()}"
if not os.access(AGENT, os.X_OK):
    AGENT = Path(os.environ.get("CARGO_TARGET_DIR", SDK.parents[1] / "target"), "debug/schedhost")
WHOLE_WEIGHTS = {"counted": False, "compress": None, "update": None, "differing": None}


class Host:
    """Gives one worker its commands. `files` is safetensors.numpy or safetensors.torch."""

    def __init__(self, folder, *, rank=0, world_size=1, rounds=2, files=safetensors.numpy):
        folder.mkdir()
        self.folder = folder
        self.rank = rank
        self.rounds = rounds
        self.files = files
        self.worker_ended = lambda: False
        self.received = 0
        self.environment = {
            "SCHEDHOST_EXCHANGE": str(folder),
            "SCHEDHOST_AGENT": str(AGENT),
            "SCHEDHOST_BELL": str(folder / "bell"),
            "SCHEDHOST_RANK": str(rank),
            "SCHEDHOST_WORLD_SIZE": str(world_size),
            "SCHEDHOST_ROUNDS": str(rounds),
        }
        os.mkfifo(folder / "bell")

    def messages(self):
        path = self.folder / "messages"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]

    def receive(self, kind):
        deadline = time.monotonic() + TIMEOUT
        while True:
            ended = self.worker_ended()
            if unread := self.messages()[self.received :]:
                self.received += 1
                assert unread[0]["type"] == kind
                return unread[0]
            assert not ended, f"the worker ended without sending {kind}"
            assert time.monotonic() < deadline, f"the worker never sent {kind}"
            time.sleep(0.002)

    def get(self, name="result"):
        return self.files.load((self.folder / f"{name}.safetensors").read_bytes())

    def metadata(self, name="result"):
        with safetensors.safe_open(self.folder / f"{name}.safetensors", "numpy") as file:
            return file.metadata()

    def put(self, name, data):
        (self.folder / "next").write_bytes(data)
        (self.folder / "next").replace(self.folder / name)

    def command(self, kind, **fields):
        with (self.folder / "orders").open("a") as commands:
            commands.write(json.dumps({"type": kind, **fields}) + "\n")

    def share(self, frozen=()):
        self.command("share", frozen=list(frozen))
        self.receive("shared")
        return self.get()

    def train(self, number, weights, *, steps=2, patch=None, **fields):
        self._send(weights, patch)
        seed = 1000 * self.rank + number
        self.command(
            "train",
            round=number,
            rounds=self.rounds,
            steps=steps,
            seconds=None,
            seed=seed,
            patch=bool(patch),
            **{
                **WHOLE_WEIGHTS,
                "ahead": None,
                "step": (number - 1) * steps,
                "schedule": None,
                **fields,
            },
        )

    def finish(self, weights, *, leader=True, patch=None):
        self._send(weights, patch)
        self.command("finish", leader=leader, patch=bool(patch), **WHOLE_WEIGHTS)

    def _send(self, weights, patch):
        self.put("weights.safetensors", self.files.save(weights))
        if patch:
            self.put("patch.safetensors", self.files.save(patch))

    @contextmanager
    def running(self, script):
        """Runs `script` in a thread while the body of the `with` plays the worker."""

        def run():
            try:
                script()
            except BaseException:
                shutil.rmtree(self.folder)  # Stops a worker that waits for a command.
                raise

        with ThreadPoolExecutor(1) as pool:
            outcome = pool.submit(run)
            try:
                yield
            except SystemExit:
                outcome.result()
                raise
            finally:
                self.worker_ended = lambda: True
            outcome.result()

    def alone(self, *, steps=2):
        """Runs a whole job in a thread, in which the worker's own result is the average."""
        return self.running(lambda: run_rounds([self], steps=steps))


def run_rounds(hosts, *, steps):
    """Runs a job to its end, and returns the final model and each round's results."""
    for host in hosts:
        host.receive("ready")
    model = hosts[0].share()
    history = []
    for number in range(1, hosts[0].rounds + 1):
        for host in hosts:
            host.train(number, model, steps=steps)
        samples = [host.receive("trained")["samples"] for host in hosts]
        results = [host.get() for host in hosts]
        history.append(results)
        model = results[0] if len(hosts) == 1 else average(results, samples)
    for host in hosts:
        host.finish(model, leader=host is hosts[-1])
    return model, history


def average(results, samples):
    return {
        name: np.array(np.average([r[name] for r in results], 0, samples), first.dtype)
        for name, first in results[0].items()
    }


def environment(**variables):
    return {**os.environ, "PYTHONPATH": str(SDK), "OMP_NUM_THREADS": "1", **variables}


def python(*arguments, **variables):
    """Runs Python to its end."""
    return subprocess.run(
        [sys.executable, *arguments],
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )


def run_job(folder, arguments, *, workers, rounds, steps, **variables):
    """Runs worker processes, and returns their hosts, the final model and each round's results."""
    hosts = [
        Host(folder / f"slot{rank}", rank=rank, world_size=workers, rounds=rounds)
        for rank in range(workers)
    ]
    with ExitStack() as stack:
        processes = []
        for host in hosts:
            env = environment(**host.environment, **variables)
            process = stack.enter_context(subprocess.Popen([sys.executable, *arguments], env=env))
            stack.callback(process.kill)
            host.worker_ended = lambda process=process: process.poll() is not None
            processes.append(process)
        model, history = run_rounds(hosts, steps=steps)
        assert [process.wait(TIMEOUT) for process in processes] == [0] * workers
    return hosts, model, history
