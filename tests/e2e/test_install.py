"""The product as it is shipped: installed outside the checkout, and as the deployment examples configure it."""

import base64
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import urllib.request
import venv
from contextlib import suppress

import pytest
import yaml

from tests.support.service import ROOT
from topology.config.loader import load_config

MANIFEST = {
    resource["kind"]: resource for resource in yaml.safe_load_all((ROOT / "deploy" / "kubernetes.yml").read_text())
}
(CONTAINER,) = MANIFEST["Deployment"]["spec"]["template"]["spec"]["containers"]


def run_command(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=200, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def bin_directory(tmp_path_factory):
    """The bin directory of a new environment, with a wheel built from the files that .dockerignore includes.

    It shares this environment's libraries, but not its editable install.
    """
    directory = tmp_path_factory.mktemp("install")
    for line in (ROOT / ".dockerignore").read_text().splitlines():
        for path in ROOT.glob(line[1:]) if line.startswith("!") else ():
            (copy := directory / "source" / path.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
            path.copy(copy)
    venv.create(directory / "env", symlinks=True)
    run_command(
        sys.executable,
        "-m",
        "pip",
        "--python",
        directory / "env/bin/python",
        "install",
        "--no-deps",
        directory / "source",
    )
    shutil.rmtree(directory / "source")
    (site_packages,) = directory.glob("env/lib/python*/site-packages")
    (site_packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    return directory / "env" / "bin"


def test_wheel_contains_every_package_file(bin_directory):
    (package,) = bin_directory.parent.glob("lib/python*/site-packages/topology")
    for source, copy in ((ROOT / "topology", package), (ROOT / "schemas", package / "schemas")):
        files = [path.relative_to(source) for path in source.rglob("*.*") if path.suffix != ".pyc"]
        assert [path for path in files if not (copy / path).exists()] == []


def test_installed_demo_runs_outside_the_checkout(bin_directory, tmp_path):
    environment = {**os.environ, "PYTHONPATH": "", "XDG_CACHE_HOME": str(tmp_path)}
    module_path = run_command(
        bin_directory / "python", "-c", "import topology; print(topology.__file__)", cwd=tmp_path, env=environment
    )
    assert module_path.startswith(str(bin_directory.parent))
    assert "re-drive" in run_command(bin_directory / "dlq", "demo", cwd=tmp_path, env=environment).lower()


def test_installed_worker_passes_the_kubernetes_probes(bin_directory, service, monkeypatch):
    def is_probe_successful(probe):
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{worker.port}{probe['httpGet']['path']}"):
            return True

    service.create_topic()
    service.write_config(code="def handle(record): int(record.value)")
    monkeypatch.setattr(sys, "executable", str(bin_directory / "python"))
    worker = service.start_worker(env={"PYTHONPATH": ""})
    service.produce([b"1", b"one"])
    service.wait_for_ledger(passed=1, dead=1)
    for name in ("startupProbe", "livenessProbe", "readinessProbe"):
        service.wait_until(lambda name=name: is_probe_successful(CONTAINER[name]), name)
    assert worker.stop() == 0


def test_manifest_config_loads_and_grace_period_exceeds_handler_timeout(tmp_path, monkeypatch):
    for name in ("ca.pem", "password", "k1"):
        (tmp_path / name).write_bytes(base64.b64encode(bytes(32)) + b"\n")
    for variable in CONTAINER["env"]:
        monkeypatch.setenv(variable["name"], variable["value"])
    (tmp_path / "dlq.toml").write_text(MANIFEST["ConfigMap"]["data"]["dlq.toml"].replace("/secrets", str(tmp_path)))
    config = load_config(tmp_path / "dlq.toml", worker=True)
    grace_seconds = MANIFEST["Deployment"]["spec"]["template"]["spec"]["terminationGracePeriodSeconds"]
    assert config.keyring.active_key_id == "k1" and grace_seconds * 1000 > config.topics["orders"].timeout


def test_compose_config_matches_the_example_and_binds_to_loopback():
    compose = yaml.safe_load((ROOT / "docker-compose.kafka.yml").read_text())
    example = tomllib.loads((ROOT / "examples/orders/dlq.toml").read_text())
    assert tomllib.loads(compose["configs"]["dlq"]["content"]) | {"kafka": None} == example | {"kafka": None}
    assert all(
        port.startswith("127.0.0.1:") for service in compose["services"].values() for port in service.get("ports", ())
    )
