"""CLI commands act as their plans state and return matching exit codes, on real Kafka."""

import base64
import json
import os
import re
import shlex
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.dead_letters import SCRIPTED_TOPIC, create_dead_letters, make_in_flight
from tests.support.proxy import start_proxy
from tests.support.topic_cases import start_shared_worker

FATAL = {"fatal": True}
CASES = ["restore", "restore-id", "redrive", "script", "closed", "omitted", "erase", "hang", "refused", "changed"]
BOM = "\ufeff"
EDITED_VALUES = {
    "bom": BOM + '{"n": 1}',
    "bom-crlf": BOM + '{"n": 1,\r\n"m": 0}\r\n',
    "crlf": '{"n": 1,\r\n"m": 0}',
    "mixed": '{"n": 1,\r\n"m": 0\n}\r',
    "final-newlines": '{"n": 1}\n\n',
    "plain": '{"n": 1}',
}
# As many editors do, it adds a BOM and a final line end, and converts all line ends to CRLF.
NORMALIZING_EDITOR = r"""
import pathlib, sys
old, new, name = sys.argv[1:]
text = pathlib.Path(name).read_text("utf-8-sig").replace(old, new)
pathlib.Path(name).write_text(text if text.endswith("\n") else text + "\n", "utf-8-sig", newline="\r\n")
"""


@pytest.fixture(scope="module")
def select_case(bootstrap, tmp_path_factory):
    topic_settings = dict.fromkeys(CASES, SCRIPTED_TOPIC) | {"outdated": SCRIPTED_TOPIC | {"order": "key"}}
    topic_settings["editor"] = SCRIPTED_TOPIC | {"retry": []}
    with start_shared_worker(bootstrap, tmp_path_factory.mktemp("outcomes"), topic_settings) as select_case:
        yield select_case


