"""How Kubernetes is reached."""

from pathlib import Path

from gpuplan.config.documents import Section


class KubernetesSettings(Section):
    """With no `kubeconfig`, the pod's service account is used, or else the user's own configuration."""

    kubeconfig: Path | None = None
    context: str | None = None
