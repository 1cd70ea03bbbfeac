"""Memory that only saves time, such as saved conversations. A model that needs it gets it."""

from collections import Counter
from typing import Protocol

from launcher.planning.fit.shares import HOST, Amounts, taken_by
from launcher.planning.plan import Plan


class Spare(Protocol):
    def held(self) -> Amounts: ...

    def give_up(self, missing: Amounts) -> Amounts:
        """Free some of what is missing, and return how much that will be. It may take a moment."""


class Spares:
    """The ledger's list of them. It is used under the ledger's lock."""

    def __init__(self) -> None:
        self._spares: list[Spare] = []  # in the order in which they give way

    def add(self, spare: Spare) -> None:
        self._spares.append(spare)

    def remove(self, spare: Spare | None) -> None:
        self._spares = [other for other in self._spares if other is not spare]

    def held(self, besides: Spare | None = None) -> Amounts:
        return sum((spare.held() for spare in self._spares if spare is not besides), Counter[str]())

    def shrink(self, needed: Amounts, room: Amounts, besides: Spare | None = None) -> bool:
        """Have them leave `needed` of the `room`, or else all that they can. False until they have."""

        def in_the_way() -> Amounts:
            left = room - needed
            held = self.held(besides)
            return Counter({pool: held[pool] for pool in needed}) - left

        missing = in_the_way()
        for spare in self._spares:
            if spare is not besides and missing & spare.held():
                missing -= spare.give_up(missing)
        return not in_the_way()


def in_use_at_start(plan: Plan, claim: Amounts, spares: Amounts) -> Amounts:
    """What a loading model needs of its claim. A cache that starts empty must have room to restore into."""
    if not plan.support.fills_cache_lazily or claim != taken_by(plan):  # such as that of a conversion
        return claim
    return claim - Counter({HOST: max(0, plan.memory.kv_cache - spares[HOST])})


def in_use_while_serving(plan: Plan, claim: Amounts, measured: Amounts) -> Amounts:
    """A cache fills slowly enough to be followed. All else that the plan has may be taken at any moment."""
    return claim & (measured + Counter({HOST: plan.memory.overhead}))
