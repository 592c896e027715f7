"""Fits a model into a memory budget, from its config alone."""

import math
from dataclasses import replace

from auricle.audio.wire import DECODER_BYTES, MIN_DECODER_BYTES
from auricle.engine.plan import CUDA_CONTEXT_BYTES, Plan, StepBudget
from auricle.errors import SetupError
from auricle.hardware import FLOAT_BYTES, Hardware, Precision
from auricle.models.spec import Geometry, Spec
from auricle.ops.layout import PAGE_TOKENS, pages_for
from auricle.ops.precision import choose_precision
from auricle.options import EngineOptions, Limits
from auricle.sizes import KiB, MiB, format_bytes

# Where the operator names no budget, this much of the memory is the ceiling.
DEFAULT_SHARE = 0.9
# The process that takes requests: Python, the web server and the voice detector, then the tokenizer.
FRONT_BYTES = 176 * MiB
FRONT_BYTES_A_TOKEN = 1 * KiB
MIN_QUEUE_BYTES = 64 * MiB
TRANSCRIPTION_QUEUE_BYTES = 384 * MiB
CHAT_QUEUE_BYTES = 1536 * MiB
MIN_DECODERS = 2  # One for long recordings, and one that they may not take.
CORES_A_DECODER, MAX_DECODERS = 2, 16
MIN_CONTEXT_TOKENS = 1024
# Unless told to fill its budget, the pool holds this much for every sequence, or one whole context.
USUAL_CHAT_TOKENS = 8192
# Logits, log-probabilities and noise in float32, and a sort's values, indices and scratch.
SAMPLER_BYTES_A_LOGIT = 48
# Freed blocks that the allocator holds but cannot reuse, as a share of a step's tensors.
ALLOCATOR_SLACK = 0.25
# However small the model, a GPU's allocator takes 20 MiB at a time, and cuBLAS a workspace from it.
MIN_CUDA_STEP_BYTES = 256 * MiB
# cuBLAS's workspace on the recording stream and the encoder's graphs; then each size's inputs and results.
GRAPH_BYTES, GRAPH_BYTES_A_SIZE = 40 * MiB, 4 * MiB


def make_plan(spec: Spec, hardware: Hardware, options: EngineOptions, limits: Limits) -> Plan:
    """Starts from the smallest plan that works, and shares what is left among pages, queue and decoders."""
    geometry = spec.geometry
    cores, host_bytes = hardware.cores * options.host_share, hardware.host_bytes * options.host_share
    hardware = replace(hardware, cores=max(1, round(cores)), host_bytes=int(host_bytes))
    precision = choose_precision(options.dtype, hardware, int8_by_default=spec.int8_by_default)
    limit_bytes = _limit_bytes(hardware, options)
    context_tokens = min(options.max_model_len or geometry.context_tokens, geometry.context_tokens)
    # Larger steps are faster, but may not crowd out the pool.
    candidates = [
        _smallest_plan(spec, hardware, precision, step, options, limits, limit_bytes, context_tokens)
        for step in _step_budgets(geometry, hardware, options)
    ]
    smallest = candidates[-1]
    if smallest.limited_bytes > limit_bytes:
        raise SetupError(_too_small(smallest, options))
    spare_bytes = limit_bytes - smallest.limited_bytes
    plan = next(plan for plan in candidates if plan.limited_bytes - smallest.limited_bytes <= spare_bytes / 4)
    return _grow(plan, geometry, options, context_tokens)


def _limit_bytes(hardware: Hardware, options: EngineOptions) -> int:
    if not hardware.is_cuda:
        return min(options.max_memory_bytes or int(hardware.host_bytes * DEFAULT_SHARE), hardware.host_bytes)
    asked = (options.max_memory_bytes or hardware.total_bytes) * _share(hardware, options)
    return min(int(asked), hardware.free_bytes)


