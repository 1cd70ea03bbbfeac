"""The sanity check's verdict on damaged and sound models, on both real engines, and what it adds to a start."""

import json
import select
import tempfile
import time
from pathlib import Path

from harness import commands, engines, note, publish, smollm, summary, table
from support.damage import DAMAGE, damaged_copy

from launcher.server.sanity.generation import ALTERNATIVES, TRIALS

PRECISIONS = {
    "transformers": ("bfloat16", "float16", "float32", "8bit", "4bit"),
    "llamacpp": ("bfloat16", "float16", "float32", "8bit", "6bit", "5bit", "4bit"),
}
EVERY_PRECISION = (engines.SMOLLM, "EleutherAI/pythia-70m")
DEFAULT_AND_4_BITS = (
    "distilbert/distilgpt2",
    "HuggingFaceTB/SmolLM2-135M",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
)
seconds = {engine: [] for engine in PRECISIONS}


def verdict(model, engine, precision=None):
    flags = () if precision is None else ("--quantize" if "bit" in precision else "--dtype", precision)
    with tempfile.TemporaryDirectory() as home:
        env = {"STOKER_HOME": home, **engines.WITH_ENGINES}
        server = commands.Server(model, "--backend", engine, "--context", "1024", *flags, env=env)
        try:
            assert select.select([server.process.stdout], [], [], commands.TIMEOUT)[0], server.log
            ready = json.loads(server.process.stdout.readline())
            if ready.get("sanity") == "ok":
                seconds[engine].append(time_trials(ready["url"]))
            if ready.get("sanity") != "ok":
                note(server.log)
        finally:
            server.close()
    found = ready["sanity"] if ready["ok"] else f"refused: `{ready['error']['cause']}`"
    note(model, engine, precision, found)
    return found


def time_trials(url):
    """The same requests again. A new first word keeps an engine from using its cache."""
    started = time.monotonic()
    for trial in TRIALS:
        body = {"prompt": f"So {trial.prompt}", "max_tokens": trial.tokens, "logprobs": ALTERNATIVES}
        assert commands.request(f"{url}/v1/completions", body).status == 200
    return time.monotonic() - started


def sound_row(model):
    def cell(engine):
        precisions = PRECISIONS[engine] if model in EVERY_PRECISION else (None, "4bit")
        by_verdict = {}
        for precision in precisions:
            by_verdict.setdefault(verdict(model, engine, precision), []).append(precision or "default")
        return "; ".join(f"{found} at {', '.join(names)}" for found, names in by_verdict.items())

    return model.partition("/")[2], *map(cell, PRECISIONS)


def damaged_row(name):
    with tempfile.TemporaryDirectory() as folder:
        copy = damaged_copy(
            name, smollm("135M"), engines.snapshot("distilbert/distilgpt2"), Path(folder, "copy")
        )
        return name, *(verdict(copy, engine, "bfloat16") for engine in PRECISIONS)


engines.install("transformers", "--quantize", "4bit")
engines.install("llamacpp")
damaged = table(("SmolLM2-135M-Instruct with", *PRECISIONS), *map(damaged_row, DAMAGE))
sound = table(("Sound model", *PRECISIONS), *map(sound_row, (*EVERY_PRECISION, *DEFAULT_AND_4_BITS)))
costs = " and ".join(f"{summary(values, 2)} s on {engine}" for engine, values in seconds.items())
publish("sanity", damaged, sound, f"The two trials take {costs}: the median and range over the sound models.")
