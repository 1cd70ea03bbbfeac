"""Whether an engine has a kernel for each quantised layer of a model, and the splits that those take."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from launcher.backend import Dtype, Job, Matrix, Model, Scheme, main_scheme

Tile = tuple[int, int]  # outputs and inputs
SIXTEEN_BITS: tuple[Dtype, ...] = ("bfloat16", "float16")  # all that quantised kernels compute in
OTHER_FILES = "Use a GGUF file of this model, or its 16-bit checkpoint."


@dataclass(frozen=True)
class Kernel:
    name: str
    # A device's part of a matrix must be a whole number of one of these tiles. They are listed for a
    # "whole" matrix, one split by "rows" or by "columns", and each of the "parts" of a joined one.
    tiles: Mapping[str, tuple[Tile, ...]]
    option: str | None = None  # what the engine must be told, to choose it on every machine


def parse_tiles(text: str) -> tuple[Tile, ...]:
    """From a text such as "64x128 128x64"."""
    pairs = (tile.partition("x") for tile in text.split())
    return tuple((int(outputs), int(inputs)) for outputs, _, inputs in pairs)


@dataclass(frozen=True)
class QuantizedLayers:
    job: Job
    matrices: tuple[Matrix, ...]
    find_kernel: Callable[[Scheme, str, Dtype], Kernel | None]  # by scheme, kind of layer and dtype

    def kind(self, matrix: Matrix) -> str:
        return expert_kind(self.job.model) if matrix.split == "experts" else "linear"

    def kernel(self, matrix: Matrix, dtype: Dtype) -> Kernel | None:
        return self.find_kernel(matrix.scheme, self.kind(matrix), dtype) if matrix.scheme else None

    @property
    def dtypes(self) -> tuple[Dtype, ...]:
        """Those in which every layer has a kernel that takes it."""
        return tuple(dtype for dtype in SIXTEEN_BITS if self._takes(dtype))

    @property
    def likely_dtype(self) -> Dtype:
        usable = self.dtypes or SIXTEEN_BITS
        wanted = self.job.settings.dtype or self.job.model.weights.dtype
        return next((dtype for dtype in usable if dtype == wanted), usable[0])

    @property
    def kernels(self) -> list[Kernel]:
        dtype = self.likely_dtype
        return [kernel for matrix in self.matrices if (kernel := self.kernel(matrix, dtype))]

    def require_kernels(self, where_else: Callable[[Scheme, str], str] = lambda *_: "") -> None:
        """Refuse, by its name, a scheme without a kernel. `where_else` says which cards have one."""
        if self.dtypes:
            return
        job = self.job
        for matrix in self.matrices:
            if matrix.scheme and not any(self.kernel(matrix, dtype) for dtype in SIXTEEN_BITS):
                what = "experts" if matrix.split == "experts" else "weights"
                message = f"{job.engine} does not support {matrix.scheme.name} {what}"
                if cards := where_else(matrix.scheme, self.kind(matrix)):
                    message += f" on the {job.device.name}: their kernels are for {cards}"
                job.predict_failure("quantization-unsupported", f"{message}.", OTHER_FILES)
                return
        why = self._objection("float16", devices=1) or self._objection("bfloat16", devices=1)
        why = why or "layers' kernels have no dtype in common"
        message = f"{job.engine} cannot run the model on the {job.device.name}: its {why}."
        job.predict_failure("quantization-unsupported", message, OTHER_FILES)

    def split_objection(self, devices: int) -> str | None:
        """Why the kernels do not take the model over this many tensor-parallel devices. None if they do."""
        return self._objection(self.likely_dtype, devices) if devices > 1 else None

    def only_experts(self) -> "QuantizedLayers":
        return replace(self, matrices=tuple(matrix for matrix in self.matrices if matrix.split == "experts"))

    def _takes(self, dtype: Dtype) -> bool:
        has_kernels = all(self.kernel(matrix, dtype) for matrix in self.matrices)
        return has_kernels and not self._objection(dtype, devices=1)

    def _objection(self, dtype: Dtype, devices: int) -> str | None:
        for matrix in self.matrices:
            kernel = self.kernel(matrix, dtype)
            if kernel and (why := _misfit(self.job.model, matrix, kernel, devices)):
                return why
        return None


def stored_matrices(model: Model) -> tuple[Matrix, ...]:
    """The checkpoint's quantised layers. None for old bitsandbytes weights, which Stoker dequantises."""
    stored = model.weights.quantization
    if stored is None or stored.legacy:
        return ()
    listed = tuple(matrix for matrix in model.weights.matrices if matrix.scheme)
    return listed or _from_config(model, main_scheme(stored))


