"""The console's pages, forms and error messages, over HTTP."""

import fcntl
import html
import json
import re
from urllib.parse import urlencode

from tests.support.console import MARKUP, Console, get_hidden_fields, get_partition_ids
from topology.formats.status import Job


def test_pages_list_filter_and_act_on_dead_letters_with_and_without_a_worker(service):
    service.create_topic(partitions=2)
    service.write_config()
    console, topic = Console(service), service.topic
    list_path = f"/dead?topic={topic}"
    assert "No worker has run this topic yet" in console.request("/").text
    assert "No re-drives yet" in console.request("/jobs").text
    console.wait_for_text(list_path, "No dead letters")
    service.produce([{"fatal": True, "n": index} for index in range(110)], partition=lambda index: index % 2, key="a")
    service.produce([{"fail": "always"}] * 3, key=MARKUP)
    worker = service.start_worker()
    service.wait_for_ledger(dead=113)
    console.wait_for_text(f"{list_path}&reason=exhausted", "refused order 57")

    listed_ids, path = [], list_path
    while path:
        listed_ids += get_partition_ids(page := console.request(path))
        path = (match := re.search(r'rel="next" href="(.*?)"', page.text)) and match[1]
    assert sorted(listed_ids) == sorted(service.read_envelopes())
    search = f"{list_path}&partitions=1&after=1h+ago&q=%22n%22%3A+10"
    service.wait_until(lambda: len(get_partition_ids(console.request(search))) == 5, "101, 103, 105, 107 and 109")
    assert console.request(f"{list_path}&q=x&order=&key=").headers["Location"] == f"{list_path}&q=x"
    assert "00000000  7b 22" in console.request(f"/records/{listed_ids[0]}?as=hex").text
    assert console.request(f"/find?q={listed_ids[0]}").headers["Location"] == f"/records/{listed_ids[0]}"
    for path, status_code, expected_text in [
        (f"{list_path}&after=yesterday", 400, "is not a time"),
        (f"{list_path}&partitions=x", 400, "partitions[0] is not valid"),
        (f"{list_path}&cursor=x", 400, "not a page's cursor"),
        ("/dead?topic=other", 400, "has no topic"),
        ("/audit?skip=-1", 400, "not an integer >= 0"),
        ("/records/x", 400, "not a record id"),
        (f"/records/{topic}:0:999:00000000", 404, "is not a dead letter"),
        ("/jobs/x", 404, "There is no job"),
        ("/x", 404, "No such page"),
    ]:
        response = console.request(path)
        assert (response.status_code, expected_text in response.text) == (status_code, True), path
    assert "No row is selected" in console.request("/plans", {"command": "redrive", "topic": topic}).text

    # A plan's reply omits the key, so the console must carry it from the list to the command.
    path, form = console.plan_and_confirm({"command": "skip", "topic": topic, "key": MARKUP}, why=MARKUP)
    service.wait_for_ledger(dead=110, closed=3)
    command_count = len(service.read_topic(service.control_topic))
    console.submit_and_wait(path, form, ">done<")
    assert "whole selection" in console.request(path, form | {"key": "a", "id": "other"}).text
    assert len(service.read_topic(service.control_topic)) == command_count
    archived = get_partition_ids(console.wait_for_text(f"/archive?topic={topic}", MARKUP))
    console.plan_and_confirm({"command": "restore", "topic": topic, "ids": archived[:2]})
    console.plan_and_confirm({"command": "archive", "topic": topic, "all": "true", "limit": 10}, why="old")
    service.wait_for_ledger(dead=102, closed=11)

    fingerprint = service.status_view.get_cause_summaries(topic)[0].fingerprint
    classify_form = {"command": "classify", "id": "c", "topic": topic, "fingerprint": fingerprint, "category": "bug"}
    console.submit_and_wait("/commands", classify_form | {"note": MARKUP}, MARKUP)
    for path in (
        "/",
        "/causes",
        "/audit",
        f"/jobs/{form['id']}",
        f"{list_path}&{urlencode({'key': MARKUP, 'q': MARKUP})}",
    ):
        response = console.request(path)
        assert MARKUP in response.text
        assert "<b id=injected>" not in response.raw

    service.mark_fixed()
    service.send_command("redrive", id="slow", all=True, rate=0.5)
    console.wait_for_text("/jobs/slow", "Cancel the job")
    console.submit_and_wait("/commands", {"command": "cancel", "id": "stop", "job": "slow"}, ">cancelled<")

    worker.stop()
    console.wait_for_text("/", "No worker is up")
    with next((service.directory / "cache").rglob("*.lock")).open() as lock:  # as during a long load
        fcntl.flock(lock, fcntl.LOCK_EX)
        second = Console(service)
        assert "<progress" in second.request(list_path).raw
        assert "topology.Fatal" in second.request("/causes").text
    second.wait_for_text(list_path, "is invalid")
    job_path = console.request("/commands", {"command": "pause", "id": "later", "topic": topic}).headers["Location"]
    assert "There is no need to send it again" in console.request(job_path).text
    service.start_worker()
    console.wait_for_text(job_path, ">done<")
    assert "Traceback" not in console.log.read_text()


