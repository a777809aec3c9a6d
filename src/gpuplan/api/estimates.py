"""`gpuplan.estimate`, and its result as a table."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any

from gpuplan.api.arguments import as_document, as_number, as_path, options_as, wrong
from gpuplan.config.settings import Settings
from gpuplan.controller.estimates import estimate_job
from gpuplan.forecast.estimates import estimate as forecast
from gpuplan.forecast.estimates.model_config import read_shape, shape_from
from gpuplan.forecast.estimates.request import EstimateRequest, Work
from gpuplan.forecast.priors.shape import Shape
from gpuplan.model.units import HOUR
from gpuplan.model.wording import counted, gpu_count

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = {
    "pool": "str",
    "gpu_type": "str",
    "gpus": "int64",
    "needed_memory_gb": "float64",
    "fits": "bool",
    **{f"{name}_{level}": "float64" for name in ("hours", "cost") for level in forecast.Range._fields},
}
_OPTIONS = {
    "--params": "params",
    "--model-config": "model_config",
    "--tokens": "tokens",
    "--tokens-in": "tokens_in",
    "--tokens-out": "tokens_out",
}
_UNKNOWN = (None, None, None)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Estimate:
    """A job's time, GPU memory and cost on each size and GPU type."""

    _estimate: forecast.Estimate

    @property
    def basis(self) -> tuple[str, ...]:
        """What the figures rest on, and how far that was validated."""
        return tuple(self._estimate.basis)

    @property
    def warnings(self) -> tuple[str, ...]:
        """What to doubt about the figures."""
        return tuple(self._estimate.warnings)

    def to_frame(self) -> "pd.DataFrame":
        """A table with a row for each size and GPU type.

        - `pool`, `gpu_type` and `gpus` say where the job would run, and on how many GPUs.
        - `needed_memory_gb` is what it needs in each GPU, and `fits` is whether the GPU has that.
        - `hours_p10`, `hours_p50` and `hours_p90` are percentiles of its run time, without the wait in the
          queue. It has none unless it fits.
        - `cost_p10`, `cost_p50` and `cost_p90` are those of its cost, if a price is known.
        """
        import pandas as pd

        rows = [
            (
                option.offer.pool,
                option.offer.gpu_type,
                option.gpus,
                option.memory_gb,
                bool(option.seconds),
                *(option.seconds.times(1 / HOUR) if option.seconds else _UNKNOWN),
                *(option.cost or _UNKNOWN),
            )
            for option in self._estimate.options
        ]
        return pd.DataFrame(rows, columns=list(COLUMNS)).astype(COLUMNS)

    def to_dict(self) -> dict[str, Any]:
        """What `gpuplan estimate --json` prints."""
        return self._estimate.to_dict()

    def __repr__(self) -> str:
        options = self._estimate.options
        times = (f"about {o.seconds.p50 / HOUR:,.2f} h on {gpu_count(o.gpus)}" for o in options if o.seconds)
        first = next(times, "none fits in memory")
        return f"<Estimate ({self._estimate.work.method}): {counted(len(options), 'option')}, {first}>"


def estimate(
    method: str,
    *,
    params: str | float | None = None,
    model_config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    tokens: str | float | None = None,
    tokens_in: str | float | None = None,
    tokens_out: str | float | None = None,
    details: Mapping[str, str | float | bool] | None = None,
    gpu_type: str | Sequence[str] | None = None,
    gpus: int | Sequence[int] | None = None,
    price: float | None = None,
    team: str | None = None,
    config: str | os.PathLike[str] | None = None,
) -> Estimate:
    """Estimate a job's time, GPU memory and cost, as in `estimate("lora", params="8B", tokens=2e8)`.

    The arguments are the options of `gpuplan estimate`, and `details` is its `--set`. A count is a number, or
    text such as `"8B"`. `model_config` may also be the file's contents, as a dict. No configuration is read
    unless you name one in `config`. The estimate is then for its pools, and is corrected by its history.
    """
    counts = {"tokens": tokens, "tokens_in": tokens_in, "tokens_out": tokens_out}
    given = as_document("details", {} if details is None else details)
    given |= {name: count for name, count in counts.items() if count is not None}
    if not isinstance(method, str):
        raise wrong("method", 'text, like "lora"', method)
    if not (team is None or isinstance(team, str)):
        raise wrong("team", "text", team)
    shape = None if model_config is None else _shape(model_config)
    with options_as(_OPTIONS):
        texts = {name: _as_text(name, value) for name, value in given.items()}
        work = Work.read(method, None if params is None else _as_text("params", params), texts, shape)
    request = EstimateRequest(
        work,
        _one_or_more("gpu_type", gpu_type, str, "text"),
        _one_or_more("gpus", gpus, int, "a whole number"),
        None if price is None else as_number("price", price),
        team,
    )
    return Estimate(
        estimate_job(request, None if config is None else Settings.load(as_path("config", config)))
    )


def _shape(model_config: object) -> Shape:
    if isinstance(model_config, Mapping):
        return shape_from(model_config, "model_config")
    return read_shape(as_path("model_config", model_config))


def _as_text(name: str, value: object) -> str:
    """The value as it would be typed, so that the command's own reader checks it."""
    if not isinstance(value, str | Real):
        raise wrong(name, "a number or text", value)
    return str(value)


def _one_or_more(name: str, given: object, kind: type, wanted: str) -> list[Any]:
    if given is None:
        return []
    (plain,) = as_document("estimate", {name: given}).values()
    values = plain if isinstance(plain, list) else [plain]
    for value in values:
        if isinstance(value, bool) or not isinstance(value, kind):
            raise wrong(name, f"{wanted}, or a list of such", value)
    return values
