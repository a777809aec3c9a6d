"""`gpuplan up`"""

from contextlib import suppress
from threading import Event

from gpuplan.cli.options import DEFAULT_CONFIG, Config, load_settings


def up(config: Config = DEFAULT_CONFIG) -> None:
    """Keep planning and retraining, and serve the dashboard, until Ctrl-C."""
    settings = load_settings(config)

    from gpuplan.flows.banner import banner
    from gpuplan.flows.processes import interrupt_on_termination
    from gpuplan.flows.supervisor import start_all
    from gpuplan.web import require_safe

    require_safe(settings)
    interrupt_on_termination()
    with suppress(KeyboardInterrupt):
        print("Starting the event loop, then the servers...", flush=True)
        with start_all(config, settings):
            print(banner(settings), flush=True)
            with suppress(KeyboardInterrupt):
                Event().wait()
            print("Stopping...", flush=True)
    print("Stopped.")
