"""A virtual environment for each Python peer, built on demand under `.cache/`."""

import hashlib
import sys
from pathlib import Path

from devtools.maven import CACHE_DIRECTORY, run_build_command

REQUIREMENTS = {
    "bare": ["confluent-kafka==2.16.2"],
    "faust": ["faust-streaming==0.15.3", "aiokafka==0.14.0", "uvloop==0.24.0"],
    "quix": ["quixstreams==3.28.1", "confluent-kafka==2.12.2"],  # the newest client that it allows
    "faststream": ["faststream==0.7.8", "confluent-kafka==2.16.2", "uvloop==0.24.0"],
    "arroyo": ["sentry-arroyo==2.48.0", "confluent-kafka==2.16.2"],
}


def prepare_interpreter(peer: str) -> Path:
    """The interpreter of `peer`'s environment, which is rebuilt when its pins or Python change."""
    directory = CACHE_DIRECTORY / "peers" / peer
    interpreter, digest_path = directory / "bin" / "python", directory / "stamp"
    expected_digest = hashlib.sha256(repr((sys.version, REQUIREMENTS[peer])).encode()).hexdigest()
    if not (digest_path.exists() and digest_path.read_text() == expected_digest):
        print(f"Installing {' '.join(REQUIREMENTS[peer])}", file=sys.stderr)
        run_build_command([sys.executable, "-m", "venv", "--clear", directory])
        run_build_command([interpreter, "-m", "pip", "install", "--quiet", *REQUIREMENTS[peer]])
        digest_path.write_text(expected_digest)
    return interpreter
