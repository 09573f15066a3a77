"""Local SGD on unequal and unreliable workers: `local_sgd.py stragglers|revocations BINARY`."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
GPUS = {"K80": 4.6, "P100": 12.3, "V100": 15.7}
FASHION_MNIST = "/usr/share/datasets/fashion-mnist"


def run(binary: str, files: list[Path], *arguments: str) -> dict[str, Any]:
    """Runs one job on this machine, with this Python, and gives its JSON."""
    with tempfile.TemporaryDirectory() as project:
        for file in files:
            shutil.copy(file, project)
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        done = subprocess.run(
            [binary, "run", "--mock", "--json", "--environment", "none", *arguments],
            cwd=project,
            env={**os.environ, "PATH": path, "HOME": project, "MNIST_DIR": FASHION_MNIST},
            capture_output=True,
            text=True,
            check=False,
        )
    if done.returncode != 0:
        sys.exit(done.stderr)
    job: dict[str, Any] = json.loads(done.stdout)["jobs"][0]
    return job


def stragglers(binary: str) -> None:
    speeds = [str(speed) for speed in GPUS.values()]
    print(f"{'Time spent training':<24}", *(f"{name:>6}" for name in GPUS))
    for budget in (["--round-time", "10s"], ["--local-steps", "46"]):
        command = ["--", "python", "sleeper.py", *speeds]
        job = run(binary, [HERE / "sleeper.py"], "--nodes", "3", "--rounds", "4", *budget, *command)
        shares = (job["metrics"][f"share_{rank}"] for rank in range(len(GPUS)))
        print(f"{' '.join(budget):<24}", *(f"{share:>6.1%}" for share in shares))


def revocations(binary: str) -> None:
    files = [HERE / "revoked.py", HERE / "../../examples/mnist/jobs/mnist.py"]
    job_flags = ["--script", "revoked.py", "--nodes", "3", "--local-steps", "50"]

    def train(name: str, rounds: int, every: int) -> int:
        job = run(binary, files, *job_flags, "--rounds", str(rounds), "--env", f"EVERY={every}")
        samples: int = sum(entry["samples"] for entry in job["rounds"])
        lost, accuracy = len(job["members"]) - 3, job["metrics"]["accuracy"]
        print(f"{name}: {rounds} rounds, {lost} replaced, {samples} samples, {accuracy:.2%}")
        return samples

    samples = train("disturbed", rounds=30, every=4)
    train("undisturbed", rounds=round(samples / (3 * 50 * 64)), every=0)


if __name__ == "__main__":
    {"stragglers": stragglers, "revocations": revocations}[sys.argv[1]](sys.argv[2])
