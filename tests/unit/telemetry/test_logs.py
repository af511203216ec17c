import json
import logging

import pytest

from topology.config.app_config import parse_config
from topology.telemetry.logs import JsonFormatter


def test_log_record_is_formatted_as_one_line_of_strict_redacted_json():
    formatter = JsonFormatter(parse_config({"app": "billing", "redact": {"fields": ["card"]}}))
    extras = {"ratio": float("nan"), "order": {"card": 4111}, "card": 4111, "level": "overridden"}
    error = ValueError("card=4111")
    record = logging.makeLogRecord({"msg": "a\nb\ud800", "levelname": "INFO", "exc_info": (ValueError, error, None)})
    vars(record).update(extras)
    text = formatter.format(record)
    line = json.loads(text, parse_constant=pytest.fail)
    assert text.isascii() and "\n" not in text and "4111" not in text
    assert (line["level"], line["exception"]) == ("INFO", 'ValueError: card="[redacted]"')
