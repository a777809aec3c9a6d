"""Writing the first configuration of a real cluster."""

import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import yaml
from jinja2 import Environment, StrictUndefined

from gpuplan.clusters.discovery import Discovery
from gpuplan.config.documents import validate
from gpuplan.config.kubernetes import KubernetesSettings
from gpuplan.config.prometheus import PrometheusSettings
from gpuplan.config.settings import FORMAT_VERSION, Settings
from gpuplan.config.slurm import SlurmSettings
from gpuplan.domain.errors import GpuplanError, InputError
from gpuplan.runtime.first_layout import Layout

TEMPLATE = Path(__file__).with_name("first_config.yaml.jinja")


def write_first_config(
    path: Path, managers: Collection[str], kubeconfig: Path | None, prometheus: str | None
) -> tuple[Settings, Sequence[str]]:
    """The settings that it wrote, and notes on what it left out."""
    if path.exists():
        raise InputError(f"{path}: exists already. Move it away, or name another file with --config.")
    if path.suffix.lower() == ".json":
        raise InputError(f"{path}: would hold YAML, with comments. Give it a name that ends in .yaml.")
    if kubeconfig and "kubernetes" not in managers:
        raise InputError("--kubeconfig: is only for `gpuplan init kubernetes`.")
    if prometheus is not None:
        validate(PrometheusSettings, {"url": prometheus}, "--prometheus")
    kubeconfig = kubeconfig.expanduser().resolve() if kubeconfig else None
    text, notes = first_config(_discover(managers, kubeconfig), kubeconfig, prometheus)
    validate(Settings, yaml.safe_load(text), "The configuration that was discovered")
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise InputError(
            f"{path}: cannot be written ({error.strerror}). Name another with --config."
        ) from None
    return Settings.load(path), notes


def first_config(
    found: Mapping[str, Discovery], kubeconfig: Path | None = None, prometheus: str | None = None
) -> tuple[str, Sequence[str]]:
    layout = Layout(found)
    for manager in found:
        if all(pool["manager"] != manager for pool in layout.pools):
            needs = (
                "a gpu Gres in slurm.conf" if manager == "slurm" else "nvidia.com/gpu from the device plugin"
            )
            raise GpuplanError(f"Found no GPU node of {manager}'s own. A node needs {needs}.")
    owners: dict[str, list[str]] = {}
    for manager, discovery in found.items():
        for owner in discovery.owners:
            owners.setdefault(owner, []).append("accounts" if manager == "slurm" else "namespaces")
    jinja = Environment(undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    jinja.filters["text"] = _quoted
    text = jinja.from_string(TEMPLATE.read_text(encoding="utf-8")).render(
        version=FORMAT_VERSION,
        managers=list(found),
        layout=layout,
        queues=list(dict.fromkeys(queue for discovery in found.values() for queue in discovery.queues)),
        owners=owners,
        kubeconfig=kubeconfig,
        prometheus=prometheus,
    )
    return text, layout.notes


def _discover(managers: Collection[str], kubeconfig: Path | None) -> dict[str, Discovery]:
    found = {}
    if "slurm" in managers:
        from gpuplan.clusters import slurm

        found["slurm"] = slurm.discover(SlurmSettings())
    if "kubernetes" in managers:
        from gpuplan.clusters import kubernetes

        found["kubernetes"] = kubernetes.discover(KubernetesSettings(kubeconfig=kubeconfig))
    return found


def _quoted(name: object) -> str:
    """On one line whatever it holds, so that it is safe in a comment too."""
    return yaml.safe_dump(str(name), default_style='"', allow_unicode=True, width=math.inf).strip()
