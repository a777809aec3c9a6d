"""Every key of a problem file, its limits, and the plan that answers it."""

from pathlib import Path

from gpuplan.config import problem_file
from gpuplan.config.problem_file import JobEntry, ProblemFile
from gpuplan.model.plan import Plan
from gpuplan.model.problem import Job
from tools.reference.keys import key_tables
from tools.reference.markdown import blocks, docstring, table

EXAMPLE = "configs/small-problem.yaml"
LIMITS = {
    "GPUs": problem_file.MOST_GPUS,
    "Dependencies": problem_file.MOST_DEPENDENCIES,
    "Steps × GPUs": problem_file.MOST_CELLS,
    "Steps × pools × the sizes that the jobs may take": problem_file.MOST_CELLS,
    "Steps × the services' `max_gpus`": problem_file.MOST_CELLS,
}


def page() -> str:
    example = (Path(__file__).parents[3] / EXAMPLE).read_text(encoding="utf-8")
    return blocks(
        "# Problem files",
        docstring(ProblemFile),
        "It is JSON or YAML, [read as a configuration is](configuration.md#how-the-file-is-read).\n"
        f"`configs/rules.yaml` uses every rule, and this is `{EXAMPLE}`:",
        f"```yaml\n{example}```",
        f"```sh\ngpuplan plan {EXAMPLE}\n```",
        key_tables(ProblemFile, described_by={JobEntry: Job}),
        "## Limits",
        table(["In the whole file", "At most"], ((what, f"{most:,}") for what, most in LIMITS.items())),
        "## The plan",
        docstring(Plan.to_dict),
    )
