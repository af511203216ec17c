"""Logs as one JSON object a line, with the id of the record that is being handled."""

import json
import logging
from datetime import UTC, datetime
from math import isfinite
from typing import Any

from topology.config.app_config import Config
from topology.formats.redaction import MASK, Redaction
from topology.record import CURRENT_INVOCATION, Record

_STANDARD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "asctime"}


def _get_current_records() -> list[Record]:
    """Looked up only when a line is logged, so a handler that logs nothing pays nothing."""
    invocation = CURRENT_INVOCATION.get()
    item: Any = invocation and invocation.current_item
    records = item if isinstance(item, list) else [item]  # a batch handler has a list
    return records if invocation and records and invocation.is_handling(records[0]) else []


def _describe_attempt(records: list[Record]) -> dict[str, Any]:
    if not records:
        return {}
    if len(records) > 1:
        return {"first_record_id": records[0].id, "last_record_id": records[-1].id, "batch_size": len(records)}
    return {"record_id": records[0].id, "attempt": records[0].attempt}


class JsonFormatter(logging.Formatter):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self._config = config

    def _mask_text(self, text: str, redaction: Redaction) -> str:
        return self._config.mask_secrets(redaction.mask(text))

    def _format_field(self, name: str, value: object, redaction: Redaction) -> object:
        if self._config.redact.is_redacted_field(name):
            return MASK
        if value is None or isinstance(value, int) or (isinstance(value, float) and isfinite(value)):
            return value
        return str(value) if name == "record_id" else self._mask_text(str(value), redaction)

    def format(self, record: logging.LogRecord) -> str:
        records = _get_current_records()
        redaction = self._config.redact.bind_records(*records) if records else self._config.redact
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": self._mask_text(record.getMessage(), redaction),
            "app": self._config.app,
        }
        if record.exc_info:
            line["exception"] = self._mask_text(self.formatException(record.exc_info), redaction)
        if record.stack_info:
            line["stack"] = self._mask_text(record.stack_info, redaction)
        extras = {
            name: self._format_field(str(name), value, redaction)
            for name, value in vars(record).items()
            if name not in _STANDARD_ATTRIBUTES
        }
        attempt = {} if "record_id" in extras else _describe_attempt(records)
        return json.dumps(line | attempt | extras | line)


def enable_json_logs(config: Config) -> None:
    """Keeps the handlers, and so the destinations and levels, that the worker's command has set up."""
    logging.captureWarnings(True)
    for handler in logging.getLogger().handlers:
        handler.setFormatter(JsonFormatter(config))
