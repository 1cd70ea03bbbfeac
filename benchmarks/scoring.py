"""lm-evaluation-harness on a small multiple-choice task: through `serve`, and on the model directly."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

from harness import commands, engines, publish, smollm, table

# The first answer of each is right.
QUESTIONS = {
    "Which planet is closest to the sun?": ["Mercury", "Venus", "Mars", "Saturn"],
    "What do bees make?": ["honey", "milk", "silk", "glass"],
    "What is the capital of Japan?": ["Tokyo", "Kyoto", "Seoul", "Lima"],
    "How many legs has a spider?": ["eight", "six", "four", "ten"],
    "What is frozen water called?": ["ice", "steam", "sand", "fog"],
    "What is 7 times 8?": ["56", "54", "63", "48"],
    "Which of these is a mammal?": ["the blue whale", "the white shark", "the sea turtle", "the octopus"],
    "Which gas do plants take from the air?": ["carbon dioxide", "helium", "oxygen", "neon"],
    "What is the German word for street?": ["Straße", "Brücke", "Käse", "Stuhl"],
    "How is Beijing written in Chinese?": ["北京", "上海", "东京", "南京"],
    "Which ocean is the largest?": ["the Pacific", "the Atlantic", "the Indian", "the Arctic"],
    "What turns a turbine in a dam?": ["falling water", "wind", "burning coal", "sunlight"],
}


def write_task(folder):
    rows = (json.dumps({"question": question, "answers": answers}) for question, answers in QUESTIONS.items())
    (folder / "questions.jsonl").write_text("\n".join(rows))
    task = {
        "task": "small_facts",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "questions.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "{{answers}}",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "small_facts.yaml").write_text(json.dumps(task))


def evaluate(python, folder, kind, arguments):
    """The accuracy, and the log-likelihood of every answer."""
    out = folder / kind
    command = [python, "-m", "lm_eval", "--model", kind, "--model_args", arguments, "--device", "cpu"]
    command += ["--include_path", folder, "--tasks", "small_facts", "--batch_size", "8"]
    offline = {**os.environ, "HF_HOME": str(folder / "hub"), "HF_HUB_OFFLINE": "1"}
    subprocess.run([*command, "--log_samples", "--output_path", out], check=True, env=offline)
    (log,) = out.rglob("samples_*.jsonl")
    samples = [json.loads(line) for line in log.read_text().splitlines()]
    scores = [float(score) for sample in samples for score, _ in sample["filtered_resps"]]
    return sum(sample["acc"] for sample in samples) / len(samples), scores


engine_python, model = engines.install("transformers", "--quantize", "4bit"), smollm("135M")
python = engines.cached_environment("lm-eval", ["lm-eval[api]"])
(engines.site_packages(python) / "torch.pth").write_text(str(engines.site_packages(engine_python)))
with tempfile.TemporaryDirectory() as scratch:
    write_task(folder := Path(scratch))
    accuracy, scores = evaluate(python, folder, "hf", f"pretrained={model},dtype=float32")
    with commands.Server(model, "--backend", "transformers", "--dtype", "float32") as server:
        arguments = f"model={model},base_url={server.url}/v1/completions,tokenizer_backend=huggingface"
        our_accuracy, our_scores = evaluate(python, folder, "local-completions", arguments)
difference = max(abs(ours - theirs) for ours, theirs in zip(our_scores, scores, strict=True))
publish(
    "scoring",
    table(
        ["", "Accuracy"],
        ["the model directly", f"{accuracy:.3f}"],
        ["through `serve`", f"{our_accuracy:.3f}"],
    ),
    f"The {len(scores)} log-likelihoods differ by at most {difference:.5f}.",
)
