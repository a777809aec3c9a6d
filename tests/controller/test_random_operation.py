"""The real controller under random users, operators, refusals, outages and crashes.

The cluster judges each action as it arrives. To try other seeds, set GPUPLAN_SEEDS to a range, as in 100-400.
"""

import os
import random
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from gpuplan.config.settings import Settings
from gpuplan.controller.handover import switch_to
from gpuplan.controller.solving import propose
from gpuplan.controller.status.overview import LiveJobs
from gpuplan.controller.writer import commit
from gpuplan.installation import open_installation
from gpuplan.integrations.interface import ReleaseResult
from gpuplan.integrations.real_cluster import RealCluster
from gpuplan.model.errors import OutageError
from gpuplan.model.snapshot import Refusal, ScaleService, StartJob, StopJob, WithdrawJob
from gpuplan.model.units import DAY, HOUR, MINUTE
from gpuplan.storage.audit import audit_record, read_audit
from gpuplan.storage.database import open_database
from gpuplan.storage.journal import Journal
from gpuplan.training.champions import Models
from tests.controller.site import Manager, Site

SEEDS = range(*map(int, os.environ.get("GPUPLAN_SEEDS", "0-4").split("-")))
EVENTS = 60
POOLS = {"n0": "slow", "n1": "slow", "n2": "fast", "n3": "fast"}
CHAT = {"name": "chat", "deployment": "ai/chat", "pool": "slow", "max_gpus": 6, "swap_cap": 4, "apply": True}
USUAL = {"maintenance": [], "teams": [], "queues": [{"name": "planned", "apply": True}], "step_minutes": 30}


class Crash(BaseException):
    """The planner's process dies."""


class StrictManager(Manager):
    """It fails as its site tells it to, and notes each action that breaks a rule."""

    def observe(self, now):
        site = self.site
        if site.fault == "outage":
            raise OutageError("The manager is out of reach.")
        seen = super().observe(now)
        return replace(
            seen,
            nodes=[node for node in seen.nodes if node.name != site.down],
            waiting=[replace(job, managed=False) if job.id in site.held else job for job in seen.waiting],
            stuck={job_id: "Its image is missing." for job_id in site.stuck if job_id in site.running},
        )

    def ended_since(self, *span):
        if self.site.fault == "no records":
            raise OutageError("The records are out of reach.")
        return super().ended_since(*span)

    def apply(self, actions):
        site, refusals = self.site, []
        site.check(site.position == "running", f"{actions} was applied while {site.position}")
        logged = [(r.action, r.subject) for r in site.audit(site.clock()) if not (r.applied or r.error)]
        cut, site.has_struck = site.rng.randrange(len(actions) + (site.fault == "crash in apply")), True
        for number, action in enumerate(actions):
            record = audit_record(action, site.clock(), "apply", "")
            site.check((record.action, record.subject) in logged, f"{action} was not logged first")
            if site.fault in ("crash in apply", "outage in apply") and number == cut:
                raise Crash if site.fault == "crash in apply" else OutageError("The manager went away.")
            # As on a real cluster, what needed the GPUs of a refused action is refused too.
            if (site.fault == "refusal" and number == cut) or (refusals and not site.has_room(action)):
                refusals.append(Refusal(action, "The cluster said no."))
                site.refused.append((site.clock(), record.action, record.subject))
            else:
                site.carry_out(action)
                site.applied.append((site.clock(), record.action, record.subject))
        site.check(refusals or min(site.free().values()) >= 0, f"{actions} books a GPU twice")
        if site.fault == "crash in apply":
            raise Crash
        return refusals

    def release(self):
        site = self.site
        if site.fault == "outage":
            raise OutageError("The manager is out of reach.")
        site.check(site.position == "released", "it was handed back unasked")
        jobs = [job for job in site.waiting.values() if job.managed and job.id not in site.held]
        queues = self.settings.applied_queues
        done = [site.edit(job.id, managed=False) or job.id for job in jobs if job.queue in queues]
        return ReleaseResult(done)


