"""Asks every backend, and returns the best plan, or the refusal of the engine that came closest."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from launcher.backend import Backend, Change
from launcher.causes import ExitCode, find_cause
from launcher.config import Settings
from launcher.errors import StokerError, suggest, usage_error
from launcher.models.model import Model
from launcher.planning.advice import tips_for
from launcher.planning.candidate import OtherDevice, plan_with, usable_devices
from launcher.planning.fit.memory_check import DoesNotFit
from launcher.planning.fit.precision import Compromise
from launcher.planning.plan import Facts, Plan, Rejection
from launcher.planning.preference import READABLE_SPEED, preferred_plan, rate, serves_many
from launcher.planning.variants import OBSTACLES, Variants

FEWEST_GOOD_BITS = 4
MUCH_FASTER = 2


@dataclass(frozen=True)
class _Ranking:
    """What the engines make of one model's files, each with as little loss as the memory allows."""

    best: Plan
    others: list[Plan]  # best first
    on_request: list[Plan]  # of engines that take too long to install unasked
    rejected: list[Rejection]


def ranked_plan(facts: Facts) -> Plan:
    """The best plan: the one that loses the least, or a faster variant of it, as --prefer says."""
    ranking = _of_the_best_file(facts)
    first = ranking.best
    others = [*ranking.others, *ranking.on_request]
    variants = Variants(first, others, _backends_for_variants(ranking, facts), facts.with_flags(force=False))
    chosen = first if facts.constraints.forbids_aims else preferred_plan(variants)
    plan = _explained(chosen, ranking, facts)
    if variants.obstacle and rate(plan) < READABLE_SPEED and variants.bits_of(plan) > FEWEST_GOOD_BITS:
        tip = f"Fewer bits would be faster, but {variants.obstacle.message}"
        plan = replace(plan, advice=(*plan.advice, tip))
    if plan.model is facts.models[0]:
        return plan
    why = plan.aim.why if plan.aim else "the best one that fits; --strict forbids this"
    smaller = Change("file", facts.models[0].weights.files[0], plan.model.weights.files[0], why)
    return replace(plan, changes=(smaller, *plan.changes))


def _of_the_best_file(facts: Facts) -> _Ranking:
    """Of several GGUF files, take the best that leaves a usable context, down to 4 bits."""
    rankings = []
    refusal = None
    for model in facts.models:
        try:
            rankings.append(_ranking_for(model, facts))
        except StokerError as error:
            refusal = error
        if facts.settings.strict or (rankings and rankings[-1].best.compromise < Compromise.THIN_MARGIN):
            break
    if not rankings:
        assert refusal is not None
        raise refusal
    # The files get smaller, and so leave more room: the last that is good enough is the best.
    good = [each for each in rankings if each.best.bits >= FEWEST_GOOD_BITS]
    choices = [*reversed(good), *rankings]
    return next((each for each in choices if each.best.compromise < Compromise.LAYERS_ON_THE_CPU), choices[0])


def _ranking_for(model: Model, facts: Facts) -> _Ranking:
    _check_request(model, facts)
    # --force is for one engine: the one that was named, or else the one that came nearest.
    unforced = facts if facts.settings.backend else facts.with_flags(force=False)
    plans = []
    rejected = [*facts.constraints.failed_backends, *facts.broken_backends]
    for backend in _allowed_backends(facts):
        try:
            plans.append(plan_with(backend, model, unforced))
        except StokerError as error:
            rejected.append(_rejection(backend, error))
    not_installed = [rejection for rejection in rejected if rejection.cause == "engine-not-installed"]
    on_request = list(_plans_if_named(not_installed, model, unforced))
    if not plans:
        plans = on_request[:1]  # A long install is better than a refusal.
        if not plans and facts.settings.force:
            plans = list(_plans_if_named(_nearest_first(rejected, facts), model, facts))[:1]
        if not plans:
            raise _refusal(rejected, facts)
    best, *others = sorted(plans, key=lambda plan: _rank(plan, plans))
    return _Ranking(best, others, on_request, rejected)


def _rank(plan: Plan, plans: list[Plan]) -> tuple[object, ...]:
    """A sort key. For many clients, a faster engine is worth its install and a small loss."""
    if serves_many(plan.job):
        return _loss(plan), _slowness(plan, plans), plan.compromise, bool(plan.to_install)
    return _loss(plan), bool(plan.to_install), _slowness(plan, plans)


def _loss(plan: Plan) -> int:
    """The plan's compromise. For many clients, the small ones count as equal."""
    if not serves_many(plan.job):
        return plan.compromise
    bearable = Compromise.REDUCED_CONTEXT if plan.job.preference == "quality" else Compromise.EIGHT_BITS
    return max(plan.compromise, bearable)


def _backends_for_variants(ranking: _Ranking, facts: Facts) -> list[Backend]:
    """The engines that may take the place of the best one. With fewer bits, they need less disk."""
    best = ranking.best
    if _is_pinned(best):
        return [best.backend]
    names = {plan.backend_name for plan in (best, *ranking.others, *ranking.on_request)}
    names |= {rejection.backend for rejection in ranking.rejected if rejection.cause in OBSTACLES}
    backends = [backend for backend in _allowed_backends(facts) if backend.name in names]
    if not serves_many(best.job):
        return backends
    return [
        backend for backend in backends if backend.speed_for(best.job) >= best.backend.speed_for(best.job)
    ]


def _is_pinned(plan: Plan) -> bool:
    """Whether some settings are meant for this plan's engine."""
    settings = plan.job.settings
    return bool(settings.engine_args or settings.engine_python or settings.image)


