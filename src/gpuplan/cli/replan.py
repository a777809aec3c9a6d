"""`gpuplan replan`"""

from gpuplan.cli.options import DEFAULT_CONFIG, Config, load_settings, warn


def replan(config: Config = DEFAULT_CONFIG) -> None:
    """Plan the next 24 hours now, and commit the current step."""
    settings = load_settings(config)

    from gpuplan.flows.connection import connect

    with connect(settings.state_dir, settings.prefect.url) as wait_for_server:
        from gpuplan.flows import replan as flows

        wait_for_server()
        result = flows.replan(str(config.absolute()))
        print(result.summary())
        warn(result.warnings)