class RandomSite(Site):
    def __init__(self, folder, clock, seed):
        self.rng = rng = random.Random(seed)
        has_service = rng.random() < 0.5
        super().__init__(
            folder,
            clock,
            **USUAL,
            planning={"horizon_hours": 4, "time_limit_seconds": 10},
            services=[CHAT] if has_service else [],
        )
        self.holdings = {"chat": {"n1": 6}} if has_service else {}
        self.position, self.fault, self.down = "running", None, None
        self.held, self.stuck, self.submissions = set(), set(), 0
        self.violations, self.applied, self.refused, self.unsure = [], [], [], set()
        self.good = self.loop.settings

    def manager(self, settings):
        return StrictManager(self, settings)

    # The rules

    def check(self, holds, otherwise):
        """It only takes note, since the controller might swallow an exception."""
        if not holds:
            self.violations.append(otherwise)

    def free(self):
        free = Counter({node: 0 if node == self.down else 8 for node in POOLS})
        for nodes in (*(attempt.nodes for attempt in self.running.values()), *self.holdings.values()):
            free.subtract(nodes)
        return free

    def has_room(self, action):
        free = self.free()
        free.update(self.holdings[action.service] if isinstance(action, ScaleService) else {})
        return all(gpus <= free[node] for node, gpus in getattr(action, "nodes", {}).items())

    def obstacle(self, job, nodes):
        """Why the job may not start on these GPUs now, if it may not."""
        now, others = self.clock(), self.running.values()
        closed = {
            node for window in self.good.windows() if window.overlaps(now, now + 1) for node in window.nodes
        }
        cpus = max(sum(a.job.cpus for a in others if node in a.nodes) for node in nodes) + job.cpus
        obstacles = {
            "is held": job.id in self.held,
            "is early": (job.earliest or 0) > now,
            "depends on another": any(other in self.waiting or other in self.running for other in job.after),
            "has the wrong size": sum(nodes.values()) not in (job.gpus, job.max_gpus),
            "is in the wrong pool": not all(job.may_use(POOLS[node]) for node in nodes),
            "is on the wrong node": job.nodes and not set(nodes) <= set(job.nodes),
            "is on a closed node": not closed.isdisjoint(nodes),
            "lacks CPUs": job.cpus and cpus > 32,
            "has no room": not self.has_room(StartJob(job.id, nodes)),
        }
        return next((why for why, is_so in obstacles.items() if is_so), None)

    def carry_out(self, action):
        match action:
            case StartJob(job_id, nodes) if job := self.waiting.get(job_id):
                self.check(job.managed and job.queue in self.good.applied_queues, f"{job} is not gpuplan's")
                self.check(not (why := self.obstacle(job, nodes)), f"{job} {why}: {nodes}")
                self.start(job_id, nodes)
                if self.fault == "stuck":
                    self.stuck.add(job_id)
            case StopJob(job_id) | WithdrawJob(job_id) if attempt := self.running.get(job_id):
                self.check(attempt.job.checkpointable or job_id in self.stuck, f"{job_id} may not be stopped")
                self.end(job_id, "preempted")
            case ScaleService(service, nodes):
                self.holdings[service] = dict(nodes)
            case WithdrawJob(job_id) if job_id in self.waiting:
                pass
            case _:
                self.check(False, f"{action} was done already")

    def end(self, job_id, outcome):
        self.stuck.discard(job_id)
        super().end(job_id, outcome)

    def audit(self, since=0):
        return [record for record in read_audit(self.engine, since) if record.mode == "apply"]

    def can_ever_run(self, job):
        earlier = [self.waiting[other] for other in job.after if other in self.waiting]
        nodes = [node for node in job.nodes or POOLS if job.may_use(POOLS[node])]
        room = Counter(POOLS[node] for node in nodes for _ in range(8))
        room["slow"] -= CHAT["max_gpus"] * len(self.holdings)
        return job.gpus <= max(room.values()) and all(map(self.can_ever_run, earlier))

    # Users

    def request(self, job_id):
        """A random value for each thing that a user can ask for, or edit."""
        pick, now = self.rng.choice, self.clock()
        earlier = [other for other in (*self.waiting, *self.running) if other < job_id]
        gpus = pick([1, 2, 4, 4, 8, 8, 16, 16, 40])
        return [
            {"gpus": gpus, "max_gpus": pick([None, None, 2 * gpus])},
            {"earliest": pick([None, now + 40 * MINUTE, now + 5 * HOUR, now + 3 * DAY])},
            {"pools": pick([(), ("slow",), ("fast",)])},
            {"nodes": pick([(), ("n0",), ("n2",), ("n1", "n3")])},
            {"limit_seconds": pick([None, 10 * MINUTE, 4 * HOUR, 7 * DAY])},
            {"after": tuple(self.rng.sample(earlier, min(len(earlier), pick([0, 1, 2]))))},
            {"cpus": pick([0, 4, 24])},
            {"deadline": pick([None, now - HOUR, now + 6 * HOUR])},
        ]

    def user_submits(self):
        for _ in range(self.rng.choice([1, 1, 4])):
            self.submissions += 1
            self.submit_as(f"job-{self.submissions:03}")

    def submit_as(self, job_id):
        rng, (size, *others) = self.rng, self.request(job_id)
        fields = size | {key: value for each in others if rng.random() < 0.2 for key, value in each.items()}
        # One that has waited for days soon has nodes reserved for it.
        submitted = self.clock() - rng.choice([0, 9 * DAY])
        fields |= {"team": rng.choice("ab"), "checkpointable": rng.random() < 0.4, "submitted": submitted}
        self.submit(job_id, hours=rng.choice([0.1, 1, 8, 60]), **fields)

    def user_edits(self):
        """Most often a job that the stored plan has a special place for."""
        stored = Journal(self.engine).last_cycle("apply")
        reserved = stored.context.scheduler_state.reservations.values() if stored else ()
        favoured = [held.job_id for held in reserved if held.job_id in self.waiting]
        for job_id in self.some([*self.waiting, *favoured * 3 * len(self.waiting)]):
            self.edit(job_id, **self.rng.choice(self.request(job_id)))

    def user_cancels(self):
        for job_id in self.some([*self.waiting, *self.running]):
            if not self.waiting.pop(job_id, None):
                self.end(job_id, "cancelled")
            self.held.discard(job_id)
            if self.rng.random() < 0.3:  # Kubernetes lets a name be used again.
                self.submit_as(job_id)

    def user_holds_or_lets_go(self):
        self.held ^= set(self.some(list(self.waiting)))

    def outsider_runs(self):
        """A job that gpuplan only observes takes GPUs here and there, even across pools."""
        if nodes := {node: 1 for node, gpus in self.free().items() if gpus > 0 and self.rng.random() < 0.5}:
            self.submissions += 1
            self.submit(job_id := f"job-{self.submissions:03}", len(nodes), hours=9, queue="", managed=False)
            self.start(job_id, nodes)

    def some(self, job_ids):
        return self.rng.sample(job_ids, min(len(job_ids), 1))

    # Operators and machines

    def operator_switches(self, to=None):
        self.position = to or self.rng.choice(["running", "paused", "paused", "released"])
        switch_to(self.good.state_dir, self.position)

    def operator_edits(self, changes=None):
        rng = self.rng
        start = self.clock() + rng.choice([-MINUTE, 20 * MINUTE, 3 * HOUR])
        start, end = (datetime.fromtimestamp(time, UTC).isoformat() for time in (start, start + 2 * HOUR))
        choices = [
            {
                "maintenance": [
                    {"name": "work", "start": start, "end": end, "nodes": rng.sample(list(POOLS), 2)}
                ]
            },
            {
                "teams": [
                    {"name": "a", "quota": rng.choice([0, 4, 16]), "borrow": 4},
                    {"name": "b", "quota": 16},
                ]
            },
            {"queues": [{"name": "planned", "apply": rng.random() < 0.6}]},
            {"step_minutes": rng.choice([15, 60])},
            USUAL,
        ]
        self.configure(**changes or rng.choice(choices))
        self.good = Settings.load(self.config)

    def operator_slips(self):
        typo = "maintenance: [{name: x, start: '2030-01-01T00:00Z', end: '2030-01-02T00:00Z', nodes: [n9]}]"
        self.config.write_text(
            self.rng.choice(["nodes: [", self.config.read_text().replace("maintenance: []", typo)])
        )

    def node_fails_or_returns(self):
        self.down = None if self.down else self.rng.choice(list(POOLS))
        for job_id in [job_id for job_id, attempt in self.running.items() if self.down in attempt.nodes]:
            self.end(job_id, "preempted")
        for holding in self.holdings.values():
            holding.pop(self.down, None)

    def milp_solves(self):
        """For now or for the next step. Whatever happens next makes its answer stale."""
        next_step = self.good.step_start(self.clock()) + self.good.step_seconds
        with open_installation(self.good, self.clock, read_only=True) as installation:
            proposal = propose(installation, Models(), self.rng.choice([None, next_step]))
        self.check(not proposal.warning, proposal.warning)
        self.user_edits()

    def manager_schedules(self):
        """It starts the jobs that were handed back to it."""
        for job in [job for job in self.waiting.values() if not job.managed]:
            pairs = [{"n0": 8, "n1": 8}, {"n2": 8, "n3": 8}]
            blocks = pairs if job.gpus > 8 else [{node: job.gpus} for node in POOLS]
            if block := next((block for block in blocks if not self.obstacle(job, block)), None):
                self.start(job.id, block)

    # The planner

    def plan(self, seconds, fault=None, as_replan=False):
        self.wait(seconds)
        self.manager_schedules()
        self.fault, self.has_struck, committed = fault, fault in ("outage", "no records"), None
        try:
            with suppress(*[OutageError] * (fault == "outage")):
                committed = self.replan() if as_replan else self.loop.tick()
        except Crash:
            self.unsure.add(self.clock())
            self.restart()
        if fault == "outage in apply":
            self.unsure.add(self.clock())
        self.fault = None
        if committed:
            self.check_cycle(committed)
        assert not self.violations

    def replan(self):
        with open_installation(self.good, self.clock) as installation:
            return commit(installation, Models())

    def check_cycle(self, committed):
        for warning in committed.warnings:
            self.check("set aside" not in warning and "could not be followed" not in warning, warning)
        shown = LiveJobs(Journal(self.engine).last_cycle(committed.mode), committed.mode, self.good).all()
        self.check(
            sorted(job.id for job in shown) == sorted({*self.waiting, *self.running}), "status lacks a job"
        )
        for pool, held in committed.state.reservations.items():
            if job := self.waiting.get(held.job_id):
                may_use = job.may_use(pool) and set(held.nodes) <= set(job.nodes or POOLS)
                is_near = (job.earliest or 0) <= self.clock() and job.id not in self.held
                self.check(may_use and is_near and job.gpus <= 8 * len(held.nodes), f"{held} is stale: {job}")


