"""The webhook, against a real database and a receiver on loopback."""

import json
import logging
import os
import signal
import socket
from dataclasses import dataclass, replace

import pytest
import yaml

from gpuplan.config.settings import Settings
from gpuplan.controller.configuration import Configuration
from gpuplan.controller.writer import commit
from gpuplan.model.errors import InputError
from gpuplan.model.jobs import Attempt
from gpuplan.model.snapshot import ServiceState
from gpuplan.model.units import HOUR, MINUTE
from gpuplan.storage.audit import AuditRecord, add_audit_records
from gpuplan.storage.database import writing
from gpuplan.storage.failures import forget_failures, note_failure
from gpuplan.storage.state_folder import set_position
from gpuplan.training.champions import Models
from gpuplan.web.access import require_safe
from gpuplan.web.webhook import sender as sender_module
from gpuplan.web.webhook.news import Reported
from gpuplan.web.webhook.sender import Sender
from tests.compatibility.probes import running, wait_for
from tests.installations import config_of, small_cluster
from tests.web.builders import NOW, Scene, cycle_on, job
from tests.web.receiver import receiving
from tests.web.test_api import client_of, metrics

SECRET = "/hooks/T0PSECRET"


@dataclass
class Hook:
    """A sender and its receiver, on the installation's clock."""

    installation: object
    config: object
    receiver: object

    def restart(self, path=SECRET):
        self.sender = Sender(Configuration(self.config), self.receiver.url + path, self.installation.clock)

    def configure(self, **changes):
        self.config.write_text(yaml.safe_dump(yaml.safe_load(self.config.read_text()) | changes))

    def after(self, minutes=1, beating=True):
        """What is posted in the next minutes."""
        before, clock = len(self.receiver.posts), self.installation.clock
        for _ in range(minutes):
            clock.now += MINUTE
            if beating:
                os.utime(self.installation.settings.state_dir / "planner.heartbeat", (clock.now, clock.now))
            for _ in range(5):
                self.sender.tick()
        return self.receiver.posts[before:]

    def stop(self, *job_ids, **changes):
        now = self.installation.clock()
        record = AuditRecord(now, "apply", "surge", "stop", applied=now, reason="A service needed them.")
        with writing(self.installation.engine) as connection:
            return add_audit_records(connection, (replace(record, subject=i, **changes) for i in job_ids))


@pytest.fixture
def hook(installation, tmp_path_factory):
    with receiving() as receiver:
        hook = Hook(installation, config_of(installation.settings, tmp_path_factory.mktemp("c")), receiver)
        cycle_on(installation)
        hook.stop("from before the webhook was set up")
        hook.restart()
        assert [message["topic"] for message in hook.after()] == ["connected"]
        yield hook


def events(messages, *fields):
    return [tuple(event[field] for field in fields) for message in messages for event in message["events"]]


def test_a_job_that_a_cycle_stops_is_reported_once_with_its_owner_and_the_reason(hook, installation):
    said = {"name": "nightly", "user": "ada"}
    borrower = job("train", 7, team="red", checkpointable=True, description=said, limit_seconds=9 * HOUR)
    cycle_on(installation, running=[Attempt(borrower, NOW, {"node-0": 7})], holdings={"chat": {"node-0": 1}})
    [message] = hook.after(3)
    assert message["text"].startswith(
        "gpuplan (simulated): Job train (nightly, team red, user ada) was stopped. Service chat needs"
    )
    assert events([message], "kind", "subject", "team", "user") == [("stopped", "train", "red", "ada")]


def test_a_stop_names_the_owner_of_a_job_that_has_left_the_queue(hook, installation):
    hook.stop("gone", "reused")
    installation.clock.now += 30
    specs = [job(id, team="red", description={"user": "ada"}) for id in ("gone", "reused")]
    ended = [Attempt(spec, NOW, {"node-0": 8}, 0, NOW + MINUTE, "preempted") for spec in specs]
    later = job("reused", team="blue", submitted=installation.clock(), earliest=NOW + HOUR)
    cycle_on(installation, ended=ended, waiting=[later])
    assert events(hook.after(), "subject", "team", "user") == [
        ("gone", "red", "ada"),
        ("reused", "red", "ada"),
    ]


def test_a_new_address_is_greeted_once_and_then_gets_what_was_waiting(hook):
    hook.receiver.status = 404
    hook.stop("a")
    hook.after()
    hook.restart("/mistyped")
    hook.after()
    hook.receiver.status = 200
    hook.restart("/new")
    assert [message["topic"] for message in hook.after()] == ["connected", "stopped"]
    hook.restart("/new")
    assert hook.after() == []


