"""`serve` on llama.cpp beside bare llama-server, Ollama and `transformers serve`, all at 16 bits.

Needs `ollama` on PATH. Give sizes, such as 360M, to run only those.
"""

import os
import statistics
import subprocess
import sys
from collections import defaultdict, namedtuple
from contextlib import ExitStack
from pathlib import Path

from harness import (
    PAGE,
    commands,
    engines,
    launched,
    note,
    peak_of_tree,
    post_all,
    publish,
    question,
    ratio,
    smollm,
    summary,
    table,
    tokens_per_second,
    verdict,
)
from transformers_engine import peer_command

from launcher.server.site import free_port

Server = namedtuple("Server", "command url model env", defaults=[None])

REPEATS = {"360M": 3, "1.7B": 2}
TURNS = {"360M": 8, "1.7B": 2}  # single requests in each repeat
LONG_PROMPT = "The quick brown fox jumps over the lazy dog. " * 97  # 1000 tokens, with the template
TARGETS = {"Ollama": (1.1, 2.5), "transformers serve": (2.5, 6), "llama-server": (0.97, 1.15)}
COLUMNS = {
    "first": "First answer, s",
    "prompt": "First token of 1000, s",
    1: "1 client, tokens/s",
    8: "8 clients, tokens/s",
    "memory": "Peak memory, GB",
}


def servers(size):
    """By name: the command, the URL, the model's name in requests, and variables."""
    folder, llama_server = smollm(size), engines.install("llamacpp")
    gguf = Path(commands.succeed("prepare", folder, "--backend", "llamacpp")["path"], "model.gguf")
    ports = [free_port() for _ in range(4)]
    urls = [f"http://127.0.0.1:{port}" for port in ports]
    ollama = {"OLLAMA_HOST": urls[2], "OLLAMA_MODELS": str(commands.CACHE / "ollama"), "OLLAMA_NO_CLOUD": "1"}
    import_into_ollama(gguf, size.lower(), ollama)
    return {
        "serve": Server([commands.SERVE, folder, "--port", ports[0]], urls[0], "any"),
        "llama-server": Server([llama_server, "--model", gguf, "--port", ports[1]], urls[1], "any"),
        "Ollama": Server(["ollama", "serve"], urls[2], size.lower(), ollama),
        "transformers serve": Server(peer_command(folder, ports[3]), urls[3], str(folder)),
    }


def import_into_ollama(gguf, name, env):
    env, recipe = {**os.environ, **env}, commands.CACHE / "Modelfile"
    chatml = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
    system = (
        "You are a helpful AI assistant named SmolLM, trained by Hugging Face"  # as in the model's template
    )
    recipe.write_text(f'FROM {gguf}\nTEMPLATE """{chatml}"""\nSYSTEM {system}\n')
    with subprocess.Popen(
        ["ollama", "serve"], env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as daemon:
        try:
            commands.eventually(
                lambda: not subprocess.run(["ollama", "list"], env=env, capture_output=True).returncode
            )
            subprocess.run(["ollama", "create", name, "-f", recipe], env=env, check=True, capture_output=True)
        finally:
            daemon.terminate()


def measure(size):
    contenders = servers(size)
    results = {name: defaultdict(list) for name in contenders}
    for _ in range(REPEATS[size]):
        for name, server in contenders.items():
            measure_alone(server, results[name])
        measure_in_turns(contenders, results, TURNS[size])
        note(size, results)
    return results


def measure_alone(server, result):
    with launched(*server) as (process, seconds):
        result["first"].append(seconds)
        result[8].append(tokens_per_second(server.url, server.model, 8))
        long_question = {"model": server.model, **question(LONG_PROMPT, 1)}
        result["prompt"].append(post_all(f"{server.url}/v1/chat/completions", [long_question])[1])
        result["memory"].append(peak_of_tree(process) / 1e9)


def measure_in_turns(contenders, results, turns):
    """One client's speed drifts by more than the targets allow, so the servers take one request each in turn."""
    with ExitStack() as running:
        for server in contenders.values():
            running.enter_context(launched(*server))
        for topic in range(turns):
            for name, server in contenders.items():
                results[name][1].append(tokens_per_second(server.url, server.model, 1, first=topic))


def chart(results):
    medians = [
        (f"{name}, {clients} client{'s' * (clients > 1)}", statistics.median(result[clients]))
        for clients in (1, 8)
        for name, result in results.items()
    ]
    scale, bars = 380 / max(value for _, value in medians), []
    for row, (label, value) in enumerate(medians):
        top, colour = (
            34 + 24 * row + 12 * (row >= len(results)),
            "#d9480f" if label.startswith("serve") else "#868e96",
        )
        bars.append(
            f'<text x="205" y="{top + 13}" text-anchor="end">{label}</text>'
            f'<rect x="215" y="{top}" width="{value * scale:.0f}" height="18" fill="{colour}"/>'
            f'<text x="{221 + value * scale:.0f}" y="{top + 13}">{value:.0f}</text>'
        )
    frame = '<svg xmlns="http://www.w3.org/2000/svg" width="640" height="250" font-family="sans-serif" font-size="13">'
    title = '<rect width="640" height="250" fill="white"/><text x="215" y="20" font-weight="bold">Tokens a second</text>'
    return "\n".join([frame, title, *bars, "</svg>\n"])


def main():
    for size in [size for size in REPEATS if size in sys.argv] or REPEATS:
        results = measure(size)
        ours = results["serve"]
        blocks = [
            table(
                ["", *COLUMNS.values()],
                *([name, *(summary(result[key]) for key in COLUMNS)] for name, result in results.items()),
            )
        ]
        if size == "360M":
            rows = [
                [
                    name,
                    *(
                        verdict(ratio(ours[n], results[name][n]), target)
                        for n, target in zip((1, 8), targets, strict=True)
                    ),
                ]
                for name, targets in TARGETS.items()
            ]
            later = statistics.median(ours["first"]) - statistics.median(results["llama-server"]["first"])
            blocks += [
                table(["`serve` against", "1 client (target)", "8 clients (target)"], *rows),
                f"Seconds that a warm start answers after bare llama-server: {verdict(later, 1.5, True)}.",
            ]
            if "--write" in sys.argv:
                PAGE.with_name("peers.svg").write_text(chart(results))
        publish(f"peers {size}", *blocks)


if __name__ == "__main__":
    main()
