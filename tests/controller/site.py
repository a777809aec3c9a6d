"""A cluster manager in memory, with the real event loop, database and configuration file around it.

n0 and n1 have 8 GPUs each in the pool `slow`, and n2 and n3 in `fast`. Jobs wait to be started.
"""

import math
from collections import Counter
from dataclasses import replace

import yaml

from gpuplan.controller.loop import EventLoop
from gpuplan.controller.status.overview import read_job
from gpuplan.controller.status.source import open_source
from gpuplan.integrations.interface import ReleaseResult
from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.snapshot import ScaleService, Snapshot, StartJob, StopJob
from gpuplan.model.units import HOUR


class Site:
    def __init__(self, folder, clock, **more):
        self.clock, self.config = clock, folder / "gpuplan.yaml"
        self.waiting, self.running, self.holdings, self.ended = {}, {}, {}, []
        self.seconds, self.attempts = {}, Counter()
        self.document = {
            "state_dir": str(folder / "state"),
            "nodes": [
                {"name": "slow", "names": ["n0", "n1"], "gpus": 8, "pool": "slow", "cpus": 32},
                {"name": "fast", "names": ["n2", "n3"], "gpus": 8, "pool": "fast", "cpus": 32},
            ],
            "queues": [{"name": "planned", "apply": True}],
            "kubernetes": {},
            "planning": {"horizon_hours": 6, "time_limit_seconds": 1},
        }
        self.configure(**more)
        self.loop = EventLoop(self.config, clock)

    def configure(self, **changes):
        self.document |= changes
        self.config.write_text(yaml.safe_dump(self.document))

    def submit(self, job_id, gpus=1, hours=1, **fields):
        usual = {"submitted": self.clock(), "queue": "planned", "manager": "kubernetes"}
        self.waiting[job_id], self.seconds[job_id] = JobSpec(job_id, gpus, **usual | fields), hours * HOUR

    def edit(self, job_id, **changes):
        self.waiting[job_id] = replace(self.waiting[job_id], **changes)

    def start(self, job_id, nodes):
        self.running[job_id] = Attempt(self.waiting.pop(job_id), self.clock(), nodes, self.attempts[job_id])
        self.attempts[job_id] += 1

    def end(self, job_id, outcome):
        attempt = self.running.pop(job_id)
        self.ended.append(replace(attempt, ended=self.clock(), outcome=outcome))
        if outcome == "preempted":
            self.waiting[job_id] = attempt.job

    def wait(self, seconds):
        self.clock.now += seconds
        for job_id, attempt in list(self.running.items()):
            if attempt.started + self.seconds[job_id] <= self.clock():
                self.end(job_id, "completed")

    def cycle(self, after=60):
        """A minute is long enough for the loop to run a cycle, even if nothing has happened."""
        self.wait(after)
        return self.loop.tick()

    def restart(self):
        self.close()
        self.loop = EventLoop(self.config, self.clock)

    def close(self):
        self.loop.close()

    def shown(self, job_id):
        with open_source(self.loop.settings, self.clock()) as source:
            return read_job(source, job_id).job

    def manager(self, settings):
        return Manager(self, settings)


class Manager:
    def __init__(self, site, settings):
        self.site, self.settings = site, settings

    def observe(self, now):
        site = self.site
        waiting = [
            replace(job, earliest=None) if job.earliest and job.earliest <= now else job
            for job in site.waiting.values()
        ]
        holdings = {name: dict(nodes) for name, nodes in site.holdings.items()}
        return Snapshot(now, self.settings.cluster_nodes(), waiting, list(site.running.values()), holdings)

    def ended_since(self, since, until=math.inf):
        return [attempt for attempt in self.site.ended if since <= attempt.ended <= until]

    def apply(self, actions):
        for action in actions:
            match action:
                case StartJob(job_id, nodes):
                    self.site.start(job_id, nodes)
                case StopJob(job_id):
                    self.site.end(job_id, "preempted")
                case ScaleService(service, nodes):
                    self.site.holdings[service] = dict(nodes)
        return []

    def release(self):
        return ReleaseResult()
