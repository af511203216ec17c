"""JSON logs and spans, from real workers."""

import json

TRACE_ID, PARENT_SPAN_ID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TRACEPARENT = f"00-{TRACE_ID}-{PARENT_SPAN_ID}-01".encode()

HANDLER_CODE = """
import asyncio, json, logging, os
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter
from topology import Fatal

CARD = "card=SECRET"

def format_span(span):
    return span.to_json(None) + "\\n"

if "SPANS" in os.environ:
    exporter = ConsoleSpanExporter(out=open(os.environ["SPANS"], "w"), formatter=format_span)
    trace.set_tracer_provider(provider := TracerProvider())
    provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=600_000))

def handle_sync(record):
    logging.getLogger("shop").warning("charging %s\\n%s", record.id, CARD, extra={"amount": 5})
    trace.get_tracer("shop").start_span("inner").end()
    order = json.loads(record.value)
    if order.get("fatal"):
        raise Fatal(f"bad order: {CARD}")
    if record.attempt == 1:
        raise ConnectionError("busy")
    record.send(order["output_topic"], b"paid", headers=record.headers)

async def handle_async(record):
    await asyncio.sleep(0)
    handle_sync(record)

def return_coroutine(record):
    return handle_async(record)

async def handle_batch(records):
    for record in records:
        try:
            handle_sync(record)
        except Exception as error:
            record.fail(error)
"""
HANDLER_NAMES = ("handle_sync", "handle_async", "return_coroutine", "handle_batch")


def set_up_topics(service, handler_names, **top_level_settings):
    """Creates a topic per handler, with one retried and one fatal record. Returns the output topic."""
    output_topic, topics = service.create_topic(f"paid-{service.app}"), {}
    for handler_name in handler_names:
        topic = service.create_topic(f"{handler_name}-{service.app}")
        topics[topic] = {
            "handler": f"handlers:{handler_name}",
            "retry": ["100ms"],
            "batch": handler_name == "handle_batch" and 10,
        }
        service.produce(
            [{"output_topic": output_topic}], topic=topic, headers=[("traceparent", TRACEPARENT), ("tenant", b"a")]
        )
        service.produce([{"fatal": True}], topic=topic, headers=[("traceparent", b"\xff malformed")])
    service.write_config(
        code=HANDLER_CODE, top_level_settings={"topics": topics, "redact": {"fields": ["card"]}, **top_level_settings}
    )
    return output_topic


def run_worker_until_done(service, handler_names, **options):
    worker = service.start_worker(**options)
    for handler_name in handler_names:
        service.topic = f"{handler_name}-{service.app}"
        service.wait_for_ledger(recovered=1, dead=1)
    worker.stop()
    return worker


def test_each_attempt_has_a_span_and_each_log_line_has_its_record_id(service):
    output_topic = set_up_topics(service, HANDLER_NAMES, tracing=True, log_format="json")
    worker = run_worker_until_done(service, HANDLER_NAMES, env={"SPANS": "spans.jsonl"})
    # The export delay exceeds the test's duration, so these spans prove that the worker flushes at exit.
    exported = (service.directory / "spans.jsonl").read_text()
    assert "SECRET" not in exported + worker.log
    spans = [json.loads(line) for line in exported.splitlines()]
    output_traceparents = sorted(
        dict(message.headers())["traceparent"].decode()[:-3] for message in service.read_topic(output_topic)
    )
    assert [[name for name, _ in message.headers()] for message in service.read_topic(output_topic)] == [
        ["tenant", "traceparent"]
    ] * 4
    inner_parent_ids, expected_traceparents = {span["parent_id"] for span in spans if span["name"] == "inner"}, []

    for handler_name in HANDLER_NAMES:
        service.topic = f"{handler_name}-{service.app}"
        spans_by_attempt = {
            (span["attributes"]["messaging.kafka.offset"], span["attributes"]["dlq.attempt"]): span
            for span in spans
            if span["name"] == f"process {service.topic}" and "dlq.attempt" in span["attributes"]
        }
        assert {key: span["status"]["status_code"] for key, span in spans_by_attempt.items()} == {
            (0, 1): "ERROR",
            (0, 2): "UNSET",
            (1, 1): "ERROR",
        }
        assert [spans_by_attempt[key]["parent_id"] for key in sorted(spans_by_attempt)] == [
            f"0x{PARENT_SPAN_ID}",
            f"0x{PARENT_SPAN_ID}",
            None,
        ]
        for span in spans_by_attempt.values():
            active_span = span["links"][0] if handler_name == "handle_batch" else span
            assert active_span["context"]["span_id"] in inner_parent_ids
        expected_traceparents.append(f"00-{TRACE_ID}-{spans_by_attempt[0, 2]['context']['span_id'][2:]}")

        (dead_letter,) = service.read_envelopes().values()
        assert spans_by_attempt[1, 1]["events"][0]["attributes"]["exception.message"] == 'bad order: card="[redacted]"'
        dry_run = json.loads(service.run_cli("try", dead_letter.id, "--json", expect=1).stdout)
        untraced_fingerprint = dry_run["error"]["fingerprint"]
        assert dead_letter.error.fingerprint == untraced_fingerprint
        assert spans_by_attempt[1, 1]["attributes"]["dlq.fingerprint"] == untraced_fingerprint
    assert output_traceparents == sorted(expected_traceparents)

    lines = [json.loads(line) for line in worker.log.splitlines()]
    handler_lines = [line for line in lines if line["logger"] == "shop"]
    assert len(handler_lines) == 12
    for line in handler_lines:
        record_ids = {line.get(name) for name in ("record_id", "first_record_id", "last_record_id")}
        assert line["message"].split()[1] in record_ids
        assert line["amount"] == 5
    assert sum("record_id" in line for line in lines if line["logger"] == "topology.task") == 8


