"""The project's source at another commit, for upgrade tests and for benchmarks against a baseline."""

import io
import subprocess
import tarfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def extract_commit(commit: str, output_directory: Path) -> Path:
    """Raises OSError without git, and LookupError if the history lacks `commit`."""
    archive = subprocess.run(["git", "archive", "--end-of-options", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise LookupError(f"commit {commit} is not in the git history: {archive.stderr.decode().strip()}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(output_directory)
    return output_directory
