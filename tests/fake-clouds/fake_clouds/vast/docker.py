"""An instance that is a real container, for tests that depend on an image's layout."""

from __future__ import annotations

import os
import shutil

from ..machine import GUEST, Machine

# vast.ai adds a hook like this to `.bashrc`, which bash reads in every SSH session.
TMUX_HOOK = "[ -e ~/.no_auto_tmux ] || { tmux new-session -A -s ssh_tmux; exit; }\n"


class DockerMachine(Machine):
    """It shares this computer's network, to reach the fake. Only `/root` outlasts a stop."""

    python = "/usr/bin/python3"
    image = ""

    def set_up_sessions(self, variables: dict[str, str], path_prefix: str) -> None:
        """Sessions get nothing but what the container's own sshd gives them."""
        self._environment = variables
        if (self.folder / "auto_tmux").exists():
            (self.home / ".bashrc").write_text(TMUX_HOOK)

    def init_command(self) -> list[str]:
        mounts = {str(path): str(path) for path in (GUEST, self.folder)}
        mounts["/root"] = str(self.home)
        for name in ("df", "nvidia-smi"):
            if (self.folder / "bin" / name).exists():
                mounts[f"/usr/bin/{name}"] = str(self.folder / "bin" / name)
        docker = shutil.which("docker") or "docker"
        options = ["--rm", "--interactive", "--network=host", "--pull=never", "--entrypoint="]
        options += [f"--volume={source}:{target}" for target, source in mounts.items()]
        return [docker, "run", *options, self.image, *super().init_command()]

    def init_environment(self) -> dict[str, str]:
        return dict(os.environ)

    def run_script(self, script: str, variables: dict[str, str], image_path: str) -> None:
        """The script gets the image's variables, which sshd does not pass on."""
        self.write("boot.sh", script)
        argv = ["bash", str(self.folder / "boot.sh")]
        env = variables | self._environment
        self._order(argv=argv, env=env, log=str(self.folder / "boot.log"), inherit=True)

    def session_config(self) -> list[str]:
        return []

    def sshd(self) -> str:
        return "/usr/sbin/sshd"
