"""What vLLM adds to tensor parallelism: pipeline stages, data-parallel copies and several nodes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from launcher.backend import Job, Layout, Setup, divides_experts, options


def layouts(job: Job, tensor_parallel: Sequence[Layout]) -> list[Layout]:
    offered = list(tensor_parallel)
    if not job.draft:  # A draft model cannot be pipelined.
        offered += _pipelines(job, widths=[layout.devices for layout in tensor_parallel])
    count = len(job.devices)
    # The copies divide the experts' weights among them.
    if count > 1 and job.settings.nodes == 1 and divides_experts(job.model, count):
        offered.append(Layout(count, copies=count))
    return [replace(layout, nodes=job.settings.nodes) for layout in offered]


def node_options(job: Job, setup: Setup) -> tuple[str, ...]:
    if setup.nodes == 1:
        return ()
    rank = job.settings.node_rank or 0
    leader = job.settings.leader or "127.0.0.1"
    return options(nnodes=setup.nodes, node_rank=rank, master_addr=leader, headless=rank > 0)


def _pipelines(job: Job, widths: list[int]) -> Iterator[Layout]:
    """Only for device counts that tensor parallelism cannot use, since that is faster."""
    for count in range(1, len(job.devices) + 1):
        if count > widths[-1] or (job.settings.devices and count not in widths):
            stages = count // max(width for width in widths if count % width == 0)
            if stages * job.settings.nodes <= job.model.shape.layers:
                yield Layout(count, stages)
