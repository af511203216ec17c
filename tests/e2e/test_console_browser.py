"""The console in headless Chromium, against real Kafka."""

import json
import os
import re
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.console import MARKUP, TOKEN, Console

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
HANDLER = """
    import json, pathlib

    async def handle(record):
        order = json.loads(record.value)
        if "raise" in order:
            raise RuntimeError(order["raise"])
        float(order["amount"].replace(",", ".") if pathlib.Path("fixed").exists() else order["amount"])
        record.send(record.topic + "-out", record.value)
"""

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        (pytest.fail if os.environ.get("REQUIRE_KAFKA") else pytest.skip)("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS)


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        page, errors = context.new_page(), []
        page.on("pageerror", errors.append)
        page.on("console", lambda message: "-src" in message.text and errors.append(message.text))  # a CSP violation
        yield page
        assert not errors


def start_service(service, values, top_level_settings=None, **options):
    service.create_topic(partitions=2)
    service.create_topic(f"{service.topic}-out")
    service.write_config(code=HANDLER, top_level_settings=top_level_settings, retry=["100ms"])
    service.produce(values, partition=lambda index: index % 2, **options)
    service.start_worker()


def click_button(page, name):
    page.get_by_role("button", name=name).click()


def test_repair_and_redrive_of_a_cause_leave_no_dead_letters(service, page):
    invalid_order = b'\r\n{\r\n "amount": "twelve",\r\n "card": 4111111111111111\r\n}\r\n'
    start_service(
        service,
        [invalid_order, *({"amount": f"{amount},50"} for amount in range(119))],
        {"redact": {"fields": ["card"]}},
    )
    console = Console(service)
    page.goto(console.link)
    expect(page).to_have_url(console.url)
    expect(page.locator(".depth")).to_have_text("120")  # updated by polling: the page was loaded earlier
    expect(page.locator("figure polyline")).to_have_count(4)

    page.get_by_role("link", name="Causes").click()
    page.get_by_role("link", name="ValueError").click()
    expect(page.locator("tbody tr")).to_have_count(50)
    page.keyboard.press("/")
    page.keyboard.type("TWELVE\n")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.keyboard.press("j")
    page.keyboard.press("Enter")
    expect(page.locator("#value")).to_contain_text('"card": "[redacted]"')
    expect(page.locator(".timeline li")).to_have_count(3)

    page.get_by_role("link", name="Repair").click()
    page.get_by_label("Value").fill(page.get_by_label("Value").input_value().replace("twelve", "12.00"))
    click_button(page, "Show the diff")
    expect(page.locator(".diff .success")).to_have_text('+  "amount": "12.00",')
    assert "4111111111111111" not in page.content()
    page.get_by_role("button", name="Save the repair").dblclick()
    expect(page.locator("#state")).to_have_text("done")

    service.mark_fixed()
    click_button(page, "Re-drive the group")
    expect(page.get_by_role("heading", level=1)).to_have_text("Plan: re-drive 120 dead letters")
    page.get_by_label("Records a second").fill("2")
    page.get_by_role("button", name="Re-drive 120").dblclick()
    expect(page.locator("#success")).to_have_text("100%")
    click_button(page, "Pause")
    expect(page.locator("#state")).to_have_text("paused")
    page.get_by_label("Records a second").fill("200")
    click_button(page, "Set the rate")
    expect(page.locator("#rate")).to_have_text("200/s")
    expect(page.locator(".depth")).not_to_have_text("0")
    click_button(page, "Resume")
    expect(page.locator(".depth")).to_have_text("0")
    expect(page.locator("#state")).to_have_text("done")

    handled_values = [message.value() for message in service.read_topic(f"{service.topic}-out")]
    assert len(set(handled_values)) == len(handled_values) == 120
    assert invalid_order.replace(b"twelve", b"12.00") in handled_values
    page.get_by_role("link", name="Audit").click()
    expect(page.locator("a.row")).to_have_text(["Resume", "Throttle", "Pause", "Re-drive", "Repair"])


def test_two_consoles_sign_in_by_link_and_sign_out_independently(service, page):
    service.create_topic()
    service.write_config()
    first, second = Console(service), Console(service)
    referers = []
    page.on("request", lambda request: referers.append(request.headers.get("referer", "")))
    for console in (first, second):
        page.goto(console.link)
        expect(page).to_have_url(console.url)
    assert second.url in referers
    assert not [referer for referer in referers if "token" in referer]
    click_button(page, "Sign out")
    expect(page.get_by_role("heading")).to_have_text("Sign in")
    page.goto(first.url)
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()

    page.goto(f"{second.url}audit")
    page.get_by_label("Token").fill(second.link.partition("=")[2])
    click_button(page, "Sign in")
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()
    expect(page).to_have_url(f"{second.url}audit")


def test_markup_is_escaped_and_cross_site_requests_are_rejected(service, page, tmp_path):
    value = json.dumps({"raise": MARKUP}).encode()
    start_service(service, [value], key=MARKUP, headers=[(MARKUP, MARKUP)])
    console = Console(service, env={"DLQ_CONSOLE_TOKEN": TOKEN})
    service.wait_for_ledger(dead=1)
    record_url = f"{console.url}records/{next(iter(service.read_envelopes()))}"

    page.goto(record_url)
    page.get_by_label("Your name").fill(MARKUP[:60])
    page.get_by_label("Token").fill(TOKEN)
    click_button(page, "Sign in")
    expect(page.locator("#key")).to_have_text(MARKUP)
    expect(page.locator("#headers")).to_have_text(f"{MARKUP} = {MARKUP}")
    expect(page.locator(".message")).to_have_text(MARKUP)
    assert json.loads(page.locator("#value").inner_text()) == {"raise": MARKUP}
    for url in [record_url, f"{record_url}?as=text", *(console.url + path for path in ("", "causes", "dead"))]:
        page.goto(url)
        expect(page.locator("main")).to_contain_text(MARKUP)
        expect(page.locator("#injected")).to_have_count(0)
    page.goto(f"{record_url}/repair")
    expect(page.get_by_label("Value")).to_have_value(value.decode())

    # Another port of the same host gets the cookie, so only the origin check rejects it.
    (site := tmp_path / "site").mkdir()
    (site / "index.html").write_text(
        f"<iframe src='{record_url}'></iframe><a href='{record_url}'>link</a>"
        f"<form method=post action='{console.url}commands'>"
        f"<input name=command value=pause><input name=id value=x><input name=topic value={service.topic}>"
        "<button>act</button></form>"
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site)) as other_site:
        threading.Thread(target=other_site.serve_forever, daemon=True).start()
        try:
            page.goto(f"http://127.0.0.1:{other_site.server_port}/")
            expect(page.frame_locator("iframe").locator("#key")).to_have_count(0)
            script = "url => fetch(url, {credentials: 'include'}).then(response => response.text(), () => 'refused')"
            assert page.evaluate(script, record_url) == "refused"
            click_button(page, "act")
            expect(page.locator("body")).to_have_text(re.compile("came from another site"))
            page.go_back()
            page.get_by_role("link").click()
            expect(page.locator("#key")).to_have_text(MARKUP)
        finally:
            other_site.shutdown()
    assert not service.read_topic(service.control_topic)
