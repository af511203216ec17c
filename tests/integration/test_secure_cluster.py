"""A cluster with TLS, SASL and deny-by-default ACLs, on which each user has only what `dlq plan` printed."""

import json
import subprocess
import textwrap
import time

import msgspec
import pytest
from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition
from confluent_kafka.admin import (
    AclBinding,
    AclBindingFilter,
    AclOperation,
    AclPermissionType,
    NewTopic,
    OffsetSpec,
    ResourcePatternType,
    ResourceType,
)

from devtools import broker
from devtools.certificates import write_certificates
from tests.support.service import Service, format_toml
from tests.support.waiting import wait_until
from topology.client.deployment.check import CheckReport, check_cluster
from topology.config.loader import load_config

pytestmark = pytest.mark.skipif(
    not broker.is_available(), reason="starts a broker of its own, which needs Java and Maven"
)

TOKEN_MODULE_SOURCE = '''
    import base64, json, os, pathlib, time

    def encode_segment(fields):
        return base64.urlsafe_b64encode(json.dumps(fields).encode()).decode().rstrip("=")

    def create_token(_):
        """An unsigned token for TOKEN_USER, valid for TOKEN_TTL_SECONDS."""
        if os.environ.get("ISSUER") == "down":
            raise ConnectionError("the issuer is down")
        now = time.time()
        end = now + int(os.environ.get("TOKEN_TTL_SECONDS", 3600))
        claims = {"sub": os.environ["TOKEN_USER"], "iat": now - 1, "exp": end}
        jwt = encode_segment({"alg": "none"}) + "." + encode_segment(claims) + "."
        with pathlib.Path(__file__).with_name("tokens.txt").open("a") as issued:
            print(jwt, file=issued)
        return jwt, end
'''


def parse_enum_member(enum, name):
    return next(member for member in enum if member.name.replace("_", "") == name.upper())


class SecureService(Service):
    """A Service whose own clients authenticate as the cluster's administrator."""

    def __init__(self, cluster, folder):
        super().__init__(cluster.admin_config, folder)
        self.cluster = cluster

    def write_config(self, role, kafka, top_level_settings=None, **settings):
        """Writes ROLE.toml, and for the worker dlq.toml."""
        document = {"app": self.app, **(top_level_settings or {}), "kafka": kafka}
        document["topics"] = {self.topic: {"handler": "tests.support.scripted:handle", "retry": ["100ms"], **settings}}
        path = self.directory / ("dlq.toml" if role == "worker" else f"{role}.toml")
        path.write_text("".join(f"{key} = {format_toml(value)}\n" for key, value in document.items()))
        return path

    def _create_binding(self, binding_class, user, acl):
        return binding_class(
            parse_enum_member(ResourceType, acl["resource_type"]),
            acl["resource_name"],
            parse_enum_member(ResourcePatternType, acl["pattern_type"]),
            f"User:{user}",
            "*",
            parse_enum_member(AclOperation, acl["operation"]),
            AclPermissionType.ALLOW,
        )

    def grant_acls(self, user, acls):
        for future in self.admin.create_acls([self._create_binding(AclBinding, user, acl) for acl in acls]).values():
            future.result()

    def revoke_acl(self, user, acl):
        for future in self.admin.delete_acls([self._create_binding(AclBindingFilter, user, acl)]).values():
            assert len(future.result()) == 1

    def create_planned_topics(self, plan):
        """Create the topics of `plan`, as a provisioning tool would."""
        topics = [
            NewTopic(topic["name"], topic["partitions"], topic["replication"], config=topic["settings"])
            for topic in plan["topics"]
        ]
        for future in self.admin.create_topics(topics).values():
            future.result()

    def collect_output(self, *results):
        """Return the status documents, worker logs and command output, none of which may contain a secret."""
        status = b"".join(message.value() or b"" for message in self.read_topic(self.status_topic)).decode()
        return "".join(
            [status, *(worker.log for worker in self.workers), *(result.stdout + result.stderr for result in results)]
        )


@pytest.fixture(scope="module")
def cluster():
    # Without a limit here, the broker lets a connection outlive its token.
    with broker.Cluster(secure=True, settings={"connections.max.reauth.ms": 3_600_000}) as cluster:
        yield cluster


