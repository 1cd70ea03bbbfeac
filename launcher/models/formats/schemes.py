"""Reads each method's `quantization_config` into Schemes."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from launcher.models.quantization import Quantization, Scales, Scheme

Options = Mapping[str, Any]
# A regular expression for the names of layers, and their scheme. The first that matches holds.
Rule = tuple[str, Scheme]
EVERY_LAYER = ""
STRATEGIES: dict[str, Scales] = {
    "tensor": "tensor",
    "channel": "channel",
    "group": "group",
    "tensor_group": "group",
    "block": "block",
}
# Formats of compressed-tensors that follow from the type of the weights.
USUAL_FORMATS = (
    "pack-quantized",
    "float-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
)
NUMBER_IN_NAME = re.compile(r"(?<=\.)\d+(?=\.|$)")


def scheme_finder(stored: Quantization) -> Callable[[str], Scheme]:
    """A function from a quantised layer's name to its scheme."""
    rules = list(_rules(stored))
    patterns = []
    for pattern, scheme in rules:
        with suppress(re.error):
            patterns.append((re.compile(pattern), scheme))
    return lambda name: next((scheme for pattern, scheme in patterns if pattern.match(name)), rules[-1][1])


def main_scheme(stored: Quantization) -> Scheme:
    """The scheme of the layers that the config does not single out."""
    return list(_rules(stored))[-1][1]


def cache_scheme(stored: Quantization | None) -> str | None:
    """The KV cache that the checkpoint asks for, such as "fp8"; "fp8 per-head" if each head has a scale."""
    options = stored.options if stored else {}
    if algorithm := options.get("kv_cache_quant_algo"):
        return str(algorithm).lower()
    table = _table(options.get("kv_cache_scheme"))
    if not table:
        return None
    return _values(table) + (" per-head" if table.get("strategy") == "attn_head" else "")


def _rules(stored: Quantization) -> Iterator[Rule]:
    options = stored.options
    if stored.method == "gptq":
        for pattern, changes in _table(options.get("dynamic")).items():
            if not pattern.startswith("-:"):  # Those layers are not quantised.
                yield pattern.removeprefix("+:"), _gptq({**options, **_table(changes)})
        yield EVERY_LAYER, _gptq(options)
    elif stored.method == "auto-round":
        for name, changes in _table(options.get("extra_config")).items():
            if _number(_table(changes).get("bits"), 0) < 16:
                yield f"{name}$", _auto_round({**options, **_table(changes)})
        yield EVERY_LAYER, _auto_round(options)
    elif stored.method == "compressed-tensors":
        yield from _compressed_tensors(options)
    elif stored.method == "modelopt":
        yield from _modelopt(options)
    elif read := READERS.get(stored.method):
        yield EVERY_LAYER, read(options)
    else:
        yield EVERY_LAYER, Scheme(stored.method, bits=stored.bits)


def _integers(method: str, options: Options, *traits: str | bool) -> Scheme:
    bits = _number(options.get("bits"), 4)
    group = max(0, _number(options.get("group_size"), 128))
    named = tuple(trait for trait in traits if isinstance(trait, str))
    return Scheme(method, f"int{bits}", bits, "group" if group else "channel", group, named)


def _gptq(options: Options) -> Scheme:
    layout = "marlin" if options.get("is_marlin_format") else str(options.get("checkpoint_format") or "gptq")
    return _integers(
        "gptq",
        options,
        options.get("sym") is False and "asymmetric",
        bool(options.get("desc_act")) and options.get("group_size") != -1 and "act-order",
        layout not in ("gptq", "gptq_v2") and f"format={layout}",
    )


def _awq(options: Options) -> Scheme:
    layout = str(options.get("version") or "gemm").lower().rpartition(".")[2]
    is_symmetric = options.get("zero_point") is False
    return _integers("awq", options, is_symmetric and "symmetric", layout != "gemm" and f"format={layout}")


def _auto_round(options: Options) -> Scheme:
    kind = str(options.get("data_type") or "int")
    packing = str(options.get("packing_format") or "auto_round:auto_gptq").removeprefix("auto_round:")
    is_asymmetric = options.get("sym") is False
    scheme = _integers("auto-round", options, is_asymmetric and "asymmetric", f"format={packing}")
    if kind == "int":
        return scheme
    if isinstance(options.get("group_size"), list):
        scheme = replace(scheme, scales="block", group=_block(options["group_size"]))
    return replace(scheme, values=re.sub(r"[_\d]", "", kind) + str(scheme.bits), traits=())


