"""How Kubernetes is reached."""

from pathlib import Path

from pydantic import Field

from gpuplan.config.documents import Section


class KubernetesSettings(Section):
    """With no `kubeconfig`, the pod's service account is used, or else the user's own configuration."""

    kubeconfig: Path | None = None
    context: str | None = None
    start_grace_seconds: float = Field(default=300, ge=1, le=24 * 3600)
