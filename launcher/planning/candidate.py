"""One backend's best plan for a model, or its reason for having none."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import attrgetter

from launcher.backend import Backend, Change, Job, Needs, Overrides, Speculation, Support, require
from launcher.backend.api import HttpError, Request
from launcher.config import Settings
from launcher.errors import StokerError, usage_error
from launcher.files import digest
from launcher.flags import flag_of
from launcher.hardware.machine import Device, Machine
from launcher.models.answer_rules import NEUTRAL_SAMPLING
from launcher.models.model import Model
from launcher.planning.calibration import Calibration
from launcher.planning.dtype import UnusableDtype
from launcher.planning.first_answer import NETWORK, READING, FirstAnswer, conversion_seconds, install_seconds
from launcher.planning.fit import capacity, margin, speculation
from launcher.planning.fit.layouts import offered_layouts
from launcher.planning.fit.limit import room_to_convert, within_limit
from launcher.planning.fit.memory_check import DoesNotFit, MemoryCheck
from launcher.planning.fit.precision import Compromise
from launcher.planning.fit.prompt_steps import with_larger_steps
from launcher.planning.fit.search import Fitter, default_context
from launcher.planning.overrides import with_overrides
from launcher.planning.plan import Aim, Facts, Plan
from launcher.planning.recipes.preparation_tools import missing_tools
from launcher.planning.recipes.recipe import write_recipe
from launcher.planning.speed import estimate_speed
from launcher.units import GIB, size

DEVICE_NAMES = {
    "cpu": "a CPU",
    "cuda": "an NVIDIA GPU",
    "rocm": "an AMD GPU",
    "npu": "an Ascend NPU",
    "mps": "Apple silicon",
    "vulkan": "a GPU that only Vulkan drives",
}
ONLY_TO_GENERATE = ("cache_tokens", "cache_bits", "draft")
SPARE_DISK = 2 * GIB  # A copy that is made only for speed must not fill the disk.
NO_DEVICE_IN_A_POD = (
    "Check that the node's device plugin and driver run. If so, print the manifests again: "
    "with --runtime-class nvidia where that runtime is not the default, as on k3s, "
    "or on AMD and Intel with --device-group and the node's id of the `render` group."
)


class OtherDevice(StokerError):
    """The engine is for another kind of device."""


def usable_devices(machine: Machine, settings: Settings) -> tuple[Device, ...]:
    cards = machine.accelerators
    if settings.devices is None:
        # One engine drives one kind of card; among those, the emptiest go first.
        best = max(cards, key=lambda card: (not card.integrated, card.memory_free), default=machine.host)
        chip = attrgetter("kind", "capability", "gfx", "integrated")
        alike = [card for card in cards if chip(card) == chip(best)]
        return tuple(sorted(alike, key=lambda card: -card.memory_free)) or (machine.host,)
    if not cards and machine.is_pod:
        why = " ".join(problem.message for problem in machine.unusable)
        message = f"This pod was planned for an accelerator, and sees none. {why}".strip()
        raise StokerError("device-not-visible", message, NO_DEVICE_IN_A_POD)
    if max(settings.devices) >= len(cards):
        present = f"{machine.name} has {len(cards) or 'no'} usable accelerators"
        message = f"--devices names device {max(settings.devices)}, and {present}."
        raise StokerError("device-not-visible", message, "`serve doctor` lists them, numbered from 0.")
    return tuple(cards[index] for index in settings.devices)


def job_for(engine: str, model: Model, facts: Facts) -> Job:
    return Job(
        model,
        facts.machine,
        facts.settings,
        usable_devices(facts.machine, facts.settings),
        facts.environments,
        engine,
        facts.draft if facts.settings.draft else None,
        facts.constraints.failed_installs,
        peers={backend.name: (*backend.kinds, *backend.formats) for backend in facts.backends},
    )


def plan_with(backend: Backend, model: Model, facts: Facts, aim: Aim | None = None) -> Plan:
    """The backend's plan on the best devices; or else on the CPU, where the settings allow that."""
    job = job_for(backend.name, model, facts)
    try:
        return _plan_on(backend, job, facts, aim)
    except StokerError as error:
        must_stay = job.settings.strict or job.settings.devices
        if must_stay or job.device.kind == "cpu" or "cpu" not in backend.kinds:
            raise
        return _plan_on_cpu(backend, job, facts, aim, error)


