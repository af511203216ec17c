"""The worker as a Python process: its event loop, signals, environment and exit, on real Kafka."""

import json

import pytest
from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition

from tests.support.topic_cases import read_dead_letters, read_topic_calls, switch_topic

BLOCKING_HANDLER_CODE = """
import asyncio, re, threading, time
from tests.support.faulty_handlers import log_call

async def block_forever(record):
    await asyncio.sleep(0.1)
    threading.Event().wait()

async def block_in_child_task(record):
    await asyncio.create_task(block_forever(record))

async def backtrack(record):
    re.match(r"(a+)+$", "a" * 64 + "b")  # holds the GIL

async def block_briefly(record):
    log_call(record)
    time.sleep(1)  # the blocking line

async def sleep_async(record):
    for _ in range(4):
        await asyncio.sleep(0.1)

def sleep_sync(record):
    time.sleep(0.2)

async def handle(record):
    if record.value == b"cancel later":
        asyncio.get_running_loop().call_later(0.3, asyncio.current_task().cancel)
    else:
        await asyncio.sleep(0.2)
"""


def set_up_topics(service, code, settings_by_case):
    topics = {
        switch_topic(service, case).create_topic(): {"retry": [], **settings}
        for case, settings in settings_by_case.items()
    }
    service.write_config(code=code, top_level_settings={"topics": topics})


def write_faust_app(service, options=""):
    (service.directory / "shop.py").write_text(
        "import faust\nfrom topology import Topology\n"
        f"app = faust.App({service.app!r}, web_bind='127.0.0.1', {options})\nTopology(app, config='dlq.toml')\n"
    )
    return ["faust", "-A", "shop"]


def test_handler_that_blocks_event_loop_times_out_without_failing_other_topics(service):
    blocking_handlers = ("block_forever", "block_in_child_task", "backtrack")
    sleeping_handlers = ("sleep_sync", "sleep_async")
    settings_by_case = {name: {"handler": f"handlers:{name}", "timeout": "2500ms"} for name in blocking_handlers}
    settings_by_case |= {
        name: {"handler": f"handlers:{name}", "timeout": "2s", "concurrency": 4} for name in sleeping_handlers
    }
    set_up_topics(service, BLOCKING_HANDLER_CODE, settings_by_case)
    service.start_worker()
    for name in sleeping_handlers:
        switch_topic(service, name).produce([b""] * 60)
    service.wait_until(lambda: service.status_view.get_ledger(service.topic).passed, "the first records")
    for name in blocking_handlers:
        switch_topic(service, name).produce([b""])
    for name in blocking_handlers:
        switch_topic(service, name).wait_for_ledger(dead=1)
        assert read_dead_letters(service)[0].error.type == "topology.HandlerTimeout"
    for name in sleeping_handlers:
        switch_topic(service, name).wait_for_ledger(passed=60, failed=0)


def test_concurrent_calls_that_block_event_loop_commit_incrementally_and_warn_once(service):
    set_up_topics(service, BLOCKING_HANDLER_CODE, {"orders": {"handler": "handlers:block_briefly", "concurrency": 64}})
    service.produce([b""] * 200)
    worker = service.start_worker()
    service.wait_until(lambda: service.status_view.get_ledger(service.topic).passed >= 3, "a commit")
    assert len(read_topic_calls(service)) < 32
    assert worker.stop() == 0
    line_number = BLOCKING_HANDLER_CODE.splitlines().index("    time.sleep(1)  # the blocking line") + 1
    (warning,) = [line for line in worker.log.splitlines() if "blocks the event loop" in line]
    assert f"handlers.py:{line_number}," in warning
    service.wait_for_ledger(passed=len(read_topic_calls(service)), failed=0)


def test_late_cancellation_of_handler_task_does_not_stop_worker(service):
    service.create_topic()
    service.write_config(code=BLOCKING_HANDLER_CODE, retry=[])
    service.produce([b"cancel later", b"wait", b"wait", b"wait", b"cancel later"])
    worker = service.start_worker()
    service.wait_for_ledger(passed=5, failed=0, timeout=30)
    service.produce([b"wait"] * 3)
    service.wait_for_ledger(passed=8, failed=0)
    assert worker.stop() == 0


def test_app_sigalrm_handler_coexists_with_handler_timeout(service):
    code = """
        import asyncio, signal, threading

        alarms = []
        signal.signal(signal.SIGALRM, lambda *_: alarms.append(1))

        async def handle(record):
            if record.value == b"block":
                threading.Event().wait()
            assert not alarms
            signal.setitimer(signal.ITIMER_REAL, 0.6)
            while not alarms:
                await asyncio.sleep(0.01)
    """
    service.create_topic()
    service.write_config(code=code, retry=[], timeout="2s")
    service.produce([b"block", b"alarm"])
    service.start_worker()
    service.wait_for_ledger(passed=1, dead=1, timeout=30)
    assert [(envelope.value, envelope.error.type) for envelope in read_dead_letters(service)] == [
        (b"block", "topology.HandlerTimeout")
    ]


