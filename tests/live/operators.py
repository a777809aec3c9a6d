"""Stand-ins for the operators of JobSet, Kubeflow, KubeRay and Kueue, none of which is packaged for tests.

Each does what its documentation says, on the real definitions. `webhooks` refuses what the real ones refuse.
"""

import time
from collections import defaultdict
from contextlib import suppress
from copy import deepcopy

from gpuplan.integrations.kubernetes.objects import condition, controller_of, instant, labels, timestamp
from gpuplan.integrations.kubernetes.resources import JOBS, PODS, Resource
from gpuplan.model.errors import OutageError

JOBSETS = Resource("jobset.x-k8s.io/v1alpha2", "JobSet", "jobsets")
PYTORCH_JOBS = Resource("kubeflow.org/v1", "PyTorchJob", "pytorchjobs")
MPI_JOBS = Resource("kubeflow.org/v2beta1", "MPIJob", "mpijobs")
TRAIN_JOBS = Resource("trainer.kubeflow.org/v1alpha1", "TrainJob", "trainjobs")
RUNTIMES = Resource("trainer.kubeflow.org/v1alpha1", "TrainingRuntime", "trainingruntimes")
RAY_JOBS = Resource("ray.io/v1", "RayJob", "rayjobs")
RAY_CLUSTERS = Resource("ray.io/v1", "RayCluster", "rayclusters")
WORKLOADS = Resource("kueue.x-k8s.io/v1beta2", "Workload", "workloads")
CHECKS = Resource("kueue.x-k8s.io/v1beta2", "AdmissionCheck", "admissionchecks")
FLAVORS = Resource("kueue.x-k8s.io/v1beta2", "ResourceFlavor", "resourceflavors")
CUSTOM = TRAIN_JOBS, RUNTIMES, JOBSETS, PYTORCH_JOBS, MPI_JOBS, RAY_JOBS, RAY_CLUSTERS, WORKLOADS


def true(kind, reason=None, status="True"):
    about = {"reason": reason or kind, "message": "", "lastTransitionTime": timestamp(time.time())}
    return {"type": kind, "status": status, **about}


def phase(pod):
    return pod["status"]["phase"]


class Operator:
    """Reconciles the objects of one `resource` in the default namespace, until they have ended."""

    ends = ("Succeeded", "Failed", "Complete", "Completed", "Finished")

    def __init__(self, cluster):
        self.cluster = cluster

    def run_once(self):
        for obj in self.list(self.resource):
            if not any(condition(obj, end) for end in self.ends):
                with suppress(OutageError):  # As a real one does after a conflict, it tries again.
                    self.reconcile(obj)

    def list(self, resource):
        return self.cluster.call("GET", resource.path("default"))["items"]

    def owned(self, owner, resource):
        own = (o for o in self.list(resource) if controller_of(o).get("uid") == owner["metadata"]["uid"])
        return {obj["metadata"]["name"]: obj for obj in own}

    def create(self, owner, resource, name, template, of=None):
        of, about = of or self.resource, owner["metadata"]
        reference = {
            "apiVersion": of.api_version,
            "kind": of.kind,
            "name": about["name"],
            "uid": about["uid"],
        }
        metadata = template.get("metadata", {}) | {
            "name": name,
            "ownerReferences": [reference | {"controller": True}],
        }
        body = {"apiVersion": resource.api_version, "kind": resource.kind, "metadata": metadata}
        return self.cluster.call("POST", resource.path("default"), body | {"spec": template["spec"]})

    def patch(self, resource, obj, change, part=""):
        version = {"metadata": {"resourceVersion": obj["metadata"]["resourceVersion"]}}
        return self.cluster.call(
            "PATCH", resource.path("default", obj["metadata"]["name"], part), change | version
        )

    def delete(self, resource, objects):
        for obj in objects:
            if "deletionTimestamp" not in obj["metadata"]:
                self.cluster.call(
                    "DELETE",
                    resource.path("default", obj["metadata"]["name"]),
                    {"propagationPolicy": "Background"},
                )

    def report(self, obj, **status):
        if any(obj.get("status", {}).get(key) != value for key, value in status.items()):
            return self.patch(self.resource, obj, {"status": status}, "status")
        return obj

    def keep_pods(self, owner, templates, of=None):
        pods = self.owned(owner, PODS)
        for name in templates.keys() - pods.keys():
            self.create(owner, PODS, name, templates[name], of)
        return pods

    def set_job(self, job, suspend, template=None):
        """Suspend a Job, or resume it with another template. Returns whether that is done."""
        if job["spec"].get("suspend", False) == suspend:
            return True
        if template and job["status"].get("active"):
            return False
        if template and job["status"].get("startTime"):
            job = self.patch(JOBS, job, {"status": {"startTime": None}}, "status")
        self.patch(JOBS, job, {"spec": {"suspend": suspend, **({"template": template} if template else {})}})
        return True


