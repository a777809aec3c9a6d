"""The GPU types that gpuplan knows."""

from gpuplan.forecast.priors import gpus
from tools.reference.markdown import blocks, docstring, table

HEADER = ("Type", "Memory, GB", "16-bit TFLOP/s", "Memory, GB/s", "Link, GB/s", "FP8 TFLOP/s", "FP4 TFLOP/s")


def page() -> str:
    families = [gpus.family_of(gpu) for gpu in gpus.GPUS.values()]
    ordered = sorted(gpus.GPUS.values(), key=lambda gpu: families.index(gpus.family_of(gpu)))
    rows = [(f"`{name}`", *(f"{x:,g}" if x else "" for x in figures)) for name, *figures in ordered]
    return blocks(
        "# GPU types",
        "A type is found among the words of a name, so `NVIDIA-H20-3e`, `nvidia_h100_nvl` and `rtx4090` "
        "work as they are.\nA MIG name such as `a100_3g.40gb` means that slice. Describe any other GPU, or "
        "correct one of these, under\n`gpu_types` in the [configuration](configuration.md).",
        table(HEADER, rows),
        "## Sources",
        docstring(gpus),
    )
