"""The transformers engine beside `transformers serve` with its defaults, on SmolLM2-135M."""

from collections import defaultdict

from harness import (
    commands,
    engines,
    launched,
    note,
    peak_bytes,
    publish,
    ratio,
    smollm,
    summary,
    table,
    tokens_per_second,
    verdict,
)
from workloads import busy_core, first_token_seconds, system_prompt

from launcher.backend.python.pins import pins_of
from launcher.server.site import free_port

REPEATS = 3
COLUMNS = {
    "first": "First answer, s",
    1: "1 client, tokens/s",
    8: "8 clients, tokens/s",
    "first turn": "First turn's first token, s",
    "later turn": "Later turn's, s",
}


def peer_command(model, port):
    """The same transformers, and the very same torch."""
    pins = [
        pin.replace("transformers==", "transformers[serving]==") for pin in pins_of("transformers", (3, 11))
    ]
    torch = next(engines.site_packages(engines.install("transformers")).glob("torch-*.dist-info")).stem
    wanted = [
        torch.replace("-", "=="),
        *(pin for pin in pins if not pin.startswith("torch")),
    ]
    program = engines.cached_environment("transformers-serve", wanted).with_name("transformers")
    return [program, "serve", model, "--host", "127.0.0.1", "--port", port]


def turns_seconds(url, model, seed):
    """To the first token of a conversation's first turn, and of its second."""
    messages = [
        {"role": "system", "content": system_prompt(seed)},
        {"role": "user", "content": "Where do I learn about bees?"},
    ]
    first = first_token_seconds(url, model, messages)
    messages += [
        {"role": "assistant", "content": "Please go to the room on the second floor."},
        {"role": "user", "content": "Thank you. And where do I learn about chess?"},
    ]
    return first, first_token_seconds(url, model, messages)


def main():
    model, port = engines.SMOLLM, free_port()
    smollm("135M")
    ours = [commands.SERVE, model, "--backend", "transformers", "--port", port]
    servers = {"`serve`": ours, "`transformers serve`": peer_command(model, port)}
    results, url = {name: defaultdict(list) for name in servers}, f"http://127.0.0.1:{port}"
    for repeat in range(REPEATS):
        for name, command in servers.items():
            result = results[name]
            with launched(command, url, model) as (process, seconds):
                result["first"].append(seconds)
                result[1] += [tokens_per_second(url, model, 1, first=topic) for topic in range(2)]
                if command is ours:  # The peer would take minutes.
                    with busy_core():
                        result["busy"].append(tokens_per_second(url, model, 1, first=2))
                result[8].append(tokens_per_second(url, model, 8))
                first, later = turns_seconds(url, model, repeat)
                result["first turn"].append(first)
                result["later turn"].append(later)
                result["own"].append(peak_bytes(process) / 1e6)
            note(name, result)
    report(results)


def report(results):
    ours, theirs = results.values()
    rows = [
        [label, *(summary(each[key], 2 if "turn" in str(key) else 1) for each in (ours, theirs))]
        for key, label in COLUMNS.items()
    ]
    rows.append(["1 client beside a busy core, tokens/s", summary(ours["busy"]), "not measured"])
    targets = [
        ["first answer, to `transformers serve`", verdict(ratio(ours["first"], theirs["first"]), 0.7, True)],
        ["1 client, to `transformers serve`", verdict(ratio(ours[1], theirs[1]), 1.0)],
        ["8 clients, to `transformers serve`", verdict(ratio(ours[8], theirs[8]), 1.25)],
        ["a later turn, to the first", verdict(ratio(ours["later turn"], ours["first turn"]), 0.2, True)],
        ["beside a busy core, to idle", verdict(ratio(ours["busy"], ours[1]), 0.4)],
    ]
    own = f"The launcher's own process peaked at {max(ours['own']):.0f} MB (at most 100)."
    publish(
        "transformers engine",
        table(["", *results], *rows),
        table(["`serve`", "Ratio (target)"], *targets),
        own,
    )


if __name__ == "__main__":
    main()
