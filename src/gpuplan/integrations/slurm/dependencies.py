"""Which unfinished jobs each of Slurm's jobs waits for."""

import re
from collections import defaultdict
from collections.abc import Sequence

from gpuplan.integrations.slurm.jobs import SlurmJob


class Dependencies:
    """Jobs' dependencies and array throttles. Slurm does not keep them up to date for a held job."""

    def __init__(self, jobs: Sequence[SlurmJob]) -> None:
        self._by_id = defaultdict[str, list[SlurmJob]](list)
        self._by_name = defaultdict[object, list[SlurmJob]](list)
        self._throttled: dict[str, SlurmJob] = {}
        turns = defaultdict[str, list[SlurmJob]](list)
        for job in sorted(jobs, key=lambda job: (job.is_waiting, not job.pin, _id_numbers(job))):
            whole = str(_id_numbers(job)[0])
            if job.most_tasks and not job.is_held_by_others:
                if len(turns[whole]) >= job.most_tasks:
                    self._throttled[job.id] = turns[whole][-job.most_tasks]
                turns[whole].append(job)
            for key in {job.id, whole, str(job.number) if "_" not in job.id else whole}:
                self._by_id[key].append(job)
            self._by_name[job.user, job.name].append(job)

    def of(self, job: SlurmJob) -> tuple[str, ...]:
        """Of alternatives (`?`), the one with the least left to wait for."""
        text = re.sub(r"\(\w+\)|\+\d+|_\*", "", job.dependency)
        ways = ([j for term in way.split(",") for j in self._awaited(job, term)] for way in text.split("?"))
        turn = [self._throttled[job.id]] if job.id in self._throttled else []
        return tuple(dict.fromkeys(other.id for other in (*min(ways, key=len), *turn)))

    def _awaited(self, job: SlurmJob, term: str) -> list[SlurmJob]:
        kind, *ids = term.split(":")
        if kind == "singleton":
            namesakes = self._by_name[job.user, job.name]
            return [other for other in namesakes if _id_numbers(other) < _id_numbers(job)]
        if kind == "aftercorr" and "_" in job.id:
            ids = [f"{array}_{_id_numbers(job)[1]}" for array in ids]
        others = [other for job_id in ids for other in self._by_id.get(job_id, ())]
        return [other for other in others if other.is_waiting or kind != "after"]


def _id_numbers(job: SlurmJob) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", job.id)))
