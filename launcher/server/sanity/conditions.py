"""What must be the same for a start to count as equal to an earlier one."""

from dataclasses import replace

from launcher.facts.calibrations import chips
from launcher.facts.sound_starts import files_digest
from launcher.files import digest, file_stamp
from launcher.models.chat_templates import template_for
from launcher.planning.measured import engine_digest
from launcher.planning.plan import Plan
from launcher.provisioning.prepare import served_files


def conditions_of(plan: Plan) -> str:
    """A digest of the model, the engine, the settings, the machine and Stoker's version."""
    settings = plan.job.settings
    originals = [files_digest(part.model) for part in plan.parts]
    served = [file_stamp(path) for part in plan.parts for path in sorted(served_files(part).values())]
    engine = (engine_digest(plan), plan.environment and file_stamp(plan.environment.executable))
    setup = replace(plan.setup, devices=(), cache_size=0)  # These vary with the free memory.
    chosen = (setup, settings.engine_args, settings.force, template_for(plan.model))
    return digest(originals, served, engine, chosen, chips(plan.job.machine))
