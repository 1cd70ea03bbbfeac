"""Turns the trials of survey.py into backends/architectures/llamacpp-keys.json: table.py OUT > FILE."""

import json
import re
import sys
from itertools import groupby
from pathlib import Path

from recipes import ALIKE, FULL, SIZES, SLIDING, UNSTATED

WINDOW_KEYS = re.compile("window|attention_chunk|layer_types")
YARN_KEYS = ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate")
DERIVED = {"head_dim": "hidden/heads", "n_inner": "4*hidden"}  # by the model, if its config has None
# A trial that changes one of these alone misleads. Each has the rule that the engine's source gives, if any.
LAYERS_PAST_20 = {"equals": "layers past 20", "default": 15}
CAUSAL = {"only": [None, False]}
COUPLED = {
    "flint": {"layer_types": None},  # with no_rope_layer_indices
    "gemma": {"use_bidirectional_attention": CAUSAL},  # with the kernel for attention
    "gemma2": {"head_dim": None, "use_bidirectional_attention": CAUSAL},  # with query_pre_attn_scalar
    "gemma3_text": {"head_dim": None},
    "gemma3n_text": {"intermediate_size": None, "num_kv_shared_layers": LAYERS_PAST_20},
    "gemma4_text": {"head_dim": None, "num_kv_shared_layers": None},  # with the sizes and kinds of layers
    "gemma4_unified_text": {"head_dim": None, "num_kv_shared_layers": None},
    "granite_swa": {"layer_rope_theta": None},  # with rope_theta
    "granitemoe_swa": {"layer_rope_theta": None},
    "laguna": {"gating": None, "layer_types": {"patterns": [[[], [FULL]], [[], [FULL, *[SLIDING] * 3]]]}},
    "llama4_text": {  # with a text of 8192 tokens
        "num_local_experts": None,
        "attn_scale": {"only": [0.1], "default": 0.1},
        "attn_temperature_tuning": {"only": [True, 4], "default": True},
    },
    "minicpm3": {
        "rope_parameters.rope_type": {"only": ["default", "linear", "longrope"], "default": "default"}
    },
    "muse_glimmer_text": {"layer_rope_theta": None},
    "stablelm": {"qk_layernorm": None},
}
WITH_FIRST_LAYERS_APART = ("activation_sparsity_pattern", "mlp_layer_types")
ROUNDING = 0.002


def row_of(name, report):
    """What the planner must know of one architecture."""
    if "unbuilt" in report or "stops" in report["base"][0]:
        return {"class": report["class"], "outcome": "not compared"}
    if max(report["base"][0]["distances"]) >= ALIKE:
        return {"class": report["class"], "outcome": "differs"}
    rules = {}
    for key, trials in groupby(sorted(report["trials"], key=lambda t: t["key"]), key=lambda t: t["key"]):
        if key in COUPLED.get(name.partition("@")[0], {}):
            if rule := COUPLED[name.partition("@")[0]][key]:
                rules[key] = rule
        elif rule := _rule(key, list(trials), report):
            names = [
                name for pair in report["aliases"].items() if key in pair for name in pair if name != key
            ]
            rules[key] = rule | ({"names": names} if names else {})
    return {"class": report["class"], "outcome": "alike", "keys": rules}


def _agreement(trial, report):
    """For each prefix, whether every build that runs the unchanged miniature agrees with transformers."""
    agrees = [True] * len(trial["effect"])
    for base, build in zip(report["base"], trial["builds"], strict=False):
        if "distances" in base:
            tolerance = min(ALIKE, max(ROUNDING, 5 * max(base["distances"])))
            found = build.get("distances", [1] * len(agrees))
            agrees = [so_far and distance < tolerance for so_far, distance in zip(agrees, found, strict=True)]
    return agrees