@pytest.fixture
def secure_service(cluster, tmp_path):
    with SecureService(cluster, tmp_path) as secure_service:
        secure_service.create_topic(partitions=2)
        yield secure_service


def get_check_problems(path, role):
    check_cluster(load_config(path), report := CheckReport(role))
    return report.problems


def assert_check_reports_each_revoked_acl(secure_service, user, path, role, acls):
    wait_until(
        lambda: not get_check_problems(path, role), f"the ACLs of {user}", 20, lambda: get_check_problems(path, role)
    )
    for acl in acls:
        secure_service.revoke_acl(user, acl)
        wait_until(
            lambda acl=acl: [msgspec.to_builtins(problem.acl) for problem in get_check_problems(path, role)] == [acl],
            f"the check to name {acl} and nothing else",
            10,
            lambda: get_check_problems(path, role),
        )
        secure_service.grant_acls(user, [acl])


def test_planned_acls_suffice_and_check_reports_each_revoked_one(cluster, secure_service):
    users = {
        role: cluster.add_user(f"{role}-{secure_service.app}") for role in ("worker", "operator", "reader", "probe")
    }
    passwords = [kafka["sasl.password"] for kafka in users.values()]
    no_topic_creation = {"create_topics": False}
    (secure_service.directory / "password").write_text(users["worker"]["sasl.password"] + "\n")
    secure_service.env["OPERATOR_PASSWORD"] = users["operator"]["sasl.password"]
    secure_service.write_config("worker", users["worker"] | {"sasl.password": "${file:password}"}, no_topic_creation)
    secure_service.write_config(
        "operator", users["operator"] | {"sasl.password": "${OPERATOR_PASSWORD}"}, no_topic_creation
    )
    secure_service.write_config("reader", users["reader"], no_topic_creation)
    secure_service.write_config("admin", cluster.admin_config, no_topic_creation)

    # A user without ACLs gets the same planned ACLs, and a note on what could not be described.
    plan = json.loads(secure_service.run_cli("plan", "--json", "--config", "admin.toml").stdout)
    unprivileged_plan = json.loads(secure_service.run_cli("plan", "--json").stdout)
    assert unprivileged_plan["acls"] == plan["acls"]
    assert (unprivileged_plan["topics"][0]["partitions"], plan["topics"][0]["partitions"]) == (None, 2)
    assert "may not be described" in unprivileged_plan["notes"][0] and not plan["notes"]
    unprivileged_check = json.loads(secure_service.run_cli("check", "--json", expect=1).stdout)
    assert [problem["acl"] for problem in unprivileged_check["problems"]] == plan["acls"]["worker"]

    secure_service.create_planned_topics(plan)
    output = secure_service.create_topic(f"invoices-{secure_service.app}")
    output_acls = [acl | {"resource_name": output} for acl in plan["optional_acls"]["worker"]]
    for role, acls in plan["acls"].items():
        secure_service.grant_acls(f"{role}-{secure_service.app}", acls + output_acls * (role == "worker"))
    worker = secure_service.start_worker()
    scripts = [{"out": output}, {"fail": 1}, {"fail": "always"}, {"fail": "always", "out": output}]
    secure_service.produce(scripts, partition=lambda index: index % 2)
    secure_service.wait_for_ledger(passed=1, recovered=1, dead=2)

    # Checking as the worker's own user disturbs no worker.
    results = [
        secure_service.run_cli("check"),
        secure_service.run_cli("check", "--role", "operator", "--config", "operator.toml"),
    ]
    results += [listed := secure_service.run_cli("list", secure_service.topic, "--json", "--config", "reader.toml")]
    first, _ = (json.loads(line)["id"] for line in listed.stdout.splitlines())
    results += [status := secure_service.run_cli("status", "--json", "--config", "reader.toml")]
    assert (
        json.loads(status.stdout)["topics"][secure_service.topic].items()
        >= {"lag": 0, "unserved": [], "dead": 2}.items()
    )
    results += [secure_service.run_cli("show", first, "--config", "reader.toml")]
    results += [
        denied := secure_service.run_cli("skip", first, "--why", "no", "--yes", "--config", "reader.toml", expect=1)
    ]
    assert secure_service.control_topic in denied.stderr and "Not allowed" in denied.stderr
    secure_service.mark_fixed()
    operator = "--yes", "--json", "--config", "operator.toml"
    results += [secure_service.run_cli("archive", first, "--why", "later", *operator)]
    assert secure_service.run_command("restore", all=True).state == "done"
    results += [redriven := secure_service.run_cli("redrive", secure_service.topic, "--all", "--wait", *operator)]
    assert json.loads(redriven.stdout).items() >= {"state": "done", "succeeded": 2, "target": "source"}.items()
    assert len(secure_service.read_topic(output)) == 2

    # The probe user is given each role in turn, so that the worker keeps its ACLs.
    probe_user, path = (
        f"probe-{secure_service.app}",
        secure_service.write_config("probe", users["probe"], no_topic_creation),
    )
    for role, acls in plan["acls"].items():
        secure_service.grant_acls(probe_user, acls)
        assert_check_reports_each_revoked_acl(secure_service, probe_user, path, role, acls)
        secure_service.revoke_acl(probe_user, acls[0])
        if role == "worker":
            stdout_text = secure_service.run_cli("check", "--config", "probe.toml", expect=1).stdout
            assert f"Missing Read on Topic {secure_service.topic}," in stdout_text
        for acl in acls[1:]:
            secure_service.revoke_acl(probe_user, acl)

    tier = TopicPartition(secure_service.get_internal_topic("retry.100ms"), 0)
    secure_service.wait_until(
        lambda: secure_service.admin.list_offsets({tier: OffsetSpec.earliest()})[tier].result().offset, "a purged tier"
    )
    assert not [term for term in ("allowed", "authoriz", "aborted", "fenced") if term in worker.log.lower()], worker.log

    # A worker that cannot describe every group requires an explicit re-drive target.
    secure_service.revoke_acl(
        f"worker-{secure_service.app}", next(acl for acl in plan["acls"]["worker"] if acl["resource_name"] == "*")
    )
    secure_service.wait_until(
        lambda: "Choose a target" in secure_service.run_command("redrive", all=True, dry_run=True).message,
        "the re-drive to be rejected",
    )
    assert worker.stop() == 0
    all_output = secure_service.collect_output(*results)
    assert not [password for password in passwords if password in all_output]


