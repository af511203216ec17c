"""The same scripted behaviour as a synchronous, an async and a batch handler."""

import asyncio

from tests.chaos import failpoints
from tests.chaos.call_log import CallLog
from tests.chaos.workload import Script
from topology import Fatal

CALL_LOG = CallLog(failpoints.SERVICE_DIRECTORY)


class LongDelayError(Exception):
    pass


ERRORS = {"long_delay": LongDelayError, "fatal": Fatal, "flaky": ConnectionError}


def handle_sync(record):
    script, redrives, attempt = Script.decode(record.value), record.redrives, record.attempt
    CALL_LOG.add(script.number, redrives, attempt)
    # Every attempt sends, so that the checks would see the output of one that failed.
    record.send(f"{record.topic}-out", b"%d %d %d" % (script.number, redrives, attempt), key=record.key)
    if script.number % 17 == 0:
        failpoints.trigger_failpoint("handler")
    if error := ERRORS.get(script.get_outcome(redrives, attempt)):
        raise error(f"record {script.number}")


async def handle(record):
    handle_sync(record)


async def handle_with_delay(record):
    """Makes concurrent calls complete out of order."""
    await asyncio.sleep(record.offset % 5 / 1000)
    handle_sync(record)


async def handle_batch(records):
    """A fatal record fails the whole call, which the worker must split. The others fail alone."""
    for record in records:
        try:
            handle_sync(record)
        except (LongDelayError, ConnectionError) as error:
            record.fail(error)
