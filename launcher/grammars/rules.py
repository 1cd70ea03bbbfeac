"""Makes rules that refer to each other, and then removes those that can never end."""

from collections import defaultdict
from collections.abc import Callable, Hashable

from launcher.grammars import expressions as ex
from launcher.grammars.automata import descendants
from launcher.grammars.expressions import Expression, Rule
from launcher.grammars.limits import Budget

STEPS_FOR_A_RULE = 30


class Rules:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._rules: dict[Hashable, Rule] = {}
        self._unwritten: list[tuple[Rule, Callable[[], Expression]]] = []

    def rule(self, key: Hashable, keyword: str, write: Callable[[], Expression]) -> Rule:
        """The one rule for this key. `write` gives its body later, so it may ask for the rule itself."""
        if key not in self._rules:
            self._budget.spend(STEPS_FOR_A_RULE, keyword)
            self._rules[key] = Rule(ex.NOTHING)
            self._unwritten.append((self._rules[key], write))
        return self._rules[key]

    def finish(self) -> None:
        """Write all bodies. Afterwards a rule that matches no text is NOTHING, and no other refers to it."""
        while self._unwritten:
            rule, write = self._unwritten.pop()
            rule.body = write()
        ending = self._ending()
        pruned: dict[Expression, Expression] = {}
        for rule in self._rules.values():
            rule.body = _prune(rule.body, ending, pruned)

    def _ending(self) -> set[Expression]:
        """The expressions that match some text, found from the leaves upwards."""
        parents: dict[Expression, list[Expression]] = defaultdict(list)
        missing: dict[Expression, int] = {}  # how many more of its children must end
        for rule in self._rules.values():
            parents[rule.body].append(rule)
            missing[rule] = 1
            for node in descendants(rule.body):
                if node not in missing and not isinstance(node, Rule):
                    children = set(node.children)
                    missing[node] = 1 if isinstance(node, ex.Choice) else len(children)
                    if isinstance(node, ex.Repeat) and node.least == 0:
                        missing[node] = 0
                    for child in children:
                        parents[child].append(node)
        ending = [node for node, count in missing.items() if count == 0]
        for node in ending:  # The list grows meanwhile.
            for parent in parents[node]:
                missing[parent] -= 1
                if missing[parent] == 0:
                    ending.append(parent)
        return set(ending)


def _prune(node: Expression, ending: set[Expression], pruned: dict[Expression, Expression]) -> Expression:
    if node not in ending:
        return ex.NOTHING
    if node not in pruned:
        match node:
            case ex.Sequence(items):
                pruned[node] = ex.sequence(*(_prune(item, ending, pruned) for item in items))
            case ex.Choice(items):
                pruned[node] = ex.choice(_prune(item, ending, pruned) for item in items)
            case ex.Repeat(item, least, most):
                pruned[node] = ex.repeat(_prune(item, ending, pruned), least, most)
    return pruned.get(node, node)