# Delays the worker's exit, after the interpreter has ended, until a client that is still open refreshes its token.
SLOW_EXIT_SOURCE = """
import ctypes, os
if ttl_seconds := int(os.environ.get("TOKEN_TTL_SECONDS", 0)):
    libc = ctypes.CDLL(None)
    libc.__cxa_atexit(libc.sleep, ttl_seconds, 0)
"""


def test_oauth_worker_creates_topics_adopts_group_offsets_and_refreshes_tokens(cluster, secure_service):
    (secure_service.directory / "tokens.py").write_text(textwrap.dedent(TOKEN_MODULE_SOURCE) + SLOW_EXIT_SOURCE)
    kafka = {name: value for name, value in cluster.admin_config.items() if not name.startswith("sasl.")}
    settings = {"redrive_target": "private", "start": f"group:old-{secure_service.app}"}
    secure_service.write_config(
        "worker", kafka | {"sasl.mechanism": "OAUTHBEARER"}, {"oauth_callback": "tokens:create_token"}, **settings
    )
    plan = json.loads(secure_service.run_cli("plan", "--offline", "--json").stdout)
    acls = plan["acls"]
    assert "*" not in [acl["resource_name"] for acl in acls["worker"]]
    assert {acl["operation"] for acl in acls["worker"] if acl["resource_name"] == secure_service.topic} == {
        "Read",
        "DescribeConfigs",
    }
    secure_service.grant_acls(f"worker-{secure_service.app}", acls["worker"])
    secure_service.grant_acls(f"operator-{secure_service.app}", acls["operator"])
    secure_service.produce([{"fail": "always"}] * 3)
    old_group_offsets = ConsumerGroupTopicPartitions(
        f"old-{secure_service.app}", [TopicPartition(secure_service.topic, 0, 1)]
    )
    secure_service.admin.alter_consumer_group_offsets([old_group_offsets])[old_group_offsets.group_id].result()

    as_worker, as_operator = (
        {"TOKEN_USER": f"worker-{secure_service.app}"},
        {"TOKEN_USER": f"operator-{secure_service.app}"},
    )
    results = [initial_check := secure_service.run_cli("check", env=as_worker)]
    assert "A worker will create" in initial_check.stdout
    assert secure_service.status_topic not in secure_service.admin.list_topics(timeout=10).topics
    worker = secure_service.start_worker(env=as_worker | {"TOKEN_TTL_SECONDS": "10"})
    secure_service.wait_for_ledger(dead=2)
    expired_at = time.time() + 10

    # The worker idles meanwhile, for longer than its tokens last.
    probe_user = f"probe-{secure_service.app}"
    path = secure_service.write_config("probe", cluster.add_user(probe_user), **settings)
    secure_service.grant_acls(probe_user, acls["worker"])
    specific_acls = [acl for acl in acls["worker"] if acl["operation"] in ("Create", "Alter", "Describe")]
    assert_check_reports_each_revoked_acl(secure_service, probe_user, path, "worker", specific_acls)
    results += [issuer_down := secure_service.run_cli("status", env={"ISSUER": "down"}, expect=1)]
    assert (
        "oauth_callback" in issuer_down.stderr
        and "the issuer is down" in issuer_down.stderr
        and issuer_down.stderr.count("\n") == 1
    )

    wait_until(lambda: time.time() > expired_at, "the first tokens to expire")
    secure_service.mark_fixed()
    results += [secure_service.run_cli("redrive", secure_service.topic, "--all", "--yes", "--wait", env=as_operator)]
    secure_service.wait_for_ledger(dead=0, recovered=2)

    # The operator's optional ACLs are enough for an import and a handback.
    names = {
        "<old dead letters>": secure_service.create_topic(f"old-{secure_service.app}"),
        "<next group>": old_group_offsets.group_id,
    }
    optional_acls = [
        acl | {"resource_name": names.get(acl["resource_name"], acl["resource_name"])}
        for acl in plan["optional_acls"]["operator"]
    ]
    secure_service.grant_acls(f"operator-{secure_service.app}", optional_acls)
    secure_service.produce([{}], topic=f"old-{secure_service.app}")
    results += [
        secure_service.run_cli(
            "import", secure_service.topic, "--from", f"old-{secure_service.app}", "--plain", env=as_operator
        )
    ]
    secure_service.wait_for_ledger(dead=1)
    results += [secure_service.run_cli("handback", secure_service.topic, env=as_operator)]
    assert worker.stop() == 0
    assert not [term for term in ("allowed", "authoriz") if term in worker.log.lower()], worker.log
    all_output = secure_service.collect_output(*results)
    assert not [token for token in (secure_service.directory / "tokens.txt").read_text().split() if token in all_output]


