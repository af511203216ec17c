"""Loading `dlq.toml`: a valid file loads in any common notation, and an invalid one gives an error with the cause."""

import base64
import dataclasses
import re
import tomllib
from pathlib import Path

import pytest

from topology.config.app_config import RESERVED_KAFKA_PROPERTIES, Config, Encryption, Webhook, parse_config
from topology.config.loader import load_config
from topology.config.redaction_settings import RedactionSettings
from topology.config.topic_settings import AlertSettings, Backoff, NameSettings, TopicSettings
from topology.errors import UserError

KEY = base64.b64encode(bytes(range(32))).decode()
SECRET = "hunter2-hunter2"
APP = 'app = "billing"\n'
ORDERS = APP + "[topics.orders]\n"
SAMPLE = f'# For the café\n{ORDERS}handler = "billing:charge"\nretry = ["500ms", "90s"]\n'
REFERENCE = (Path(__file__).parents[3] / "docs" / "configuration.md").read_text()


@pytest.fixture
def load_content(tmp_path):
    def load_content(content, worker=True):
        (tmp_path / "dlq.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(tmp_path / "dlq.toml", worker=worker)

    return load_content


def get_load_error(load_content, content):
    with pytest.raises(UserError) as raised:
        load_content(content)
    return str(raised.value)


@pytest.mark.parametrize(
    "content",
    [
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.replace("\n", "\r\n"),
        SAMPLE.replace("\n", "\r"),
        SAMPLE.rstrip(),
        SAMPLE.replace('"', "'"),
        SAMPLE.replace("\n", " \n\t").replace(" = ", "="),
        SAMPLE.replace('"90s"]', '\n  " 1 min 30 s ", # the last\n]'),
    ],
    ids=["bom", "crlf", "cr", "no-last-newline", "single-quotes", "spaces", "over-lines"],
)
def test_file_loads_regardless_of_bom_line_endings_and_whitespace(load_content, content):
    config = load_content(content)
    assert (config.app, config.topics["orders"].retry) == ("billing", (500, 90_000))


INVALID_FILES = {
    "Save it as UTF-8": SAMPLE.encode("utf-16"),
    "is not UTF-8": SAMPLE.encode("cp1252"),
    "over 1 MiB": "#" * (2 << 20),
    "nested too deeply": "a = " + "[" * 100_000,
    "left double quotation mark": "app = \N{LEFT DOUBLE QUOTATION MARK}billing\N{RIGHT DOUBLE QUOTATION MARK}",
    "no-break space": 'app =\N{NO-BREAK SPACE}"billing"',
    "Remove the ```": f"```toml\n{SAMPLE}```",
    "name = value": "app: billing",
    "single quotes": APP + '[kafka]\n"ssl.ca.location" = "C:\\Users\\ca.pem"',
    "set twice": APP + APP,
    "durations go in straight quotes": ORDERS + "timeout = 30s",
    "quotes around a duration": ORDERS + "retry = [1s, 30s]",
    "in lower case": APP + "create_topics = False",
    "line 3": APP + f'[kafka]\n"sasl.password" = {SECRET}',
    "app is missing": "",
    "app: expected text, got an empty string": 'app = ""',
    "app is under [kafka]": "[kafka]\n" + APP,
    "create_topics is under [topics.orders]": ORDERS + "create_topics = false",
    "per-topic setting": APP + 'retry = ["1s"]',
    "Did you mean 'topics'": APP + "[topic.orders]",
    "one table per topic": APP + 'topics = ["orders"]',
    '[topics."shop.orders"]': APP + '[topics.shop.orders]\nhandler = "a:b"',
    "Did you mean 'alerts'": APP + "[topics.orders.alert]\ndepth = 1",
    "Did you mean 'retry'": ORDERS + "retries = 3",
    "3 is not a list of delays": ORDERS + "retry = 3",
    "'5m, 30s' is not a list": ORDERS + 'retry = "5m, 30s"',
    "topics.orders.retry.factor": ORDERS + "retry = { first = '1s', factor = 0 }",
    "more than 20": ORDERS + f"retry = {[f'{n}s' for n in range(1, 30)]}",
    "topics.orders.timeout: 30 is not a duration": ORDERS + "timeout = 30",
    "greater than 0 ms, got '0s'": ORDERS + 'timeout = "0s"',
    "at most 10s, got ['11s']": ORDERS + 'quick = ["11s"]',
    "from 1 to 4096": ORDERS + "concurrency = 0",
    "from 0 to 1": ORDERS + "alerts.dying = 10",
    'needs order = "key"': ORDERS + 'on_dead = "hold"',
    "defaults.order": APP + "[defaults]\norder = 'keys'\n[topics.a]\n[topics.b]",
    "space around it": APP + '[topics."orders "]',
    "collide": APP + '[topics."a.b"]\n[topics.a_b]',
    "Kafka allows 249": APP + f"[topics.{'o' * 240}]",
    "release: expected text": APP + "release = 1.10",
    "isolation.level is set by faust-dlq": APP + "[kafka]\nisolation.level = 'read_uncommitted'",
    "have dots": APP + "[kafka]\nbootstrap_servers = 'a:9092'",
    "is host:port": APP + "[kafka]\nbootstrap.servers = 'kafka://a:9092'",
    "has no effect": APP + f"[kafka]\nsasl.username = 'me'\nsasl.password = '{SECRET}'",
    "kafka.ssl.ca.location names a file that does not exist": APP + "[kafka]\nssl.ca.location = 'ca.pem'",
    "NO_SUCH_NAME, which is not set": APP + "[kafka]\nsasl.password = '${NO_SUCH_NAME}'",
    "take no default": APP + f"[kafka]\nsasl.password = '${{NO_SUCH_NAME:-{SECRET}}}'",
    "No such file": APP + "[kafka]\nsasl.password = '${file:absent}'",
    "and not a key": APP + f"[encryption]\nkey = '{KEY}'",
    "nothing would be encrypted": APP + f"[encryption.keys]\none = '{KEY}'",
    "32 bytes in base64": APP + f"[encryption]\nkey = 'one'\nkeys.one = '{SECRET}'",
    "does not list": APP + f"[encryption]\nkey = 'two'\nkeys.one = '{KEY}'",
    "would be one name": APP + "[redact]\nfields = 'email, iban'",
    "matches empty text": APP + "[redact]\npatterns = ['\\d*']",
    "not a regular expression": APP + "[redact]\npatterns = ['(']",
    "webhooks.url: expected a URL": APP + f"[[webhooks]]\nurl = 'hooks.example/{SECRET}'",
    "webhooks: a webhook needs a url": APP + "[[webhooks]]\nformat = 'slack'",
}


@pytest.mark.parametrize("cause", INVALID_FILES)
def test_invalid_file_gives_one_error_with_its_cause_and_no_secret(load_content, cause):
    message = get_load_error(load_content, INVALID_FILES[cause])
    assert cause in message and "dlq.toml" in message and "\n" not in message
    assert SECRET not in message and KEY not in message


def get_setting_names(settings_class):
    return [field.name for field in dataclasses.fields(settings_class) if field.metadata]


SETTINGS_CLASSES = {
    "": Config,
    "topics.orders.": TopicSettings,
    "encryption.": Encryption,
    "redact.": RedactionSettings,
    "defaults.alerts.": AlertSettings,
    "defaults.names.": NameSettings,
    "defaults.retry.": Backoff,
}
# These also take Python objects, so the loader checks only strings, numbers, lists and tables.
CODE_REFERENCES = {"topics.orders.handler", "topics.orders.fatal", "topics.orders.decode"}
# For each TOML value, the only settings that accept it.
ACCEPTING_SETTINGS = {
    "-1": {"release"},
    "nan": set(),
    "2027-01-05": set(),
    "[[1]]": set(),
    "{ a = { b = 1 } }": {"kafka", "registry"},
    "''": {"release"},
    "true": {
        "create_topics",
        "tracing",
        "topics.orders.breaker",
        "topics.orders.detect_outdated",
        "defaults.alerts.new_cause",
    },
    "'\u00b2'": {"faust_group", "release", "oauth_callback", "redact.fields", "redact.patterns", *CODE_REFERENCES},
}


@pytest.mark.parametrize("value", ACCEPTING_SETTINGS)
def test_unusual_value_is_rejected_by_name_except_where_valid(load_content, value):
    accepting_settings = set()
    for prefix, settings_class in SETTINGS_CLASSES.items():
        for name in get_setting_names(settings_class):
            try:
                load_content(f"{APP * (name != 'app')}{prefix}{name} = {value}")
            except UserError as error:
                assert prefix + name in str(error)
            else:
                accepting_settings.add(prefix + name)
    assert accepting_settings == ACCEPTING_SETTINGS[value]


def test_all_errors_of_a_file_are_reported_together(load_content):
    message = get_load_error(
        load_content, "create_topic = 1\n[redact]\nfield = 1\npattern = 1\n[topics.a]\ntimeout = 1\norder = 1\n"
    )
    expected_keys = ["create_topic", "redact.field", "redact.pattern", "app", "topics.a.timeout", "topics.a.order"]
    assert [line.split()[1].rstrip(":") for line in message.splitlines()] == expected_keys


def test_placeholders_expand_from_environment_and_relative_files(load_content, tmp_path, monkeypatch):
    for name, value in {"N": "8", "CREATE": "false", "SHARE": "25%", "RAW": "a${N}"}.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "password").write_bytes(f"{SECRET}\r\n".encode())
    (tmp_path / "ca.pem").touch()
    config = load_content(
        APP + 'create_topics = "${CREATE}"\nrelease = "${RAW}"\n'
        '[kafka]\nbootstrap.servers = ["a:1", "b:2"]\nsasl.password = "${file:password}"\nssl.ca.location = "ca.pem"\n'
        '[topics.orders]\nconcurrency = "${N}"\nalerts.dying = "${SHARE}"'
    )
    ca_path = str(tmp_path / "ca.pem")
    assert config.kafka == {"bootstrap.servers": "a:1,b:2", "sasl.password": SECRET, "ssl.ca.location": ca_path}
    orders = config.topics["orders"]
    assert (config.create_topics, config.release, orders.concurrency, orders.alerts.dying) == (False, "a${N}", 8, 0.25)
    assert SECRET not in repr(config) + config.mask_secrets(f"refused {SECRET}")


