"""The source of the previous release, for tests that run its workers."""

import os

import pytest

from devtools.source_tree import extract_commit

RELEASE_COMMIT = "0c42521"


def extract_release(output_directory):
    """Extracts RELEASE_COMMIT. Without the git history, skips the test, or fails it if REQUIRE_KAFKA is set."""
    try:
        return extract_commit(RELEASE_COMMIT, output_directory)
    except (OSError, LookupError) as error:
        stop_test = pytest.fail if os.environ.get("REQUIRE_KAFKA") else pytest.skip
        stop_test(f"needs git and the release's commit: {error}")