EVENT_WEIGHTS = {
    RandomSite.user_submits: 10,
    RandomSite.user_edits: 8,
    RandomSite.user_cancels: 2,
    RandomSite.user_holds_or_lets_go: 2,
    RandomSite.outsider_runs: 1,
    RandomSite.operator_switches: 2,
    RandomSite.operator_edits: 2,
    RandomSite.operator_slips: 1,
    RandomSite.node_fails_or_returns: 1,
    RandomSite.milp_solves: 2,
    RandomSite.restart: 1,
}
FAULTS = [
    "outage",
    "no records",
    "refusal",
    "stuck",
    "outage in apply",
    "crash in apply",
    "crash",
    "late pause",
]


@pytest.fixture
def site(tmp_path, clock, monkeypatch, no_champions, seed):
    site, add_intent = RandomSite(tmp_path, clock, seed), Journal.add_intent

    def after_intent(*arguments):
        record_ids = add_intent(*arguments)
        if record_ids and site.position == "running" and site.fault in ("crash", "late pause"):
            site.has_struck = True
            if site.fault == "crash":
                raise Crash
            site.operator_switches("paused")
        return record_ids

    monkeypatch.setattr(RealCluster, "_manager", lambda cluster, _: site.manager(cluster._settings))
    monkeypatch.setattr(Journal, "add_intent", after_intent)
    with open_database(site.good) as site.engine:
        yield site
    site.close()


