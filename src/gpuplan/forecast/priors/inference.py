"""The time and memory of batch inference, on an engine that batches continuously.

Every token costs compute. Writing also takes a decoding step for each token, and a step reads the weights and
the cached keys and values of every sequence in the batch. So the batch that fits in memory sets the pace.
The GPUs form replicas, which share the tokens. In each:

    batch   = (memory - weights) / one sequence's keys and values
    step    = (weights read + the batch's keys and values) / memory bandwidth + layers × a layer's overhead
    token   = (FLOPs of the active weights × sparsity + those of attention) / FLOP/s + moving activations
    seconds = (tokens_in + tokens_out) × token + tokens_out / batch × step

Every request has the same length, and shared prefixes and speculative decoding are not modelled. A replica
that spans nodes is taken to have the link that joins one node's GPUs.
"""

from typing import NamedTuple

from gpuplan.forecast.priors.description import USUAL_SEQ_LEN, Description
from gpuplan.forecast.priors.gpus import Gpu
from gpuplan.forecast.priors.shape import Shape, shape_of

# Engines cap the batch of a replica.
_MOST_SEQUENCES = 2048
# A job that cannot fit is on larger GPUs than it says, with room for about this many.
_SEQUENCES_ON_UNKNOWN_GPUS = 64


class InferenceConstants(NamedTuple):
    """The constants of the formula. `benchmarks/inference.py` fits them to published timings."""

    share_of_flops: float = 0.657
    sparsity_power: float = 0.545  # of all the weights over the active ones, by which a mixture is slower
    layer_seconds: float = 2.23e-4  # in each step, to launch a layer's kernels
    activation_bytes: float = 71  # through memory, for each token, layer and unit of width
    link_bytes: float = 11.2  # the same between a replica's GPUs


FITTED = InferenceConstants()


def served_bits(job: Description) -> float:
    return job.bits or job.base_bits or (8 if job.precision == "fp8" else 16)


def cache_bits(job: Description) -> float:
    return job.cache_bits or (8 if _computing_bits(job) <= 8 else 16)


def least_bytes(job: Description, shape: Shape, gpus: int) -> float:
    """The bytes on each GPU for the weights and one sequence. An engine fills the rest with more of them."""
    one_sequence = _cache_bytes(job, shape, job.seq_len or USUAL_SEQ_LEN)
    return (shape.weight_bytes(served_bits(job)) + one_sequence) / min(job.replica_gpus or gpus, gpus)


def inference_seconds(
    job: Description, gpus: int, gpu: Gpu, shape: Shape | None = None, constants: InferenceConstants = FITTED
) -> float | None:
    """The time that batch inference takes, or None unless the job gives its model's size and its tokens.

    Unless the job says how many GPUs a replica has, they are split into replicas in the quickest way.
    """
    if not (shape := shape_of(job, shape)) or not (job.tokens_in or job.tokens_out):
        return None
    sizes = [size for size in (2**power for power in range(gpus.bit_length())) if not gpus % size]
    if job.replica_gpus:
        sizes = [min(int(job.replica_gpus), gpus)]
    elif gpus not in sizes:
        sizes.append(gpus)
    batches = {size: _batch_that_fits(job, shape, size, gpu) for size in sizes}
    fitting = {size: batch for size, batch in batches.items() if batch >= 1}
    return min(
        _seconds(job, shape, gpu, size, gpus // size, batch, constants)
        for size, batch in (fitting or {sizes[-1]: _SEQUENCES_ON_UNKNOWN_GPUS}).items()
    )


def _batch_that_fits(job: Description, shape: Shape, replica_gpus: int, gpu: Gpu) -> float:
    room = replica_gpus * gpu.tensor_bytes - shape.weight_bytes(served_bits(job))
    return min(room / _cache_bytes(job, shape, job.seq_len or USUAL_SEQ_LEN), _MOST_SEQUENCES)


def _seconds(
    job: Description,
    shape: Shape,
    gpu: Gpu,
    replica_gpus: int,
    replicas: int,
    batch: float,
    constants: InferenceConstants,
) -> float:
    written, length = job.tokens_out or 0.0, job.seq_len or USUAL_SEQ_LEN
    tokens = (job.tokens_in or 0.0) + written
    at_once = max(1.0, min(tokens / length, job.concurrency or tokens))
    busy = min(replicas, at_once)
    context = length * (1 - written / tokens / 2)  # on average, while it writes
    batch = min(batch, at_once / busy)
    each_step = _step_seconds(job, shape, gpu, replica_gpus, batch, context, constants)
    return (
        tokens * _token_seconds(job, shape, gpu, replica_gpus, constants) + written / batch * each_step
    ) / busy


def _token_seconds(
    job: Description, shape: Shape, gpu: Gpu, replica_gpus: int, constants: InferenceConstants
) -> float:
    """What a replica spends on each token, whether it is read or written."""
    bits = _computing_bits(job)
    narrow = gpu.fp4_teraflops if bits <= 4 else gpu.fp8_teraflops if bits <= 8 else None
    attending = 4 * shape.attention_width * shape.attended((job.seq_len or USUAL_SEQ_LEN) / 2)
    # The more experts stand idle, the fewer tokens each multiplies at a time, and the less efficiently.
    slowdown: float = (shape.params / shape.active_params) ** constants.sparsity_power
    computing = 2 * shape.active_params * slowdown / (narrow or gpu.teraflops) + attending / gpu.teraflops
    # Each GPU of a replica handles every token's activations, and exchanges them with the others.
    moving = constants.activation_bytes / gpu.memory_gb_per_second
    moving += constants.link_bytes * (1 - 1 / replica_gpus) / gpu.link_gb_per_second
    return (
        computing / (1e12 * constants.share_of_flops * replica_gpus)
        + shape.layers * shape.width * moving / 1e9
    )


def _step_seconds(
    job: Description,
    shape: Shape,
    gpu: Gpu,
    replica_gpus: int,
    batch: float,
    context: float,
    constants: InferenceConstants,
) -> float:
    # A small batch leaves some of a mixture's experts unread.
    touched = 1 - (1 - shape.active_params / shape.params) ** batch
    read = touched * shape.weight_bytes(served_bits(job)) + batch * _cache_bytes(job, shape, context)
    bandwidth = 1e9 * gpu.memory_gb_per_second * replica_gpus
    return float(read / bandwidth + shape.layers * constants.layer_seconds)


def _computing_bits(job: Description) -> float:
    """The bits that it computes in. A 16-bit `precision` means that only the weights are quantized."""
    return {None: served_bits(job), "fp8": 8}.get(job.precision, 16)


def _cache_bytes(job: Description, shape: Shape, tokens: float) -> float:
    return shape.attended(tokens) * shape.cache_width * cache_bits(job) / 8
