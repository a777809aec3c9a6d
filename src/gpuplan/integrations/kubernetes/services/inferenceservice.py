"""KServe's InferenceService. KServe would undo a change to the Deployment or the HPA that it makes."""

from functools import cached_property
from typing import Self

from gpuplan.config.services import ServiceSettings
from gpuplan.integrations.kubernetes.autoscalers import Autoscaler, ScaledObject, autoscaler_of
from gpuplan.integrations.kubernetes.inventory import Inventory
from gpuplan.integrations.kubernetes.objects import Object, annotations
from gpuplan.integrations.kubernetes.resources import Resource, Right
from gpuplan.integrations.kubernetes.services.deployment import Deployment

INFERENCE_SERVICES = Resource("serving.kserve.io/v1beta1", "InferenceService", "inferenceservices")
AUTOSCALER_CLASS = "serving.kserve.io/autoscalerClass"


class Predictor(Autoscaler):
    """The predictor's `minReplicas`, which KServe hands on to the autoscaler `made` for its Deployment."""

    resource, floor_key, ceiling_key, path = INFERENCE_SERVICES, "minReplicas", "maxReplicas", ("predictor",)

    def __init__(self, obj: Object, replicas: int, made: Autoscaler | None) -> None:
        super().__init__(obj, replicas)
        self._paused = made if isinstance(made, ScaledObject) and not made.may_shrink else None

    @property
    def is_exact(self) -> bool:
        """With no `maxReplicas`, KServe lets the autoscaler have no more than the floor, unless that is 0."""
        if annotations(self.obj).get(AUTOSCALER_CLASS) == "none":
            return True
        return self.floor > 0 and not (self.spec.get(self.ceiling_key) or self._paused)

    @property
    def may_grow(self) -> bool:
        return self._paused.may_grow if self._paused else super().may_grow

    @property
    def may_shrink(self) -> bool:
        return not self._paused and super().may_shrink

    @property
    def limited_by(self) -> str:
        return self._paused.limited_by if self._paused else super().limited_by

    @property
    def is_asleep(self) -> bool:
        return not self.is_exact and super().is_asleep


class InferenceService(Deployment):
    """KServe's service, which must be in the mode `Standard`. gpuplan sets its predictor's `minReplicas`.

    With the autoscaler class `external`, KServe leaves the predictor's Deployment to others, so gpuplan
    scales that, or its autoscaler.
    """

    @classmethod
    def find(cls, settings: ServiceSettings, inventory: Inventory) -> Self | str:
        if not inventory.get(INFERENCE_SERVICES, key := settings.deployment or ""):
            return f"there is no InferenceService {key}"
        if not (deployment := inventory.get(cls.resource, f"{key}-predictor")):
            return f"there is no Deployment {key}-predictor, which KServe makes only in the mode Standard"
        return cls(settings, deployment, inventory)

    @classmethod
    def reads(cls) -> tuple[Resource, ...]:
        return (*super().reads(), INFERENCE_SERVICES)

    @classmethod
    def rights(cls) -> tuple[Right, ...]:
        return (*super().rights(), *INFERENCE_SERVICES.rights("patch"))

    @property
    def subject(self) -> Object:
        return self.inventory.get(INFERENCE_SERVICES, self.settings.deployment or "") or {}

    @cached_property
    def autoscaler(self) -> Autoscaler | None:
        """With the class `external`, KServe leaves the Deployment's replicas to others."""
        of_deployment = autoscaler_of(self.resource.kind, self.obj, self.inventory)
        if annotations(self.subject).get(AUTOSCALER_CLASS) == "external":
            return of_deployment
        return Predictor(self.subject, self.obj["spec"]["replicas"], of_deployment)