def _plan_on_cpu(backend: Backend, job: Job, facts: Facts, aim: Aim | None, on_device: StokerError) -> Plan:
    try:
        plan = _plan_on(backend, replace(job, devices=(job.machine.host,)), facts, aim)
    except StokerError as on_cpu:
        if job.device.kind not in backend.kinds or on_cpu.cause == "usage":
            raise
        if isinstance(on_cpu, DoesNotFit) and not isinstance(on_device, DoesNotFit):
            on_cpu.message = f"{on_device.message} {on_cpu.message}"
            raise
        raise on_device from None
    if isinstance(on_device, UnusableDtype):  # A dtype that was asked for is no reason to leave the GPU.
        raise on_device
    moved = Change("device", job.device.kind, "cpu", on_device.message.rstrip("."))
    return replace(plan, compromise=plan.compromise + Compromise.ON_THE_CPU, changes=(moved, *plan.changes))


def _plan_on(backend: Backend, job: Job, facts: Facts, aim: Aim | None) -> Plan:
    if not backend.runs_on(job):
        message = f"{job.engine} does not support {DEVICE_NAMES[job.device.kind]}."
        raise OtherDevice("device-unsupported", message, "Choose another --backend.")
    _check_task(backend, job)
    job = within_limit(job)
    overrides = backend.overrides(job)
    job, overridden = with_overrides(job, overrides)
    support, unheeded = speculation.as_asked(job, _support(backend, job), facts.constraints)
    support = replace(support, quantizes_cache=support.quantizes_cache or overrides.cache_bits == 8)
    _check_defaults(backend, job)
    layouts = offered_layouts(backend, job, support)
    _check_sizes(job, support, overrides)
    calibration = calibration_for(job, facts)
    check = MemoryCheck(backend, job, support, overrides, calibration)
    draft_support = _draft_support(backend, job, support.speculations[-1])
    fitter_for = partial(Fitter, layouts=layouts, constraints=facts.constraints, aim=aim or Aim())
    check, fitted, compromise = margin.fit_with_margin(check, lambda trial: fitter_for(trial).fit())
    fitter = fitter_for(check)
    fitted = with_larger_steps(fitted, check)
    setup = speculation.with_speculation(fitted, check)
    draft_support = draft_support or _draft_support(backend, job, setup.speculation)
    memory = check.memory(setup)
    if memory.kv_cache_min is None:
        one_request = check.memory(replace(setup, concurrency=1, cache_size=0))
        memory = replace(memory, kv_cache_min=one_request.kv_cache)
    install = backend.install_for(job, support, setup)
    support = replace(support, needs=install.needs)
    recipe = write_recipe(backend, job, support, setup)
    environment = support.needs.pick(job) if support.needs else None
    changes = (*overridden, *unheeded, *fitter.changes(fitted), *recipe.changes, *support.notes)
    if support.dequantize:
        compromise = max(compromise, Compromise.DEQUANTIZED)
    plan = Plan(backend, job, support, setup, memory, recipe, install, environment, (), changes, compromise)
    if draft_support:
        plan = speculation.with_draft(plan, draft_support)
    unprepared = [part for part in plan.parts if part.model_folder.name not in facts.prepared]
    plan = replace(plan, to_install=_missing(plan, unprepared), aim=aim)
    for part in unprepared:
        _check_conversion(part)
    _check_disk(plan, unprepared)
    _check_installs(plan, facts)
    speed = estimate_speed(backend, job, support, setup)
    warnings = (*capacity.warnings(job, setup), *margin.warnings(check, setup), *plan.warnings)
    first_answer = _first_answer(plan, unprepared)
    return replace(plan, speed=speed, warnings=warnings, calibration=calibration, first_answer=first_answer)


