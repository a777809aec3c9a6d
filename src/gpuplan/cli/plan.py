"""The commands that look ahead, and need no cluster: `plan` and `estimate`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from gpuplan.cli.options import DEFAULT_CONFIG, Api, api_address, load_settings, warn
from gpuplan.model.errors import InputError
from gpuplan.model.plan import Mode
from gpuplan.model.wording import printable

METHOD_HELP = (
    "Training: full, continued_pretraining, lora, qlora, dora, dpo, dpo_lora, ppo, grpo or distillation. "
    "Quantization: bitsandbytes, awq or gptq. Or batch_inference."
)
CONFIG_HELP = f"The configuration file. Without this option, {DEFAULT_CONFIG} is read if there is one."
MODE_HELP = (
    "fast is a heuristic search, and always gives the same plan. full also solves a MILP, and proves how far "
    "the plan can be from the best. fifo is the baseline, which reserves each service's peak."
)


def plan(
    problem_file: Annotated[Path, typer.Argument(metavar="PROBLEM", help="A problem file, in JSON or YAML.")],
    mode: Annotated[Mode, typer.Option(help=MODE_HELP)] = "fast",
    time_limit: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long full mode may search.")
    ] = 30.0,
    as_json: Annotated[bool, typer.Option("--json", help="Print only the plan, as JSON.")] = False,
) -> None:
    """Plan one problem file, draw the grid, compare it with FIFO, and say why jobs wait.

    For example: gpuplan plan configs/rules.yaml --mode full --time-limit 10

    It prints the reasons of the first ten jobs that wait, and --json has them all. The first large or full
    plan after installing also compiles the planner, and the time limit leaves that out.

    Compiling can take half a minute. The result is cached in NUMBA_CACHE_DIR if that is set, or else beside
    the package, or else in your cache folder. If none can be written, each run compiles again.
    """
    from gpuplan.config.problem_file import load_problem

    problem = load_problem(problem_file)

    from rich.console import Console

    from gpuplan.optimizer import planner
    from gpuplan.reports.plan_grid import draw_plan

    with Console(stderr=True).status("Planning. A first large or full plan also compiles the planner."):
        planned = planner.plan_once(problem, mode, time_limit=time_limit)
    if as_json:
        print(json.dumps(planned.to_dict()))
    else:
        console = Console()
        fifo = planned if mode == "fifo" else planner.plan(problem, "fifo")
        console.print(draw_plan(problem, planned, fifo, console.width))
    warn([printable(warning) for warning in planned.warnings])


def estimate(
    context: typer.Context,
    method: Annotated[str, typer.Argument(metavar="METHOD", help=METHOD_HELP)],
    *,
    params: Annotated[
        str | None, typer.Option(metavar="COUNT", help="The model's parameters, such as 8B.")
    ] = None,
    model_config: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH",
            help="The model's Hugging Face config.json, or its folder. It gives the size.",
        ),
    ] = None,
    tokens: Annotated[
        str | None,
        typer.Option(metavar="COUNT", help="The tokens to train on over all epochs, such as 200M."),
    ] = None,
    tokens_in: Annotated[
        str | None, typer.Option(metavar="COUNT", help="The tokens that a batch inference job reads in all.")
    ] = None,
    tokens_out: Annotated[
        str | None, typer.Option(metavar="COUNT", help="The tokens that a batch inference job writes in all.")
    ] = None,
    details: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="A detail, such as seq_len=4096. Repeatable."),
    ] = None,
    gpu_type: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TYPE",
            help="Estimate for this type of GPU, such as H100, in place of your pools. Repeatable.",
        ),
    ] = None,
    gpus: Annotated[
        list[int] | None,
        typer.Option(
            metavar="N", help="Estimate for this many GPUs, in place of the likely sizes. Repeatable."
        ),
    ] = None,
    price: Annotated[
        float | None,
        typer.Option(metavar="AMOUNT", help="The price of a GPU-hour, in place of the pools' prices."),
    ] = None,
    team: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Learn from this team's past jobs, in place of everyone's."),
    ] = None,
    config: Annotated[
        Path | None, typer.Option("--config", "-c", metavar="FILE", envvar="GPUPLAN_CONFIG", help=CONFIG_HELP)
    ] = None,
    api: Api = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print only the estimate, as JSON.")] = False,
) -> None:
    """Estimate a job's time, GPU memory and cost on each size, and say what that rests on.

    For example: gpuplan estimate lora --params 8B --tokens 200M --gpu-type H100 --price 2.5

    Counts may end in K, M, B or T. Without --gpu-type it estimates for every configured pool, or else for an
    80 GB A100. Without --gpus it tries doublings up to 8, or up to four times the first size that fits.

    Training is taken to be in mixed precision, with 32-bit optimizer state. For pure bf16 training, add
    --set optimizer_bits=16. For batch inference, set seq_len to the length of a prompt and its answer.
    """
    if params is None and model_config is None:
        context.fail("Missing option '--params' or '--model-config'.")

    from gpuplan.controller.estimates import estimate_job
    from gpuplan.forecast.estimates.model_config import read_shape
    from gpuplan.forecast.estimates.request import EstimateRequest, Work

    counts = {"tokens": tokens, "tokens_in": tokens_in, "tokens_out": tokens_out}
    given = dict(map(_detail, details or ())) | {name: x for name, x in counts.items() if x is not None}
    shape = read_shape(model_config) if model_config else None
    request = EstimateRequest(
        Work.read(method, params, given, shape), gpu_type or (), gpus or (), price, team
    )

    from rich.console import Console

    from gpuplan.reports.estimate import EstimateView, draw_estimate

    if (address := api_address(context, api)) is not None:
        from gpuplan.web.client import fetch

        query = {"method": method, "params": params, "set": [f"{name}={x}" for name, x in given.items()]}
        options = {"gpu_type": gpu_type, "gpus": gpus, "price": price, "team": team}
        model = {"shape": shape.model_dump_json() if shape else None}
        estimated, document = fetch(address, "estimate", EstimateView, query | options | model)
        if shape and "shape" not in document:
            raise InputError("--model-config: that server is too old to take it. Give only --params.")
    else:
        settings = load_settings(config or DEFAULT_CONFIG) if config or DEFAULT_CONFIG.exists() else None
        document = estimate_job(request, settings).to_dict()
        estimated = EstimateView.model_validate(document)
    if as_json:
        print(json.dumps(document))
    else:
        Console(highlight=False).print(draw_estimate(estimated))
    warn(map(printable, estimated.warnings))


def _detail(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"--set: '{text}' has no value. Write it like seq_len=4096.")
    return name.strip().replace("-", "_"), value