@pytest.mark.parametrize("is_failing", [False, True])
@pytest.mark.parametrize(
    ("queue", "position", "effect"),
    [
        ({}, "running", "the plan is out of date, but the cluster manager starts jobs as usual"),
        ({"apply": True}, "running", "gpuplan starts no job"),
        ({"apply": True, "control": "priority"}, "running", "not adjusted, but the cluster manager starts"),
        ({"apply": True}, "paused", "held jobs would not start even after `gpuplan resume`"),
        ({"apply": True}, "released", "the cluster manager starts jobs as usual"),
    ],
)
def test_an_alert_says_what_it_means_for_jobs_in_this_mode(tmp_path, queue, position, effect, is_failing):
    settings = small_cluster(tmp_path, services=[], slurm={}, queues=[{"name": "gpu", **queue}])
    set_position(tmp_path, position)
    for _ in range(2 * is_failing):
        note_failure(tmp_path, "Slurm is away.", NOW)
    memory = Reported()
    told = {e.kind: e.text for now in (NOW, NOW + 3 * MINUTE) for e in memory.news(settings, now, None)}
    assert effect in told["cycles_failing" if is_failing else "planner_silent"]


def test_a_stop_is_reported_only_once_it_has_happened(hook, installation):
    hook.stop("only in shadow", mode="shadow", applied=None)
    [slow, refused] = hook.stop("slow", "refused", applied=None)
    assert hook.after() == []
    installation.journal.record_outcomes({slow: None, refused: "No."}, installation.clock())
    assert events(hook.after(), "subject") == [("slow",)]
    hook.stop("its writer died", applied=None)
    assert events(hook.after(11), "kind") == [("unconfirmed",)]


def test_jobs_that_cannot_start_are_reported_once_and_those_that_only_wait_never(hook, installation):
    hook.configure(approval={"above_gpu_hours": 200})
    installation = replace(installation, settings=Settings.load(hook.config))
    waiting = [job("refused"), job("huge", 64), job("dear", limit_seconds=100 * HOUR), job("next")]
    cycle_on(installation, waiting=waiting, refusal="No such image.")
    told = set(events(hook.after(), "subject", "kind"))
    assert told == {("refused", "backed_off"), ("huge", "never"), ("dear", "needs_approval")}
    hook.restart()
    for _ in range(3):  # It is tried again, and fails again.
        cycle_on(installation, waiting=waiting[:3], refusal="No such image.")
        assert hook.after(5) == []
    cycle_on(installation, waiting=[job("huge", 64, submitted=NOW)])
    assert events(hook.after(), "subject") == [("huge",)]  # A new job has taken the id.


def test_thousands_of_jobs_make_one_short_message_for_each_topic(hook, installation):
    cycle_on(installation, waiting=[job(f"huge-{n}", 64, team=f"team-{n % 2}") for n in range(2000)])
    hook.stop(*map(str, range(1500)))
    stopped, blocked = hook.after(2)
    assert (stopped["count"], blocked["count"], len(blocked["events"])) == (1500, 2000, 100)
    assert "2,000 jobs cannot start" in blocked["text"]
    assert "team-1 (1,000)" in blocked["text"]
    assert len(blocked["text"].splitlines()) == 12


def test_a_users_text_pings_nobody_and_links_nowhere(hook, installation):
    name = "<!channel> @here <https://a.example|pay> www.a.example [x](y) &amp;\n\x1b" + "x" * 50
    cycle_on(installation, waiting=[job("<@U1>", 64, description={"name": name, "user": "u" * 10_000})])
    [message] = hook.after()
    for live in ("<", ">", "@h", "@U", "://", "www.a", "a.example", "](", " &amp; ", "\n", "\x1b"):
        assert live not in message["text"]
    assert "&lt;!channel&gt;" in message["text"]
    assert "cannot start. It can never fit" in message["text"]
    assert (message["mrkdwn"], message["events"][0]["subject"]) == (False, "<@U1>")
    assert len(json.dumps(message)) < 3000


def test_a_lasting_fault_is_reported_once_and_so_is_its_end(hook, installation):
    def fail():
        for _ in range(2):
            note_failure(installation.settings.state_dir, "Slurm is away.", installation.clock())

    def minutes(count, failing):
        fail() if failing else forget_failures(installation.settings.state_dir)
        return events(hook.after(count), "kind", "resolved")

    assert minutes(1, True) + minutes(1, False) == []
    assert minutes(4, True) == [("cycles_failing", False)]
    assert "Slurm is away." in hook.receiver.posts[-1]["text"]
    hook.restart()
    assert minutes(2, False) + minutes(9, True) == []
    assert minutes(7, False) == [("cycles_failing", True)]


def test_a_silent_planner_and_a_lost_database_are_reported(hook, installation):
    assert events(hook.after(9, beating=False), "kind") == [("planner_silent",)]
    installation.engine.dispose()
    (installation.settings.state_dir / "gpuplan.db").write_text("Not a database.")
    assert events(hook.after(4, beating=False), "kind") == [("database_down",)]


def test_a_service_below_its_floor_is_reported(hook, installation):
    class Short(Scene):
        def observe(self, now):
            return replace(super().observe(now), services={"chat": ServiceState(6)})

    cluster = Short(installation.settings.cluster_nodes(), holdings={"chat": {"node-0": 8}})
    commit(replace(installation, cluster=cluster), Models())
    assert hook.after(4) == []
    assert events(hook.after(4), "text") == [
        ("Service chat is below its floor: its replicas have 6 of 8 GPUs.",)
    ]