def test_repair_saves_only_the_previewed_text_and_keeps_redacted_values(service):
    service.create_topic()
    service.write_config(retry=[], top_level_settings={"redact": {"fields": ["card"], "patterns": ["SK-[0-9]+"]}})
    values = [
        b'{"fatal": true, "card": {"no": 4111}, "note": "SK-77", "n": 1}\n',
        b'{"fatal": true,\r\n"n": 1\n}\r',
        b'{"fatal": true,\r"card": 4111}',
    ]
    service.produce(values)
    service.start_worker()
    console = Console(service)
    service.wait_for_ledger(dead=3)
    ids = sorted(service.read_envelopes())
    redacted_path, mixed_newlines_path, uneditable_path = (f"/records/{item}/repair" for item in ids)

    def get_editor_text(path):
        raw = console.wait_for_text(path, "<textarea").raw
        return html.unescape(re.search(r"<textarea.*?>\n(.*)</textarea>", raw, re.DOTALL)[1])

    def submit_text(path, text, **fields):
        return console.request(path, {"id": path.split(":")[2] + "-fix", "text": text.replace("\n", "\r\n"), **fields})

    def save(path, text):
        preview = submit_text(path, text)
        assert "SK-77" not in preview.text
        confirmation = re.search(r'name="agreed" value="(\w+)"', preview.raw)[1]
        assert submit_text(path, text + " ", agreed=confirmation).status_code == 200  # not what was previewed
        assert [submit_text(path, text, agreed=confirmation).status_code for _ in range(2)] == [303, 303]
        assert service.wait_for_job(path.split(":")[2] + "-fix").succeeded == 1

    text = get_editor_text(redacted_path)
    assert text == '{"fatal": true, "card": "[redacted 1]", "note": "[redacted 2]", "n": 1}\n'
    assert "Nothing is changed" in submit_text(redacted_path, text).text
    for mask in ('"[redacted]"', "[redacted 1]", '"[redacted 3]"', '"[redacted 1"'):
        assert "holds a mask" in submit_text(redacted_path, text.replace('"[redacted 1]"', mask)).text
    assert "where it would show" in submit_text(redacted_path, text.replace("card", "open")).text
    save(redacted_path, text.replace('"n": 1', '"n": 2'))
    save(mixed_newlines_path, get_editor_text(mixed_newlines_path).replace(": 1", ": 2"))
    for path in (uneditable_path, f"{redacted_path}?whole=1"):
        assert "would show what is redacted" in console.request(path).text

    envelopes = service.read_envelopes()
    assert [envelopes[item].value for item in ids] == [value.replace(b'"n": 1', b'"n": 2') for value in values]
    assert [json.loads(item.value())["id"] for item in service.read_topic(service.control_topic)] == ["0-fix", "1-fix"]
    assert len(service.status_view.get_all(Job)) == 2


def test_redrive_plan_of_an_outdated_record_offers_to_include_it(service):
    service.create_topic()
    service.write_config(order="key")
    service.produce([{"fatal": True}], key="a")
    service.start_worker()
    console = Console(service)
    service.wait_for_ledger(dead=1)
    service.produce([{}], key="a")
    record_path = console.wait_for_text(f"/records/{next(iter(service.read_envelopes()))}", "This record is outdated")
    form = get_hidden_fields(re.search(r'action="/plans"(.*?)</form>', record_path.raw, re.DOTALL)[1])
    plan = console.submit_and_wait("/plans", form | {"command": "redrive"}, "1 dead letter is outdated")
    assert get_hidden_fields(plan.raw)["include_outdated"] == "true"