def test_faust_blocking_detector_coexists_with_handler_timeout(service):
    code = """
        import contextlib, threading

        async def handle(record):
            while True:
                with contextlib.suppress(Exception):  # raised by Faust's blocking detector
                    threading.Event().wait()
    """
    service.create_topic()
    service.write_config(code=code, retry=[], timeout="3s")
    service.produce([b""])
    worker = service.start_worker(command=[*write_faust_app(service), "--blocking-timeout", "2"])
    service.wait_for_ledger(dead=1, timeout=30)
    assert read_dead_letters(service)[0].error.type == "topology.HandlerTimeout"
    assert "Blocking detected" in worker.log


def test_native_code_that_holds_gil_terminates_process_with_stack_trace(service):
    code = """
        import ctypes
        from topology.handlers import watchdog

        watchdog._LAST_RESORT_SECONDS = 3

        async def handle(record):
            libc = ctypes.PyDLL(None)  # PyDLL calls hold the GIL
            libc.pthread_mutex_lock(mutex := ctypes.create_string_buffer(64))
            libc.pthread_mutex_lock(mutex)
    """
    service.create_topic()
    service.write_config(code=code, timeout="1s")
    service.produce([b""])
    worker = service.start_worker()
    assert worker.process.wait(60) > 0
    assert 'handlers.py", line 10 in handle' in worker.log


BUFFERED_FILE_HANDLER_CODE = """
import atexit, os, threading
from concurrent.futures import ThreadPoolExecutor

closed_at_exit, never_closed = open("closed.txt", "a"), open("unclosed.txt", "a")
atexit.register(closed_at_exit.close)
atexit.register(closed_at_exit.write, "atexit\\n")
executor = ThreadPoolExecutor(1)

def handle(record):
    if record.value == b"block":
        threading.Event().wait()
    elif record.value == b"leak a thread":
        executor.submit(threading.Event().wait)
    elif record.value == b"internal error":
        from topology.processing.result_processor import ResultProcessor
        ResultProcessor.process_result = None
    else:
        for file in (closed_at_exit, never_closed):
            file.write("line\\n")
"""


@pytest.mark.parametrize(
    "exit_cause", ["sigterm", "stuck thread", "internal error", "internal error in a Faust app", "restart"]
)
def test_atexit_callbacks_run_and_files_are_flushed_on_every_exit(service, exit_cause):
    service.create_topic()
    service.write_config(
        code=BUFFERED_FILE_HANDLER_CODE, retry=[], timeout="300ms" if exit_cause == "restart" else "30s"
    )
    service.produce([b""] * 20 + [b"leak a thread"] * (exit_cause == "stuck thread"))
    worker = service.start_worker(command=write_faust_app(service) if "Faust" in exit_cause else None)
    service.wait_for_ledger(passed=20 + (exit_cause == "stuck thread"))
    if exit_cause == "restart":
        service.produce([b"block"] * 16)
        service.wait_until(lambda: worker.log.count("runs from offset") == 2, "the new process")
    elif "internal error" in exit_cause:
        service.produce([b"internal error"])
        assert worker.process.wait(60) == 1
        assert worker.log.count("Traceback") == 1, worker.log
    else:
        assert worker.stop(60) == 0
        assert ("Forcing the exit" in worker.log) == (exit_cause == "stuck thread")
        assert "Traceback" not in worker.log and "ERROR" not in worker.log, worker.log
    assert (service.directory / "closed.txt").read_text() == "line\n" * 20 + "atexit\n"
    assert (service.directory / "unclosed.txt").read_text() == "line\n" * 20


def test_dlq_worker_ignores_faust_environment_variables_but_preserves_them_for_handlers(service):
    env = {"APP_VERSION": "1.4.2", "BROKER_URL": "redis://127.0.0.1", "APP_DATADIR": str(service.directory / "other")}
    env |= dict.fromkeys(("WEB_PORT", "FAUST_WEB_PORT"), "tcp://127.0.0.1:80")
    service.create_topic()
    code = f"import os\ndef handle(record):\n    assert {env!r}.items() <= dict(os.environ).items()"
    service.write_config(code=code)
    service.produce([b""])
    worker = service.start_worker(env=env)
    service.wait_until(
        lambda: service.status_view.get_ledger(service.topic).passed or not worker.is_alive, "the record"
    )
    assert worker.is_alive, worker.log
    assert (worker.datadir / "dlq").exists() and not (service.directory / "other").exists()


def test_versioned_faust_app_resumes_from_its_group_and_handback_commits_to_it(service):
    service.create_topic()
    service.produce([{}] * 10)
    group_id = f"{service.app}-v2"
    offsets = ConsumerGroupTopicPartitions(group_id, [TopicPartition(service.topic, 0, 7)])
    service.admin.alter_consumer_group_offsets([offsets])[group_id].result()
    service.write_config()
    worker = service.start_worker(command=write_faust_app(service, "version=2"))
    service.wait_until(lambda: service.status_view.get_ledger(service.topic).passed, "the first commit")
    assert [call["offset"] for call in service.read_calls()] == [7, 8, 9]
    assert f'faust_group = "{group_id}"' in worker.log

    handback = json.loads(service.run_cli("handback", service.topic, "--json").stdout)
    assert (handback["group"], handback["offsets"]) == (group_id, {"0": 10})
    service.write_config(
        top_level_settings={"faust_group": group_id}, redrive_target="private"
    )  # so that the ACLs list groups
    assert group_id in service.run_cli("plan").stdout