def _share(hardware: Hardware, options: EngineOptions) -> float:
    """The part of `--max-memory`, or of the card, that may be used."""
    if not hardware.is_cuda:
        return 1.0
    return options.gpu_memory_utilization or (1.0 if options.max_memory_bytes else DEFAULT_SHARE)


def _too_small(smallest: Plan, options: EngineOptions) -> str:
    hardware = smallest.hardware
    if options.host_share < 1 and not hardware.is_cuda and smallest.limited_bytes > hardware.host_bytes:
        needed, share_of_host = map(format_bytes, (smallest.limited_bytes, hardware.host_bytes))
        return f"This model needs {needed}, and a replica's share is {share_of_host}; run fewer on a host."
    share = _share(smallest.hardware, options) if options.gpu_memory_utilization else 1.0
    needed_mib = math.ceil((smallest.limited_bytes + 1) / share / MiB)
    return (
        f"This model does not fit in {format_bytes(smallest.limit_bytes)} at {smallest.precision}; "
        f"the smallest budget that works is --max-memory {needed_mib}MiB."
    )


def _step_budgets(geometry: Geometry, hardware: Hardware, options: EngineOptions) -> list[StepBudget]:
    """Largest first. Each leaves room for a whole window, or an alignment, beside every decode."""
    # (sequences, windows, sampled rows). A CPU gains nothing from encoding windows together.
    shapes = [(256, 8, 128), (128, 4, 32), (64, 2, 16), (32, 1, 4)] if hardware.is_cuda else [(16, 1, 8)]
    budgets = []
    for default_sequences, windows, sampled_rows in shapes:
        sequences = options.max_num_seqs or default_sequences
        rows = windows * geometry.window_rows
        prompt_tokens = geometry.context_tokens if geometry.cross_attends else rows + 16 * windows
        budgets.append(StepBudget(sequences, sequences + prompt_tokens, rows, min(sampled_rows, sequences)))
    return budgets


def _smallest_plan(
    spec: Spec,
    hardware: Hardware,
    precision: Precision,
    step: StepBudget,
    options: EngineOptions,
    limits: Limits,
    limit_bytes: int,
    context_tokens: int,
) -> Plan:
    geometry = spec.geometry
    context_tokens = min(context_tokens, MIN_CONTEXT_TOKENS)
    num_pages = pages_for(context_tokens) + geometry.cross_pages
    token_bytes = geometry.layers * 2 * geometry.kv_heads * geometry.head_dim * FLOAT_BYTES[precision.cache]
    page_bytes = token_bytes * PAGE_TOKENS
    pool_bytes = (num_pages + 1) * page_bytes
    graph_sizes = _graph_sizes(step.sequences) if hardware.is_cuda and not options.enforce_eager else ()
    step_bytes = _step_bytes(spec, precision, step)
    device_parts = {
        "runtime": CUDA_CONTEXT_BYTES if hardware.is_cuda else hardware.runtime_bytes,
        "weights": spec.weight_bytes(precision),
        # Loading is over before the pool exists, so its scratch fits where the pool and the step will be.
        "worst step": max(step_bytes, spec.loading_bytes(precision) - pool_bytes),
        "page pool": pool_bytes,
    }
    host_parts = {
        "front process": FRONT_BYTES + FRONT_BYTES_A_TOKEN * geometry.vocab_size + options.hosting_bytes,
        "audio decoders": MIN_DECODERS * MIN_DECODER_BYTES,
        "requests": MIN_QUEUE_BYTES,
    }
    if graph_sizes:
        device_parts["graphs"] = GRAPH_BYTES + GRAPH_BYTES_A_SIZE * len(graph_sizes)
        device_parts["graphs"] += spec.decoder_bytes(precision, step.sequences)
    if hardware.is_cuda:
        host_parts["engine process"] = hardware.runtime_bytes
    return Plan(
        hardware=hardware,
        precision=precision,
        step=step,
        num_pages=num_pages,
        page_bytes=page_bytes,
        context_tokens=context_tokens,
        graph_sizes=graph_sizes,
        num_decoders=MIN_DECODERS,
        decoder_bytes=MIN_DECODER_BYTES,
        queue_bytes=MIN_QUEUE_BYTES,
        spool_bytes=limits.max_spool_bytes,
        limit_bytes=limit_bytes,
        device_parts=device_parts,
        host_parts=host_parts,
    )