def test_wrong_credentials_give_one_message_with_the_cause_and_no_secret(cluster, secure_service):
    write_certificates(secure_service.directory / "other-ca.pem", secure_service.directory / "other.pem")
    invalid_settings = {
        "sasl.username and sasl.password": {"sasl.password": "not-the-password"},
        "broker's supported mechanisms": {"sasl.mechanism": "PLAIN"},
        "Check ssl.ca.location": {"ssl.ca.location": "other-ca.pem"},
        "security.protocol SASL_PLAINTEXT": {"security.protocol": "SASL_PLAINTEXT"},
    }
    commands = {}
    for index, (cause, overrides) in enumerate(invalid_settings.items()):  # in parallel: a wrong protocol takes 10 s
        path = secure_service.write_config(f"wrong{index}", cluster.admin_config | overrides)
        commands[cause] = secure_service.spawn(
            "topology", "status", "--config", path, stderr=subprocess.PIPE, text=True
        )
    secure_service.write_config("worker", cluster.admin_config | {"sasl.password": "not-the-password"})
    worker = secure_service.start_worker()
    stderr_by_cause = {cause: command.communicate(timeout=60)[1] for cause, command in commands.items()}
    for cause, stderr_text in stderr_by_cause.items():
        assert cause in stderr_text and stderr_text.count("\n") == 1 and commands[cause].returncode == 1, stderr_text
    assert worker.process.wait(30) == 1
    assert "sasl.username and sasl.password" in worker.log and "Traceback" not in worker.log, worker.log
    all_output = worker.log + "".join(stderr_by_cause.values())
    assert "not-the-password" not in all_output and cluster.admin_config["sasl.password"] not in all_output
