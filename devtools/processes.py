"""Child processes that never outlive their owner, free ports, and polling."""

import contextlib
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

# The owner holds the only writing end of the child's stdin. However the owner ends, even by SIGKILL, the pipe
# closes and this watcher kills its own process group. `exec` gives the command the shell's process id.
_WATCHER = 'exec 3<&0; (read -r _ <&3; kill -KILL 0) & exec "$@" </dev/null 3<&-'


class ChildProcess:
    """A running command, with its output appended to `log`."""

    def __init__(
        self, command: Sequence[str | Path], log: Path, *, cwd: Path | None = None, env: Mapping[str, str] | None = None
    ) -> None:
        self.log = log
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                ["sh", "-c", _WATCHER, "sh", *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                cwd=cwd,
                env={**os.environ, **(env or {})},
                start_new_session=True,
            )
        self.pid = self._process.pid

    def __enter__(self) -> ChildProcess:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(kill=True)

    def check_running(self) -> None:
        """Raise, quoting the end of the log, if the command has exited."""
        if (status := self._process.poll()) is not None:
            raise RuntimeError(f"Process {self.pid} exited with status {status}. {self.read_log_tail()}")

    def read_log_tail(self) -> str:
        return f"End of {self.log.name}:\n{self.log.read_text(errors='replace')[-3000:]}"

    def stop(self, *, kill: bool = False, timeout_seconds: float = 30) -> None:
        """Send SIGTERM and wait up to `timeout_seconds` seconds, or SIGKILL at once."""
        if not kill:
            self._process.send_signal(signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(timeout_seconds)
        self._process.kill()
        self._process.wait()
        assert self._process.stdin is not None
        self._process.stdin.close()


def find_free_ports(count: int) -> list[int]:
    """Distinct loopback ports that were free a moment ago."""
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def wait_for[T](
    condition: Callable[[], T | None], description: str, *, timeout: float = 120, interval_seconds: float = 0.05
) -> T:
    """Call `condition` until it returns something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {timeout:g} s for {description}.")
        time.sleep(interval_seconds)
    return result
