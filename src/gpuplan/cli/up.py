"""`gpuplan up`"""

from contextlib import suppress

from gpuplan.cli.options import DEFAULT_CONFIG, Config, load_settings


def up(config: Config = DEFAULT_CONFIG) -> None:
    """Run the Prefect server, the MLflow UI and both schedules, until Ctrl-C."""
    settings = load_settings(config)

    from gpuplan.flows.processes import interrupt_on_termination, watch
    from gpuplan.flows.supervisor import start_all

    interrupt_on_termination()
    with suppress(KeyboardInterrupt):
        print("Starting Prefect and MLflow...", flush=True)
        with start_all(config, settings) as stack:
            print(
                f"Prefect  {stack.prefect_url}\n"
                f"MLflow   {stack.mlflow_url}\n"
                f"Logs     {settings.state_dir / 'logs'}\n"
                f"Replanning the simulated cluster every {settings.replan_seconds / 60:g} min, "
                f"and retraining every {settings.schedule.retrain_hours:g} h. Ctrl-C stops everything.",
                flush=True,
            )
            with suppress(KeyboardInterrupt):
                watch(stack.children)
            print("Stopping...", flush=True)
    print("Stopped.")