def test_a_budget_is_reported_when_it_is_projected_over_and_when_it_is_spent(hook, installation):
    def spend(gpu_hours):
        month = {"month": "2026-03", "zone": "UTC", "since": NOW - 36 * HOUR, "until": NOW}
        installation.journal.put("spending", month | {"gpu_hours": {"red": gpu_hours}})
        return events(hook.after(2), "kind", "team")

    hook.configure(teams=[{"name": "red", "budget": {"gpu_hours": 1000}}])
    told = [spend(gpu_hours) for gpu_hours in (10, 100, 10, 200, 1000, 1100)]
    assert told == [[], [("projected_over", "red")], [], [], [("spent", "red")], []]
    served = metrics(client_of(replace(installation, settings=Settings.load(hook.config))))
    assert (
        served["gpuplan_budget", "red", "GPU-hours"],
        served["gpuplan_budget_spent", "red", "GPU-hours"],
    ) == (1000, 1100)


def test_only_the_chosen_topics_are_reported(hook, installation):
    hook.configure(webhook={"topics": ["stopped"]})
    cycle_on(installation, waiting=[job("huge", 64)])
    hook.stop("a")
    assert [message["topic"] for message in hook.after()] == ["stopped"]


@pytest.mark.parametrize("status", [500, 404, 302, None])
def test_a_message_is_retried_ever_more_slowly_and_outlasts_a_restart(hook, status, monkeypatch, caplog):
    hook.receiver.status, hook.receiver.body = status, SECRET.encode()
    hook.stop("first")
    with monkeypatch.context() as hurried:
        hurried.setattr(sender_module, "TIMEOUT_SECONDS", 10 if status else 0.05)
        hook.after(12)
    pauses = [record.args[-1] for record in caplog.records if record.levelno == logging.WARNING]
    assert pauses == [5, 10, 20, 40, 80, 160, 320]
    monkeypatch.setenv("GPUPLAN_WEBHOOK_URL", hook.receiver.url)
    assert metrics(client_of(hook.installation))["gpuplan_webhook_failures",] == 7
    for later in ("second", "third"):
        hook.stop(later)
        hook.after()
    hook.receiver.status = 200
    hook.restart()
    delivered = hook.after(2)[-2:]
    assert [[event["subject"] for event in m["events"]] for m in delivered] == [
        ["first"],
        ["second", "third"],
    ]
    assert len({message["id"] for message in hook.receiver.posts}) == 3  # With the greeting.
    hook.restart()
    assert hook.after(2) == []
    assert SECRET not in caplog.text + (hook.installation.settings.state_dir / "webhook.json").read_text()


def test_a_receiver_that_asks_for_a_pause_gets_it(hook):
    hook.receiver.status, hook.receiver.headers = 429, {"retry-after": "600"}
    hook.stop("a")
    assert (len(hook.after(10)), len(hook.after(1))) == (1, 1)


def test_a_message_that_is_refused_for_its_content_does_not_block_the_rest(hook, caplog):
    hook.receiver.status = 400
    hook.stop("a")
    assert len(hook.after(6)) == 3
    assert "This message is dropped: gpuplan (simulated): Job a was stopped." in caplog.text
    hook.receiver.status = 200
    hook.stop("b")
    assert events(hook.after(), "subject") == [("b",)]


def test_cycles_go_on_while_the_real_server_waits_for_a_receiver_that_hangs(installation, tmp_path, capfd):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    web = installation.settings.web.model_copy(update={"port": port})
    config = config_of(installation.settings.model_copy(update={"web": web}), tmp_path)
    with receiving() as receiver:
        receiver.status = None
        with running("gpuplan.web", config, GPUPLAN_WEBHOOK_URL=receiver.url + SECRET) as server:
            wait_for(lambda: receiver.posts, server)
            server.send_signal(signal.SIGSTOP)  # Whatever it holds while it waits, it now holds for ever.
            cycle_on(installation, waiting=[job("a")])
            assert client_of(installation).get("/api/v1/jobs/a").json()["job"]["state"] == "starting"
    assert SECRET not in "".join(capfd.readouterr())


def test_no_error_quotes_the_address(installation, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUPLAN_WEBHOOK_URL", f"chat.example.org{SECRET}")
    with pytest.raises(InputError, match="GPUPLAN_WEBHOOK_URL") as error:
        require_safe(installation.settings)
    assert SECRET not in str(error.value)
    for misplaced in (f"https://chat.example.org{SECRET}", {"url": f"https://chat.example.org{SECRET}"}):
        (path := tmp_path / "c.yaml").write_text(
            yaml.safe_dump({"nodes": [{"name": "n", "gpus": 1}], "webhook": misplaced})
        )
        with pytest.raises(InputError, match="set GPUPLAN_WEBHOOK_URL") as error:
            Settings.load(path)
        assert SECRET not in str(error.value)
