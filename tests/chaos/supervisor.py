"""Runs one worker process and restarts it when it exits."""

import re
import time

from tests.chaos.call_log import has_called
from tests.chaos.failpoints import Failpoint

WORKER_TIMEOUT_SECONDS = 30
_KAFKA_UNAVAILABLE_PATTERN = re.compile(r"error: (Cannot reach Kafka|Kafka at \S+ is not ready)")


def poll_until(timeout_seconds, condition):
    """Returns whether `condition` became true in time. It does not raise, since a missed fault is replaced."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return bool(result)


class WorkerSupervisor:
    kafka_recovery_time = 0.0  # when the latest broker fault ended; infinity during one

    def __init__(self, service, name, env=None):
        self.service, self.name = service, name
        self.worker_errors = []  # unexpected exits and ignored signals
        self._env = {"CHAOS_WORKER": name, **(env or {})}
        self.start()

    def start(self):
        self._started_at = time.monotonic()
        self.worker = self.service.start_worker(self.name, env=self._env, module="tests.chaos.launcher")

    def restart_if_exited(self):
        if not self.worker.is_alive:
            if not self._started_during_outage():
                self.record_error(f"exited unexpectedly with status {self.worker.process.returncode}")
            self.start()

    def _started_during_outage(self):
        """A worker that starts during a broker outage is expected to log an error and exit."""
        last_log_line = self.worker.log.rstrip().rpartition("\n")[2]
        return self._started_at < WorkerSupervisor.kafka_recovery_time and _KAFKA_UNAVAILABLE_PATTERN.match(
            last_log_line
        )

    def record_error(self, description):
        self.worker_errors.append(f"{self.name} {description}: ...{self.worker.log[-600:]}")

    def wait_for_handler_call(self):
        def has_called_handler():
            self.restart_if_exited()
            return has_called(self.service.directory, self.worker.process.pid)

        return poll_until(WORKER_TIMEOUT_SECONDS, has_called_handler)

    def set_failpoint(self, injection_point, signal):
        return Failpoint(self.service.directory, self.name, injection_point, signal)

    def wait_for_failpoint(self, failpoint, timeout_seconds):
        poll_until(timeout_seconds, lambda: failpoint.is_triggered() or not self.worker.is_alive)
        return failpoint.remove()

    def stop(self):
        self.restart_if_exited()
        self.worker.process.terminate()
        if not poll_until(WORKER_TIMEOUT_SECONDS, lambda: not self.worker.is_alive):
            self.record_error(f"did not exit within {WORKER_TIMEOUT_SECONDS} s of SIGTERM")
        self.worker.kill()