def calibration_for(job: Job, facts: Facts) -> Calibration:
    """What earlier starts showed, if they had the same limits, arguments and free memory."""
    key = (job.model.origin.identity, job.engine)
    conditions = digest(facts.process_limits, job.settings.engine_args, job.settings.engine_python)
    remembered = facts.calibrations.get(key, Calibration()).under(conditions).on(job.device, job.machine)
    of_this_run = facts.constraints.memory_limits.get(key, Calibration()).on(job.device, job.machine)
    return remembered.limited_by(of_this_run)


def _check_task(backend: Backend, job: Job) -> None:
    model = job.model
    if model.task not in backend.tasks:
        message = f"{job.engine} does not support models that {model.task}."
        raise StokerError("architecture-unsupported", message, "Choose another --backend.")
    if model.is_encoder_decoder and "seq2seq" not in backend.tasks:
        message = f"{job.engine} does not support encoder-decoder models, such as {model.architecture}."
        raise StokerError("architecture-unsupported", message, "Choose another --backend.")
    given = [flag_of(name) for name in ONLY_TO_GENERATE if getattr(job.settings, name)]
    if given and model.task != "generate":
        task = f"the task of {model.origin.name} is {model.task}"
        raise usage_error(f"{given[0]} is for models that generate, and {task}.", f"Leave out {given[0]}.")


def _check_defaults(backend: Backend, job: Job) -> None:
    """Refuse an engine that would refuse a default of the settings in a request."""
    presets = job.model.presets
    for name in sorted(presets.from_settings):
        value = presets.defaults[name]
        if value == NEUTRAL_SAMPLING.get(name, 0):
            continue
        api = backend.api_for(job)
        with suppress(HttpError):
            api.check(Request({"messages": [], name: value}))
            if name not in api.missing:
                continue
        message = f"{job.engine} does not support {flag_of(name)}."
        raise StokerError(
            "sampling-unsupported", message, f"Leave out {flag_of(name)}, or choose another --backend."
        )


def _support(backend: Backend, job: Job) -> Support:
    """The backend's support. A model that embeds or reranks gets no shared cache and no speculation."""
    if backend.formats:
        require.weight_format(job, backend.formats)
    support = backend.support(job)
    pooling = job.model.pooling
    if not pooling:
        return support
    why = "the model's files name none, so it is as sentence-transformers would choose"
    notes = (Change("pooling", None, pooling.modes[0], why),) if pooling.is_assumed else ()
    return replace(
        support,
        sizes_cache=False,
        quantizes_cache=False,
        speculations=(Speculation("the model does not generate"),),
        notes=(*support.notes, *notes),
    )


def _draft_support(backend: Backend, job: Job, chosen: Speculation) -> Support | None:
    if "draft" not in chosen.methods:
        return None
    draft = job.for_draft()
    try:
        if draft.model.needs_code and not job.settings.trust_remote_code:
            raise StokerError("remote-code-required", "That model needs the Python code that it brings.")
        return _support(backend, draft)
    except StokerError as error:
        error.message = f"With the draft {draft.model.origin.name}: {error.message}"
        raise


def _check_sizes(job: Job, support: Support, overrides: Overrides) -> None:
    settings = job.settings
    share = overrides.memory_share or 0
    context = settings.context or default_context(job)
    limit = support.context_limit
    if limit and (settings.context or 0) > limit.tokens:
        message = f"--context is {settings.context}, and past {limit.tokens} tokens {limit.why}."
        job.predict_failure(
            "context-too-long", message, f"Use --context {limit.tokens}, or another --backend."
        )
    elif limit:
        context = min(context, limit.tokens)
    if (settings.cache_tokens or 0) > context and not support.sizes_cache:
        message = f"{job.engine} does not support a cache of more than one context for this model."
        raise usage_error(message, "Leave out --cache-tokens.")
    if share * job.device.memory_total > job.device.memory_free:
        free = f"{job.device.memory_free / job.device.memory_total:.0%} is free"
        message = f"The arguments after `--` ask for {share:.0%} of the {job.device.name}, and {free}."
        job.predict_failure("out-of-memory", message, "Ask for less, or leave that to the plan.")


