"""Applies what `serve tune` chose, as far as it still holds and the user's settings leave room for it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from launcher.backend import Change, EngineArguments
from launcher.errors import StokerError
from launcher.files import digest
from launcher.flags import flag_of
from launcher.planning.measured import engine_digest, knobs_of, precision_digest
from launcher.planning.plan import Facts, Plan
from launcher.planning.preference import serves_many
from launcher.planning.tuning import Choice, Tuning

Planner = Callable[[Facts], Plan]

# The user's settings that limit what the tuner may choose.
LIMITING = ("backend", "quantize", "dtype", "strict", "draft", "no_speculation")
WHY = "`serve tune` chose it"


def question_of(untuned: Plan, facts: Facts) -> str:
    """What the tuner was asked. Under another question, it might have chosen another engine or precision."""
    return digest(
        [getattr(facts.settings, name) for name in LIMITING], untuned.job.preference, target_of(untuned)
    )


def target_of(plan: Plan) -> str:
    """What the knobs were tried on."""
    return digest(engine_digest(plan), precision_digest(plan), serves_many(plan.job))


def chosen_facts(choice: Choice, facts: Facts, planner: Planner, replaces_given: bool = False) -> Facts:
    """The facts of the command that would ask for this choice. Raises StokerError if that cannot plan."""
    models = tuple(model for model in facts.models if model.origin.identity == choice.model)
    facts = replace(facts, models=models).with_flags(**choice.flags)
    plan = planner(facts)
    words = facts.settings.engine_args
    for knob in knobs_of(plan):
        value = choice.knobs.get(knob.name, knob.value)
        if value != knob.value and (replaces_given or not knob.is_given):
            words = (*EngineArguments(words).without(*knob.flags), knob.flags[0], value)
    return facts.with_flags(backend=plan.backend_name, engine_args=words)


def gives_up_room(plan: Plan, other: Plan) -> str | None:
    """What a plan loses against the other, apart from precision. No gain in speed makes up for that."""
    if plan.setup.device.kind != other.setup.device.kind or plan.setup.spills > other.setup.spills:
        return "it does not fit on the device"
    if plan.setup.context < other.setup.context:
        return f"it has room for only {plan.setup.context} tokens"
    if plan.setup.cache_bits < other.setup.cache_bits:
        return "it needs an 8-bit cache"
    return None


def tuned_plan(untuned: Plan, facts: Facts, planner: Planner) -> Plan:
    for tuning in _applicable(untuned, facts):
        if tuning.target == target_of(untuned) and not (tuning.choice.flags or tuning.choice.knobs):
            return replace(untuned, tuning=tuning)
        with suppress(StokerError):
            plan = planner(chosen_facts(tuning.choice, facts, planner))
            if target_of(plan) == tuning.target and not gives_up_room(plan, untuned):
                return _as_tuned(plan, untuned, tuning, facts)
    return untuned


def _applicable(untuned: Plan, facts: Facts) -> Iterator[Tuning]:
    """Whole tunings that answer the same question; then the knobs of those that ended at this plan."""
    identities = {model.origin.identity for model in facts.models}
    tunings = [tuning for tuning in facts.tunings if tuning.choice.model in identities]
    if not tunings:
        return
    question = question_of(untuned, facts)
    for tuning in tunings:
        # Arguments after `--` are meant for the engine that the plan would take by itself.
        engine = tuning.choice.flags.get("backend", untuned.backend_name)
        if tuning.question == question and (engine == untuned.backend_name or not facts.settings.engine_args):
            yield tuning
    target = target_of(untuned)
    for tuning in tunings:
        if tuning.target == target and tuning.choice.knobs:
            knobs = replace(tuning.choice, flags={})
            yield replace(tuning, choice=knobs, summary=knobs.describe_knobs())


def _as_tuned(plan: Plan, untuned: Plan, tuning: Tuning, facts: Facts) -> Plan:
    """The plan names the tuner, and not flags that the user never gave."""
    advice = list(untuned.advice if plan.backend is untuned.backend else ())
    knobs = dict(tuning.choice.knobs)
    for knob in knobs_of(plan):
        if knobs.get(knob.name, knob.value) != knob.value:
            advice.append(f"`serve tune` chose {knob.name} {knobs.pop(knob.name)}, and you set {knob.value}.")
    if knobs != tuning.choice.knobs:
        rest = replace(tuning.choice, knobs=knobs)
        tuning = replace(tuning, choice=rest, summary="all but what you set yourself")
    flags = [f"{flag_of(name)} " for name in tuning.choice.flags]

    def credited(change: Change) -> Change:
        return replace(change, why=WHY) if change.why.startswith(tuple(flags)) else change

    setup = plan.setup
    if "no_speculation" in tuning.choice.flags:
        setup = replace(setup, speculation=replace(setup.speculation, why="`serve tune` turned it off"))
    changes = tuple(map(credited, plan.changes))
    if plan.model is untuned.model:
        changes = (*(change for change in untuned.changes if change.what == "file"), *changes)
    elif plan.model is not facts.models[0]:
        changes = (
            Change("file", facts.models[0].weights.files[0], plan.model.weights.files[0], WHY),
            *changes,
        )
    engines = () if facts.settings.strict else (untuned.backend_name, *untuned.fallbacks)
    return replace(
        plan,
        job=replace(plan.job, settings=plan.job.settings.with_flags(backend=facts.settings.backend)),
        setup=setup,
        tuning=tuning,
        reason=untuned.reason if plan.backend is untuned.backend else WHY,
        changes=changes,
        advice=tuple(advice),
        fallbacks=tuple(name for name in engines if name != plan.backend_name),
        rejected=untuned.rejected,
    )
