"""The check's result, as a Markdown table and as JSON. Neither names a path."""

import json
import re
from dataclasses import asdict
from importlib.metadata import version

HEAD = ["Model", "Engine", "Weights", "Context", "Clients", "Cache", "MiB, predicted / peak", "Excess"]
HEAD += ["1 client, predicted / measured", "All clients", "Prompt", "Answers"]
PATH = re.compile(r"(?<![\w/])~?/[^\s'\",;)]*[^\s'\",;).:]")


def write(folder, machine, rows, skipped, private=()):
    """Returns the Markdown. `private` are folders to hide, whose names may hold spaces."""
    described = {**asdict(machine), "cpu_flags": sorted(machine.cpu_flags)}
    for card in described["accelerators"]:
        del card["selector"]  # It may be the card's serial number.
    document = {
        "format": 1,
        "stoker": version("stoker"),
        "machine": described,
        "rows": rows,
        "skipped": skipped,
    }
    document = _without_paths(document, private)
    text = _markdown(document, machine)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "hardware-check.json").write_text(json.dumps(document, indent=2) + "\n", "utf-8")
    (folder / "hardware-check.md").write_text(text, "utf-8")
    return text


def _without_paths(value, private):
    if isinstance(value, dict):
        return {key: _without_paths(item, private) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_paths(item, private) for item in value]
    if not isinstance(value, str):
        return value
    for folder in private:
        value = value.replace(f"{folder}/", "/")
    return PATH.sub("PATH", value)


def _markdown(document, machine):
    rows = document["rows"]
    lines = [f"| {' | '.join(map(str, cells))} |" for cells in (HEAD, *map(_cells, rows))]
    lines.insert(1, "|---" * len(HEAD) + "|")
    notes = [f"- {row['model']} on {row['backend']} failed: {row['error']}" for row in rows if "error" in row]
    notes += [f"- Skipped {entry['what']}: {entry['why']}" for entry in document["skipped"]]
    driver = f"; driver {machine.driver}" if machine.driver else ""
    where = f"Measured on: {machine.describe()}{driver}."
    if machine.is_profile:
        where = f"A rehearsal: planned for {machine.describe()}, and not measured there."
    where = f"Speeds are tokens a second. {where} Stoker {document['stoker']}."
    return "\n\n".join(filter(None, ["\n".join(lines), "\n".join(notes), where])) + "\n"


def _cells(row):
    if "error" in row:
        return [row["model"], row["backend"], "**failed**", *[""] * (len(HEAD) - 3)]
    plan, measured = row["plan"], row["measured"]
    memory, peak, speed = plan["memory"]["total"], measured["memory"], plan["speed"]
    devices = f"{plan['devices']} x " if plan["devices"] > 1 else ""
    expected = f"{speed['low']:g}-{speed['high']:g}" if speed else "-"
    return [
        row["model"],
        f"{row['backend']}, {devices}{plan['device']}",
        plan["quantization"] or plan["dtype"],
        plan["context"],
        plan["concurrency"] * plan["data_parallel"],
        plan["cache_tokens"],
        f"{memory >> 20} / {peak >> 20 if peak else '-'}",
        f"{memory / peak - 1:+.0%}" + (" **too low**" if memory < peak else "") if peak else "-",
        f"{expected} / {measured['speed']:g}",
        f"{measured['speed_of_all']:g}",
        f"{measured['prompt_speed']:.0f}",
        f"all {measured['right_answers']} right" if measured["right_answers"] else "-",
    ]