def matrices_at_load(model: Model, scheme: Scheme) -> tuple[Matrix, ...]:
    """The layers of a 16-bit checkpoint, as an engine that quantises it while loading makes them."""
    listed = tuple(replace(matrix, scheme=scheme) for matrix in model.weights.matrices)
    return listed or _from_config(model, scheme)


def expert_kind(model: Model) -> str:
    """The kind of layer by which the tables list the model's experts."""
    config = model.text_config
    activation = str(
        config.get("mlp_hidden_act") or config.get("hidden_activation") or config.get("hidden_act")
    )
    if model.text_type == "gpt_oss":
        return "gpt-oss experts"
    if activation == "relu2":
        return "ungated experts"
    return "gelu experts" if "gelu" in activation else "experts"


def _from_config(model: Model, scheme: Scheme) -> tuple[Matrix, ...]:
    """The usual layers, for a checkpoint whose tensors have other names or have not been read."""
    shape = model.shape
    matrices = []
    if shape.heads and not shape.has_latent_attention:
        queries = shape.heads * shape.head_size
        keys = shape.kv_heads * shape.head_size
        matrices.append(
            Matrix("attention", "columns", shape.hidden, (queries, keys, keys), scheme, is_qkv=True)
        )
        matrices.append(Matrix("attention output", "rows", queries, (shape.hidden,), scheme))
    if not shape.experts or model.text_config.get("first_k_dense_replace"):
        wide = shape.intermediate
        matrices.append(Matrix("feed-forward layer", "rows", wide, (shape.hidden,), scheme))
        matrices.append(Matrix("feed-forward layer", "columns", shape.hidden, (wide, wide), scheme))
    if shape.experts:
        matrices.append(Matrix("experts", "experts", scheme=scheme))
    return tuple(matrices)


def _misfit(model: Model, matrix: Matrix, kernel: Kernel, devices: int) -> str | None:
    """Why the kernel does not take a device's part of the matrix."""
    is_expert = matrix.split == "experts"
    if is_expert:
        matrix = _last_of_an_expert(model, matrix)
    split = matrix.split if devices > 1 else "whole"
    parts = _outputs_on_device(model, matrix, devices if split == "columns" else 1)
    inputs = matrix.inputs // devices if split == "rows" else matrix.inputs
    unfit = _unfit_tiles(kernel.tiles.get(split), [sum(parts)], inputs)
    if unfit is None and matrix.split == "columns" and len(parts) > 1:
        # On one device, the last part may end within a block.
        unfit = _unfit_tiles(kernel.tiles.get("parts"), parts if devices > 1 else parts[:-1], inputs)

    among = f" among {devices} devices" if devices > 1 else ""
    start = f"{matrix.name} of {sum(matrix.outputs)} x {matrix.inputs} values does not divide{among}"
    group = matrix.scheme.group if matrix.scheme else 0
    cuts_group = split == "rows" and group and inputs % group
    if cuts_group and (unfit is not None or not is_expert):  # Some kernels for experts make smaller groups.
        return f"{start} in whole quantisation groups of {group}"
    if unfit is not None:
        sizes = " or ".join(f"{tile[0]} x {tile[1]}" for tile in unfit) or "none"
        return f"{start} in whole tiles of the {kernel.name} kernel ({sizes})"
    return None


def _unfit_tiles(tiles: tuple[Tile, ...] | None, parts: list[int], inputs: int) -> tuple[Tile, ...] | None:
    """The tiles, if a part with so many outputs is a whole number of none of them."""
    if tiles is None:
        return None
    for outputs in parts:
        if not any(outputs % tile[0] == 0 and inputs % tile[1] == 0 for tile in tiles):
            return tiles
    return None


def _last_of_an_expert(model: Model, experts: Matrix) -> Matrix:
    """The matrix by whose shape the tables list the tiles of experts."""
    shape = model.shape
    latent = model.text_config.get("moe_latent_size")
    outputs = latent if type(latent) is int else shape.hidden
    inputs = shape.expert_intermediate or shape.intermediate
    return Matrix("expert layer", "rows", inputs, (outputs,), experts.scheme)


def _outputs_on_device(model: Model, matrix: Matrix, devices: int) -> list[int]:
    shape = model.shape
    outputs = list(matrix.outputs)
    keys = shape.kv_heads * shape.head_size
    is_joined_qkv = outputs == [shape.heads * shape.head_size + 2 * keys]
    if is_joined_qkv and matrix.split == "columns":
        outputs = [outputs[0] - 2 * keys, keys, keys]
    parts = [part // devices for part in outputs]
    if (matrix.is_qkv or is_joined_qkv) and outputs[1:] == [keys, keys] and keys:
        parts[1:] = [part // min(devices, shape.kv_heads) for part in outputs[1:]]
    return parts
