"""The CLI's help and its errors for invalid usage."""

import re
import subprocess
import sys

import pytest

from tests.support.service import find_free_port
from topology.cli import COMMANDS, main


def run_dlq(capsys, *arguments):
    with pytest.raises(SystemExit) as exit_info:
        main(list(map(str, arguments)))
    return exit_info.value.code, *capsys.readouterr()


def test_help_imports_no_command_module_or_heavy_dependency():
    script = "import sys, topology.cli\ntry: topology.cli.main(['--help'])\nfinally: print(*sys.modules)"
    loaded_modules = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "redrive" in loaded_modules
    assert not {"faust", "confluent_kafka", "rich", "fastavro", "msgspec"} & set(loaded_modules)
    assert not {f"topology.cli.{module_name}" for module_name, _ in COMMANDS.values()} & set(loaded_modules)


def test_every_command_has_help_and_takes_a_config(capsys):
    for name in COMMANDS:
        exit_code, stdout, _ = run_dlq(capsys, name, "--help")
        assert exit_code == 0 and "--config FILE" in stdout
    for arguments in (["--config", "absent.toml", "status"], ["status", "--config", "absent.toml"]):
        exit_code, _, stderr = run_dlq(capsys, *arguments)
        assert exit_code == 1 and "absent.toml does not exist" in stderr


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["stauts"], "maybe you meant 'status'"),
        (["redrive", "orders", "--before", "01/02/2027"], "is not a time"),
        (["redrive", "orders", "--rate", "nan"], "is not a rate"),
        (["redrive", "orders", "--abort-above", "20"], "0.2 or 20%"),
        (["redrive", "orders", "--reason", "fatl"], "invalid choice"),
        (["redrive", "orders", "--fingerprint", "3f9a1c0b"], "12 hexadecimal digits"),
        (["redrive", "orders", "--limit", "0"], "whole number"),
        (["redrive", "orders", "--ids", ""], "not a record id"),
        (["redrive", "orders", "--partitions", ""], "whole number"),
        (["list", "orders", "--key", "\udc83"], "not UTF-8"),
        (["redrive", "orders", "--dryrun"], "Did you mean --dry-run?"),
        (["worker", "--web-port", "0"], "from 1 to 65535"),
        (["skip", "orders", "--all"], "--why"),
    ],
)
def test_invalid_option_exits_2_with_an_explanation(capsys, arguments, expected_text):
    exit_code, _, stderr = run_dlq(capsys, *arguments)
    assert exit_code == 2 and expected_text in stderr


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_with_one_value_is_refused_when_repeated(capsys, name):
    repeatable = {"--ids", "--partitions", "--header", "--allow-host", "--trusted-proxy"}
    samples = {"TIME": "now", "DURATION": "1s", "KEY": "gw==", "FINGERPRINT": "3f9a1c0be2d4", "REASON": "fatal"}
    options = re.findall(r"^  (?:-\w, )?(--[\w-]+) (\S+)", run_dlq(capsys, name, "--help")[1], re.MULTILINE)
    assert "--config" in dict(options)
    for option, metavar in options:
        if option not in repeatable and (metavar.isupper() or metavar.startswith("{")):  # else a flag
            value = metavar[1:-1].split(",")[0] if metavar.startswith("{") else samples.get(metavar, "1")
            # If the repetition were accepted, --help would end the command before it runs.
            exit_code, _, stderr = run_dlq(capsys, name, option, value, option, value, "--help")
            assert exit_code == 2 and f"{option}: it is given more than once" in stderr


@pytest.mark.parametrize(
    "arguments",
    [
        ["erase", "orders", "--key", "c4", "--key=c1", "--why", "requested"],
        ["--config", "a.toml", "status", "--config", "b.toml"],
        ["--config", "a.toml", "--config", "b.toml", "status"],
        ["export", "orders", "-o", "a.avro", "--output", "b.avro"],
        ["import", "orders", "--from", "old", "--header", "message=a", "--header", "message=b"],
    ],
    ids=" ".join,
)
def test_option_repeated_in_another_form_is_refused(capsys, arguments):
    exit_code, _, stderr = run_dlq(capsys, *arguments)
    assert exit_code == 2 and "is given more than once" in stderr


def test_list_options_may_be_repeated(capsys):
    ids = ["--ids", "orders:0:1:00000000", "--ids", "orders:0:2:00000000"]
    for arguments in (
        ["list", "orders", *ids, "--partitions", "0", "--partitions", "1"],
        ["import", "orders", "--from", "old", "--header", "message=a", "--header", "trace=a"],
    ):
        assert "absent.toml does not exist" in run_dlq(capsys, *arguments, "--config", "absent.toml")[2]


def test_unreachable_broker_prints_one_error_line(tmp_path):
    address = f"127.0.0.1:{find_free_port()}"
    (tmp_path / "dlq.toml").write_text(f'app = "a"\nkafka."bootstrap.servers" = "{address}"')
    result = subprocess.run([sys.executable, "-m", "topology", "status"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert line.startswith(f"dlq: Cannot reach Kafka at {address}")
