"""The commands, against a real worker on real Kafka."""

import json
import os
import pty
import subprocess
from contextlib import suppress
from functools import partial

from confluent_kafka import ConsumerGroupTopicPartitions

from topology.client.export import read_export

CONTROL_SEQUENCES = "\x1b]0;owned\x07\x1b[2J[bold]x[/nothing] :smile: \u202e\x9b\r"


def parse_json_lines(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def get_topic_status(service):
    return json.loads(service.run_cli("status", "--json").stdout)["topics"][service.topic]


def run_in_terminal(service, *arguments, trigger=None, on_trigger=None):
    """Run `dlq` on a pty and return its output. `on_trigger` is called once the output contains `trigger`."""
    master_fd, slave_fd = pty.openpty()
    environment = {"TERM": "xterm", "COLUMNS": "200"}
    process = service.spawn("topology", *arguments, stdout=slave_fd, stderr=slave_fd, env=environment)
    os.close(slave_fd)
    output = b""
    with suppress(OSError), open(master_fd, "rb", buffering=0) as terminal:
        while chunk := terminal.read(4096):
            output += chunk
            if trigger and trigger in output:
                trigger = None
                on_trigger()
    assert process.wait() == 0, output
    return output.decode()


def test_redrive_aborts_early_with_a_failing_handler_and_completes_after_the_fix(service):
    topic = service.create_topic(partitions=3)
    service.write_config(retry=[])
    service.produce([{"fail": "always"}] * 5000, partition=lambda index: index % 3)
    service.start_worker()
    service.wait_for_ledger(dead=5000)

    plan_output = service.run_cli("redrive", topic, "--all", "--dry-run").stdout
    assert (
        "5,000 of" in plan_output
        and "ConnectionError" in plan_output
        and "1,667 in #0" in plan_output
        and "50s" in plan_output
    )
    assert "add --yes" in service.run_cli("redrive", topic, "--all", expect=1).stderr
    assert "Nothing was changed" in service.run_cli("redrive", topic, "--all", stdin="n\n", expect=1).stderr
    assert len(service.read_calls()) == 5000

    (job,) = parse_json_lines(service.run_cli("redrive", topic, "--all", "--yes", "--wait", "--json", expect=1))
    assert job["state"] == "aborted" and 0 < job["sent"] == job["failed"] <= 100
    service.wait_for_ledger(dead=5000, replaying=0, failed=5000)
    assert len(parse_json_lines(service.run_cli("list", topic, "--json"))) == 5000

    # The same command, sped up while it runs: at its default rate it would take 50 s.
    service.mark_fixed()
    command = ["redrive", topic, "--all", "--yes", "--wait", "--json", "--id", "again"]
    process = service.spawn("topology", *command, stdout=subprocess.PIPE)
    service.wait_until(lambda: (job := service.status_view.get_reply("again", -1)) and job.succeeded)
    service.run_cli("pause", "--job", "again")
    assert json.loads(service.run_cli("jobs", "again", "--json").stdout)["state"] == "paused"
    service.run_cli("throttle", "again", "--rate", "2000")
    resume = partial(service.run_cli, "resume", "--job", "again")
    assert "again is done" in run_in_terminal(service, "jobs", "again", "--wait", trigger=b"/5000", on_trigger=resume)
    job = json.loads(process.communicate()[0])
    assert (process.returncode, job["state"], job["sent"], job["succeeded"], job["failed"]) == (
        0,
        "done",
        5000,
        5000,
        0,
    )
    service.wait_for_ledger(dead=0, recovered=5000)
    assert [item["state"] for item in parse_json_lines(service.run_cli("jobs", "--json"))] == ["done", "aborted"]
    assert "0 of 0 sent" in service.run_cli("redrive", topic, "--all", "--yes", "--wait").stdout


def test_control_sequences_and_binary_data_are_escaped_on_display_and_exported_exactly(service):
    topic = service.create_topic()
    code = """
        from topology import Fatal

        def handle(record):
            raise Fatal((record.value or b"").decode(errors="replace"))
    """
    service.write_config(code=code)
    headers = [
        ("a", b"1"),
        ("b", None),
        ("a", b"3"),
        ("c", b"\xff\xfe"),
        (CONTROL_SEQUENCES, CONTROL_SEQUENCES.encode()),
    ]
    service.produce([CONTROL_SEQUENCES.encode()], key=CONTROL_SEQUENCES.encode(), headers=headers)
    service.produce([None], key=b"")
    service.produce([b""], key=b"\x83")
    service.start_worker()
    service.wait_for_ledger(dead=3)

    escaped, null, empty = parse_json_lines(service.run_cli("list", topic, "--json"))
    assert (escaped["value"], escaped["headers"][3]) == (CONTROL_SEQUENCES, {"name": "c", "value_base64": "//4="})
    assert (null["key"], null["value"], empty["key_base64"], empty["value"]) == ("", None, "gw==", "")
    assert "(null)" in service.run_cli("show", null["id"]).stdout
    assert parse_json_lines(service.run_cli("list", topic, "--key-base64", "gw==", "--json")) == [empty]

    service.run_cli(
        "classify",
        topic,
        "--fingerprint",
        null["error"]["fingerprint"],
        "--category",
        "data",
        "--note",
        CONTROL_SEQUENCES,
    )
    for arguments in (["list", topic], ["show", escaped["id"]], ["groups"], ["audit"]):
        output = run_in_terminal(service, *arguments)
        assert "[bold]x[/nothing] :smile:" in output
        assert not any(chunk in output for chunk in ("\x1b]", "\x1b[2J", "\x07", "\u202e", "\x9b"))

    service.run_cli("export", topic, "--output", "dead.avro")
    assert list(read_export(service.directory / "dead.avro")) == list(service.read_envelopes().values())


def test_repair_archive_restore_and_erase_update_the_entries_and_the_cache(service):
    topic = service.create_topic()
    service.write_config()
    service.produce([{"fatal": True, "mark": f"MARK{index}"} for index in range(5)])
    service.start_worker()
    service.wait_for_ledger(dead=5)
    ids = [item["id"] for item in parse_json_lines(service.run_cli("list", topic, "--json"))]

    (service.directory / "fixes.py").write_text(
        "def repair_value(draft):\n    return draft.value.replace(b'MARK1', b'REPAIRED')"
    )
    preview = service.run_cli("repair", topic, "--all", "--function", "fixes:repair_value", "--dry-run").stdout
    assert '+  "mark": "REPAIRED"' in preview and "1 dead letter to repair, 4 unchanged" in preview
    assert not service.read_envelopes("archive")
    service.run_cli("repair", topic, "--all", "--function", "fixes:repair_value", stdin="y\n")
    (service.directory / "repairs.jsonl").write_text(json.dumps({"id": ids[2], "key_base64": "gw==", "value": None}))
    assert "no longer be valid JSON" in service.run_cli("repair", topic, "--repairs", "repairs.jsonl", "--yes").stderr
    service.run_cli("repair", ids[3], "--whole", "--yes", env={"VISUAL": """sed -i 's/"key": null/"key": "k"/'"""})
    assert "editor" in service.run_cli("repair", ids[3], env={"VISUAL": "false"}, expect=1).stderr
    dead = service.read_envelopes()
    assert [(dead[item].key, dead[item].value) for item in ids[1:4]] == [
        (None, b'{"fatal": true, "mark": "REPAIRED"}'),
        (b"\x83", None),
        (b"k", b'{"fatal": true, "mark": "MARK3"}'),
    ]
    assert "MARK1" in json.loads(service.run_cli("show", ids[1], "--json").stdout)["original"]["value"]

    service.run_cli("archive", ids[0], ids[4], "--why", "later", "--by", "ops", stdin="y\n")
    assert "closed by archive, by ops" in service.run_cli("show", ids[0]).stdout
    service.run_cli("restore", ids[0], "--yes")
    assert json.loads(service.run_cli("show", ids[0], "--json").stdout)["state"] == "dead"

    service.run_cli("erase", topic, "--ids", f"{ids[1]},{ids[4]}", "--why", "asked to", "--yes")
    on_disk = b"".join(path.read_bytes() for path in (service.directory / "cache").rglob("*.*"))
    assert [marker in on_disk for marker in (b"MARK0", b"MARK1", b"REPAIRED", b"MARK4")] == [True, False, False, False]
    assert "This is its receipt" in service.run_cli("show", ids[1]).stdout
    service.wait_for_ledger(failed=5, dead=3, closed=2)


def test_status_reports_a_pause_and_a_command_sent_without_a_worker_runs_later(service):
    topic = service.create_topic()
    service.write_config(retry=["1h"])
    service.produce([{"fail": "always"}, {"fatal": True}, {"fatal": True}, {"fatal": True}])
    worker = service.start_worker()
    service.wait_for_ledger(waiting=1, dead=3)
    waiting_id = service.read_calls()[0]["id"]
    assert f"waiting in {service.get_internal_topic('retry.1h')}, due at" in service.run_cli("show", waiting_id).stdout
    assert "1 more match" in service.run_cli("redrive", topic, "--all", "--dry-run").stdout
    assert "is not a dead letter" in service.run_cli("show", f"{topic}:0:99:00000000", expect=1).stderr

    service.run_cli("pause", topic, "--why", "migration")
    service.wait_until(lambda: service.status_view.get_tasks(topic)[0].paused)
    service.produce([{}] * 3)
    topic_status = get_topic_status(service)
    assert (topic_status["lag"], topic_status["stale"], topic_status["paused"], topic_status["pause"]["why"]) == (
        3,
        None,
        {"operator": [0]},
        "migration",
    )
    service.run_cli("resume", topic)
    service.wait_for_ledger(passed=3)

    service.mark_fixed()
    service.run_cli("redrive", topic, "--all", "--rate", "0.01", "--id", "slow", "--yes")
    service.run_cli("cancel", "slow")
    assert "is cancelled" in service.run_cli("jobs", "slow", "--wait", expect=1).stdout

    worker.stop()
    assert "No worker is up" in service.run_cli("status", "--check", expect=1).stdout
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    redrive = service.spawn("topology", "redrive", topic, "--all", "--yes", "--wait", "--timeout", "0", **pipes)
    assert "waiting for a worker" in redrive.stderr.readline()
    service.write_config(retry=["2h"])
    service.start_worker()
    assert "is done" in redrive.communicate()[0] and redrive.returncode == 0
    service.wait_for_ledger(dead=0, waiting=1)
    assert f"{service.get_internal_topic('retry.1h')} still holds 1 record" in service.run_cli("status").stdout


def test_handback_drains_the_tiers_and_copies_the_offsets(service):
    topic = service.create_topic(partitions=3)
    service.write_config(retry=["3s"])
    service.produce([{}, {"fail": 1}, {}, {"fail": 1}, {}], partition=lambda index: index % 2)
    service.start_worker()
    service.wait_for_ledger(passed=3, failed=2)
    (service.directory / "bare.toml").write_text(
        f'app = "{service.app}"\nkafka."bootstrap.servers" = "{service.kafka["bootstrap.servers"]}"'
    )

    old_group = f"old-{service.app}"
    (result,) = parse_json_lines(
        service.run_cli("handback", topic, "--group", old_group, "--json", "--config", "bare.toml")
    )
    assert result["offsets"] == {"0": 3, "1": 2, "2": 0}
    response = service.admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(old_group)])[old_group].result()
    assert {item.partition: item.offset for item in response.topic_partitions} == {0: 3, 1: 2, 2: 0}

    service.produce([{}])
    topic_status = get_topic_status(service)
    assert (
        topic_status["recovered"],
        topic_status["waiting"],
        topic_status["lag"],
        topic_status["pause"]["source_only"],
    ) == (2, 0, 1, True)
    assert "own group" in service.run_cli("handback", topic, "--group", f"{service.app}.dlq", expect=1).stderr


