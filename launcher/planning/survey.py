"""The facts for one model on every built-in machine, with the Hub asked only once."""

from dataclasses import replace

from launcher.hardware.machine import Machine
from launcher.hardware.profiles import built_in, load_profile
from launcher.models.descendants import find_quantizations
from launcher.planning import published, replacements
from launcher.planning.gather import gather_facts
from launcher.planning.plan import Facts
from launcher.settings import Settings


def facts_for_every_profile(model: str, settings: Settings) -> list[Facts]:
    """Machines with the least accelerator memory come first."""
    # By path, since a file in the working folder may have a profile's name.
    paths = built_in()
    machines = sorted((load_profile(str(path)) for path in paths.values()), key=accelerator_memory)
    first = gather_facts(model, settings.changed(profile=str(paths[machines[0].name])), to_run=False)
    every = [
        replace(first, machine=machine, settings=settings.changed(profile=machine.name), published=())
        for machine in machines
    ]
    helped = [not facts.replaces and published.could_help(facts) for facts in every]
    copies, original = first.published, first.models[0]
    if any(helped) and not helped[0]:  # Otherwise gather_facts has asked.
        copies = find_quantizations(original, replacements.recall(settings.home, str(original.origin.repo)))
    return [
        replace(facts, published=copies) if is_helped else facts
        for facts, is_helped in zip(every, helped, strict=True)
    ]


def accelerator_memory(machine: Machine) -> int:
    return sum(device.memory_total for device in machine.accelerators)
