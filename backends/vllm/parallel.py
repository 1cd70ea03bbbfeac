"""What vLLM adds to tensor parallelism: pipeline stages, data-parallel copies and several nodes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from launcher.backend import Job, Layout, Setup, divides_experts, options, tensor_parallel_objection

from . import quantization
from .releases import Release

VOCABULARY_PADDING = 64
EXPERT_PARALLEL_FLAGS = ("--enable-expert-parallel", "-ep", "--no-enable-expert-parallel")


def split_objection(job: Job, release: Release, devices: int) -> str | None:
    model = job.model
    stored = model.weights.quantization
    layers = quantization.layers(job, release.kernels, job.settings.quantize)
    if why := tensor_parallel_objection(model, devices, whole_groups=not layers.matrices):
        return why
    if job.draft and (why := tensor_parallel_objection(job.draft, devices)):
        return f"draft's {why}"
    if devices > 1 and stored and stored.method == "bitsandbytes" and not stored.legacy:
        return "bitsandbytes weights cannot be divided among devices"
    vocabulary = model.shape.vocabulary
    if (vocabulary + -vocabulary % VOCABULARY_PADDING) % devices:
        return f"vocabulary of {vocabulary} tokens does not divide among {devices} devices"
    return layers.split_objection(devices)


def layouts(job: Job, release: Release, tensor_parallel: Sequence[Layout]) -> list[Layout]:
    offered = list(tensor_parallel)
    has_pipelines = job.model.architecture not in release.kernels.facts["without_pipelines"]
    if has_pipelines and not job.draft:  # A draft model cannot be pipelined.
        offered += _pipelines(job, widths=[layout.devices for layout in tensor_parallel])
    count = len(job.devices)
    # The copies divide the experts' weights among them.
    can_share = _shares_experts(job, release, count) or is_expert_parallel(job, count)
    if count > 1 and job.settings.nodes == 1 and can_share:
        offered.append(Layout(count, copies=count))
        if job.preference == "throughput":  # Copies of a model that is split, the most first.
            widths = [layout.devices for layout in tensor_parallel if 1 < layout.devices < count]
            offered += [Layout(count, copies=count // width) for width in widths if count % width == 0]
    nodes = job.settings.nodes if has_pipelines else 1  # Each node is a stage.
    return [replace(layout, nodes=nodes) for layout in offered]


def is_expert_parallel(job: Job, devices: int) -> bool:
    """Whether each of a stage's devices gets whole experts, in place of a part of every one."""
    experts = job.model.shape.experts
    if not experts or devices == 1:
        return False
    if job.arguments.has(*EXPERT_PARALLEL_FLAGS):
        return not job.arguments.has(EXPERT_PARALLEL_FLAGS[-1])
    is_on_cards = job.device.kind != "cpu" and job.settings.nodes == 1
    return job.preference == "throughput" and is_on_cards and experts % devices == 0


def performance_mode(job: Job) -> str | None:
    ours = "throughput" if job.preference == "throughput" and not job.model.pooling else None
    return job.arguments.text("--performance-mode") or ours


def throughput_options(job: Job, setup: Setup) -> tuple[str, ...]:
    return job.arguments.other_options(
        {"--enable-expert-parallel": EXPERT_PARALLEL_FLAGS},
        enable_expert_parallel=is_expert_parallel(job, len(setup.devices) // setup.stages),
        performance_mode=performance_mode(job),
    )


def node_options(job: Job, setup: Setup) -> tuple[str, ...]:
    if setup.nodes == 1:
        return ()
    rank = job.settings.node_rank or 0
    leader = job.settings.leader or "127.0.0.1"
    return options(nnodes=setup.nodes, node_rank=rank, master_addr=leader, headless=rank > 0)


def _shares_experts(job: Job, release: Release, devices: int) -> bool:
    experts = quantization.layers(job, release.kernels, job.settings.quantize).only_experts()
    return divides_experts(job.model, devices) and not experts.split_objection(devices)


def _pipelines(job: Job, widths: list[int]) -> Iterator[Layout]:
    """Only for device counts that tensor parallelism cannot use, since that is faster."""
    for count in range(1, len(job.devices) + 1):
        if count > widths[-1] or (job.settings.devices and count not in widths):
            stages = count // max(width for width in widths if count % width == 0)
            if stages * job.settings.nodes <= job.model.shape.layers:
                yield Layout(count, stages)