def start_until_output(service, expected, *arguments, env=None):
    """Starts `dlq`, and returns the process and its output once that contains `expected`."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process, output = service.spawn("topology", *arguments, env=env, **pipes), b""
    while expected.encode() not in output:
        chunk = os.read(process.stdout.fileno(), 4096)
        assert chunk, output
        output += chunk
    return process, output.decode()


def confirm_prompt(process):
    output = process.communicate(b"y\n", 120)[0].decode()
    return process.returncode, output


def create_editor_env(service, command):
    return {"VISUAL": command, "TMPDIR": str(service.directory)}


def get_kept_file(output):
    return Path(re.search(r"--(?:value-file|repairs) (\S+)`", output)[1])


@pytest.mark.parametrize(("case", "options"), [("restore", []), ("restore-id", ["--id", "restore-two"])])
def test_confirmed_restore_ignores_entries_archived_after_its_plan(select_case, case, options):
    service = select_case(case)
    ids = create_dead_letters(service, [FATAL] * 7)
    service.run_command("archive", ids=ids[-2:], why="first")
    process, _ = start_until_output(service, "Restore 2?", "restore", service.topic, "--all", *options)
    service.run_command("archive", all=True, why="another operator")
    exit_code, output = confirm_prompt(process)
    assert sorted(service.read_envelopes()) == ids[-2:]
    assert exit_code == 0 and "2 of 2 acted on" in output


def test_confirmed_redrive_ignores_entries_restored_after_its_plan(select_case):
    service = select_case("redrive")
    ids = create_dead_letters(service, [FATAL] * 5)
    service.run_command("archive", ids=ids[:3], why="later")
    process, _ = start_until_output(service, "Redrive 2?", "redrive", service.topic, "--all", "--wait")
    service.run_command("restore", all=True)
    assert "2 of 2 sent" in confirm_prompt(process)[1]
    assert [call["id"] for call in service.read_calls() if call["redrives"] and call["id"] in ids] == ids[3:]


def test_plan_option_binds_a_script_to_its_dry_run(select_case):
    service = select_case("script")
    create_dead_letters(service, [FATAL] * 2)
    command = ["skip", service.topic, "--all", "--why", "invalid"]
    plan_id = re.search(r"--plan (\S+)", service.run_cli(*command, "--dry-run").stdout)[1]
    later_ids = create_dead_letters(service, [FATAL])
    assert "rejected" in service.run_cli(*command, "--plan", "unknown", expect=1).stderr
    assert "rejected" in service.run_cli(*command, "--plan", plan_id, "--reason", "fatal", expect=1).stderr
    for _ in range(2):
        assert "2 of 2 acted on" in service.run_cli(*command, "--plan", plan_id, "--id", "skip-two").stdout
    assert list(service.read_envelopes()) == later_ids


def test_planned_entry_closed_before_confirmation_exits_1(select_case):
    service = select_case("closed")
    ids = create_dead_letters(service, [FATAL] * 3)
    process, _ = start_until_output(service, "Skip 3?", "skip", service.topic, "--all", "--why", "invalid")
    service.run_command("archive", ids=ids[:1], why="another operator")
    exit_code, output = confirm_prompt(process)
    assert exit_code == 1 and "leaves out selected entries: 1 " in output
    service.wait_for_ledger(dead=0, closed=3)


def test_exit_code_is_1_for_entries_left_out_and_0_for_a_limit_or_no_match(select_case):
    service = select_case("omitted")
    in_flight_id, *_ = create_dead_letters(service, [FATAL] * 4)
    make_in_flight(service, in_flight_id)
    skip = ["skip", service.topic, "--why", "invalid"]
    assert "Nothing matches" in service.run_cli(*skip, "--key", "absent", "--yes").stdout
    assert "1 in flight" in service.run_cli(*skip, "--ids", in_flight_id, "--dry-run").stdout
    assert "1 in flight" in service.run_cli(*skip, "--ids", in_flight_id, expect=1).stderr
    assert "1 not found" in service.run_cli(*skip, "--ids", f"{service.topic}:0:99:00000000", "--yes", expect=1).stderr
    assert "1 of 1 acted on" in service.run_cli(*skip, "--limit", "1", "--yes").stdout
    result = service.run_cli(*skip, "--all", "--yes", "--json", "--id", "partial", expect=1)
    assert json.loads(result.stdout)["sent"] == 2 and "1 in flight" in result.stderr
    assert "1 in flight" in service.run_cli("jobs", "partial", "--wait", expect=1).stderr


def test_erase_that_leaves_a_waiting_record_exits_1(select_case):
    service = select_case("erase")
    service.produce([FATAL, {"fail": "always"}], key="c1")
    service.wait_for_ledger(dead=1, waiting=1)
    erase = ["erase", service.topic, "--why", "requested", "--yes"]
    assert "1 not dead yet" in service.run_cli(*erase, "--all", expect=1).stderr
    service.run_cli(*erase, "--key", "c1")
    service.wait_for_ledger(dead=0, waiting=0)


def test_outdated_entries_fail_a_redrive_only_if_nothing_is_sent(select_case):
    service = select_case("outdated")
    outdated_id, current_id = (create_dead_letters(service, [FATAL], key=key)[0] for key in ("a", "b"))
    service.produce([{}], key="a")
    service.wait_for_ledger(passed=1)
    service.run_command("repair", repairs=[{"id": record_id, "value": "{}"} for record_id in (outdated_id, current_id)])
    redrive = ["redrive", service.topic, "--yes", "--wait"]
    assert "1 outdated" in service.run_cli(*redrive, "--outdated", expect=1).stderr
    assert "1 outdated" in service.run_cli(*redrive, "--all").stdout
    assert list(service.read_envelopes()) == [outdated_id]
    assert "1 succeeded" in service.run_cli(*redrive, "--all", "--include-outdated").stdout


@pytest.mark.parametrize("options", [[], ["--wait"]], ids=["no-wait", "wait"])
def test_redrive_without_the_encryption_key_exits_1_with_the_reason(service, options):
    def start_worker(key_id):
        key = base64.b64encode(os.urandom(32)).decode()
        service.write_config(top_level_settings={"encryption": {"key": key_id, "keys": {key_id: key}}})
        return service.start_worker("worker")

    service.create_topic()
    worker = start_worker("old")
    service.produce([FATAL] * 3)
    service.wait_for_ledger(dead=3)
    worker.stop()
    start_worker("new")
    result = service.run_cli("redrive", service.topic, "--all", "--yes", "--timeout", "0", *options, expect=1)
    assert "3 encrypted with a key that the worker does not have" in result.stderr


def test_kafka_hang_before_or_after_the_acknowledgement_reports_an_unknown_outcome(select_case):
    service = select_case("hang")
    skipped_id, *replayed_ids = create_dead_letters(service, [FATAL] * 3)
    with start_proxy(service) as proxy:
        options = ["--config", "proxied.toml", "--timeout", "10s"]
        skip, _ = start_until_output(service, "Skip 1?", "skip", skipped_id, "--why", "invalid", *options)
        options += ["--rate", "0.001", "--id", "slow", "--yes", "--wait"]
        redrive, _ = start_until_output(
            service, "Plan: redrive", "redrive", *replayed_ids, *options, env={"PYTHONUNBUFFERED": "1"}
        )
        with proxy.withhold_responses():
            results = [confirm_prompt(process) for process in (skip, redrive)]
    for exit_code, output in results:
        assert exit_code == 3 and "is unknown" in output and "try again" not in output
    skip_id, redrive_id = (re.search(r"`dlq jobs (\S+)`", output)[1] for _, output in results)
    assert service.wait_for_job(skip_id).sent == 1
    assert "is running" in service.run_cli("jobs", redrive_id).stdout


def test_refused_edit_is_kept_in_a_private_file_that_can_be_submitted(select_case):
    service = select_case("refused")
    in_flight_id, open_id = create_dead_letters(service, [FATAL] * 2)
    make_in_flight(service, in_flight_id)
    env = create_editor_env(service, "sed -i s/always/edited/")
    stderr = service.run_cli("repair", in_flight_id, "--yes", env=env, expect=1).stderr
    path = get_kept_file(stderr)
    assert "1 in flight" in stderr and path.read_bytes() == b'{"fail": "edited"}'
    assert [stat.S_IMODE(item.stat().st_mode) for item in (path, path.parent)] == [0o600, 0o700]
    service.run_cli("repair", open_id, "--value-file", path, "--yes")
    assert service.read_envelopes()[open_id].value == b'{"fail": "edited"}'

    env = create_editor_env(service, "sed -i s/headers/haeders/")
    stderr = service.run_cli("repair", open_id, "--whole", "--yes", env=env, expect=1).stderr
    assert "haeders" in get_kept_file(stderr).read_text()
    directories = set(service.directory.glob("dlq-repair-*"))
    service.run_cli("repair", open_id, "--yes", env=create_editor_env(service, "sed -i s/edited/saved/"))
    service.run_cli("repair", open_id, "--yes", env=create_editor_env(service, "false"), expect=1)
    assert set(service.directory.glob("dlq-repair-*")) == directories


@pytest.mark.parametrize(("command", "expected"), [("repair", "changed by another repair"), ("skip", "not an open")])
def test_repair_of_an_entry_changed_after_the_preview_is_refused(select_case, command, expected):
    service = select_case("changed")
    (record_id,) = create_dead_letters(service, [FATAL])
    env = create_editor_env(service, "sed -i s/fatal/edited/")
    process, _ = start_until_output(service, "Repair 1?", "repair", record_id, env=env)
    fields = {"repairs": [{"id": record_id, "value": "concurrent"}]} if command == "repair" else {"ids": [record_id]}
    service.run_command(command, why="another operator", **fields)
    exit_code, output = confirm_prompt(process)
    assert exit_code == 1 and expected in output
    assert get_kept_file(output).read_bytes() == b'{"edited": true}'
    assert all(b"edited" not in envelope.value for envelope in service.read_envelopes().values())


def test_repair_function_with_an_id_that_is_not_open_is_refused(select_case):
    service = select_case("changed")
    (record_id,) = create_dead_letters(service, [FATAL])
    arguments = [record_id, f"{service.topic}:0:99:00000000", "--function", "builtins:repr", "--yes"]
    assert "is not an open dead letter" in service.run_cli("repair", *arguments, expect=1).stderr
    assert not service.read_envelopes()[record_id].repaired


@pytest.mark.parametrize("value", EDITED_VALUES.values(), ids=EDITED_VALUES)
def test_editor_changes_only_the_edited_bytes(select_case, value):
    service = select_case("editor")
    value = value.replace("{", '{"fatal": true, ')
    (record_id,) = create_dead_letters(service, [value.encode()])

    def run_editor(*command):
        return service.run_cli("repair", record_id, "--yes", env=create_editor_env(service, shlex.join(command))).stdout

    assert "Nothing was changed" in run_editor("true")
    assert "Nothing was changed" in run_editor(sys.executable, "-c", NORMALIZING_EDITOR, "", "")
    run_editor(sys.executable, "-c", NORMALIZING_EDITOR, ": 1", ": 2")
    assert service.read_envelopes()[record_id].value == value.replace(": 1", ": 2").encode()