def _step_bytes(spec: Spec, precision: Precision, step: StepBudget) -> int:
    geometry = spec.geometry
    samples = 4 * geometry.window_samples * step.encoder_rows // geometry.window_rows
    network = spec.encoder_bytes(precision, step.encoder_rows) + spec.decoder_bytes(precision, step.tokens)
    sampler = step.sampled_rows * geometry.vocab_size * SAMPLER_BYTES_A_LOGIT
    step_bytes = int((samples + network + sampler) * (1 + ALLOCATOR_SLACK))
    return max(step_bytes, MIN_CUDA_STEP_BYTES) if precision.is_cuda else step_bytes


def _graph_sizes(sequences: int) -> tuple[int, ...]:
    sizes = (1, 2, 4, 8, 16, *range(32, sequences, 32))
    return (*(size for size in sizes if size < sequences), sequences)


def _grow(plan: Plan, geometry: Geometry, options: EngineOptions, context_tokens: int) -> Plan:
    hardware, cross_pages = plan.hardware, geometry.cross_pages
    fills_budget = options.max_memory_bytes or (hardware.is_cuda and options.gpu_memory_utilization)
    usual_tokens = context_tokens if fills_budget else min(context_tokens, USUAL_CHAT_TOKENS)
    pages = max(plan.step.sequences * (pages_for(usual_tokens) + cross_pages), pages_for(context_tokens))
    queue_bytes = TRANSCRIPTION_QUEUE_BYTES if geometry.cross_attends else CHAT_QUEUE_BYTES
    num_decoders = min(max(MIN_DECODERS, hardware.cores // CORES_A_DECODER), MAX_DECODERS)
    wishes = {
        "page pool": (pages - plan.num_pages) * plan.page_bytes,
        "requests": queue_bytes * (2 if hardware.is_cuda else 1) - plan.queue_bytes,
        "audio decoders": num_decoders * DECODER_BYTES - plan.host_parts["audio decoders"],
    }
    spare_bytes = plan.limit_bytes - plan.limited_bytes
    if hardware.is_cuda:
        grants = _share_out({"page pool": wishes.pop("page pool")}, spare_bytes)
        grants |= _share_out(wishes, int(hardware.host_bytes * DEFAULT_SHARE) - plan.host_bytes)
    else:
        grants = _share_out(wishes, spare_bytes)
    num_pages = plan.num_pages + grants["page pool"] // plan.page_bytes
    decoding_bytes = plan.host_parts["audio decoders"] + grants["audio decoders"]
    num_decoders = max(MIN_DECODERS, decoding_bytes // DECODER_BYTES)
    decoder_bytes = min(DECODER_BYTES, decoding_bytes // num_decoders)
    queue_bytes = plan.queue_bytes + grants["requests"]
    return replace(
        plan,
        num_pages=num_pages,
        context_tokens=min(context_tokens, (num_pages - cross_pages) * PAGE_TOKENS),
        num_decoders=num_decoders,
        decoder_bytes=decoder_bytes,
        queue_bytes=queue_bytes,
        device_parts=plan.device_parts | {"page pool": (num_pages + 1) * plan.page_bytes},
        host_parts=plan.host_parts
        | {"requests": queue_bytes, "audio decoders": num_decoders * decoder_bytes},
    )


def _share_out(wishes: dict[str, int], spare_bytes: int) -> dict[str, int]:
    """Equal shares; what a modest wish leaves over goes to the larger ones."""
    grants: dict[str, int] = {}
    for name in sorted(wishes, key=wishes.__getitem__):
        grants[name] = max(0, min(wishes[name], spare_bytes // (len(wishes) - len(grants))))
        spare_bytes -= grants[name]
    return grants
