"""`gpuplan retrain`"""

from gpuplan.cli.options import DEFAULT_CONFIG, Config, load_settings, warn


def retrain(config: Config = DEFAULT_CONFIG) -> None:
    """Train the forecasters now, and use each one that beats the model in use."""
    settings = load_settings(config)

    from gpuplan.flows.connection import connect

    with connect(settings.state_dir, settings.prefect.url) as wait_for_server:
        from gpuplan.flows import retrain as flows

        wait_for_server()
        for result in flows.retrain(str(config.absolute())):
            print(result.summary())
            warn(result.warnings)
