"""What an instance is made of: a folder, an sshd and the processes under one init."""

from __future__ import annotations

import json
import os
import pwd
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path

from .hardware import Hardware

USER = pwd.getpwuid(os.getuid()).pw_name
GUEST = Path(__file__).resolve().parent / "guest"
STAND_INS = ["poweroff", "shutdown", "halt", "reboot", "systemctl", "sudo", "getent"]
INHERITED = re.compile(r"(PIP|UV|SSL_CERT)_.*|.*_CA_BUNDLE")
SYSTEM_FOLDERS = ["/usr/sbin", "/usr/bin", "/sbin", "/bin"]
# This computer may have these, but a rented machine does not.
ABSENT = {"python", "conda", "mamba", "micromamba", "uv", "docker", "podman", "nvidia-smi"}
# What would take a boot script past the stand-ins, or off this computer.
ESCAPES = re.compile(
    r"bin/(poweroff|shutdown|halt|reboot|systemctl|sudo)\b|sysrq-trigger"
    r"|\bPATH=(?!\"?(/venv/main/bin:)?\$\{?PATH\b)"
    r"|console\.vast\.ai|googleapis\.com|metadata\.google\.internal|169\.254\.169\.254"
)

_reservations: list[socket.socket] = []


def reserve_port(address: str) -> int:
    """A port that sshd can listen on, and that the system gives nobody else while we live."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((address, 0))
    _reservations.append(holder)
    return int(holder.getsockname()[1])


@cache
def system_programs(parent: Path) -> Path:
    """A folder of links to the programs on sshd's usual PATH, less those that are `ABSENT`."""
    folder = parent / "system-bin"
    folder.mkdir(exist_ok=True)
    sources = [source for source in reversed(SYSTEM_FOLDERS) if os.path.isdir(source)]
    programs = {name: source for source in sources for name in os.listdir(source)}
    for name in programs.keys() - ABSENT - set(os.listdir(folder)):
        os.symlink(f"{programs[name]}/{name}", folder / name)
    return folder


