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

from launcher.backend.python.pins import pins_of
from launcher.server.site import free_port

REPEATS = 3


def peer_command(model, port):
    """The same transformers, and the very same torch."""
    pins = [
        pin.replace("transformers==", "transformers[serving]==") for pin in pins_of("transformers", (3, 11))
    ]
    torch = next(engines.site_packages(engines.install("transformers")).glob("torch-*.dist-info")).stem
    wanted = [
        "--compile-bytecode",
        torch.replace("-", "=="),
        *(pin for pin in pins if not pin.startswith("torch")),
    ]
    program = engines.cached_environment("transformers-serve", wanted).with_name("transformers")
    return [program, "serve", model, "--host", "127.0.0.1", "--port", port]


def main():
    model, port = engines.SMOLLM, free_port()
    smollm("135M")
    ours = [commands.SERVE, model, "--backend", "transformers", "--port", port]
    servers = {"`serve`": ours, "`transformers serve`": peer_command(model, port)}
    results, url = {name: defaultdict(list) for name in servers}, f"http://127.0.0.1:{port}"
    for _ in range(REPEATS):
        for name, command in servers.items():
            with launched(command, url, model) as (process, seconds):
                results[name]["first"].append(seconds)
                results[name][1] += [tokens_per_second(url, model, 1, first=topic) for topic in range(2)]
                results[name][8].append(tokens_per_second(url, model, 8))
                results[name]["own"].append(peak_bytes(process) / 1e6)
            note(name, results[name])
    ours, theirs = results.values()
    ratios = [
        verdict(ratio(ours[key], theirs[key]), target, key == "first")
        for key, target in (("first", 0.7), (1, 0.95), (8, 1.25))
    ]
    rows = [[name, *(summary(result[key]) for key in ("first", 1, 8))] for name, result in results.items()]
    head = ["", "First answer, s", "1 client, tokens/s", "8 clients, tokens/s"]
    own = f"The launcher's own process peaked at {max(ours['own']):.0f} MB (at most 100)."
    publish("transformers engine", table(head, *rows, ["ratio (target)", *ratios]), own)


if __name__ == "__main__":
    main()
