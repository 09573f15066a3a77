import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import requests

FOLDER = Path(__file__).resolve().parents[1]
# A daemon that leaves its session, loses its parent and forgets its environment.
DAEMON = "(env -i setsid sh -c 'echo $$ >pid.new; mv pid.new pid; exec sleep 600' >&- 2>&- <&- &)"


def until(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return value


def is_alive(pid):
    return Path(f"/proc/{pid}").exists()


class Fake:
    def __init__(self, cloud, root):
        self.root = root
        command = [sys.executable, FOLDER / "serve.py", cloud, "--root", root / "cloud"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.facts = json.loads(self.process.stdout.readline())
        self.endpoint = self.facts["endpoint"]
        self.http = requests.Session()
        self.http.trust_env = False
        self.expects_violations = False
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", root / "key"], check=True)
        self.public_key = (root / "key.pub").read_text().strip()
        self.set(rate_scale=0)

    def post(self, name, **body):
        reply = self.http.post(f"{self.endpoint}/_fake/{name}", json=body)
        assert reply.ok, reply.text
        return reply.json()

    def set(self, **knobs):
        self.post("set", **knobs)

    def fault(self, call, kind, **more):
        self.post("faults", call=call, kind=kind, **more)

    def ledger(self):
        return self.http.get(f"{self.endpoint}/_fake/ledger").json()

    def violations(self):
        self.expects_violations = True
        return self.ledger()["violations"]

    def instance(self, index=0):
        return self.ledger()["instances"][index]

    def reaches(self, state, index=0):
        return until(lambda: (found := self.instance(index))["state"] == state and found)

    def read(self, name, index=0):
        path = Path(self.instance(index)["home"], name)
        return until(lambda: path.exists() and path.read_text().strip())

    def ssh(self, host, port, command, host_key=None):
        known = self.root / "known_hosts"
        known.write_text(f"* {host_key}\n" if host_key else "")
        options = {
            "UserKnownHostsFile": known,
            "StrictHostKeyChecking": "yes" if host_key else "no",
            "IdentityFile": self.root / "key",
            "IdentityAgent": "none",
            "BatchMode": "yes",
            "LogLevel": "error",
            "Port": port,
            "User": self.facts["user"],
        }
        flags = [f"-o{name}={value}" for name, value in options.items()]
        argv = ["ssh", "-nF", "none", *flags, host, command]
        return subprocess.run(argv, capture_output=True, text=True)

    def login(self, *arguments):
        return until(lambda: (result := self.ssh(*arguments)).returncode == 0 and result)

    def close(self):
        if self.process.poll() is None:
            violations = self.ledger()["violations"]
            self.process.communicate()
            assert self.process.returncode == 0
            assert self.expects_violations or not violations


@pytest.fixture
def start(tmp_path):
    for program in ("sshd", "ssh", "curl"):
        if not (shutil.which(program) or shutil.which(program, path="/usr/sbin")):
            pytest.skip(f"needs {program}")
    fakes = []
    yield lambda kind: fakes.append(kind(tmp_path)) or fakes[-1]
    for fake in fakes:
        fake.close()
