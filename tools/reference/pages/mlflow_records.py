"""What the two flows record in MLflow."""

from gpuplan.config.names import Names
from gpuplan.controller.replan_outcome import log_replan
from gpuplan.model.units import DAY
from gpuplan.pyfunc import Forecaster
from gpuplan.training.registry import RETRAINS_KEPT
from gpuplan.training.retraining import log_trial
from gpuplan.training.signatures import SIGNATURES
from gpuplan.training.tracking import MOST_REPLANS, REPLANS_KEPT
from tools.reference.markdown import blocks, details, quoted, table


def page() -> str:
    names = Names()
    return blocks(
        "# Runs and models in MLflow",
        f"## The experiment `{names.experiment('retrain')}`",
        details(log_trial),
        f"A run and its version are kept for {RETRAINS_KEPT / DAY:g} days. The latest version, any with an "
        "alias, and the one that the champion\nreplaced are always kept.",
        f"## The experiment `{names.experiment('replan')}`",
        details(log_replan),
        f"Runs are kept for {REPLANS_KEPT / DAY:g} days, and at most the newest {MOST_REPLANS}.",
        "## Registered models",
        "Wherever gpuplan is installed, `mlflow.pyfunc.load_model` loads an address such as\n"
        f"`models:/{names.model('run-time', 'real')}@champion`. A model holds no pickle.",
        details(Forecaster),
        table(("Model", "Needs", "Also reads", "Gives"), map(_signature, SIGNATURES)),
    )


def _signature(forecaster: str) -> list[str]:
    inputs, outputs = SIGNATURES[forecaster].inputs, SIGNATURES[forecaster].outputs
    model = [Names().model(forecaster, "real")]
    cells = model, inputs.required_input_names(), inputs.optional_input_names(), outputs.input_names()
    return list(map(quoted, cells))
