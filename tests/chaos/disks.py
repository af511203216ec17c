"""Faults of a worker's state directory."""

import os
import resource
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress


def delete_directory(directory, _rng=None):
    if directory.exists():
        shutil.rmtree(directory)


def corrupt_directory(directory, rng):
    """Partly overwrites, truncates or removes about half of the files."""
    for path in sorted(directory.rglob("*")):
        if not path.is_file() or rng.random() < 0.5:
            continue
        position, operation = (
            rng.randint(0, path.stat().st_size),
            rng.choice(["overwrite", "overwrite", "truncate", "remove"]),
        )
        if operation == "remove":
            path.unlink()
        elif operation == "truncate":
            os.truncate(path, position)
        else:
            with path.open("r+b") as file:
                file.seek(position)
                file.write(rng.randbytes(64))


DISK_FAULTS = {"kept": lambda directory, rng: None, "deleted": delete_directory, "corrupted": corrupt_directory}


@contextmanager
def mount_small_disk(directory):
    """Yields a function that fills a worker's disk: a 32 MB tmpfs, or RLIMIT_FSIZE if mounting is not permitted."""
    directory.mkdir(exist_ok=True)
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", directory], capture_output=True).returncode:
        yield _limit_file_size
        return
    try:
        with tempfile.TemporaryFile(dir=directory, buffering=0) as filler:  # unlinked, so a wipe cannot free it

            def fill_disk(_worker):
                with suppress(OSError):
                    while filler.write(bytes(1 << 20)):
                        pass

            yield fill_disk
    finally:
        subprocess.run(["umount", "--lazy", directory], check=True)


def _limit_file_size(worker):
    limit_bytes = worker.log_path.stat().st_size + 8192  # leaves space to log the error
    with suppress(ProcessLookupError):
        resource.prlimit(worker.process.pid, resource.RLIMIT_FSIZE, (limit_bytes, resource.RLIM_INFINITY))
