"""Tidying up that happens even if this process is killed: a shell does it when its input closes."""

import subprocess


class Tether:
    """The shell leads a new process group, so a terminal's Ctrl-C reaches neither it nor those that join it."""

    def __init__(self, command: str, *arguments: str) -> None:
        script = f"trap '' TERM HUP; read -r _; {command}"
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", script, "sh", *arguments], stdin=subprocess.PIPE, process_group=0
        )
        self.group = self._shell.pid

    def pull(self) -> None:
        """Run the command now, and wait for it. Any thread may do so, any number of times."""
        assert self._shell.stdin
        self._shell.stdin.close()
        self._shell.wait()
