"""Merging a LoRA adapter into a Llama of 1.7B parameters with random weights: ours against peft's own way."""

import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from harness import commands, engines, table, verdict

from launcher.units import MIB, size
from launcher.workers.conversion import SHARD_BYTES

MAKE = """
import sys, peft, torch, transformers
config = transformers.LlamaConfig(
    vocab_size=49152, hidden_size=2048, intermediate_size=8192, num_hidden_layers=24, tie_word_embeddings=True
)
with torch.device("meta"):
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
model.to_empty(device="cpu").tie_weights()
noise = torch.randn(2048).bfloat16() / 50
for parameter in model.parameters():
    parameter.data.view(-1, 2048)[:] = noise
model.save_pretrained(sys.argv[1])
lora = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
peft.get_peft_model(model, lora).save_pretrained(sys.argv[2])
"""
IMPORTS = "import peft, torch, transformers"
IN_MEMORY = """
import sys, peft, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="auto")
peft.PeftModel.from_pretrained(model, sys.argv[2]).merge_and_unload().save_pretrained(sys.argv[3])
"""


def measure(command, env):
    """The peak resident bytes of its largest process, and its seconds."""
    started = time.monotonic()
    with subprocess.Popen(
        list(map(str, command)), env={**os.environ, **env}, stdout=subprocess.DEVNULL
    ) as child:
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
    assert child.returncode == 0, command
    return 1024 * usage.ru_maxrss, time.monotonic() - started


def main(work):
    python, base, adapter = engines.install("transformers"), work / "base", work / "adapter"
    with_peft = {"PYTHONPATH": str(engines.peft_libraries())}
    measure([python, "-c", MAKE, base, adapter], with_peft)
    (base / "tokenizer.json").write_text("{}")
    arguments = (adapter, "--base", base, "--profile", "a10", "--backend", "transformers")
    env = {"STOKER_HOME": str(work / "home"), **engines.WITH_ENGINES}
    planned = commands.succeed("plan", *arguments, env=env)["conversion"]["memory"]
    imports = measure([python, "-c", IMPORTS], with_peft)
    theirs = measure([python, "-c", IN_MEMORY, base, adapter, work / "merged"], with_peft)
    shutil.rmtree(work / "merged")
    ours = measure([commands.SERVE, "prepare", *arguments], env)
    rows = {"importing torch and peft": imports, "`merge_and_unload`": theirs, "`serve prepare`": ours}
    print(
        table(["", "Peak MiB", "Seconds"], *([k, peak // MIB, f"{s:.0f}"] for k, (peak, s) in rows.items()))
    )
    print(f"Against peft's own way: {verdict(ours[0] / theirs[0], 0.33, at_most=True)}")
    print(
        f"Shards of {size(SHARD_BYTES)} above the imports: {verdict((ours[0] - imports[0]) / SHARD_BYTES, 2, at_most=True)}"
    )
    print(f"Against the plan's {size(planned)}: {verdict(ours[0] / planned, 1, at_most=True)}")


with tempfile.TemporaryDirectory() as folder:
    main(Path(folder))
