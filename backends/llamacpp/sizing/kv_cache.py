"""The cache as llama.cpp allocates it, and the copies of it that the server keeps in main memory."""

from collections import defaultdict
from typing import NamedTuple

from launcher.backend import MIB, Job, Model, Setup

from ..conversion.fidelity import carried_window
from ..server_flags import UserFlags

CELL_PADDING = 256
STATE_BYTES = 4  # always float32
MOST_CHECKPOINTS = 8  # for each slot; its own default is 32
# Of other families it gives every layer the whole cache, whatever their config says: Phi-3, Qwen2.
KEEP_THEIR_WINDOWS = """
    afmoe cohere2 cohere2_moe exaone4 exaone_moe gemma2 gemma3_text gemma3n_text gemma4_text gpt_oss laguna
    llama4_text mellum mimo_v2 mimo_v2_flash olmo3 plamo3 step3p5
""".split()
EXPAND_THEIR_LATENTS = ("minicpm3", "plm")


class LayerKind(NamedTuple):
    """What some layers keep for each token."""

    values: int
    window: int  # 0: every token
    is_keys_alone: bool


class KvCache:
    def __init__(self, job: Job, setup: Setup, flags: UserFlags, room_for_copies: int | None = None) -> None:
        """`room_for_copies` limits the checkpoints and the prompt cache together, which only save time."""
        self._room_for_copies = job.machine.memory_total if room_for_copies is None else room_for_copies
        self.job = job
        self.setup = setup
        self.flags = flags
        self._kinds = _layers_by_kind(job.model, _slides(job.model, setup) and not flags.has("--swa-full"))
        self._key_bits, self._value_bits = self.flags.cache_bits(setup.cache_bits)
        # Either all slots share one stream of cells, or each has its own.
        self.streams = 1 if self.flags.shares_cache else setup.concurrency
        self.tokens = max(setup.cache_tokens, self.streams * setup.context)
        self.cells = _padded(_padded(self.tokens) // self.streams)  # in each stream
        self.layer_bytes = self._bytes_by_layer()

    @property
    def widening_bytes(self) -> int:
        """The 16-bit copy of one layer of a quantised cache, which is made to read a prompt."""
        if min(self._key_bits, self._value_bits) >= 16:
            return 0
        widest = max((kind.values for kind in self._kinds if not kind.window), default=0)
        return 2 * widest * self.cells

    @property
    def widest_layer_bytes(self) -> int:
        """The cache of the widest layer, if that attended to every token."""
        return max((self._bytes(kind, self.cells * self.streams) for kind in self._kinds), default=0)

    @property
    def token_bytes(self) -> int:
        """What one token takes in the layers that keep every token."""
        full = ((kind, layers) for kind, layers in self._kinds.items() if not kind.window)
        return sum(len(layers) * self._bytes(kind, 1) for kind, layers in full)

    @property
    def prompt_cache_bytes(self) -> int:
        """--cache-ram, for the prompts of earlier requests. Its default is 8 GiB on any machine."""
        if (asked := self.flags.integer("--cache-ram")) is not None and asked >= 0:
            return asked * MIB
        if self.job.model.pooling:
            return 0
        left = max(0, self._room_for_copies - self.checkpoint_bytes)
        return min(sum(self.layer_bytes) // 4, self.job.machine.memory_total // 16, left)

    @property
    def checkpoint_bytes(self) -> int:
        """The server's copies of sliding windows and recurrent states, which it cannot roll back."""
        if (asked := self.flags.integer("--ctx-checkpoints")) is not None:
            return max(0, asked) * self._checkpoint_of_every_slot()
        if self.job.model.pooling:
            return 0
        device = self.setup.device
        share = 16 if device.kind == "cpu" or device.integrated else 8  # There the weights need it more.
        room = min(self.job.machine.memory_total // share, self._room_for_copies)
        return min(MOST_CHECKPOINTS * self._checkpoint_of_every_slot(), room)

    @property
    def checkpoints(self) -> int | None:
        """The number of those copies for each slot. None if this model needs none."""
        each = self._checkpoint_of_every_slot()
        return self.checkpoint_bytes // each if each else None

    def _bytes_by_layer(self) -> list[int]:
        shape = self.job.model.shape
        slots = self.setup.concurrency
        sizes = [0] * shape.layers
        for kind, layers in self._kinds.items():
            cells = self.cells
            if kind.window:
                cells = min(cells, _padded(kind.window * slots // self.streams + self.flags.step_tokens))
            for layer in layers:
                sizes[layer] += self._bytes(kind, cells * self.streams)
        # To take back wrong guesses of its heads or a drafter, it keeps the state as it was after each.
        methods = self.setup.speculation.methods
        takes_back = "mtp" in methods or ("draft" in methods and self.job.for_draft().model.drafts_by)
        copies = slots * (1 + self.flags.draft_tokens if takes_back else 1)
        for state in shape.states:
            sizes[state.layer] += STATE_BYTES * copies * (state.convolution_values + state.state_values)
        return sizes

    def _checkpoint_of_every_slot(self) -> int:
        slots = self.setup.concurrency
        windows = sum(
            len(layers) * self._bytes(kind, min(self.tokens, slots * min(kind.window, self.setup.context)))
            for kind, layers in self._kinds.items()
        )
        states = sum(state.convolution_values + state.state_values for state in self.job.model.shape.states)
        return windows + STATE_BYTES * slots * states

    def _bytes(self, kind: LayerKind, cells: int) -> int:
        bits = self._key_bits if kind.is_keys_alone else (self._key_bits + self._value_bits) / 2
        return int(kind.values * cells * bits) // 8


def _slides(model: Model, setup: Setup) -> bool:
    """Whether llama.cpp keeps only a window of the layers that have one."""
    if model.weights.format == "gguf" or model.text_type in KEEP_THEIR_WINDOWS:
        return True
    return 0 < carried_window(model) < setup.context


def _layers_by_kind(model: Model, slides: bool) -> dict[LayerKind, list[int]]:
    """Group the layers by what llama.cpp caches for them, which may be more than config.json needs."""
    shape = model.shape
    is_gguf = model.weights.format == "gguf"
    if not is_gguf and shape.caches and model.text_type in EXPAND_THEIR_LATENTS:
        values = shape.expanded_kv_bytes_per_token // (2 * len(shape.caches))
        return {LayerKind(values, 0, False): [cache.layer for cache in shape.caches]}
    index = model.text_config.get("index_head_dim")
    kinds = defaultdict[LayerKind, list[int]](list)
    for cache, layers in shape.layers_by_cache.items():
        kinds[LayerKind(cache.values, cache.window if slides else 0, cache.kind == "latent")] += layers
        # Sparse attention chooses its tokens by a further key.
        if isinstance(index, int) and index > 0 and not cache.window:
            kinds[LayerKind(index, 0, True)] += layers
    return kinds


def _padded(cells: int) -> int:
    return -(-cells // CELL_PADDING) * CELL_PADDING
