"""A worker writes the value of a redacted field to none of its outputs."""

from topology.formats.redaction import MASK

HANDLER = """
import json

async def handle(record):
    iban = json.loads(record.value)["payer"]["iban"]
    raise ValueError(f"Key (iban)=({iban}) exists; input_value='{iban[:6]}...{iban[-6:]}'")
"""


def test_value_reaches_no_envelope_error_log_status_topic_or_listing(service):
    service.create_topic()
    service.write_config(code=HANDLER, retry=["100ms"], top_level_settings={"redact": {"fields": ["iban"]}})
    worker = service.start_worker()
    service.produce([{"payer": {"iban": "DEQQWW370400440532ZZXXYY"}}])
    service.wait_for_ledger(dead=1)
    service.wait_until(lambda: service.status_view.get_cause_summaries(service.topic), "the cause in the status topic")
    (envelope,) = service.read_envelopes().values()
    outputs = {
        "envelope": repr((envelope.error, envelope.history)),
        "log": worker.log,
        "status": repr([message.value() for message in service.read_topic(service.status_topic)]),
        "list": service.run_cli("list", service.topic, "--json").stdout,
    }
    for name, output in outputs.items():
        assert f"Key (iban)=({MASK})" in output, name
        assert "DEQQ" not in output and "XXYY" not in output, name