class Machine:
    python = sys.executable  # It runs the programs in `guest`.

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.home = folder / "home"
        self._init: subprocess.Popen[str] | None = None
        self._environment: dict[str, str] = {}
        self.home.mkdir(parents=True)
        (folder / "bin").mkdir()
        for name in STAND_INS:
            (folder / "bin" / name).symlink_to(GUEST / "stand-in.sh")
        self.new_host_key()

    @property
    def host_key(self) -> str:
        """As `ssh-ed25519 BASE64`."""
        return (self.folder / "host_key.pub").read_text().strip()

    def new_host_key(self) -> None:
        fresh = self.folder / "new_key"
        keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", str(fresh)]
        subprocess.run(keygen, check=True, stdin=subprocess.DEVNULL)
        for suffix in ("", ".pub"):
            fresh.with_suffix(suffix).replace(self.folder / f"host_key{suffix}")

    def write(self, name: str, text: str) -> None:
        (self.folder / "next").write_text(text)
        (self.folder / "next").replace(self.folder / name)

    def take(self, name: str) -> str | None:
        """Reads and removes a note that the guest left."""
        with suppress(FileNotFoundError):
            text = (self.folder / name).read_text()
            (self.folder / name).unlink()
            return text.strip()
        return None

    def install_hardware(self, hardware: Hardware) -> None:
        """Makes `df` and `nvidia-smi` report this hardware."""
        facts = asdict(hardware) | {"id": self.folder.name, "driver": hardware.driver}
        self.write("hardware.json", json.dumps(facts))
        for name in ["df", "nvidia-smi"] if hardware.has_driver else ["df"]:
            argv = [self.python, "-IS", str(GUEST / "hardware.py"), str(self.folder), name]
            self.write_program(f"bin/{name}", argv)

    def write_program(self, name: str, argv: list[str]) -> None:
        """Writes a script that runs `argv`, followed by its own arguments."""
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        self.write(name, f'#!/bin/sh\nexec {shlex.join(argv)} "$@"\n')
        (self.folder / name).chmod(0o755)

    def power_on(self, variables: dict[str, str], path_prefix: str) -> None:
        self.set_up_sessions(variables, path_prefix)
        self.write("authorized_keys", "")
        self.take("power")
        self._init = subprocess.Popen(
            self.init_command(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=self.home,
            env=self.init_environment(),
            start_new_session=True,
            text=True,
        )

    def set_up_sessions(self, variables: dict[str, str], path_prefix: str) -> None:
        path = [str(self.folder / "bin"), path_prefix, str(system_programs(self.folder.parents[1]))]
        self._environment = {
            **{name: value for name, value in os.environ.items() if INHERITED.fullmatch(name)},
            **variables,
            "HOME": str(self.home),
            "PATH": ":".join(filter(None, path)),
        }
        exports = (f"export {k}={shlex.quote(v)}\n" for k, v in self._environment.items())
        self.write("environment", "".join(exports))

    def init_command(self) -> list[str]:
        return [self.python, "-I", "-S", str(GUEST / "init.py")]

    def init_environment(self) -> dict[str, str]:
        return {"PATH": os.environ["PATH"]}

    def run_script(self, script: str, variables: dict[str, str], image_path: str) -> None:
        """Runs a boot script. Sessions get neither `variables` nor the folder `image_path`."""
        self.write("boot.sh", script)
        argv = ["bash", str(self.folder / "boot.sh")]
        env = {**variables, **self._environment}
        if image_path:
            first, _, system = env["PATH"].rpartition(":")
            env["PATH"] = f"{first}:{image_path}:{system}"
        self._order(argv=argv, env=env, log=str(self.folder / "boot.log"))

    def session_config(self) -> list[str]:
        login = shlex.join([str(GUEST / "login.sh"), str(self.folder)])
        return [f'SetEnv "HOME={self.home}"', f"ForceCommand exec {login}"]

    def sshd(self) -> str:
        path = f"{os.environ['PATH']}:/usr/sbin:/usr/local/sbin"
        return shutil.which("sshd", path=path) or "sshd"

    def listen(self, addresses: list[str]) -> None:
        """Starts sshd on each `HOST:PORT`, and waits until it is there."""
        if not addresses:
            return
        folder = self.folder
        config = [
            *(f"ListenAddress {address}" for address in addresses),
            f'HostKey "{folder}/host_key"',
            f'AuthorizedKeysFile "{folder}/authorized_keys"',
            f'PidFile "{folder}/sshd.pid"',
            f'Banner "{folder}/banner"',
            *self.session_config(),
            "StrictModes no\nUsePAM no\nPermitRootLogin yes\nPermitUserRC no",
            "PasswordAuthentication no\nKbdInteractiveAuthentication no\n",
        ]
        self.write("sshd_config", "\n".join(config))
        self.take("sshd.pid")
        with suppress(OSError):  # Root's sshd insists on it. Nobody else needs it, or may make it.
            os.makedirs("/run/sshd", exist_ok=True)
        log = folder / "sshd.log"
        argv = [self.sshd(), "-D", "-e", "-f", f"{folder}/sshd_config"]
        self._order(argv=argv, env={}, log=str(log))
        deadline = time.monotonic() + 30
        while not (folder / "sshd.pid").exists():
            if time.monotonic() > deadline:
                raise RuntimeError(f"sshd did not start: {log.read_text()}")
            time.sleep(0.005)

    def disconnect(self) -> None:
        """Ends sshd and its connections, but not what they started."""
        self._order(kill="sshd")

    def ask_to_end(self) -> None:
        self._order(signal=signal.SIGTERM)

    def power_off(self) -> None:
        """Returns once every process is dead."""
        if self._init:
            self._init.communicate()
            self._init = None

    def erase(self) -> None:
        """Deletes the disk. The logs beside it stay, for whoever debugs a test."""
        subprocess.run(["chmod", "-R", "u+rwX", self.home], check=True)
        shutil.rmtree(self.home)

    def _order(self, **order: object) -> None:
        if self._init and self._init.stdin and self._init.stdout:
            print(json.dumps(order), file=self._init.stdin, flush=True)
            self._init.stdout.readline()
