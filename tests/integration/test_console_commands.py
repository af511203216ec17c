"""Console forms send the commands that their pages describe, on real Kafka."""

import html
import re
from functools import partial

import pytest

from tests.support.console import TOKEN, Console, get_hidden_fields, get_partition_ids
from tests.support.dead_letters import SCRIPTED_TOPIC, create_dead_letters, make_in_flight
from tests.support.proxy import start_proxy
from tests.support.topic_cases import start_shared_worker
from topology.formats.status import Job

FATAL = {"fatal": True}
CASES = ["restore", "repeated", "omitted", "hang", "refused", "changed", "editor"]


@pytest.fixture(scope="module")
def select_case(bootstrap, tmp_path_factory):
    topic_settings = dict.fromkeys(CASES, SCRIPTED_TOPIC) | {"outdated": SCRIPTED_TOPIC | {"order": "key"}}
    topic_settings["expired"] = SCRIPTED_TOPIC | {"dead_ttl": "1s"}
    with start_shared_worker(bootstrap, tmp_path_factory.mktemp("forms"), topic_settings) as select_case:
        yield select_case


def start_console(service, *options):
    console = Console(service, *options, env={"DLQ_CONSOLE_TOKEN": TOKEN})
    cookie = console.request("/sign-in", {"name": "operator", "token": TOKEN}).headers["Set-Cookie"].partition(";")[0]
    console.request = partial(console.request, Cookie=cookie)
    return console


@pytest.fixture(scope="module")
def console(select_case):
    return start_console(select_case("restore"))


def get_confirmation(page):
    """The path and the fields of the form that confirms the plan on `page`."""
    path, form = re.search(r'action="(/jobs/plan-\w+)"(.*?)</form>', page.raw, re.DOTALL).groups()
    return path, get_hidden_fields(form)


def create_plan(console, **fields):
    return console.submit_and_wait("/plans", fields, "Nothing has changed yet")


def get_editor_form(page):
    """The fields that a browser submits from the editor, with the button that saves if the page has one."""
    text = html.unescape(re.search(r"<textarea.*?>\n(.*)</textarea>", page.raw, re.DOTALL)[1])
    confirmation = dict(re.findall(r'name="(agreed)" value="(\w+)"', page.raw))
    return get_hidden_fields(page.raw) | confirmation | {"text": re.sub(r"\r\n?|\n", "\r\n", text)}


def preview_edit(console, record_id, old, new):
    """The path and the form that save the edit."""
    path = f"/records/{record_id}/repair"
    form = get_editor_form(console.wait_for_text(path, "<textarea"))
    return path, get_editor_form(console.request(path, form | {"text": form["text"].replace(old, new)}))


def test_confirmed_restore_ignores_entries_archived_after_its_plan(select_case, console):
    service = select_case("restore")
    ids = create_dead_letters(service, [FATAL] * 7)
    service.run_command("archive", ids=ids[-2:], why="first")
    path, form = get_confirmation(create_plan(console, command="restore", topic=service.topic, all="true"))
    service.run_command("archive", all=True, why="another operator")
    console.submit_and_wait(path, form, ">done<")
    assert sorted(service.read_envelopes()) == ids[-2:]


def test_repeated_fields_are_combined_or_refused(select_case, console):
    service = select_case("repeated")
    ids, topic = create_dead_letters(service, [FATAL] * 2, key="c1"), service.topic
    list_path, command_count = f"/dead?topic={topic}", len(service.read_topic(service.control_topic))
    for path, form in [
        (f"{list_path}&key=c4&key=c1", None),
        (f"{list_path}&topic={topic}", None),
        ("/audit?skip=0&skip=50", None),
        ("/?span=1h&span=7d", None),
        ("/find?q=c4&q=c1", None),
        ("/plans", {"command": "skip", "topic": topic, "key": ["c4", "c1"]}),
        ("/commands", {"command": ["pause", "resume"], "topic": topic, "id": "twice"}),
    ]:
        response = console.request(path, form)
        assert (response.status_code, "is given more than once" in response.text) == (400, True), path
    assert len(service.read_topic(service.control_topic)) == command_count
    service.wait_until(
        lambda: sorted(get_partition_ids(console.request(f"{list_path}&partitions=1&partitions=0"))) == ids, "both rows"
    )
    assert "skip 1 dead letter" in create_plan(console, command="skip", topic=topic, ids=["", ids[0]], key="c1").text


def test_job_that_left_entries_out_is_marked_incomplete(select_case, console):
    service = select_case("omitted")
    make_in_flight(service, create_dead_letters(service, [FATAL] * 2)[0])
    job = service.run_command("skip", all=True, why="invalid")
    assert "It leaves out selected entries: 1 in flight" in console.wait_for_text(f"/jobs/{job.id}", ">done<").text
    assert console.request(f"/audit?topic={service.topic}").raw.count(">incomplete<") == 1


