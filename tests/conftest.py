"""One broker per test run: KAFKA_BOOTSTRAP, or a local Apache Kafka. Without either, its tests are skipped."""

import os
import signal
from contextlib import ExitStack

import pytest

from devtools import broker
from tests.support.service import ROOT, Service

KAFKA_REQUIRED_MESSAGE = "needs real Kafka: set KAFKA_BOOTSTRAP, or install Java and Maven"
SLOW_DIRECTORIES = [ROOT / "tests" / name for name in ("chaos", "e2e", "integration")]


def is_kafka_available():
    return bool(os.environ.get("KAFKA_BOOTSTRAP")) or broker.is_available()


def pytest_configure(config):
    # By default xdist starts the files with the most tests first, which overrides pytest_collection_modifyitems.
    config.option.loadscopereorder = False
    # A shell's background job ignores Ctrl-C, and the commands under test would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if os.environ.get("REQUIRE_KAFKA") and not is_kafka_available():
        raise pytest.UsageError(f"This run {KAFKA_REQUIRED_MESSAGE}.")


def pytest_collection_modifyitems(items):
    """Starts the slow files first, so that the parallel processes finish at about the same time."""
    items.sort(key=lambda item: item.path.parent not in SLOW_DIRECTORIES)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config):
    """The parallel test processes, which start after this, share one broker."""
    if broker.is_available() and not os.environ.get("KAFKA_BOOTSTRAP"):
        config.add_cleanup((stack := ExitStack()).close)
        os.environ["KAFKA_BOOTSTRAP"] = stack.enter_context(broker.Cluster(heap="1g")).bootstrap


def pytest_terminal_summary(terminalreporter):
    if not is_kafka_available():
        terminalreporter.write_line(
            f"The tests of docs/guarantees.md did not run. Every test skipped above {KAFKA_REQUIRED_MESSAGE}.",
            yellow=True,
        )


@pytest.fixture(scope="session")
def bootstrap():
    if address := os.environ.get("KAFKA_BOOTSTRAP"):
        yield address
    elif broker.is_available():
        with broker.Cluster(heap="1g") as cluster:
            yield cluster.bootstrap
    else:
        pytest.skip(KAFKA_REQUIRED_MESSAGE)


@pytest.fixture
def service(bootstrap, tmp_path):
    """A uniquely named app on real Kafka. Teardown stops its workers and deletes its topics."""
    with Service({"bootstrap.servers": bootstrap}, tmp_path) as service:
        yield service
