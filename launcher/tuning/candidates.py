"""The ways to serve a model that are worth timing on this machine."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import median

from launcher.errors import StokerError
from launcher.planning.calibrated import best_plan
from launcher.planning.dtype import MOST_PARAMETERS_TO_WIDEN
from launcher.planning.measured import knobs_of, measurement_of, precision_digest
from launcher.planning.plan import Facts, Plan
from launcher.planning.ranking import FEWEST_GOOD_BITS
from launcher.planning.tuned import chosen_facts, gives_up_room
from launcher.planning.tuning import Choice, Tuning

ENGINE = "engine"
PRECISION = "precision"
SPECULATION = "speculation"
QUANTIZATIONS = ("none", "8bit", "4bit", "6bit", "5bit")  # Those in between come last.


@dataclass(eq=False)
class Candidate:
    choice: Choice
    facts: Facts  # of the command that would ask for it
    plan: Plan
    speeds: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # by workload
    peak_bytes: int | None = None  # on its fullest device
    top_tokens: list[str] | None = None
    copied_share: float | None = None  # of an edit behind a long prompt, which it got right

    @property
    def precision(self) -> str:
        return self.settings[PRECISION]

    @property
    def fidelity(self) -> tuple[int, int, int]:
        """A sort key: higher is nearer to the model as it was trained."""
        plan = self.plan
        return plan.bits, plan.model.weights.stored_bytes, 0 if plan.quantization else plan.setup.value_bytes

    @cached_property
    def settings(self) -> dict[str, str]:
        return settings_of(self.plan)

    def speed(self, workload: str) -> float | None:
        return median(self.speeds[workload]) if self.speeds.get(workload) else None

    def differences(self, other: "Candidate") -> str:
        return describe_differences(self.settings, other.settings, self.choice)


def settings_of(plan: Plan) -> dict[str, str]:
    """All that the tuner may vary, by name."""
    return {
        ENGINE: plan.backend_name,
        PRECISION: plan.quantization or plan.setup.dtype,
        SPECULATION: "on" if plan.setup.speculation.methods else "off",
        **{knob.name: knob.value for knob in knobs_of(plan)},
    }


def describe_differences(ours: Mapping[str, str], theirs: Mapping[str, str], choice: Choice) -> str:
    """Such as "8bit, threads 4". Of another engine's settings, only those that `choice` set are named."""
    if ours[ENGINE] == theirs[ENGINE]:
        names = [name for name, value in ours.items() if value != theirs.get(name, value)]
    else:
        names = [name for name in ours if name in (ENGINE, PRECISION, *choice.knobs)]
    return ", ".join(ours[name] if name in (ENGINE, PRECISION) else f"{name} {ours[name]}" for name in names)