def _fp8(options: Options) -> Scheme:
    block = _block(options.get("weight_block_size"))
    traits = ("activations=static",) if options.get("activation_scheme") == "static" else ()
    return Scheme("fp8", "", 8, "block" if block else "tensor", block, traits)


def _smooth_quant(options: Options) -> Scheme:
    return Scheme("smooth_quant", str(options.get("quant_dtype") or "int8"))


def _bitsandbytes(options: Options) -> Scheme:
    bits = 8 if options.get("load_in_8bit") else 4
    return Scheme("bitsandbytes", f"{bits}-bit", bits)


def _quark(options: Options) -> Scheme:
    tables = _table(options.get("global_quant_config"))
    weights = _table(tables.get("weight"))
    inputs = _table(tables.get("input_tensors"))
    values = str(weights.get("dtype") or "").removesuffix("_e4m3")
    scales = STRATEGIES.get(str(weights.get("qscheme")).removeprefix("per_"), "")
    traits = (f"activations={'dynamic' if inputs.get('is_dynamic') else 'static'}",) if inputs else ()
    return Scheme(
        "quark", values, 4 if "4" in values else 8, scales, _number(weights.get("group_size"), 0), traits
    )


def _compressed_tensors(options: Options) -> Iterator[Rule]:
    general = []
    groups = [_table(group) for group in _table(options.get("config_groups")).values()]
    for group in groups:
        scheme = _compressed_group(options, group)
        targets = group.get("targets")
        for target in map(str, targets if isinstance(targets, list) else ()):
            if target.startswith("re:"):
                yield target.removeprefix("re:"), scheme
            elif "." in target:
                yield f"{re.escape(target)}$", scheme
            else:  # The name of a class, mostly Linear.
                general.append(scheme)
    yield EVERY_LAYER, general[0] if general else _compressed_group(options, groups[0] if groups else {})


def _compressed_group(options: Options, group: Options) -> Scheme:
    weights = _table(group.get("weights"))
    inputs = _table(group.get("input_activations"))
    size = _block(weights.get("block_structure")) or max(0, _number(weights.get("group_size"), 0))
    scales = STRATEGIES.get(str(weights.get("strategy")), "group" if size else "")
    layout = str(group.get("format") or options.get("format"))
    traits = []
    if weights.get("symmetric") is False:
        traits.append("asymmetric")
    if weights.get("actorder") in ("group", "dynamic", True):
        traits.append("act-order")
    if inputs:
        traits.append(f"activations={_values(inputs)}/{'dynamic' if inputs.get('dynamic') else 'static'}")
    if layout not in (*USUAL_FORMATS, "mixed-precision"):
        traits.append(f"format={layout}")
    if _table(options.get("sparsity_config")).get("format", "dense") != "dense":
        traits.append("sparse")
    bits = _number(weights.get("num_bits"), 8)
    values = _values(weights) if weights else ""
    return Scheme(
        "compressed-tensors", values, bits, scales, size if scales in ("group", "block") else 0, tuple(traits)
    )


def _modelopt(options: Options) -> Iterator[Rule]:
    def scheme(table: Options, *traits: str) -> Scheme:
        algorithm = str(table.get("quant_algo") or "").upper()
        return Scheme("modelopt", algorithm, 4 if "4" in algorithm else 8, traits=traits)

    layers = _table(options.get("quantized_layers"))
    if str(options.get("quant_algo")).upper() != "MIXED_PRECISION" or not layers:
        yield EVERY_LAYER, scheme(options)
        return
    # It lists every layer. One rule for each kind of layer and scheme is enough to know what the model holds.
    names: dict[Scheme, list[str]] = {}
    for name, table in layers.items():
        if all(number == "0" for number in NUMBER_IN_NAME.findall(name)[1:]):
            names.setdefault(scheme(_table(table), "mixed"), []).append(re.escape(name))
    for found, patterns in names.items():
        yield f"({'|'.join(patterns)})(\\.|$)", found
    if not names:
        yield EVERY_LAYER, scheme(options)


def _values(table: Options) -> str:
    return f"{'fp' if table.get('type') == 'float' else 'int'}{_number(table.get('num_bits'), 8)}"


def _block(sizes: object) -> int:
    return _number(sizes[-1], 0) if isinstance(sizes, list) and sizes else 0


def _table(value: object) -> Options:
    return value if isinstance(value, dict) else {}


def _number(value: object, default: int) -> int:
    return value if type(value) is int and value else default


READERS: dict[str, Callable[[Options], Scheme]] = {
    "awq": _awq,
    "fp8": _fp8,
    "bitsandbytes": _bitsandbytes,
    "quark": _quark,
    "smooth_quant": _smooth_quant,
}
