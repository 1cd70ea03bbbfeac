"""The facts for some models on every built-in machine, with their stores asked only once."""

from collections.abc import Sequence
from dataclasses import replace

from launcher.config.model_list import ListedModel
from launcher.facts.gather import gather_each
from launcher.facts.published_copies import find_quantizations
from launcher.hardware.machine import Machine
from launcher.hardware.profiles import built_in, load_profile
from launcher.planning import published
from launcher.planning.plan import Facts


def facts_for_every_profile(listed: Sequence[ListedModel]) -> list[tuple[Facts, ...]]:
    """The facts of each model, for each machine. Those with the least accelerator memory come first."""
    # By path, since a file in the working folder may have a profile's name.
    paths = built_in()
    machines = sorted((load_profile(str(path)) for path in paths.values()), key=accelerator_memory)
    profile = str(paths[machines[0].name])
    on_the_first = gather_each([each.with_flags(profile=profile) for each in listed], to_run=False)
    return list(zip(*(_on_each(machines, facts) for facts in on_the_first), strict=True))


def _on_each(machines: list[Machine], first: Facts) -> list[Facts]:
    settings = first.settings
    every = [
        replace(first, machine=machine, settings=settings.with_flags(profile=machine.name), published=())
        for machine in machines
    ]
    helped = [not facts.replaces and published.could_help(facts) for facts in every]
    copies = first.published
    if any(helped) and not helped[0]:  # Otherwise gather_facts has asked.
        copies = find_quantizations(first.models[0], settings)
    return [
        replace(facts, published=copies) if is_helped else facts
        for facts, is_helped in zip(every, helped, strict=True)
    ]


def accelerator_memory(machine: Machine) -> int:
    return sum(device.memory_total for device in machine.accelerators)
