"""The next turn of a 2,000-token conversation after its model was swapped out: `serve --on-demand` and Ollama.

Both serve the same two GGUF files, with room for one. Needs `ollama` on PATH. Name a case, such as 360M, to run only that.
"""

import sys
import time
from collections import namedtuple

from harness import (
    commands,
    engines,
    launched,
    note,
    prepared_gguf,
    publish,
    question,
    ratio,
    smollm,
    summary,
    table,
    verdict,
)
from peer_servers import ollama, on_free_port

Case = namedtuple("Case", "model other max_memory rounds")
Client = namedtuple("Client", "url model other messages")

CASES = {
    "360M": Case(("360M", "--dtype", "float16"), ("135M", "--dtype", "float16"), "1536MiB", 5),
    "1.7B": Case(("1.7B", "--quantize", "4bit"), ("360M", "--dtype", "float16"), "4GiB", 2),
}
REPLY_TOKENS = 16
TARGET = 0.1
LOG = " ".join(f"On day {day} the ship sailed {3 * day + 7} miles." for day in range(1, 139))


def as_gguf(size, *flags):
    return prepared_gguf(smollm(size), *flags)


def chat(url, body):
    reply = commands.request(f"{url}/v1/chat/completions", body, {"Content-Type": "application/json"})
    assert reply.status == 200, reply.text
    return reply.json


def take_turn(client, text):
    """Adds a question and its answer to the conversation. Returns the seconds, and the usage."""
    client.messages.append({"role": "user", "content": text})
    body = {"model": client.model, "messages": client.messages, "max_tokens": REPLY_TOKENS, "temperature": 0}
    started = time.monotonic()
    reply = chat(client.url, body)
    seconds = time.monotonic() - started
    client.messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
    return seconds, reply["usage"]


def swap_out(client):
    chat(client.url, {"model": client.other, **question("Hi", 1)})
    loaded = [each["name"] for each in commands.request(f"{client.url}/api/ps").json["models"]]
    assert [name.removesuffix(":latest") for name in loaded] == [client.other], loaded


def measure(case, folder):
    model, other = as_gguf(*case.model), as_gguf(*case.other)
    config = folder / "swap.toml"
    tables = (
        f'[[models]]\nmodel = "{path}"\nname = "{name}"\n'
        for name, path in (("model", model), ("other", other))
    )
    config.write_text("\n".join(tables))
    ours = on_free_port(commands.SERVE, "--on-demand", "--config", config, "--max-memory", case.max_memory)
    ours = ours._replace(model="other")
    their_model = ollama(model).model
    theirs = ollama(other, OLLAMA_MAX_LOADED_MODELS="1")
    clients = {
        "serve": Client(ours.url, "model", "other", []),
        "Ollama": Client(theirs.url, their_model, theirs.model, []),
    }
    seconds = {name: [] for name in clients}
    usages = {}
    with launched(*ours), launched(*theirs):
        for client in clients.values():
            take_turn(client, f"This is a ship's log. {LOG} Describe the voyage.")
        for day in range(1, case.rounds + 1):
            for name, client in clients.items():
                swap_out(client)
                taken, usages[name] = take_turn(client, f"Describe day {day}.")
                seconds[name].append(taken)
                note(name, f"{taken:.2f} s", usages[name])
    usage = usages["serve"]
    cached = f"{usage['prompt_tokens_details']['cached_tokens']} of {usage['prompt_tokens']}"
    result = verdict(ratio(seconds["serve"], seconds["Ollama"]), TARGET, at_most=True)
    return case.rounds, summary(seconds["serve"], 2), summary(seconds["Ollama"], 2), result, cached


def main():
    engines.install("llamacpp", "--from-source")
    heading = ("SmolLM2", "Swaps", "`serve`, s", "Ollama, s", "Ratio", "Cached tokens, last turn")
    names = [name for name in CASES if name in sys.argv] or list(CASES)
    rows = [(f"{name}, {CASES[name].model[-1]}", *measure(CASES[name], commands.CACHE)) for name in names]
    publish("swap", table(heading, *rows))


if __name__ == "__main__":
    main()
