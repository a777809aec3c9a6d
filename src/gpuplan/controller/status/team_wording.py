"""The planner's reasons, as one team may read them.

A reason may name any job, team or service. So a sentence is kept only if it is known to name none, and a
known one that may is said again without the names. A sentence that is not known here is never shown.
"""

import re
from functools import lru_cache

from gpuplan.controller.directives.approval import AWAITS_APPROVAL
from gpuplan.controller.status.overview import OBSERVED, RANKED, WOULD_START

WITHHELD = "An operator can see the details."

# In these patterns, OWN_JOB stands for the id of the job that the reason is about.
OWN_JOB = "\0"
_TIME, _COUNT, _NODE = r"\d{4}-\d\d-\d\dT[\d:]{8}Z", r"[\d,.e+]+", r"[\w.-]+"
_GPUS, _NODES = rf"{_COUNT} GPUs?", rf"nodes? {_NODE}(?:, {_NODE})*(?: and (?:{_COUNT} more|{_NODE}))?"
_DOWN = rf"{_NODES} (?:is|are|has|have) (?:drained|failed)"

# Whole sentences that are kept. What follows one is read in the same way.
_KEPT = (
    *map(re.escape, (RANKED, OBSERVED, WOULD_START)),
    r"gpuplan would stop it now, but in shadow mode it changes nothing\.",
    r"It is gone, with no record of its end\.",
    rf"The plan stops it at {_TIME}\.",
    rf"It may not start before {_TIME}(?:, after this plan ends)?\.",
    rf"It did not start, and is tried again from {_TIME}\.",
    r"It was told to start, and did not\.",
    r"Some of its nodes are about to close for maintenance\.",
    r"No job took these GPUs, and its demand could need them\.",
    r"Its priority was changed to follow the plan's order\.",
    r"A hold would keep it from nodes that Slurm gives to other jobs, or from another partition\.",
    r"No other job waits for its nodes any more(?:, or it must wait for an operator)?\.",
    rf"{AWAITS_APPROVAL}: by its (?:time limit|forecast), (?:it|its array) may (?:cost|take) {_COUNT} \S+, "
    rf"which is over {_COUNT}\.",
    r"It is set aside\.",
    r"GPUs are free, and it is for its cluster manager to start it\.",
    r"GPUs are free, but its cluster manager should keep them for a job that is ahead of it\.",
    rf"(?:There would be room, but|It cannot fit while) {_DOWN}(?: and {_DOWN})?\.",
    rf"At {_TIME}, {_GPUS} are free, but (?:all on node {_NODE}|not side by side|as [\d, ]+(?:and \d+ "
    r"(?:more )?)?on separate nodes), and it needs \d+ (?:at \d+ on each node|side by side in one node|"
    r"in whole nodes)(?:, in one pool and island)?\.",
    rf"It can never fit: it needs {_GPUS}, and the (?:cluster|largest pool that it may use) has {_COUNT}\.",
    # These name only the hardware, and what the job itself asks for.
    rf"It can never fit: (?:no node|no set of nodes|there are no nodes|it may use only|it needs {_COUNT} "
    r"(?:GB|CPUs|GPUs? in one island)).*",
    r"Its image cannot be used: \w+\.",
    r"A node that it was given has failed, or other pods have taken its GPUs\.",
    r"Kueue has not given it quota for the planned nodes\.",
    r"Slurm requeued it$",
    r"its GPUs on \S+ are no longer free$",
    r"Slurm did not start it on \S+ \(\w+\)$",
    rf"Its spot node {_NODE} is about to be taken away\.",
    rf"It should end sooner if it restarts on {_GPUS}\.",
    rf"The deadline of job {OWN_JOB} is near\.",
    rf"The plan of least cost starts job {OWN_JOB} now, on {_GPUS}\.",
    rf"Job {OWN_JOB} was the (?:first in the MILP's order that had room|most urgent that had room and was "
    r"worth its risk)\.",
    rf"Job {OWN_JOB} (?:is so near its deadline|has waited so long) that it reserved nodes\.",
    rf"Job {OWN_JOB} fits only on spot nodes, .*",
)
# How a sentence with names begins, and what is said in place of it and of all that follows.
_REWORDED = {
    r"The GPUs that it needs are held": "The GPUs that it needs are held by other work.",
    r"The GPUs that it needs are planned": "The GPUs that it needs are planned for other jobs.",
    r"It depends on .*, which can never start\.$": "It depends on a job that can never start.",
    r"It depends on .*, which waits for an operator\.$": "It depends on a job that waits for an operator.",
    r"It depends on ": "It depends on a job that must end first.",
    r"It waits for job .*, which is set aside\.$": "It waits for a job that is set aside.",
    r"It waits for .*'s (\w+ of [\w/:=.,]+)\.$": r"It waits for a usage limit, \1.",
    r"It can never start: by itself it exceeds .*'s (\w+ of [\w/:=.,]+)\.$": (
        r"It can never start: by itself it exceeds a usage limit, \1."
    ),
    rf"It needs ({_GPUS}), and team .*? has (\d+ of its quota of \d+) in ": (
        r"It needs \1, and its team has \2 in other jobs."
    ),
    rf"It can never fit: it needs ({_GPUS}), and the quota of .* allows (\d+(?: with borrowing)?)\.$": (
        r"It can never fit: it needs \1, and its team's quota allows \2."
    ),
    rf"It can never fit: it needs ({_GPUS}), and the minimum of .* leaves (\d+)\.$": (
        r"It can never fit: it needs \1, and the services' minimums leave \2."
    ),
    rf"It would overlap maintenance window .* on node ({_NODE}), (from {_TIME} to {_TIME})\.": (
        r"It would overlap a maintenance window on node \1, \2."
    ),
    rf"Node ({_NODE}) has the GPUs, but not ({_COUNT} (?:CPUs|GB of memory)) beside ": (
        r"Node \1 has the GPUs, but not \2 beside other jobs."
    ),
    r"It may still be running when its GPUs are needed by ": (
        "It may still be running when its GPUs are needed by other work, and is not worth that risk."
    ),
    r"The only room for it is on GPUs needed by ": (
        "The only room for it is on GPUs needed by other work, and it is not worth the shortfall."
    ),
    r"GPUs are free, but the planner found no gain": (
        "GPUs are free, but the planner found no gain in starting it sooner."
    ),
    rf"(Its pods are not all running after {_COUNT} s): ": r"\1. See its events.",
    r"Its GPUs went to job .*, which is more urgent\.$": "Its GPUs went to a more urgent job.",
    r"Its GPUs went to job ": "Its GPUs went to a job that gains more by them than the stop loses.",
    r"Service .* needs ": "A service needs the GPUs for its demand.",
    r"The plan of least cost gives service ": "The plan of least cost gives the GPUs to a service.",
    r"Its team was over its quota, ": "Its team was over its quota, and another team was owed the GPUs.",
    r"Job .* (is so near its deadline|has waited so long) that it reserved nodes\.$": (
        r"Another job \1 that it reserved nodes."
    ),
    r"Job .* was the (?:most urgent|first in)|The deadline of job |The plan of least cost starts job ": (
        "Its GPUs went to a job that was to start."
    ),
    # A Kubernetes workload that gpuplan cannot plan.
    r"\w+ \S+ (names the queue '[\w.-]+', which is not in queues|asks for no GPU, .*|cannot start: no .*|"
    r"cannot be suspended; .*|is also in a queue of Kueue, .*|waits for the rest of its group, .*|"
    r"needs the number of its group's pods .*|has \d+ pods in its group, .*)\.$": r"It \1.",
    # An operator's note may follow these.
    rf"(Directive \d+(?: no longer holds)?: Job {OWN_JOB} (?:is \w+|has priority {_COUNT})\.)(?: |$)": r"\1",
    r".* holds it\.": "An operator holds it.",
}
_KEPT_SENTENCE = re.compile(f"(?:{'|'.join(_KEPT)})(?: |$)")


def for_team(reason: str | None, job_id: str) -> str | None:
    """The reason that is given for this job, without the name of any other job, team or service."""
    if not reason:
        return reason
    marked = re.sub(rf"(?<=[Jj]ob ){re.escape(job_id)}(?= )", OWN_JOB, reason.replace(OWN_JOB, ""))
    return _without_names(marked).replace(OWN_JOB, job_id)


@lru_cache(maxsize=1024)  # A long queue has few distinct reasons.
def _without_names(text: str) -> str:
    if not text:
        return ""
    if kept := _KEPT_SENTENCE.match(text):
        return (kept[0] + _without_names(text[kept.end() :])).rstrip()
    found = (match.expand(said) for start, said in _REWORDED.items() if (match := re.match(start, text)))
    return next(found, WITHHELD)
