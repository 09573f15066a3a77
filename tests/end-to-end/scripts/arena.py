#!/usr/bin/env python3
"""Stands in for `arena` 0.15, with the flags, checks and messages of its source.

It runs a job's pods on this machine. Its files are beside it: `calls` has each command line, and a
line of `next-VERB` is played in place of the next answer to that verb.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path

HERE = Path(__file__).parent
GLOBAL = "namespace config loglevel arena-namespace"
SUBMIT = """name image image-pull-policy gpus workers retry working-dir env data data-dir annotation
    label priority toleration selector config-file image-pull-secret shell scheduler sync-mode
    sync-source sync-image tensorboard-image logdir clean-task-policy rdma! gang! queue!
    tensorboard!"""
TF_ROLES = ["worker", "chief", "ps", "evaluator"]
FLAGS = {
    "tfjob": f"{SUBMIT} ps ps-gpus chief! evaluator! running-timeout share-memory "
    + " ".join(f"{role}-cpu {role}-memory" for role in TF_ROLES),
    "mpijob": f"{SUBMIT} cpu memory gputopology! mounts-on-launcher!",
    "pytorchjob": f"{SUBMIT} cpu memory nproc-per-node running-timeout share-memory",
    "get": "type output events! gpus!",
    "logs": "type since since-time tail instance container follow! timestamps!",
    "delete": "type",
}
SHORT = {"-n": "--namespace", "-T": "--type", "-o": "--output", "-e": "--env", "-d": "--data"}
QUANTITY = r"\d+(\.\d+)?(m|[kMGT]|[KMGT]i)?"


def fail(message):
    sys.exit(f'level=error msg="{message}"')


def parse(words, known):
    known, flags, rest = f"{known} {GLOBAL}".split(), {}, []
    words = iter(words)
    for word in words:
        name, equals, value = SHORT.get(word, word).partition("=")
        if not word.startswith("-"):
            rest.append(word)
        elif f"{name[2:]}!" in known:
            flags[name[2:]] = [value or "true"]
        elif name[2:] in known:
            flags.setdefault(name[2:], []).append(value if equals else next(words))
        else:
            fail(f"unknown flag: {name}")
    return flags, rest


def check(flags):
    name = flags.get("name", [""])[-1]
    if len(name) > 49 or not re.fullmatch("[a-z0-9]([-a-z0-9]*[a-z0-9])?", name):
        return "The job name must consist of lower case alphanumeric characters"
    if "image" not in flags:
        return "--image must be set"
    for flag, values in flags.items():
        if flag.endswith(("cpu", "memory")) and not re.fullmatch(QUANTITY, values[-1]):
            return f"--{flag} is invalid"
        if flag.endswith(("gpus", "workers")) and not values[-1].isdigit():
            return f"--{flag} is invalid"
    if not all(re.fullmatch(r"\w[\w.-]+:/[^:]+", volume) for volume in flags.get("data", [])):
        return "dataset has incorrect format, should like data_name:/data0"
    if "sync-mode" in flags and "sync-source" not in flags:
        return "--syncSource should be set when syncMode is set"
    return None


def expand(text, variables):
    """As Kubernetes does to a container's command and variables."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: variables.get(m[1], m[0]) if m[1] else "$", text)


def next_play(verb):
    file = HERE / f"next-{verb}"
    first, *rest = (file.read_text().splitlines() if file.exists() else []) or [""]
    if not first.endswith("..."):
        file.write_text("".join(f"{line}\n" for line in rest))
    return first.removesuffix("...")


def submit(kind, words):
    flags, command = parse(words, FLAGS[kind])
    if problem := check(flags):
        fail(f"failed to validate command args: {problem}")
    name, line = flags["name"][-1], " ".join(command)
    variables = dict(pair.split("=", 1) for pair in flags.get("env", []))
    # The charts paste the command into YAML bare, and each value between double quotes.
    is_mangled = re.search(r"^\W|: | #|:$|[\x00-\x1f]", line)
    if is_mangled or any(re.search(r'["\\\n]', value) for value in variables.values()):
        fail("YAML parse error")
    folder = folder_of(name, kind, flags)
    if folder.exists():
        fail(f"the job {name} is already exist, please delete it first")
    play = next_play("submit")
    if play == "FAIL-BEFORE":
        fail("dial tcp 127.0.0.1:6443: i/o timeout")
    folder.mkdir(parents=True)
    variables = {key: expand(value, variables) for key, value in variables.items()}
    pods = int(flags["workers"][-1]) if kind == "pytorchjob" else 1
    (folder / "log").touch()
    runner = subprocess.Popen(
        [sys.executable, __file__, "pods", folder, str(pods), expand(line, variables)],
        env={**os.environ, **variables},
        cwd=folder,
        start_new_session=True,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    (folder / "pid").write_text(str(runner.pid))
    if play == "FAIL-AFTER":
        fail("failed to patch label")


def run_pods(folder, count, line):
    def start(rank):
        own = {"RANK": str(rank), "MASTER_ADDR": "127.0.0.1"} if count > 1 else {}
        output = subprocess.DEVNULL if rank else subprocess.PIPE
        env = {**os.environ, **own}
        return subprocess.Popen(
            ["sh", "-c", line], env=env, stdout=output, stderr=subprocess.STDOUT
        )

    pods = [start(rank) for rank in range(count)]
    with open(folder / "log", "ab", buffering=0) as log:
        for text in pods[0].stdout:
            stamp = datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%f000Z ")
            log.write(stamp.encode() + text)
    codes = [pod.wait() for pod in pods]
    (folder / ("FAILED" if any(codes) else "SUCCEEDED")).touch()


def folder_of(name, kind, flags):
    return HERE / "jobs" / f"{flags.get('namespace', ['default'])[-1]}.{name}.{kind}"


def about(verb, words):
    flags, [name] = parse(words, FLAGS[verb])
    folder, play = folder_of(name, flags["type"][-1], flags), next_play(verb)
    if play == "ERROR":
        fail("dial tcp 127.0.0.1:6443: connect: connection refused")
    if verb == "get" and (play == "ABSENT" or not folder.exists()):
        fail(f"Not found training job {name} in namespace default,please use 'arena submit'")
    if not folder.exists():
        fail("training job not found,please use 'arena list' to make sure job is existed.")
    if verb == "get":
        ended = [status for status in ["SUCCEEDED", "FAILED"] if (folder / status).exists()]
        status, _, pod = (play or [*ended, "RUNNING"][0]).partition(" ")
        job = {"name": name, "status": status, "instances": [{"status": pod or "Running"}]}
        print(json.dumps(job, indent=4) if flags.get("output") == ["json"] else f"Status: {status}")
    elif verb == "logs":
        since = flags.get("since-time", ["0001-01-01T00:00:00Z"])[-1]
        datetime.strptime(since, "%Y-%m-%dT%H:%M:%SZ")
        for line in (folder / "log").read_bytes().splitlines(keepends=True):
            if line[:19].decode() >= since[:19]:
                sys.stdout.buffer.write(line if "timestamps" in flags else line.split(b" ", 1)[1])
    else:
        with suppress(ProcessLookupError):
            os.killpg(int((folder / "pid").read_text()), signal.SIGKILL)
        shutil.rmtree(folder)


def main(verb, *words):
    if verb == "pods":
        return run_pods(Path(words[0]), int(words[1]), words[2])
    with open(HERE / "calls", "a") as calls:
        calls.write(json.dumps([verb, *words]) + "\n")
    return submit(words[0], words[1:]) if verb == "submit" else about(verb, words)


main(*sys.argv[1:])
