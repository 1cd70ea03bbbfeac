"""One run of `serve tune`: prepares the plan, searches within the budget, and stores the result."""

import time
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace

from launcher.errors import StokerError, during, suggest, usage_error
from launcher.facts import learned
from launcher.facts.gather import gather_facts
from launcher.planning.calibrated import best_plan
from launcher.planning.measured import knobs_of, other_arguments
from launcher.planning.plan import Facts, Plan
from launcher.planning.tuned import question_of, target_of
from launcher.planning.tuning import Tuning
from launcher.provisioning.provisioner import Provisioner
from launcher.server.registry import running_servers
from launcher.tuning.bench import Bench
from launcher.tuning.candidates import (
    ENGINE,
    PRECISION,
    SPECULATION,
    Candidates,
    describe_differences,
    settings_of,
)
from launcher.tuning.copies import PreparedCopies
from launcher.tuning.engines import Engines
from launcher.tuning.outcome import Outcome
from launcher.tuning.own_requests import OwnRequest
from launcher.tuning.search import OutOfTime, Search, Unusable
from launcher.tuning.workloads import PROSE
from launcher.workspace import Workspace

LONGEST_COUNTED_SETUP = 0.5  # of the budget; a longer download, install or first conversion is not counted
ENDING_SECONDS = 12  # to stop engines that are in the middle of a request
MOST_ENDING_SHARE = 0.12  # of the budget
MOST_DISTURBED = 0.3  # of the timings


def tune(
    model: str,
    workspace: Workspace,
    budget: float,
    own: Sequence[OwnRequest],
    only: Collection[str],
    began: float,
) -> Outcome:
    """`began` is when the command did, by `time.monotonic`. After Ctrl-C, the outcome is not stored."""
    home = workspace.settings.home
    with workspace.lock(workspace.folder("locks") / "tuning", "tuning a model"), ExitStack() as held:
        _warn_of_servers(workspace)
        copies = PreparedCopies(home)
        gathered = gather_facts(model, workspace.settings, to_run=True)
        facts, plan = _prepared_plan(replace(gathered, tunings=(), speeds=()), workspace, held, only)
        if time.monotonic() - began > LONGEST_COUNTED_SETUP * budget:
            workspace.reporter.fact(
                "Budget", f"the {budget:g} s count from now, since the model is ready only now"
            )
            began = time.monotonic()
        held.close()  # Each start holds what it uses, and this copy may lose.
        deadline = began + budget - min(ENDING_SECONDS, MOST_ENDING_SHARE * budget)
        candidates = Candidates(facts, plan, only, gathered.tunings)
        kept = candidates.first
        try:
            outcome = _search(candidates, workspace, copies, own, budget, deadline)
            if not outcome.is_interrupted:
                for each in outcome.timed:
                    learned.remember_speeds(each.plan, each.speeds[PROSE], replaces_earlier=True)
                if outcome.has_compared:  # Otherwise it would replace an earlier result with none.
                    kept = outcome.winner
                    outcome = replace(outcome, tuning=_store(outcome, facts))
        finally:
            copies.remove(candidates.every, keeping=[kept])
    return replace(outcome, seconds=time.monotonic() - began)


def _warn_of_servers(workspace: Workspace) -> None:
    for server in running_servers(workspace.settings.home):
        workspace.reporter.warn(
            f"{server.names} is being served at {server.url}. It holds memory, and its requests would "
            f"disturb the timings. For a better result, first run `serve stop {server.port}`."
        )


def _prepared_plan(
    gathered: Facts, workspace: Workspace, held: ExitStack, only: Collection[str]
) -> tuple[Facts, Plan]:
    """The untuned plan of the user's command, with all that it needs on the disk."""
    provisioner = Provisioner(gathered, workspace, held)
    plan = provisioner.plan_and_announce()
    if plan.task != "generate":
        message = f"`serve tune` times models that generate, and the task of {plan.name} is to {plan.task}."
        raise usage_error(message, "Serve it as it is.")
    settings = [ENGINE, PRECISION, SPECULATION, *(knob.name for knob in knobs_of(plan))]
    for name in sorted(set(only) - set(settings)):
        message = f"--only names {name}, and the settings on {plan.backend_name} are: {', '.join(settings)}."
        raise usage_error(message, suggest(name, settings))
    provisioner.prepare(plan, with_engine=True)
    plan = provisioner.plan_and_announce()  # It now knows the engine's install.
    # A download leaves only the file that it fetched in the facts, and the others may be on the disk too.
    fetched = {each.origin.identity: each for each in provisioner.facts.models}
    models = tuple(fetched.get(each.origin.identity, each) for each in gathered.models)
    return replace(provisioner.facts, models=models), plan


def _search(
    candidates: Candidates,
    workspace: Workspace,
    copies: PreparedCopies,
    own: Sequence[OwnRequest],
    budget: float,
    deadline: float,
) -> Outcome:
    first = candidates.first
    reporter = workspace.reporter
    is_interrupted = False
    with (
        during("serve"),
        Engines(workspace, first, deadline) as engines,
        reporter.stage("tune", f"Tuning for up to {budget:g} s") as stage,
    ):
        bench = Bench(candidates, engines, copies, own, budget, reporter, stage)
        search = Search(bench, first)
        try:
            bench.begin()
            search.run()
        except OutOfTime:
            if not first.speeds.get(PROSE):
                message = f"{budget:g} s were not enough to start and time {first.plan.describe()}."
                raise usage_error(message, f"Give it more, such as --budget {4 * budget:g}.") from None
        except Unusable as error:
            message = f"{search.champion.plan.describe()} cannot be timed: {error}."
            raise StokerError(
                "engine-failed", message, "Check that `serve` runs with the same flags."
            ) from None
        except KeyboardInterrupt:
            if not first.speeds.get(PROSE):
                raise
            is_interrupted = True
    is_disturbed = bench.disturbed > MOST_DISTURBED * bench.timings
    if is_disturbed:
        reporter.warn(
            "Other programs kept the CPU busy. The result suits that load, and not an idle machine."
        )
    workloads = list(bench.workloads)
    untried = search.untried()
    return Outcome(
        search.champions, search.duels, workloads, untried, is_interrupted, candidates.earlier, is_disturbed
    )


def _store(outcome: Outcome, facts: Facts) -> Tuning:
    """Store the winner for the command without the user's own values for knobs."""
    first = outcome.champions[0].plan
    winner = outcome.winner
    plain = replace(facts, published=()).with_flags(engine_args=other_arguments(first))
    if all(model.origin.identity != first.model.origin.identity for model in facts.models):
        plain = replace(plain, models=(first.model,))
    untuned = best_plan(plain) if first.job.settings.engine_args else first
    choice = replace(winner.choice, knobs=outcome.proved_knobs)
    kept = {**_usual_settings(winner.plan), **choice.knobs}
    summary = (
        describe_differences(kept, _usual_settings(untuned), choice) or "the usual settings were the best"
    )
    if outcome.gain > 1 and not outcome.champions[0].choice.knobs:
        summary += f": {outcome.gain:.2f} times as fast"
    if outcome.is_disturbed:
        summary += "; the CPU was busy then, so tune again when it is idle"
    tuning = Tuning(choice, time.time(), summary, question_of(untuned, facts), target_of(winner.plan))
    learned.remember_tuning(winner.plan, tuning)
    return tuning


def _usual_settings(plan: Plan) -> dict[str, str]:
    """With no knob set by the user, whether after `--` or in a variable such as OMP_NUM_THREADS."""
    return settings_of(plan) | {knob.name: knob.choices[0] for knob in knobs_of(plan)}
