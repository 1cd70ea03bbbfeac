"""Finds the config keys that a conversion to GGUF loses, by changing each in a miniature of each architecture.

Run it with the transformers engine's Python: survey.py TREE OUT SERVER [SERVER ...] --only [TYPE ...].
It writes the trials of each architecture to OUT/TYPE.json, and skips those that are there.
"""

import argparse
import copy
import json
import logging
import os
import sys
import tempfile
import warnings
from pathlib import Path

os.environ["TQDM_DISABLE"] = "1"

import miniatures
import mutations
import torch
import transformers
from probes import NotConverted, Prober, distances
from recipes import ALIKE, SLIDING, UNSTATED
from transformers import CONFIG_MAPPING


class Survey:
    def __init__(self, name, outer_type, prober):
        self.outer_type = outer_type
        self.prober = prober
        self.text = miniatures.text_config(name)
        self.config_class = CONFIG_MAPPING[self.text["model_type"]]

    def run(self):
        config = miniatures.whole_config(self.outer_type, self.text)
        report = {"class": config["architectures"][0], "config": self.text}
        report["defaults"] = miniatures.defaults_of(self.config_class)
        try:
            with mutations.reading_of(self.config_class) as read:
                model = miniatures.build(config)
                self.reference = self.prober.in_transformers(model)
        except Exception as error:
            return report | {"unbuilt": repr(error)[:200]}
        report["base"] = self.compare(model, config, self.reference)
        if not self.is_close(report["base"][0]):
            return report
        parsed = model.config.get_text_config()
        self.model_class = type(model)
        report["aliases"] = self.config_class.attribute_map
        report["trials"] = [*self.key_trials(parsed, read), *self.rope_trials(parsed)]
        return report

    def key_trials(self, parsed, read):
        stated = vars(parsed)
        for key in mutations.keys_of(parsed, self.text, read):
            value = self.text.get(key, stated.get(key))
            if key not in self.text and key not in stated:
                value = mutations.assumed_value(key, parsed, self.model_class)
            if isinstance(self.text.get(key), dict):
                yield from self.table_trials(key, getattr(parsed, key, None))
                continue
            if key in self.text and getattr(self.config_class, key, 0) is None:
                yield from self.trial(key, value, UNSTATED, {key: None})
            for other in mutations.values_for(key, value, parsed, self.model_class):
                changes = {key: other}
                if key == "layer_types" and SLIDING in str(other) and "use_sliding_window" in stated:
                    changes["use_sliding_window"] = True
                yield from self.trial(key, value, other, changes)

    def table_trials(self, name, table):
        if not isinstance(table, transformers.PreTrainedConfig) or name == "vq_config":
            return
        for key in mutations.keys_of(table, self.text[name], ()):
            value = getattr(table, key, None)
            for other in mutations.values_for(key, value, table, self.model_class):
                yield from self.trial(f"{name}.{key}", value, other, {name: self.text[name] | {key: other}})

    def rope_trials(self, parsed):
        rope = json.loads(json.dumps(vars(parsed).get("rope_parameters") or {}))
        heads = self.text.get("num_attention_heads") or 4
        head_size = self.text.get("qk_rope_head_dim") or self.text.get("head_dim") or 64 // heads
        yarn = mutations.YARN_WITH_LATENTS if "kv_lora_rank" in self.text else mutations.YARN
        is_nested = "rope_type" not in rope
        for kind, table in (rope if is_nested else {"": rope}).items():
            if not isinstance(table, dict):
                continue
            trials = list(
                self.table_of_rope_trials(rope, kind, mutations.rope_tables(table, head_size, yarn))
            )
            with_yarn = [trial["builds"][0] for trial in trials if trial["value"] == "yarn"]
            if table["rope_type"] == "yarn" or any(map(self.is_close, with_yarn)):
                trials += self.table_of_rope_trials(rope, kind, mutations.yarn_tables(table, yarn))
            yield from trials

    def table_of_rope_trials(self, rope, kind, tables):
        for key, other, changed in tables:
            changes = {"rope_parameters": rope | {kind: changed} if kind else changed}
            path = ".".join(filter(None, ("rope_parameters", kind, key)))
            yield from self.trial(path, rope.get(kind, rope).get(key), other, changes)

    @staticmethod
    def is_close(result):
        return max(result.get("distances", [1])) < ALIKE

    def trial(self, key, before, value, changes):
        config = miniatures.whole_config(self.outer_type, copy.deepcopy(self.text | changes))
        try:
            model = miniatures.build(config)
            reference = self.prober.in_transformers(model)
        except Exception:
            return  # transformers does not take this value.
        effect = (reference - self.reference).abs().amax(-1) / self.reference.std(-1)
        found = {
            "key": key,
            "before": before,
            "value": value,
            "effect": [round(e, 5) for e in effect.tolist()],
        }
        yield found | {"builds": self.compare(model, config, reference)}

    def compare(self, model, config, reference):
        """For each build of llama.cpp: how far it is from transformers, or why it stops."""
        try:
            file = self.prober.convert(model, config)
        except NotConverted as error:
            return [{"stops": str(error)}]
        results = []
        for server in self.prober.servers:
            try:
                results.append({"distances": distances(reference, self.prober.in_llamacpp(server, file))})
            except NotConverted as error:
                results.append({"stops": str(error)})
            if not self.is_close(results[-1]):
                break
        return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tree", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("servers", type=Path, nargs="+")
    parser.add_argument("--only", nargs="*")
    given = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    transformers.utils.logging.disable_progress_bar()
    sys.dont_write_bytecode = True  # The source tree is checked against its list of files.
    ready = (miniatures.ROOT / "backends/architectures/llamacpp-ready.txt").read_text().split()
    architectures = miniatures.architectures()
    given.out.mkdir(exist_ok=True)
    for name in given.only or architectures:
        path = given.out / f"{name}.json"
        if path.exists():
            continue
        servers = given.servers if architectures[name] in ready else given.servers[:1]
        with tempfile.TemporaryDirectory() as scratch:
            report = Survey(name, architectures[name], Prober(given.tree, servers, Path(scratch))).run()
        path.write_text(json.dumps(report, default=repr))
        print(name, len(report.get("trials", ())), "trials", flush=True)


if __name__ == "__main__":
    main()