def _explained(plan: Plan, ranking: _Ranking, facts: Facts) -> Plan:
    """The plan with its reason, tips and fallbacks."""
    others = [other for other in (ranking.best, *ranking.others) if other.backend is not plan.backend]
    fastest = plan
    if plan is ranking.best:
        fastest = _fastest_installable(plan, [*others, *ranking.on_request])
    if (
        fastest is not plan
        and fastest.awaits_install_request
        and plan.download_bytes
        and not _is_pinned(plan)
    ):
        plan = replace(plan, faster=fastest)
    reason = "faster under load" if serves_many(plan.job) else "faster for one client"
    if plan is ranking.best or not others:
        reason = _reason(ranking.best, others, facts.settings)
    return replace(
        plan,
        reason=reason,
        advice=tuple(tips_for(plan, fastest, facts)),
        fallbacks=() if facts.settings.strict else tuple(other.backend_name for other in others),
        rejected=tuple(rejection for rejection in ranking.rejected if rejection.backend != plan.backend_name),
    )


def _rejection(backend: Backend, error: StokerError) -> Rejection:
    rejection = Rejection(backend.name, error.cause, error.message, error.fix, isinstance(error, OtherDevice))
    return replace(rejection, shortfall=error.shortfall) if isinstance(error, DoesNotFit) else rejection


def _slowness(plan: Plan, plans: list[Plan]) -> tuple[bool, int]:
    """A sort key. The speed estimate counts only if it differs clearly; otherwise `Backend.speed` does."""
    fastest = max(_speed_of_all_copies(other) for other in plans if _loss(other) == _loss(plan))
    is_clearly_slower = 0 < _speed_of_all_copies(plan) * MUCH_FASTER < fastest
    return is_clearly_slower, -plan.backend.speed_for(plan.job)


def _speed_of_all_copies(plan: Plan) -> float:
    return plan.speed.high * plan.setup.copies if plan.speed else 0


def _check_request(model: Model, facts: Facts) -> None:
    settings = facts.settings
    usable_devices(facts.machine, settings)
    stored = model.weights.quantization
    if stored and stored.unreadable:
        kind = "in a way that Stoker does not know" if stored.method == "unknown" else f"for {stored.method}"
        message = f"{model.origin.name} is quantised {kind} ({stored.unreadable}). No engine here reads that."
        original = model.base_model or "the model that this one was made from"
        raise StokerError("quantization-unsupported", message, f"Serve {original}, or a GGUF file of it.")
    if model.needs_code and not settings.trust_remote_code:
        message = f"{model.origin.name} cannot load without running the Python code that it brings."
        raise StokerError("remote-code-required", message)
    if settings.context and settings.context > model.shape.context and not settings.force:
        message = f"--context is {settings.context}, and the model was made for {model.shape.context} tokens."
        raise StokerError("context-too-long", message, f"Use --context {model.shape.context}.")
    if settings.strict and facts.machine.unusable and not facts.machine.accelerators:
        problem = facts.machine.unusable[0]
        message = f"{problem.message} --strict forbids the CPU in its place."
        raise StokerError(problem.cause, message, problem.fix)


def require_known_backend(name: str, facts: Facts) -> Backend:
    for broken in facts.broken_backends:
        if broken.backend == name:
            raise StokerError(broken.cause, broken.why, broken.fix)
    backends = {backend.name: backend for backend in facts.backends}
    if name not in backends:
        raise usage_error(f"There is no engine called {name}.", suggest(name, backends))
    return backends[name]


def _allowed_backends(facts: Facts) -> list[Backend]:
    if facts.settings.backend:
        return [require_known_backend(facts.settings.backend, facts)]
    failed = {rejection.backend for rejection in facts.constraints.failed_backends}
    return [backend for backend in facts.backends if backend.name not in failed]


def _plans_if_named(rejected: list[Rejection], model: Model, facts: Facts) -> Iterator[Plan]:
    """The plans that these engines would have, if --backend named them."""
    allowed = {backend.name: backend for backend in _allowed_backends(facts)}
    for name in (rejection.backend for rejection in rejected):
        if name in allowed and not facts.settings.backend:
            with suppress(StokerError):
                yield plan_with(allowed[name], model, facts.with_flags(backend=name))


def _nearest_first(rejected: list[Rejection], facts: Facts) -> list[Rejection]:
    speeds = {backend.name: backend.speed for backend in facts.backends}
    # On a tie the slowest engine leads: it is the most general, so its reason says the most.
    return sorted(
        rejected,
        key=lambda r: (r.for_other_devices, find_cause(r.cause).rank, r.shortfall, speeds.get(r.backend, 0)),
    )


def _refusal(rejected: list[Rejection], facts: Facts) -> StokerError:
    nearest = next(r for r in _nearest_first(rejected, facts) if facts.settings.backend in (None, r.backend))
    why = nearest.why if nearest.backend in nearest.why else f"{nearest.backend}: {nearest.why}"
    message = why if facts.settings.backend else f"No engine can run this model here. {why}"
    details = {"rejected": [rejection.to_json() for rejection in rejected]}
    return StokerError(nearest.cause, message, nearest.fix, ExitCode.REFUSED, details)


def _reason(best: Plan, others: list[Plan], settings: Settings) -> str:
    if settings.backend:
        return "--backend asks for it"
    if not others:
        return "the only engine that can run it here"
    plans = [best, *others]
    if faster := [other for other in others if _slowness(other, plans) < _slowness(best, plans)]:
        return "it is installed" if faster[0].compromise == best.compromise else "it loses the least to fit"
    return "the fastest engine that suits it"


def _fastest_installable(best: Plan, others: list[Plan]) -> Plan:
    installable = [other for other in others if other.compromise <= best.compromise and other.to_install]
    return min([best, *installable], key=lambda plan: _slowness(plan, [best, *others]))
