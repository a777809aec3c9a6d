"""The commands that connect a real cluster: `init` and `doctor`."""

import shlex
from collections import Counter
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from gpuplan.cli.options import DEFAULT_CONFIG, Config, load_settings, warn


class ManagerChoice(Enum):
    """The cluster managers, as the command line names them."""

    SLURM = "slurm"
    KUBERNETES = "kubernetes"


def init(
    managers: Annotated[list[ManagerChoice], typer.Argument(help="The cluster's manager, or both.")],
    kubeconfig: Annotated[
        Path | None, typer.Option(help="A kubeconfig to use in place of your own or the pod's account.")
    ] = None,
    prometheus: Annotated[
        str | None, typer.Option(metavar="URL", help="The Prometheus that has the services' metrics.")
    ] = None,
    config: Config = DEFAULT_CONFIG,
) -> None:
    """Look at a real cluster, and write a configuration for it in shadow mode.

    It writes a pool for each type of GPU, the nodes, a queue for each partition or `gpuplan/queue` label, and
    a service for each Deployment or the like that has GPUs and a replica. It never overwrites a file. A node
    that both managers have goes to Slurm, with a warning.
    """
    from gpuplan.integrations.first_config import write_first_config
    from gpuplan.reports.usage.gpu_shares import gpu_shares

    settings, notes = write_first_config(config, [m.value for m in managers], kubeconfig, prometheus)
    warn(notes)
    gpus = gpu_shares(settings).by_machine
    option = "" if config == DEFAULT_CONFIG else f" -c {shlex.quote(str(config))}"
    print(
        f"Wrote {config}. Nodes: {len(gpus)}, GPUs: {round(sum(gpus.values()))}, "
        f"queues: {len(settings.queues)}, services: {len(settings.services)}.\n"
        f"It is in shadow mode, which changes nothing. Read it, then run `gpuplan doctor{option}`."
    )


def doctor(config: Config = DEFAULT_CONFIG) -> None:
    """Check the configuration, and each connection and permission, and say how to fix what is wrong.

    It checks the state folder, the database, and whichever of Slurm, Kubernetes, Prometheus, Prefect, MLflow,
    workers and the watchdog the configuration needs. A system that is down does not stop the other checks.
    It exits with 1 if it finds an error. Run it as the user, and with the environment, of `gpuplan up`.
    """
    settings = load_settings(config)

    from gpuplan.controller.doctor import run_checks

    levels: Counter[str] = Counter()
    for subject, findings in run_checks(settings, config):
        print(subject)
        for finding in findings:
            levels[finding.level] += 1
            print(f"  {finding.level:<8}{finding.what}", flush=True)
            if finding.fix:
                print(f"  {'':<8}Fix: {finding.fix}")
    print(f"\nErrors: {levels['error']}, warnings: {levels['warning']}.")
    if levels["error"]:
        raise typer.Exit(1)