def _rule(key, trials, report):
    kept = [trial["value"] for trial in trials if all(_agreement(trial, report))]
    lost = [trial for trial in trials if trial["value"] not in kept]
    before = trials[0]["before"]
    if key.endswith(".rope_type"):
        return {"only": [before, *kept], "default": before}
    if key.rpartition(".")[2] in YARN_KEYS:  # The planner takes their usual values for None.
        values = [trial["value"] for trial in lost]
        if values == [None]:
            return {"never": [None]}
        is_required = any(trial["value"] is None for trial in trials)
        return {"only": [1.0 if is_required else None]} if lost else None
    if key == "is_causal":
        return {"only": [True], "default": True}
    is_text = isinstance(before, str) and any(max(trial["effect"]) for trial in trials)
    if not lost and not is_text:
        return None
    default = (
        before if "." in key else report["defaults"].get(key, None if key in report["config"] else before)
    )
    rule = _accepted(
        key, before, default, [None if value == UNSTATED else value for value in kept], lost, report
    )
    if rule is None:
        return None
    if default is not None and (key in report["defaults"] or "equals" not in rule):
        rule["default"] = default
    if any(trial["value"] == UNSTATED for trial in lost):
        rule["must_be_stated"] = True
    changing = [trial for trial in lost if "distances" in trial["builds"][0]]
    if WINDOW_KEYS.search(key) and changing and all(_agreement(trial, report)[0] for trial in changing):
        window = "attention_chunk_size" if "attention_chunk_size" in report["defaults"] else "sliding_window"
        rule["within"] = [window, report["defaults"].get(window)]
    return rule


def _accepted(key, before, default, kept, lost, report):
    """The values that a rule lets pass. None where a loss shows only as a failure, and has no plain bound."""
    changed = [trial for trial in lost if trial["value"] != UNSTATED]
    values = [trial["value"] for trial in changed]
    is_silent = any("distances" in trial["builds"][0] for trial in changed)
    if isinstance(before, list):
        return _accepted_lists(key, before, kept, values, report) if is_silent else None
    if key in DERIVED and key not in report["config"]:
        return {"equals": DERIVED[key]}
    if type(before) not in (int, float):
        return {"only": [before, *kept]}
    if not any(values):
        return {"never": values}
    if before != default and (relation := _relation(key, before, report["config"])):
        return {"equals": relation}
    is_size = type(before) is int and (before > 1 or before != default)
    if is_size and not is_silent:
        return None
    if key in SIZES and before > 2 and before != default:
        print(report["class"], key, "is lost, and follows from no other size", file=sys.stderr)
        return None
    return {"only": [before, *kept]}


def _accepted_lists(key, before, kept, lost, report):
    if len(before) != report["config"].get("num_hidden_layers"):
        return {"only": [before]}
    if any(len(set(map(str, value))) > 1 for value in kept if value):  # It follows other patterns.
        return {"never_all": [value[0] for value in lost if len(set(value)) == 1]}
    return {"patterns": [_pattern(key, each) for each in (before, *kept) if each]}


def _relation(key, value, config):
    """The name, in losses.py, of the size that llama.cpp takes for this one."""
    hidden = config.get("hidden_size") or config.get("n_embd") or config.get("d_model")
    heads = config.get("num_attention_heads") or config.get("n_head") or config.get("n_heads") or 1
    sizes = {}
    if key == "linear_key_head_dim":
        sizes = {"linear_value_head_dim": config["linear_value_head_dim"]}
    elif key == "linear_value_head_dim":
        sizes = {"linear_key_head_dim": config["linear_key_head_dim"]}
    elif re.search("head_dim|query_pre_attn", key):
        sizes = {"head_size": config.get("head_dim"), "hidden/heads": hidden // heads}
    elif "heads" in key:
        sizes = {"heads": heads}
    elif re.search("inter|inner|ffn", key):
        sizes = {"4*hidden": 4 * hidden}
    elif key == "max_window_layers":
        sizes = {"layers": config["num_hidden_layers"]}
    if key == "head_dim":
        del sizes["head_size"]
    return next((name for name, size in sizes.items() if size == value), None)


def _pattern(key, kinds):
    """The shortest description of a list: how it starts, and what repeats from there on."""
    starts = range(len(kinds) - 1, -1, -1) if key in WITH_FIRST_LAYERS_APART else [0]
    for length in range(1, len(kinds) + 1):
        for start in (start for start in starts if start < length):
            cycle = kinds[start:length]
            if all(kind == cycle[index % len(cycle)] for index, kind in enumerate(kinds[start:])):
                return [kinds[:start], cycle]
    raise AssertionError("The whole list describes itself.")


def main(folder):
    rows = {
        path.stem: row_of(path.stem, json.loads(path.read_text()))
        for path in sorted(Path(folder).glob("*.json"))
    }
    lines = (f"{json.dumps(name)}: {json.dumps(rows[name])}" for name in sorted(rows))
    print("{\n" + ",\n".join(lines) + "\n}")


if __name__ == "__main__":
    main(sys.argv[1])
