"""Chooses among the attention kernels that a release offers for a model on a card.

FlashInfer's are compiled on first use with whatever toolkit is there, and FlashAttention 2 needs a driver
as new as the wheel's compiler on cards after Ada. Triton's need neither.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from launcher.backend import Job, Model, cache_scheme

from .. import common
from ..kernel_tables import KernelTable

WITH_ALIBI = ("baichuan", "bloom", "jais", "mpt")
# These attend both ways over an image.
PREFIX_MODELS = ("bagel", "gemma3", "molmo2", "moondream3", "paligemma", "shieldgemma2")
COMPILED_ON_USE = ("FLASHINFER", "TOKENSPEED")
# The head sizes of the tables: those for which kernels are specially made, and those that stand for the rest.
SPECIAL_SIZES = (32, 64, 128, 256, 320, 512, 576)
MULTIPLES_OF_8 = (24, 248, 504, 568)
OTHER_SIZES = (20, 100)
WIDEST_HEAD_OF_FLASH_4 = 128


@dataclass(frozen=True)
class Attention:
    job: Job
    table: KernelTable
    has_flash_2: bool  # the driver runs it
    has_flash_4: bool
    dtype: str
    cache_bits: int

    @property
    def offered(self) -> list[str]:
        """The kernels that meet all of the model's demands, in vLLM's order."""
        first, *others = self._offers()
        return [kernel for kernel in first if all(kernel in other for other in others)]

    @property
    def ready(self) -> list[str]:
        """Those that work without a CUDA toolkit."""
        return [kernel for kernel in self.offered if self._is_ready(kernel)]

    @property
    def option(self) -> str | None:
        """The value of --attention-backend. None where vLLM's own choice works, or is the only one."""
        if has_own_kernels(self.job.model, self.table) or not self.ready:
            return None
        own_choices = [offer[0] for offer in self._offers()]
        # It looks at more than the tables list, and would take FlashInfer before Triton or on a B200.
        may_differ = self.job.device.capability[0] == 10 or self.ready[0] == "TRITON_ATTN"
        return self.ready[0] if may_differ or not all(map(self._is_ready, own_choices)) else None

    def _offers(self) -> Iterator[list[str]]:
        card = self.table.card(self.job.device.capability)
        rows = [
            row
            for row in self.table.attention
            if card in row["cards"] and self.dtype in row["dtypes"] and self.cache_bits in row["cache_bits"]
        ]
        for demand in demands(self.job.model):
            kernels: dict[str, list[int]] = next(
                (row["kernels"] for row in rows if row["demand"] == demand), {}
            )
            for size in map(_listed_size, _head_sizes(self.job.model)):
                yield [kernel for kernel, sizes in kernels.items() if size in sizes]

    def _is_ready(self, kernel: str) -> bool:
        model = self.job.model
        if any(name in kernel for name in COMPILED_ON_USE):
            return False
        if kernel != "FLASH_ATTN":
            return True
        major = self.job.device.capability[0]
        has_alibi = model.text_type in WITH_ALIBI or bool(model.text_config.get("alibi"))
        if major == 10:
            suits_flash_4 = common.widest_head(model) <= WIDEST_HEAD_OF_FLASH_4 and not has_alibi
            return self.has_flash_4 and suits_flash_4 and self.cache_bits == 16
        if major == 9 and not has_alibi:  # FlashAttention 3 does not mask images in an FP8 cache.
            return not (model.vision and self.cache_bits == 8)
        return self.has_flash_2 and self.cache_bits == 16


def listed_as(model: Model, table: KernelTable) -> str:
    """The architecture's name in the table: its own, its language model's, or GLM's for sparse attention."""
    name = model.architecture
    for listed in (name, name.replace("ForConditionalGeneration", "ForCausalLM")):
        if listed in table.architectures:
            return listed
    return "GlmMoeDsaForCausalLM" if "index_topk" in model.text_config else name


def has_own_kernels(model: Model, table: KernelTable) -> bool:
    """Whether it has no attention, or the table of architectures says where it runs."""
    return listed_as(model, table) in table.architectures or not model.shape.heads


def demands(model: Model) -> list[str]:
    """What the model needs of an attention kernel, in the tables' words."""
    if model.shape.has_latent_attention:
        return ["latent"]
    found = []
    if model.config.get("is_mm_prefix_lm", model.model_type in PREFIX_MODELS):
        found.append("images")
    if model.text_type == "gpt_oss" or any(
        value for key, value in model.text_config.items() if "sink" in key
    ):
        found.append("sinks")
    if cache_scheme(model.weights.quantization) == "fp8 per-head":
        found.append("scales by head")
    return found or ["plain"]


def _head_sizes(model: Model) -> list[int]:
    latents = [cache.head_values for cache in model.shape.layers_by_cache if cache.kind == "latent"]
    return latents or [model.shape.head_size, common.widest_head(model)]


def _listed_size(size: int) -> int:
    if size in SPECIAL_SIZES:
        return size
    if size % 8:
        return OTHER_SIZES[0] if size < SPECIAL_SIZES[0] else OTHER_SIZES[1]
    return next((listed for listed in MULTIPLES_OF_8 if listed >= size), MULTIPLES_OF_8[-1])