def test_client_loads_config_without_worker_secrets(load_content):
    content = APP + "[encryption]\nkey = 'one'\nkeys.one = '${NO_KEY}'\n[[webhooks]]\nurl = '${NO_HOOK}'"
    assert load_content(content, worker=False).encryption.keys == {}
    assert re.findall(r"NO_\w+", get_load_error(load_content, content)) == ["NO_KEY", "NO_HOOK"]


def test_reference_has_a_row_for_every_setting():
    rows = "\n".join(line.split("|")[1] for line in REFERENCE.splitlines() if line.startswith("|"))
    prefixes = {Config: "", TopicSettings: "", Backoff: "", AlertSettings: "alerts.", NameSettings: "names."}
    prefixes |= {Encryption: "encryption.", RedactionSettings: "redact.", Webhook: "webhooks."}
    names = [prefix + name for settings_class, prefix in prefixes.items() for name in get_setting_names(settings_class)]
    assert [name for name in names if not re.search(rf"`{re.escape(name)}[`.]", rows)] == []
    assert [name for name in RESERVED_KAFKA_PROPERTIES if f"`{name}`" not in REFERENCE] == []


def test_reference_defaults_equal_actual_defaults():
    section = REFERENCE.partition("## Each topic")[2].partition("## Durations")[0]
    rows = re.findall(r"^\| `([\w.]+)` \| `(.+?)` \|", section, re.MULTILINE)
    assert len(rows) > 20
    for name, default in rows:
        line = f"retry.{name} = {default}" if name in get_setting_names(Backoff) else f"{name} = {default}"
        expected = (
            TopicSettings(retry=Backoff().get_delays_ms()) if name in get_setting_names(Backoff) else TopicSettings()
        )
        assert parse_config(tomllib.loads(ORDERS + line)).topics["orders"] == expected, name