def _missing(plan: Plan, unprepared: list[Plan]) -> tuple[Needs, ...]:
    """What must still be installed: the engine, and the tools that prepare its model."""
    job = plan.job
    wanted = [plan.support.needs] if plan.support.needs else []
    for converter in filter(None, (part.recipe.converter for part in unprepared)):
        wanted += [needs for needs in converter.needs if needs not in wanted]
    missing = [needs for needs in wanted if not needs.pick(job)]
    return (*missing, *missing_tools(job, [part.recipe for part in unprepared], missing))


def _first_answer(plan: Plan, unprepared: list[Plan]) -> FirstAnswer:
    return FirstAnswer(
        download=plan.download_bytes / NETWORK,
        install=install_seconds(plan.to_install),
        build=0 if plan.environment else plan.install.build_seconds,
        conversion=sum(conversion_seconds(part.recipe) for part in unprepared),
        start=plan.support.start_seconds + plan.memory.weights * plan.setup.shares / READING,
    )


def _check_installs(plan: Plan, facts: Facts) -> None:
    settings = plan.job.settings
    if not plan.to_install:
        return
    install = f"Run `serve install {' '.join((plan.backend_name, *plan.install_options))}` first"
    if settings.no_install or settings.offline:
        flag = "--no-install" if settings.no_install else "--offline"
        message = (
            f"{plan.backend_name} must first install {plan.to_install[0].summary}, and {flag} forbids that."
        )
        raise StokerError("engine-not-installed", message, f"{install}, or run this once without {flag}.")
    if facts.constraints.forbids_installs:
        raise StokerError("engine-not-installed", f"{plan.backend_name} is not installed.", f"{install}.")
    if plan.awaits_install_request and not settings.backend and not plan.aim:
        message = f"{plan.backend_name} is not installed, and takes minutes to build."
        raise StokerError("engine-not-installed", message, f"{install}.")


def _check_conversion(plan: Plan) -> None:
    """Refuse a conversion that needs more main memory than is free."""
    unmappable = plan.model.weights.unmappable_bytes
    unpickling = unmappable + GIB // 2 if unmappable else 0
    needed = max(unpickling, plan.recipe.memory_bytes)
    free = room_to_convert(plan.job)
    if needed > free:
        what = "this old pickle" if needed == unpickling else f"this model for {plan.backend_name}"
        message = f"Converting {what} needs {size(needed)} of RAM, and {size(free)} is free."
        fix = "Run `serve prepare --out DIR` on a larger machine."
        plan.job.predict_failure("host-out-of-memory", message, fix)


def _check_disk(plan: Plan, unprepared: list[Plan]) -> None:
    machine = plan.job.machine
    ours = {
        "the engine": sum(needs.disk_bytes for needs in plan.to_install),
        "the prepared copy": sum(part.recipe.disk_bytes for part in unprepared),
    }
    if plan.aim and ours["the prepared copy"]:
        ours["other programs"] = SPARE_DISK
    download = {"the download": plan.download_bytes}
    if machine.download_disk_free is None:
        disks = [(download | ours, machine.disk_free)]
    else:
        disks = [(download, machine.download_disk_free), (ours, machine.disk_free)]
    for parts, space in disks:
        if space is not None and sum(parts.values()) > space:
            listed = ", ".join(f"{size(amount)} for {part}" for part, amount in parts.items() if amount)
            message = f"{plan.backend_name} needs disk space ({listed}), and {size(space)} is free."
            plan.job.predict_failure("disk-full", message)
