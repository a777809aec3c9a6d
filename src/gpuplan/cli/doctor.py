"""`gpuplan doctor`"""

from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import typer

from gpuplan.cli.options import DEFAULT_CONFIG, Config, load_settings
from gpuplan.clusters.discovery import Finding

if TYPE_CHECKING:
    from gpuplan.config.settings import Settings


def doctor(config: Config = DEFAULT_CONFIG) -> None:
    """Check the configuration, and each connection and permission, and say how to fix what is wrong."""
    settings = load_settings(config)

    from gpuplan.runtime.doctor import examine

    levels: Counter[str] = Counter()
    for subject, findings in examine(settings, _prefect):
        print(subject)
        for finding in findings:
            levels[finding.level] += 1
            print(f"  {finding.level:<8}{finding.what}", flush=True)
            if finding.fix:
                print(f"  {'':<8}Fix: {finding.fix}")
    print(f"\nErrors: {levels['error']}, warnings: {levels['warning']}.")
    if levels["error"]:
        raise typer.Exit(1)


def _prefect(settings: "Settings") -> list[Finding]:
    from gpuplan.flows.servers import require_prefect, use_own_prefect

    assert settings.prefect.url
    with TemporaryDirectory() as home:  # A fault of the state folder is not Prefect's.
        use_own_prefect(settings.prefect.url, Path(home))
        require_prefect()
    return [Finding("ok", f"Prefect at {settings.prefect.url} answers.")]