@pytest.mark.parametrize("seed", SEEDS)
def test_whatever_happens_no_rule_is_broken_and_every_job_starts_in_the_end(site):
    rng, fault = site.rng, None
    site.plan(0)
    site.plan(5)
    for event in rng.choices(list(EVENT_WEIGHTS), list(EVENT_WEIGHTS.values()), k=EVENTS):
        event(site)
        if site.position != "running" and rng.random() < 0.3:
            site.operator_switches("running")
        if site.has_struck or not fault:  # Most faults must wait for a cycle that has an action.
            fault = rng.choice(FAULTS) if rng.random() < 0.6 else None
        site.plan(rng.choice([5, 70, 70, 70, 30 * MINUTE, 3 * HOUR]), fault, as_replan=rng.random() < 0.1)

    site.operator_edits(USUAL)
    site.operator_switches("running")
    site.down, site.held = None, set()
    site.submit("last")
    for _ in range(len(site.waiting) + 5):
        for job_id in list(site.running):
            site.end(job_id, "completed")
        if not (left := list(filter(site.can_ever_run, site.waiting.values()))):
            break
        site.plan(DAY)
    assert not left

    logged = site.audit()
    marked = Counter((r.time, r.action, r.subject) for r in logged if r.applied and r.decided_by)
    # After a crash or an outage, an action may have been carried out and not be marked so.
    assert (
        Counter(each for each in site.applied if each[0] not in site.unsure)
        <= marked
        <= Counter(site.applied)
    )
    assert set(site.refused) <= {(r.time, r.action, r.subject) for r in logged if r.error}
    assert site.attempts["last"] == 1
