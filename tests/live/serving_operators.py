"""Stand-ins for the operators of LeaderWorkerSet and KServe, on their real definitions."""

from copy import deepcopy

from gpuplan.integrations.kubernetes.objects import annotations
from gpuplan.integrations.kubernetes.resources import DEPLOYMENTS, PODS, Resource
from tests.live.operators import Operator

STATEFUL_SETS = Resource("apps/v1", "StatefulSet", "statefulsets")
HPAS = Resource("autoscaling/v2", "HorizontalPodAutoscaler", "horizontalpodautoscalers")
LEADER_WORKER_SETS = Resource("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", "leaderworkersets")
INFERENCE_SERVICES = Resource("serving.kserve.io/v1beta1", "InferenceService", "inferenceservices")
SCALED_OBJECTS = Resource("keda.sh/v1alpha1", "ScaledObject", "scaledobjects")


class LeaderWorkerSetOperator(Operator):
    """Keeps `size` pods for each group. The real one makes them, so labelled, through StatefulSets."""

    resource = LEADER_WORKER_SETS

    def reconcile(self, obj):
        name, group, templates = obj["metadata"]["name"], obj["spec"]["leaderWorkerTemplate"], {}
        for index in range(obj["spec"]["replicas"]):
            for worker in range(group["size"]):
                own = {"name": name, "group-index": str(index), "worker-index": str(worker)}
                labels = {f"leaderworkerset.sigs.k8s.io/{key}": value for key, value in own.items()}
                template = (not worker and group.get("leaderTemplate")) or group["workerTemplate"]
                pod = {"metadata": {"labels": labels | {"app": name}}, "spec": template["spec"]}
                templates[f"{name}-{index}" + f"-{worker}" * bool(worker)] = pod
        pods = self.keep_pods(obj, templates)
        self.delete(PODS, [pod for key, pod in pods.items() if key not in templates])


class KServe(Operator):
    """Makes the predictor's Deployment and HPA, and rewrites that HPA's spec whenever it differs."""

    resource = INFERENCE_SERVICES

    def reconcile(self, obj):
        own, predictor = obj["metadata"]["name"], deepcopy(obj["spec"]["predictor"])
        name, scaler = f"{own}-predictor", annotations(obj).get("serving.kserve.io/autoscalerClass", "hpa")
        least, most = predictor.pop("minReplicas", 1), predictor.pop("maxReplicas", 0)
        if not (deployment := self.owned(obj, DEPLOYMENTS).get(name)):
            labels = {"app": own, "serving.kserve.io/inferenceservice": own}
            template = {"metadata": {"labels": labels}, "spec": predictor}
            spec = {"replicas": least, "selector": {"matchLabels": labels}, "template": template}
            self.create(obj, DEPLOYMENTS, name, {"spec": spec})
        elif scaler == "none" and deployment["spec"]["replicas"] != least:
            self.patch(DEPLOYMENTS, deployment, {"spec": {"replicas": least}})
        if scaler == "hpa":
            bounds = {"minReplicas": max(least, 1), "maxReplicas": max(least, most, 1)}
            target = {"apiVersion": "apps/v1", "kind": "Deployment", "name": name}
            if not (hpa := self.owned(obj, HPAS).get(name)):
                self.create(obj, HPAS, name, {"spec": bounds | {"scaleTargetRef": target}})
            elif not bounds.items() <= hpa["spec"].items():
                self.patch(HPAS, hpa, {"spec": bounds})
