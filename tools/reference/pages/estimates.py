"""The keys by which a job describes its work, the run-time model's features, and an estimate's JSON."""

from gpuplan.forecast.estimates import model_config
from gpuplan.forecast.estimates.estimate import Estimate
from gpuplan.forecast.estimates.request import DETAILS, TOKENS
from gpuplan.forecast.priors.description import CHOICES, RANGES, SWITCHES, Description
from gpuplan.forecast.priors.shape import Shape
from gpuplan.forecast.run_time import features
from tools.reference.markdown import attribute_docstrings, blocks, details, docstring, quoted, table

KEYS = attribute_docstrings(Description)
METHOD_KEYS = {"training": "variant", "quantization": "algorithm"}
NOT_FEATURES = ("kind", "prior", "baseline", "bin")


def page() -> str:
    of_training = _training_features()
    return blocks(
        "# Job descriptions and estimates",
        "A job may give these keys in its description, for the [run-time priors](../models/priors.md).\n"
        "`gpuplan estimate` takes the `variant`, the `algorithm` or `batch_inference` as its method, and "
        "with `--set NAME=VALUE`\nthe keys that have no option of their own.",
        "## Keys",
        docstring(Description),
        table(
            ("Key", "For", "Values", "Meaning"),
            [(f"`{key}`", ", ".join(_kinds(key)), _values(key), text) for key, text in KEYS.items()],
        ),
        f"## The {len(of_training)} features of a training job",
        f"They are {quoted(of_training)}.",
        details(features),
        "## A model's shape",
        docstring(model_config),
        f"A shape has the fields {quoted(Shape.model_fields)}.",
        "## JSON",
        docstring(Estimate.to_dict),
    )


def _kinds(key: str) -> list[str]:
    own = [kind for kind in DETAILS if key in (*TOKENS[kind], *DETAILS[kind], METHOD_KEYS.get(kind))]
    return [kind.replace("_", " ") for kind in own or DETAILS]


def _values(key: str) -> str:
    if key in RANGES:
        return "{:g} to {:g}".format(*RANGES[key])
    if key in SWITCHES:
        return quoted(["true", "false"])
    return quoted(CHOICES[key]) if key in CHOICES else "A [GPU type](gpu-types.md)"


def _training_features() -> list[str]:
    names = dict.fromkeys(column.partition("__")[0] for column in features.COLUMNS)
    return [name for name in names if name not in NOT_FEATURES and "training" in _kinds(name)]