def test_faust_worker_command_logs_json(service):
    set_up_topics(service, ["handle_async"], log_format="json")
    app_code = f"app = faust.App({service.app!r}, web_bind='127.0.0.1')\nTopology(app, config='dlq.toml')\n"
    (service.directory / "shop.py").write_text(f"import faust\nfrom topology import Topology\n{app_code}")
    worker = run_worker_until_done(service, ["handle_async"], command=["faust", "-q", "-A", "shop"])
    first_line, *json_lines = worker.log.splitlines()
    assert "[^Worker]: Starting" in first_line  # before Faust starts the app
    handler_lines = [line for line in map(json.loads, json_lines) if line["logger"] == "shop"]
    assert [line["record_id"] for line in handler_lines] == [line["message"].split()[1] for line in handler_lines]
    assert sorted(line["attempt"] for line in handler_lines) == [1, 1, 2]


def test_span_of_timed_out_call_records_the_timeout(service):
    service.create_topic()
    code = HANDLER_CODE + "\nasync def handle(record):\n    await asyncio.Event().wait()\n"
    service.write_config(code=code, top_level_settings={"tracing": True}, retry=[], timeout="200ms")
    service.produce([b""])
    worker = service.start_worker(env={"SPANS": "spans.jsonl"})
    service.wait_for_ledger(dead=1)
    worker.stop()
    (dead_letter,) = service.read_envelopes().values()
    attributes = json.loads((service.directory / "spans.jsonl").read_text())["attributes"]
    assert (attributes["error.type"], attributes["dlq.fingerprint"]) == (
        "topology.HandlerTimeout",
        dead_letter.error.fingerprint,
    )
    assert (
        json.loads(service.run_cli("try", dead_letter.id, "--json", expect=1).stdout)["error"]["trace"]
        == dead_letter.error.trace
    )


def test_redacted_field_value_is_masked_in_spans_logs_and_dry_runs(service):
    code = """
def handle(record):
    try:
        raise Fatal("no account " + json.loads(record.value)["iban"])
    except Fatal:
        logging.getLogger("shop").exception("declined")
        raise
"""
    service.create_topic()
    service.write_config(
        code=HANDLER_CODE + code,
        top_level_settings={"tracing": True, "log_format": "json", "redact": {"fields": ["iban"]}},
    )
    service.produce([{"iban": "DE89370400440532013000"}])
    worker = service.start_worker(env={"SPANS": "spans.jsonl"})
    service.wait_for_ledger(dead=1)
    worker.stop()
    (record_id,) = service.read_envelopes()
    dry_run_output = service.run_cli("try", record_id, "--json", expect=1).stdout
    for text in (worker.log, (service.directory / "spans.jsonl").read_text(), dry_run_output):
        assert "no account [redacted]" in text and "DE8937" not in text
