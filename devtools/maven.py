"""Class paths from Maven, resolved once and kept under `.cache/`."""

import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

CACHE_DIRECTORY = Path(__file__).resolve().parent.parent / ".cache"


def run_build_command(command: list[str | Path]) -> None:
    """Run a build step quietly; on failure, raise with its output."""
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        raise RuntimeError(f"{command[0]} exited with status {result.returncode}:\n{result.stdout[-3000:]}")


def resolve_classpath(pom: Path) -> str:
    """The jars that `pom` depends on. Maven runs again only if the pom changed or a jar is gone."""
    cache_path = CACHE_DIRECTORY / f"classpath-{hashlib.sha256(pom.read_bytes()).hexdigest()[:12]}.txt"
    if not (cache_path.exists() and all(map(os.path.exists, cache_path.read_text().split(os.pathsep)))):
        CACHE_DIRECTORY.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE_DIRECTORY) as directory:
            output = Path(directory) / "classpath.txt"
            run_build_command(
                ["mvn", "-B", "-q", "-f", pom, "dependency:build-classpath", f"-Dmdep.outputFile={output}"]
            )
            output.replace(cache_path)  # atomic, so a second process never reads half a file
    return cache_path.read_text()