def replicas(job, specs, *roles):
    name = job["metadata"]["name"]
    return {
        f"{name}-{role.lower()}-{n}": specs[role]["template"]
        for role in roles
        for n in range(specs[role]["replicas"])
    }


class PyTorchOperator(Operator):
    resource = PYTORCH_JOBS

    def reconcile(self, job):
        if job["spec"].get("runPolicy", {}).get("suspend"):
            return self.delete(PODS, self.owned(job, PODS).values())
        specs = job["spec"]["pytorchReplicaSpecs"]
        master = self.keep_pods(job, replicas(job, specs, *specs)).get(f"{job['metadata']['name']}-master-0")
        if master and phase(master) in ("Succeeded", "Failed"):
            self.report(job, conditions=[true(phase(master))])
        return None


class MpiOperator(Operator):
    """With `launcherCreationPolicy: WaitForWorkersReady`."""

    resource = MPI_JOBS

    def reconcile(self, job):
        specs, name = job["spec"]["mpiReplicaSpecs"], f"{job['metadata']['name']}-launcher"
        launcher = self.owned(job, JOBS).get(name)
        if launcher and condition(launcher, "Complete"):
            self.report(job, conditions=[true("Succeeded")])
        if job["spec"]["runPolicy"]["suspend"] or (launcher and condition(launcher, "Complete")):
            self.delete(PODS, self.owned(job, PODS).values())
            return launcher and job["spec"]["runPolicy"]["suspend"] and self.set_job(launcher, True)
        workers = self.keep_pods(job, replicas(job, specs, "Worker")).values()
        if [phase(pod) for pod in workers] != ["Running"] * specs["Worker"]["replicas"]:
            return None
        if launcher:
            return self.set_job(launcher, False, specs["Launcher"]["template"])
        return self.create(job, JOBS, name, {"spec": {"template": specs["Launcher"]["template"]}})


class JobSetOperator(Operator):
    """On resumption, gates are merged into its Jobs. So one that has once reached a Job stays there."""

    resource = JOBSETS

    def reconcile(self, jobset):
        jobs, suspend, statuses = self.owned(jobset, JOBS), jobset["spec"].get("suspend", False), {}
        for each in jobset["spec"]["replicatedJobs"]:
            names = [f"{jobset['metadata']['name']}-{each['name']}-{n}" for n in range(each["replicas"])]
            own = [jobs[name] for name in names if name in jobs]
            counts = dict.fromkeys(("failed", "ready", "suspended"), 0)
            counts["succeeded"] = sum(bool(condition(job, "Complete")) for job in own)
            counts["active"] = sum(bool(job["status"].get("active")) for job in own)
            statuses[each["name"]] = {"name": each["name"], **counts}
            if all(statuses[need["name"]]["succeeded"] for need in each.get("dependsOn", ())):
                for name in names:
                    self._keep_job(jobset, name, jobs.get(name), each["template"]["spec"], suspend)
        done = all(
            statuses[each["name"]]["succeeded"] == each["replicas"]
            for each in jobset["spec"]["replicatedJobs"]
        )
        self.report(
            jobset,
            replicatedJobsStatus=list(statuses.values()),
            **({"conditions": [true("Completed")]} if done else {}),
        )

    def _keep_job(self, jobset, name, job, spec, suspend):
        if job is None:
            self.create(jobset, JOBS, name, {"spec": spec | {"suspend": suspend}})
        elif not condition(job, "Complete"):
            gates = [
                t["spec"].get("schedulingGates", ()) for t in (job["spec"]["template"], spec["template"])
            ]
            merged = list({gate["name"]: gate for each in gates for gate in each}.values())
            self.set_job(job, suspend, None if suspend else {"spec": {"schedulingGates": merged or None}})