def test_expiry_job_shows_what_expired_in_the_console_and_the_cli(select_case, console):
    service = select_case("expired")
    service.produce([FATAL])
    service.wait_for_ledger(closed=1)
    (record_id,) = service.read_envelopes("archive")
    job_id = service.wait_until(
        lambda: [job.id for job in service.status_view.get_all(Job) if job.topic == service.topic]
    )[0]
    service.wait_for_job(job_id)
    for output in (console.wait_for_text(f"/jobs/{job_id}", ">done<").text, service.run_cli("jobs", job_id).stdout):
        assert "1 in #0, offsets 0 to 0" in output and record_id in output


def test_plan_that_left_outdated_entries_out_offers_to_include_them(select_case, console):
    service = select_case("outdated")
    for key in ("a", "b"):
        create_dead_letters(service, [FATAL], key=key)
    service.produce([{}], key="a")
    service.wait_for_ledger(passed=1)
    assert "skip 1 dead letter" in create_plan(console, command="skip", topic=service.topic, outdated="true").text
    page = create_plan(console, command="redrive", topic=service.topic, all="true")
    assert "re-drive 1 dead letter" in page.text
    (outdated_form,) = [form for form in page.raw.split("<form") if "Plan again with the outdated ones" in form]
    path, form = get_confirmation(create_plan(console, **get_hidden_fields(outdated_form)))
    console.request(path, form)
    assert service.wait_for_job(form["id"]).sent == 2


def test_kafka_hang_during_confirmation_shows_an_unknown_outcome_and_then_the_job(select_case):
    service = select_case("hang")
    create_dead_letters(service, [FATAL])
    with start_proxy(service) as proxy:
        console = start_console(service, "--config", "proxied.toml")
        path, form = get_confirmation(create_plan(console, command="skip", topic=service.topic, all="true"))
        with proxy.withhold_responses():
            response = console.request(path, form | {"why": "invalid"})
            assert response.status_code == 303, response.text
            page = console.request(response.headers["Location"])
        assert "The outcome is unknown" in page.text and f"dlq jobs {form['id']}" in page.text
        console.wait_for_text(response.headers["Location"], ">done<")
        console.process.kill()
    service.wait_for_ledger(dead=0, closed=1)


def test_repair_of_an_in_flight_record_is_refused_and_keeps_the_text(select_case, console):
    service = select_case("refused")
    (record_id,) = create_dead_letters(service, [FATAL])
    make_in_flight(service, record_id)
    path, form = preview_edit(console, record_id, "always", "edited")
    for _ in range(2):  # a double click
        response = console.request(path, form)
        assert response.status_code == 400 and "was not saved. Left out: 1 in flight" in response.text
        kept_form = get_editor_form(response)
        assert kept_form["text"] == '{"fail": "edited"}' and kept_form["id"] != form["id"]


@pytest.mark.parametrize(
    ("command", "expected"),
    [("repair", "another repair changed"), ("skip", "not an open"), ("redrive", "not a dead letter")],
)
def test_repair_of_an_entry_changed_meanwhile_is_refused_and_keeps_the_text(select_case, console, command, expected):
    service = select_case("changed")
    (record_id,) = create_dead_letters(service, [FATAL])
    path, form = preview_edit(console, record_id, "fatal", "edited")
    fields = {"repairs": [{"id": record_id, "value": "{}"}]} if command == "repair" else {"ids": [record_id]}
    service.mark_fixed()
    job = service.run_command(command, why="another operator", **fields)
    (service.directory / "fixed").unlink()
    assert job.succeeded == 1
    response = console.request(path, form)
    assert response.status_code == 400 and expected in response.text
    assert get_editor_form(response)["text"] == '{"edited": true}'
    assert all(b"edited" not in envelope.value for envelope in service.read_envelopes().values())


def test_repair_without_a_worker_stays_in_the_editor_and_is_applied_once(service):
    service.create_topic()
    service.write_config()
    worker = service.start_worker()
    (record_id,) = create_dead_letters(service, [FATAL])
    worker.stop()
    console = start_console(service)
    path, form = preview_edit(console, record_id, "fatal", "edited")
    response = console.request(path, form)
    assert response.status_code == 202 and f"dlq jobs {form['id']}" in response.text
    assert get_editor_form(response) == form
    service.start_worker()
    service.wait_for_job(form["id"])
    assert console.request(path, form).headers["Location"] == f"/jobs/{form['id']}"
    assert len(service.read_topic(service.control_topic)) == 1


@pytest.mark.parametrize("layout", ["\ufeff{}", "\ufeff\r\n{}\r\n", "\n{}\n\n", "\r\n{}\n\r"], ids=ascii)
def test_editor_changes_only_the_edited_bytes(select_case, console, layout):
    service = select_case("editor")
    value = layout.format('{"fatal": true, "n": 1}')
    (record_id,) = create_dead_letters(service, [value.encode()])
    path = f"/records/{record_id}/repair"
    assert "Nothing is changed" in console.request(path, get_editor_form(console.wait_for_text(path, "<textarea"))).text
    console.submit_and_wait(*preview_edit(console, record_id, ": 1", ": 2"), ">done<")
    assert service.read_envelopes()[record_id].value == value.replace(": 1", ": 2").encode()
