"""`gpuplan doctor`"""

from collections import Counter

import typer

from gpuplan.cli.options import DEFAULT_CONFIG, Config, load_settings


def doctor(config: Config = DEFAULT_CONFIG) -> None:
    """Check the configuration, and each connection and permission, and say how to fix what is wrong."""
    settings = load_settings(config)

    from gpuplan.runtime.doctor import examine

    levels: Counter[str] = Counter()
    for subject, findings in examine(settings):
        print(subject)
        for finding in findings:
            levels[finding.level] += 1
            print(f"  {finding.level:<8}{finding.what}", flush=True)
            if finding.fix:
                print(f"  {'':<8}Fix: {finding.fix}")
    print(f"\nErrors: {levels['error']}, warnings: {levels['warning']}.")
    if levels["error"]:
        raise typer.Exit(1)
