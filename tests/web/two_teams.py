"""A cluster that team red shares with another team, whose every name has a mark in it."""

from dataclasses import replace

from fastapi.testclient import TestClient

from gpuplan.config.web import TEAM_TOKEN_PREFIX
from gpuplan.ingest.jobs import job_table
from gpuplan.model.directives import DemandEvent, Directive, Drain, JobInstruction
from gpuplan.model.jobs import Attempt
from gpuplan.model.units import DAY, HOUR, iso
from gpuplan.storage.audit import AuditRecord, add_audit_records
from gpuplan.storage.database import writing
from gpuplan.storage.directives import add_directive
from gpuplan.storage.failures import note_failure
from gpuplan.storage.tokens import create_token
from gpuplan.web.app import create_app
from tests.installations import small_cluster
from tests.web.builders import NOW, cycle_on, job

MARK = "zq"
OTHER, OPERATORS_TOKEN = f"{MARK}team", "the-operators-own-token"
LORA = {"variant": "lora", "params_b": 8.0, "tokens": 2e8}
# Ids that both teams have had. Team red has the first now, and had the second before.
TAKEN_OVER, GIVEN_UP = "17", "18"


def two_teams(state_dir):
    service = {"min_gpus": 1, "max_gpus": 1, "swap_cap": 1}
    window = {"start": iso(NOW + 30 * HOUR), "end": iso(NOW + 31 * HOUR)}
    return small_cluster(
        state_dir,
        nodes=[{"name": "node", "count": 2, "gpus": 8}],
        teams=[{"name": "red", "budget": {"gpu_hours": 100}}, {"name": OTHER, "budget": {"gpu_hours": 5}}],
        approval={"above_gpu_hours": 500},
        queues=[{"name": "shared"}, {"name": f"{MARK}queue"}],
        services=[
            {"name": "search", "team": "red", **service},
            {"name": f"{MARK}chat", "team": OTHER, **service},
            {"name": f"{MARK}unowned", **service},
        ],
        maintenance=[{"name": f"{MARK}upgrade", **window}],
    )


def mine(id, gpus, **known):
    return job(id, gpus, team="red", queue="shared", **known)


def theirs(id, gpus, **known):
    described = {"name": f"{MARK}name", "user": f"{MARK}user", **LORA}
    return job(id, gpus, team=OTHER, queue=f"{MARK}queue", description=described, **known)


def ran(spec):
    return Attempt(spec, spec.submitted, ended=spec.submitted + HOUR, outcome="completed")


def play(installation):
    """Store a history, an audit log and a cycle in which the two teams are in each other's way."""
    then = NOW - 2 * DAY
    past = [theirs(f"{MARK}old-{n}", 2, submitted=then - n * HOUR) for n in range(30)]
    past += [theirs(TAKEN_OVER, 1, submitted=then), mine(GIVEN_UP, 1, submitted=then)]
    past += [mine("red-old", 1, submitted=then)]
    installation.history.add_jobs(job_table(list(map(ran, past)), (), NOW))

    def entry(time, action, subject, **more):
        return AuditRecord(time, "apply", "replan", action, subject, decided_by="heuristic", **more)

    records = [
        entry(then, "start", TAKEN_OVER, nodes={f"{MARK}node": 1}),
        entry(then, "start", GIVEN_UP, nodes={"node-0": 1}),
        entry(NOW - 30, "start", GIVEN_UP, nodes={f"{MARK}node": 1}),
        entry(
            then + 60, "stop", "red-old", reason=f"Its GPUs went to job {MARK}old-1, which is more urgent."
        ),
        entry(then + 70, "start", "red-old", reason=f"Unheard of: {MARK}.", error=f"Pod {MARK}pod is there."),
        # A later job with this id left no record but this, and a service is named like a job.
        entry(then + DAY, "rank", "red-old", nodes={f"{MARK}node": 1}),
        entry(then + 80, "scale", "red-old", nodes={f"{MARK}node": 1}),
    ]
    with writing(installation.engine) as connection:
        add_audit_records(connection, records)
    running = [
        Attempt(theirs(f"{MARK}hog", 8, submitted=NOW - HOUR), NOW - 60, {"node-0": 8}),
        Attempt(mine("red-runs", 2, submitted=NOW - HOUR), NOW - 60, {"node-1": 2}),
    ]
    waiting = [
        mine("red-blocked", 8),
        mine("red-follows", 1, after=(f"{MARK}hog",)),
        mine("red-huge", 16),
        mine("red-refused", 1),
        replace(mine(TAKEN_OVER, 64), submitted=NOW - 10),
        mine("red-held", 1),
        mine("red-dear", 8, limit_seconds=100 * HOUR),
        theirs(f"{MARK}held", 1),
        theirs(GIVEN_UP, 64),
        theirs(f"{MARK}waits", 8),
        theirs(f"{MARK}refused", 1),
    ]
    holdings = {service.name: {"node-1": 1} for service in installation.settings.services}
    scene = {"running": running, "waiting": waiting, "holdings": holdings, "unlisted": {f"{MARK}waits": 20}}
    tomorrow = NOW + DAY, NOW + DAY + HOUR
    instructions = [
        (JobInstruction("hold", "red-held"), "red"),
        (JobInstruction("hold", f"{MARK}held"), OTHER),
        (JobInstruction("priority", f"{MARK}waits", priority=2), OTHER),
        (Drain("drain", ("node-1",), *tomorrow), ""),
        (DemandEvent("announce", f"{MARK}chat", *tomorrow, factor=2), OTHER),
        (DemandEvent("announce", f"{MARK}unowned", *tomorrow, factor=2), ""),
    ]
    for number, (instruction, team) in enumerate(instructions, 1):
        add_directive(installation.engine, Directive(number, instruction, NOW, "ops", f"For {OTHER}.", team))
    month = {"month": "2026-03", "zone": "UTC", "since": NOW - 36 * HOUR, "until": NOW}
    installation.journal.put("spending", month | {"gpu_hours": {"red": 50, OTHER: 50}})
    cycle_on(installation, **scene, refusal=f"Job {MARK}refused: it was refused.")
    for _ in range(2):
        note_failure(installation.settings.state_dir, f"Job {MARK}hog cannot be read.", NOW)


def token_of(installation, team):
    return create_token(installation.journal, team, TEAM_TOKEN_PREFIX, NOW)[1]


def client_with(app, token):
    return TestClient(app, "http://localhost", headers={"authorization": f"Bearer {token}"})


def app_of(installation):
    return create_app(lambda: installation.settings, installation.clock, lambda: f"teams: {OTHER} is wrong")