class TrainerOperator(Operator):
    resource = TRAIN_JOBS

    def reconcile(self, job):
        name, spec = job["metadata"]["name"], job["spec"]
        runtime = self.cluster.call("GET", RUNTIMES.path("default", spec["runtimeRef"]["name"]))
        wanted = runtime["spec"]["template"]["spec"] | {"suspend": spec["suspend"]}
        by_name = {each["name"]: each["template"]["spec"] for each in wanted["replicatedJobs"]}
        by_name["node"] |= dict.fromkeys(("parallelism", "completions"), spec["trainer"]["numNodes"])
        by_name["node"]["template"]["spec"]["containers"][0]["resources"] = spec["trainer"][
            "resourcesPerNode"
        ]
        by_name["node"]["template"]["metadata"] = {"labels": {"app": name}}
        for patch in spec.get("runtimePatches", ()):
            for each in patch["trainingRuntimeSpec"]["template"]["spec"]["replicatedJobs"]:
                by_name[each["name"]]["template"]["spec"] |= each["template"]["spec"]["template"]["spec"]
        if (jobset := self.owned(job, JOBSETS).get(name)) is None:
            return self.create(job, JOBSETS, name, {"spec": wanted})
        if jobset["spec"]["suspend"] or spec["suspend"]:  # A JobSet that runs is left as it is.
            self.patch(JOBSETS, jobset, {"spec": wanted})
        ended = {"conditions": [true("Complete")]} if condition(jobset, "Completed") else {}
        statuses = jobset.get("status", {}).get("replicatedJobsStatus")
        return statuses and self.report(job, jobsStatus=statuses, **ended)


class RayOperator(Operator):
    """Edits to a job reach only a new cluster. Suspending always runs its course."""

    resource = RAY_JOBS

    def reconcile(self, job):
        state, name = job.get("status", {}).get("jobDeploymentStatus"), job["metadata"]["name"]
        cluster, submitter = self.owned(job, RAY_CLUSTERS).get(f"{name}-ray"), self.owned(job, JOBS).get(name)
        if state in ("Suspending", "Complete"):
            parts = {PODS: self.owned(cluster, PODS) if cluster else {}}
            if state == "Suspending" and submitter:
                parts = {JOBS: {name: submitter}, PODS: parts[PODS] | self.owned(submitter, PODS)}
            for resource, objects in parts.items():
                self.delete(resource, objects.values())
            if cluster and not parts[PODS]:
                self.delete(RAY_CLUSTERS, [cluster])
            elif not cluster and state == "Suspending":
                self.report(job, jobDeploymentStatus="Suspended")
        elif state is None or (state == "Suspended" and not job["spec"]["suspend"]):
            self.report(job, jobDeploymentStatus="Initializing")
        elif state != "Suspended" and job["spec"]["suspend"]:
            self.report(job, jobDeploymentStatus="Suspending")
        elif state != "Suspended":
            self._run(job, cluster, submitter)

    def _run(self, job, cluster, submitter):
        name = job["metadata"]["name"]
        cluster = cluster or self.create(
            job, RAY_CLUSTERS, f"{name}-ray", {"spec": job["spec"]["rayClusterSpec"]}
        )
        templates = {f"{name}-ray-head": cluster["spec"]["headGroupSpec"]["template"]}
        for group in cluster["spec"]["workerGroupSpecs"]:
            templates |= {
                f"{name}-ray-{group['groupName']}-{n}": group["template"] for n in range(group["replicas"])
            }
        pods = self.keep_pods(cluster, templates, RAY_CLUSTERS).values()
        if submitter and condition(submitter, "Complete"):
            self.report(
                job, jobDeploymentStatus="Complete", jobStatus="SUCCEEDED", endTime=timestamp(time.time())
            )
        elif not submitter and [phase(pod) for pod in pods] == ["Running"] * len(templates):
            self.create(job, JOBS, name, {"spec": {"template": job["spec"]["submitterPodTemplate"]}})
            self.report(job, jobDeploymentStatus="Running")


