"""The batch sizes and the draft length of a setup, as flags beside the user's. Memory is sized from these."""

from launcher.backend import Job, Setup

from . import drafting, pooling_models
from .server_flags import BATCH_TOKENS, UserFlags


def planned_flags(job: Job, setup: Setup) -> tuple[UserFlags, Setup]:
    """The flags, and the setup with the cache that they need. The user's own values stay."""
    if job.model.pooling:
        return pooling_models.with_batch(job, setup)
    given = UserFlags(job.settings.engine_args)
    step = given.count("--ubatch-size") or setup.step_tokens
    ours = given.other_options(
        {},
        batch_size=step if step > BATCH_TOKENS else None,  # The engine would cut a step down to a batch.
        ubatch_size=setup.step_tokens or None,
        spec_draft_n_max=drafting.planned_length(setup.speculation),
    )
    return UserFlags((*ours, *given.words)), setup
