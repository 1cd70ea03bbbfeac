"""What a plan says of the state that a model keeps while it is unloaded."""

from typing import Any

from launcher.backend import keeps_conversations, may_be_unloaded
from launcher.backend.swapping import state_folder_bound, state_memory_bound
from launcher.planning.fit import limit, shares
from launcher.planning.plan import Plan
from launcher.units import size


def state_as_json(plan: Plan) -> dict[str, Any] | None:
    summary = describe_state(plan)
    if summary is None:
        return None
    launch = plan.preview()
    memory = 0
    if launch.sleep:
        memory = launch.sleep.host_bytes
    elif launch.conversations:
        memory = state_memory_bound(plan.job.settings, plan.job.machine.memory_total)
    return {"summary": summary, "memory": memory}


def _room_beside(plan: Plan) -> int:
    """The saved state that this model can load beside. In an unused cache, it needs its size again."""
    left = limit.room_beside_margins(plan.job)[shares.HOST] - shares.taken_by(plan)[shares.HOST]
    unused_cache = plan.memory.kv_cache if plan.support.fills_cache_lazily else 0
    return max(0, left, (left + unused_cache) // 2)


def describe_state(plan: Plan) -> str | None:
    """None if the model is never unloaded, or has nothing to keep."""
    settings = plan.job.settings
    machine = plan.job.machine
    if not (settings.state_folder or may_be_unloaded(settings)):
        return None
    launch = plan.preview()
    if launch.sleep:
        on_host = size(plan.memory.host + launch.sleep.host_bytes)
        on_device = size(launch.sleep.device_bytes)
        return f"the engine sleeps while {on_host} of main memory and {on_device} of each card are spare"
    if plan.model.pooling:
        return None
    if not keeps_conversations(settings, machine):
        return "conversations are read again after an unload, unless --state-folder names a place for them"
    if not launch.conversations:
        return "conversations are read again after an unload: this engine cannot save them for this model"
    if settings.state_folder:
        bound = size(state_folder_bound(settings))
        return f"conversations are saved in {settings.state_folder}, up to {bound} for all models"
    most = state_memory_bound(settings, machine.memory_total)
    spare = _room_beside(plan)
    beside = f", of which {size(spare)} fits beside this one" if spare < most else ""
    return f"an unload keeps conversations in main memory: up to {size(most)} for all models{beside}"
