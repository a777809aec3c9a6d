"""What an estimate rests on, in words."""

from collections.abc import Sequence

from gpuplan.forecasting.estimating.correction import MEASURED_METHODS, Correction
from gpuplan.forecasting.estimating.offers import Offer
from gpuplan.forecasting.estimating.work import Work
from gpuplan.forecasting.priors.batch_inference import served_bits
from gpuplan.forecasting.priors.memory import USUAL_RANK
from gpuplan.forecasting.priors.quantization import USUAL_BITS
from gpuplan.forecasting.priors.training import USUAL_BATCH, USUAL_SEQ_LEN, variant_of, weight_bytes


def statements(work: Work, correction: Correction, offers: Sequence[Offer], team: str | None) -> list[str]:
    return [*_evidence(work, correction, team), *_unknown_hardware(offers), *_validation(work)]


def assumptions(work: Work) -> dict[str, str | float | bool]:
    """What the arithmetic takes for each detail that was not given."""
    job = work.description
    usual: dict[str, str | float | bool]
    if work.kind == "quantization":
        usual = {"bits": USUAL_BITS}
        if work.method != "bitsandbytes":
            usual["calibration"] = "standard"
    elif work.kind == "batch_inference":
        usual = {"tokens_in": 0, "tokens_out": 0, "bits": served_bits(job), "seq_len": USUAL_SEQ_LEN}
    else:
        usual = {
            "base_bits": 8 * weight_bytes(job),
            **({"lora_rank": USUAL_RANK} if variant_of(job).adapter else {}),
            "seq_len": USUAL_SEQ_LEN,
            "batch_per_gpu": USUAL_BATCH,
            "precision": "fp16",
            "fused_kernels": False,
            "gradient_checkpointing": True,
            "sharding": "fsdp",
        }
    return {name: value for name, value in usual.items() if getattr(job, name) is None}


def _evidence(work: Work, correction: Correction, team: str | None) -> list[str]:
    kind, seen = work.kind.replace("_", " "), correction.experience
    if not seen:
        return [
            f"Arithmetic only: no history has a completed {kind} job that describes itself. "
            f"The range is a factor of {correction.factors.p90:.2g} each way."
        ]
    whose = f"team '{seen.team}'" if seen.team else "all teams"
    jobs = f"{seen.peers:,} completed {kind} job{'s' * (seen.peers != 1)}"
    model = f"and by the champion model {seen.model}" if seen.model else "with no trained model"
    lines = [f"Arithmetic, corrected by {jobs} of {whose}, {model}."]
    if team and not seen.team:
        lines.append(f"Team '{team}' has completed no {kind} job that describes itself.")
    if seen.origin == "synthetic":
        return [*lines, "That history is synthetic, so the correction says nothing of a real cluster."]
    return [
        *lines,
        "That history is real. Learning from described jobs was checked only on synthetic history.",
    ]


def _unknown_hardware(offers: Sequence[Offer]) -> list[str]:
    return [
        f"Pool '{offer.pool}' has no known gpu_type, so it is taken as A100s of {offer.memory_gb:g} GB."
        if offer.pool
        else "No GPU type was given, so an 80 GB A100 is assumed."
        for offer in offers
        if not offer.gpu_type
    ]


def _validation(work: Work) -> list[str]:
    if work.method not in MEASURED_METHODS:
        time = f"The arithmetic for {work.method} was never validated on real runs."
    elif work.kind == "training":
        time = (
            "The arithmetic was validated on short 16-bit runs on one to eight A100s, "
            "never on other GPUs, several nodes or long runs."
        )
    else:
        time = (
            "The arithmetic rests on a few published timings. Calibration and GPU type were never validated."
        )
    if work.kind == "training":
        return [time, "Memory is approximate, and tends to run low for long sequences."]
    return [time, "Memory is the least that it runs in, and was never validated."]