def test_status_reports_a_drained_retired_tier_and_show_reports_a_replay_in_flight(service):
    topic = service.create_topic()
    service.write_config(retry=["4s"])
    service.produce([{"fail": "always"}])
    worker = service.start_worker()
    service.wait_for_ledger(waiting=1)
    worker.stop()
    service.write_config(retry=["1h"])
    service.start_worker()
    service.wait_for_ledger(dead=1)
    assert (
        f"{service.get_internal_topic('retry.4s')} is drained, and can be deleted" in service.run_cli("status").stdout
    )

    (dead,) = service.read_envelopes()
    service.run_cli("redrive", dead, "--yes", "--id", "once")
    service.wait_until(lambda: service.status_view.get_tasks(topic)[0].tiers.get("1h"))
    output = json.loads(service.run_cli("show", dead, "--json").stdout)
    assert (output["state"], output["in_flight"], output["waiting"]["job"]) == ("dead", True, "once")

    (service.directory / "other.py").write_text(
        "def handle(record):\n    print('hello')\n    record.send('out', b'\\xff')"
    )
    (trial,) = parse_json_lines(service.run_cli("try", dead, "--handler", "other:handle", "--json"))
    assert trial["sends"] == [{"topic": "out", "key": None, "value_base64": "/w==", "headers": []}]
