"""The flags of llama-server that `serve tune` tries."""

from collections.abc import Iterator

from launcher.backend import Job, Knob, Setup, thread_counts

from .drafting import LOOKUP_TOKENS
from .install.binary import LlamaServer
from .server_flags import ALIASES, UserFlags
from .sizing import memory

STEPS_ON_A_CPU = (128, 256, 512, 1024)  # A small step stays in the CPU's caches.
STEPS_ON_A_GPU = (2048, 1024, 512, 256)
DRAFT_LENGTHS = (5, 2, 8)
LOOKUP_LENGTHS = (16,)


def knobs_for(job: Job, setup: Setup, server: LlamaServer) -> Iterator[Knob]:
    given = UserFlags(job.settings.engine_args)
    planned = memory.cache_for(job, setup).flags
    usual = UserFlags(())
    on_cpu = setup.device.kind == "cpu"
    methods = () if setup.speculation.by_arguments else setup.speculation.methods

    def knob(name: str, flag: str, default: object, choices: tuple[object, ...]) -> Knob:
        return Knob.of(name, (flag, *ALIASES.get(flag, ())), given, default, choices)

    if on_cpu or setup.spills:
        yield knob("threads", "--threads", job.machine.cores, tuple(thread_counts(job.machine.cores)))
    # In older builds it is a switch. A quantised cache cannot do without it.
    if server.has_flag("--cache-ram") and min(given.cache_bits(setup.cache_bits)) >= 16:
        yield knob("flash-attention", "--flash-attn", "auto", ("off",))
    step = usual.step_tokens if given.has("--ubatch-size") else planned.step_tokens
    steps = STEPS_ON_A_CPU if on_cpu else STEPS_ON_A_GPU
    if not job.model.vision:  # Some models must read a whole image in one step.
        yield knob(
            "batch", "--ubatch-size", step, tuple(size for size in steps if size <= planned.batch_tokens)
        )
    if ("draft" in methods or "mtp" in methods) and server.has_flag("--spec-draft-n-max"):
        length = usual.draft_tokens if given.has("--spec-draft-n-max") else planned.draft_tokens
        yield knob("draft-tokens", "--spec-draft-n-max", length, DRAFT_LENGTHS)
    if "ngram" in methods and server.has_flag("--spec-ngram-simple-size-m"):
        yield knob("lookup-tokens", "--spec-ngram-simple-size-m", LOOKUP_TOKENS, LOOKUP_LENGTHS)
