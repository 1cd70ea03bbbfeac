"""Makes a model's card from its plan."""

from contextlib import suppress

from launcher.gateway.model_card import ModelCard
from launcher.models.formats.gguf_tags import tags_in_names
from launcher.models.model import Model
from launcher.planning.plan import Plan


def card_of(plan: Plan) -> ModelCard:
    """Reads no file, so it is cheap enough for every model of a long list."""
    model = plan.model
    weights = model.weights
    reasoning = model.reasoning
    generates = plan.task == "generate"
    setup = plan.setup
    on_devices = plan.memory.total * len(setup.devices)
    offloaded = plan.memory.host if setup.spills else 0
    return ModelCard(
        backend=plan.backend_name,
        context=setup.context,
        takes_images="images" in plan.abilities,
        calls_tools=generates and "tools" in plan.abilities and model.shows_tools,
        thinks=generates and bool(reasoning.markers or reasoning.switches or reasoning.efforts),
        digest=model.origin.identity,
        modified=_modified(model),
        format=weights.format,
        family=model.model_type,
        parameters=weights.parameters,
        precision=plan.quantization or (weights.dtype if weights.format == "gguf" else setup.dtype),
        tag=next(iter(tags_in_names(weights.files)), None),
        stored_bytes=weights.stored_bytes + weights.projector_bytes,
        memory_bytes=on_devices + offloaded,
        accelerator_bytes=0 if setup.device.kind == "cpu" else on_devices,
        model=model,
    )


def _modified(model: Model) -> float:
    """The time of the newest file, or 0 before the download."""
    origin = model.origin
    with suppress(OSError):
        return max(((origin.folder / name).stat().st_mtime for name in origin.files.values()), default=0)
    return 0