class Candidates:
    """Plans each candidate once. None needs an install or a download, or goes against the user's flags."""

    def __init__(self, facts: Facts, first: Plan, only: Collection[str], stored: Sequence[Tuning]) -> None:
        """`first` is the untuned plan of the user's command. If `only` names settings, the others stay."""
        downloaded = tuple(model for model in facts.models if model.is_downloaded)
        is_listed = any(model.origin.identity == first.model.origin.identity for model in downloaded)
        self._facts = replace(facts, models=downloaded if is_listed else (first.model,), published=())
        self._only = only
        self._known: dict[str, Candidate] = {}
        self._moves: dict[Candidate, list[tuple[str, Candidate]]] = {}
        given = {knob.name: knob.value for knob in knobs_of(first) if knob.is_given}
        self.first = Candidate(Choice(first.model.origin.identity, {}, given), facts, first)
        self._known[measurement_of(first, ()).setup] = self.first
        self.earlier = self._chosen_earlier(stored)

    @property
    def every(self) -> list[Candidate]:
        return list(self._known.values())

    def next_to(self, champion: Candidate) -> list[tuple[str, Candidate]]:
        """The earlier result; then those that differ from it in one setting, largest likely gain first."""
        if champion not in self._moves:
            found: dict[Candidate, str] = {}
            for setting, choice in self._choices(champion):
                candidate = self._plan(choice) if not self._only or setting in self._only else None
                if (
                    candidate
                    and candidate is not champion
                    and self._is_worth_timing(candidate, champion, setting)
                ):
                    found.setdefault(candidate, f"{setting} {candidate.settings.get(setting)}")
            if self.earlier and self.earlier is not champion:
                found = {self.earlier: "the earlier result"} | found
            self._moves[champion] = [(move, candidate) for candidate, move in found.items()]
        return self._moves[champion]

    def _chosen_earlier(self, stored: Sequence[Tuning]) -> Candidate | None:
        """What the user's command would start today, if a stored tuning changes that."""
        tuning = None
        with suppress(StokerError):
            tuning = best_plan(replace(self._facts, tunings=tuple(stored))).tuning if stored else None
        earlier = self._plan(tuning.choice) if tuning else None
        return None if earlier is self.first else earlier

    def _choices(self, champion: Candidate) -> Iterator[tuple[str, Choice]]:
        choice = champion.choice
        knobs = knobs_of(champion.plan)
        given = {knob.name for knob in knobs_of(self.first.plan) if knob.is_given}
        turns = [
            (rank, knob.name, replace(choice, knobs={**choice.knobs, knob.name: value}))
            for knob in knobs
            for rank, value in enumerate(value for value in knob.choices if value != knob.value)
        ]
        precisions = [(PRECISION, each) for each in self._precisions(champion)]
        # What the user set comes first: if that is poor, every other duel would be slow.
        yield from ((name, each) for rank, name, each in turns if name in given and rank == 0)
        yield from precisions[:3]
        yield from ((ENGINE, each) for each in self._engines(champion))
        yield from ((name, each) for rank, name, each in turns if rank == 0)
        if not (self._facts.settings.draft or self._facts.settings.no_speculation):
            flags = {name: value for name, value in choice.flags.items() if name != "no_speculation"}
            switch = {} if "no_speculation" in choice.flags else {"no_speculation": True}
            yield SPECULATION, replace(choice, flags=flags | switch)
        yield from ((name, each) for _, name, each in sorted(turns, key=lambda turn: turn[0]))
        yield from precisions[3:]

    def _engines(self, champion: Candidate) -> Iterator[Choice]:
        settings = self._facts.settings
        if settings.backend or settings.engine_args or settings.engine_python:
            return  # The last two are meant for one engine.
        for backend in self._facts.backends:
            if backend is not champion.plan.backend:
                yield Choice(champion.choice.model, {"backend": backend.name})

    def _precisions(self, champion: Candidate) -> Iterator[Choice]:
        if self._facts.settings.fixes_precision:
            return
        choice = champion.choice
        plan = champion.plan
        flags = {name: value for name, value in choice.flags.items() if name not in ("quantize", "dtype")}
        flags["backend"] = plan.backend_name
        if plan.model.weights.format == "gguf":  # Its other files, if any are on the disk.
            yield from (replace(choice, model=model.origin.identity) for model in self._facts.models)
            return
        yield from (replace(choice, flags=flags | {"quantize": bits}) for bits in QUANTIZATIONS)
        is_small = plan.model.weights.parameters <= MOST_PARAMETERS_TO_WIDEN
        if plan.setup.device.kind == "cpu" and is_small and not plan.recipe.converter:
            yield replace(choice, flags=flags | {"quantize": "none", "dtype": "float32"})

    def _plan(self, choice: Choice) -> Candidate | None:
        with suppress(StokerError):
            facts = chosen_facts(choice, self._facts, best_plan, replaces_given=True)
            plan = best_plan(facts)
            if not plan.to_install and not plan.download_bytes:
                return self._known.setdefault(measurement_of(plan, ()).setup, Candidate(choice, facts, plan))
        return None

    def _is_worth_timing(self, candidate: Candidate, champion: Candidate, setting: str) -> bool:
        plan = candidate.plan
        if plan.bits < min(FEWEST_GOOD_BITS, self.first.plan.bits):
            return False
        if setting not in (ENGINE, PRECISION) and precision_digest(plan) != precision_digest(champion.plan):
            return False  # It needs more memory, which the plan took from the weights.
        is_reference = setting == PRECISION and plan.bits > self.first.plan.bits and not plan.setup.quantize
        is_on_the_device = plan.setup.device.kind == self.first.plan.setup.device.kind
        return not gives_up_room(plan, self.first.plan) or (is_reference and is_on_the_device)
