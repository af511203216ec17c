"""A handler that does what each record's JSON tells it to, and logs every call to a file of its process.

`fail`: fail this many attempts, or "always". `fatal`: raise Fatal. `out`: send the value to this topic.
Once a file named `fixed` is in the service's directory, nothing fails.
"""

import json
import os
import time
from functools import cache
from pathlib import Path

from topology import Fatal

SERVICE_DIRECTORY = Path(os.environ.get("SERVICE_DIRECTORY", "."))


@cache
def _open_call_log():
    return os.open(SERVICE_DIRECTORY / f"calls-{os.getpid()}.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def log_call(record, **fields):
    call = {name: getattr(record, name) for name in ("id", "partition", "offset", "attempt", "redrives", "repaired")}
    os.write(
        _open_call_log(), json.dumps({**call, **fields, "at": time.time() * 1000, "pid": os.getpid()}).encode() + b"\n"
    )


def is_fixed():
    return (SERVICE_DIRECTORY / "fixed").exists()


def follow_script(record):
    log_call(record)
    script = json.loads(record.value)
    if script.get("out"):
        record.send(script["out"], record.value, key=record.key)
    if script.get("fatal") and not is_fixed():
        raise Fatal(f"order {record.offset} is invalid")
    failed_attempt_count = script.get("fail", 0)
    if (failed_attempt_count == "always" or record.attempt <= failed_attempt_count) and not is_fixed():
        raise ConnectionError(f"the gateway refused order {record.offset}")


async def handle(record):
    follow_script(record)
