"""What the lists of models say of one, even if it has never been loaded."""

from dataclasses import dataclass

from launcher.gateway.upstream import Upstream
from launcher.models.model import Model


@dataclass(frozen=True)
class ModelCard:
    """A model as it is served. Of an attached engine little is known, and the rest is empty or 0."""

    backend: str = ""
    context: int | None = None
    takes_images: bool = False
    calls_tools: bool = False
    thinks: bool = False
    digest: str = ""  # changes when the model's files do
    modified: float = 0  # the time of its newest file
    format: str = ""  # of its weights: gguf, safetensors ...
    family: str = ""  # its architecture, such as llama
    parameters: int = 0
    precision: str = ""  # such as Q4_K_M, 4bit or bfloat16
    tag: str | None = None  # in the name of its GGUF file
    stored_bytes: int = 0
    memory_bytes: int = 0  # while it is loaded: on its devices, and what is offloaded from them
    accelerator_bytes: int = 0  # the part of that which is on accelerators
    model: Model | None = None  # for the details of one model: its shape, presets and files

    @classmethod
    def of_attached(cls, upstream: Upstream) -> "ModelCard":
        """An attached engine does not say whether its model sees or thinks, so the card claims neither."""
        calls_tools = upstream.task == "generate" and "tools" not in upstream.api.missing
        return cls(upstream.backend, upstream.context, calls_tools=calls_tools)