class Kueue(Operator):
    """One ClusterQueue of `quota` GPUs in the flavor "gpus", with the check "batch". It takes only Jobs."""

    resource, quota = WORKLOADS, 1000

    def run_once(self):
        for job in self.list(JOBS):
            if "kueue.x-k8s.io/queue-name" in labels(job) and not self.owned(job, WORKLOADS):
                template = deepcopy(job["spec"]["template"])
                sets = [{"name": "main", "count": job["spec"]["parallelism"], "template": template}]
                spec = {"queueName": labels(job)["kueue.x-k8s.io/queue-name"], "podSets": sets}
                self.create(job, WORKLOADS, f"job-{job['metadata']['name']}", {"spec": spec}, JOBS)
        super().run_once()

    def reconcile(self, workload):
        job = self.cluster.job(controller_of(workload)["name"])
        status = defaultdict(list, workload.get("status", {}))
        conditions = {each["type"]: each for each in status["conditions"]}
        [check] = status["admissionChecks"] or [self._pending()]
        change = {}
        if condition(job, "Complete"):
            conditions["Finished"] = true("Finished", "Succeeded")
        elif condition(workload, "Evicted") and condition(workload, "QuotaReserved"):
            if self._stop(workload, job):
                conditions |= {kind: true(kind, "Pending", "False") for kind in ("QuotaReserved", "Admitted")}
                change["admission"] = None
        elif not condition(workload, "QuotaReserved"):
            if self._may_have_quota(workload):
                conditions |= {
                    "QuotaReserved": true("QuotaReserved"),
                    "Evicted": true("Evicted", "QuotaReserved", "False"),
                }
                assignment = {"name": "main", "flavors": {"nvidia.com/gpu": "gpus"}}
                change["admission"] = {"clusterQueue": "all", "podSetAssignments": [assignment]}
        elif check["state"] == "Retry":
            due = instant(check["lastTransitionTime"]) + check.get("requeueAfterSeconds", 0)
            conditions["Evicted"], change["requeueState"] = (
                true("Evicted", "AdmissionCheck"),
                {"requeueAt": timestamp(due)},
            )
            check = self._pending() | {"retryCount": check.get("retryCount", 0) + 1}
        elif check["state"] == "Ready" and not condition(workload, "Admitted"):
            conditions["Admitted"] = true("Admitted")
        else:
            self._start(job, check) if condition(workload, "Admitted") else self.set_job(job, True)
        self.report(workload, conditions=list(conditions.values()) or None, admissionChecks=[check], **change)

    def _pending(self):
        return {
            "name": "batch",
            "state": "Pending",
            "message": "",
            "lastTransitionTime": timestamp(time.time()),
        }

    def _may_have_quota(self, workload):
        def gpus(each):
            [pod_set] = each["spec"]["podSets"]
            limits = pod_set["template"]["spec"]["containers"][0]["resources"]["limits"]
            return pod_set["count"] * int(limits["nvidia.com/gpu"])

        due = workload.get("status", {}).get("requeueState", {}).get("requeueAt")
        holders = (
            w for w in self.list(WORKLOADS) if condition(w, "QuotaReserved") and not condition(w, "Finished")
        )
        return (
            condition(self.cluster.call("GET", CHECKS.path("", "batch")), "Active")
            and not (due and instant(due) > time.time())
            and sum(map(gpus, [workload, *holders])) <= self.quota
        )

    def _start(self, job, check):
        flavor = self.cluster.call("GET", FLAVORS.path("", "gpus"))["spec"]
        [update] = check.get("podSetUpdates", [{}])
        spec = {"nodeSelector": flavor.get("nodeLabels", {}) | update.get("nodeSelector", {})}
        spec["tolerations"] = [*flavor.get("tolerations", ()), *update.get("tolerations", ())]
        self.set_job(job, False, {"metadata": {"labels": update.get("labels", {})}, "spec": spec})

    def _stop(self, workload, job):
        """Suspend the Job, and once it is inactive, restore its template."""
        if not job["spec"]["suspend"] or job["status"].get("active"):
            self.set_job(job, True)
            return False
        job = self.patch(JOBS, job, {"status": {"startTime": None}}, "status")
        restored = {
            "metadata": {"labels": {"gpuplan/workload": None}},
            "spec": {"nodeSelector": None, "tolerations": None},
        }
        return self.patch(JOBS, job, {"spec": {"template": restored}})
