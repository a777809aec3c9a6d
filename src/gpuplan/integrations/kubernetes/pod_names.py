"""Telling a pod's job from the pod's name, which is all that a metric has of it."""

import re
from collections.abc import Iterable

import pandas as pd


def with_owners(samples: pd.DataFrame, job_ids: Iterable[str]) -> pd.DataFrame:
    """Fill in `job` for the utilization samples of pods.

    A Job's pod has the Job's name, perhaps an index, and five random characters. The name of any other
    workload's pod begins with the workload's.
    """
    unowned = samples.loc[(samples["job"] == "") & (samples["pod"] != ""), ["namespace", "pod"]]
    if unowned.empty:
        return samples
    known, pods = set(job_ids), unowned["namespace"] + "/" + unowned["pod"]
    parts = (job.split("/") for job in sorted(known))
    of_other_kinds = {f"{p[0]}/{p[2]}": "/".join(p) for p in parts if len(p) == 3 and p[1] != "pod"}

    def owner(pod: str) -> str:
        stem = re.sub(r"-[a-z0-9]{5}$", "", pod)
        candidates = [pod.replace("/", "/pod/", 1), stem, re.sub(r"-[0-9]+$", "", stem)]
        candidates += (
            of_other_kinds.get(pod.rsplit("-", cut)[0], "") for cut in range(1, pod.count("-") + 1)
        )
        return next((job for job in candidates if job in known), "")

    owners = pods.map({pod: owner(pod) for pod in pods.unique()})
    return samples.assign(job=owners.reindex(samples.index).fillna(samples["job"]).astype("str"))
