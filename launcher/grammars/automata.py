"""Runs regular expressions without backtracking, by Brzozowski's derivatives."""

from bisect import bisect
from collections import defaultdict
from itertools import pairwise

from launcher.grammars import expressions as ex
from launcher.grammars.characters import LAST, UNICODE, Ranges, intersection, union
from launcher.grammars.expressions import Expression
from launcher.grammars.limits import Budget

# For each state, the state that follows each set of characters. A state is what is left to match.
Transitions = dict[Expression, dict[Expression, Ranges]]


class Automata:
    """Remembers the derivatives that it has worked out, and charges the budget for each."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._derivatives: dict[tuple[Expression, int], Expression] = {}

    def matches(self, expression: Expression, text: str) -> bool:
        self._budget.spend(1 + len(text) // 8, "pattern")
        for character in text:
            if expression is ex.ANY_TEXT or expression is ex.NOTHING:
                break
            expression = self._after(expression, ord(character))
        return expression.is_nullable

    def transitions(self, start: Expression) -> Transitions:
        """The deterministic automaton of an expression."""
        classes = self._classes(start)
        transitions: Transitions = {}
        waiting = [start]
        while waiting:
            state = waiting.pop()
            if state in transitions:
                continue
            following: dict[Expression, list[tuple[int, int]]] = defaultdict(list)
            for ranges in classes:
                self._budget.spend(1 + len(ranges) // 8, "pattern")
                following[self._after(state, ranges[0][0])] += ranges
            following.pop(ex.NOTHING, None)
            transitions[state] = {target: union(ranges) for target, ranges in following.items()}
            waiting += following
        return transitions

    def _after(self, expression: Expression, code: int) -> Expression:
        """What is left to match after one character."""
        known = self._derivatives.get((expression, code))
        if known is None:
            known = self._derivatives[expression, code] = self._derive(expression, code)
        return known

    def _derive(self, expression: Expression, code: int) -> Expression:
        self._budget.spend(3 + len(getattr(expression, "items", ())) // 2, "pattern")
        match expression:
            case ex.Chars(ranges):
                return ex.EMPTY if _contains(ranges, code) else ex.NOTHING
            case ex.Literal(text):
                return ex.literal(text[1:]) if ord(text[0]) == code else ex.NOTHING
            case ex.Choice(items):
                return ex.choice([self._after(item, code) for item in items])
            case ex.Both(items):
                return ex.both([self._after(item, code) for item in items])
            case ex.Not(item):
                return ex.negated(self._after(item, code))
            case ex.Repeat(item, least, most):
                return ex.sequence(self._after(item, code), ex.repeat(item, max(0, least - 1), most - 1))
        assert isinstance(expression, ex.Sequence)
        ways = []
        for position, item in enumerate(expression.items):
            rest = expression.items[position + 1 :]
            begun = self._after(item, code)
            for way in begun.items if isinstance(begun, ex.Choice) else [begun]:
                self._budget.spend(len(rest) // 4, "pattern")
                ways.append(ex.sequence(way, *rest))
            if not item.is_nullable:
                break
        return ex.choice(ways)

    def _classes(self, start: Expression) -> list[Ranges]:
        """Divide all characters into the classes within which the expression makes no difference."""
        sets: set[Ranges] = set()
        for node in descendants(start):
            if isinstance(node, ex.Chars):
                sets.add(node.ranges)
            elif isinstance(node, ex.Literal):
                sets.update(((ord(each), ord(each)),) for each in node.text)
        borders = {
            code for ranges in (*sets, UNICODE) for first, last in ranges for code in (first, last + 1)
        }
        self._budget.spend(len(borders) * len(sets) // 8, "pattern")
        classes: dict[tuple[bool, ...], list[tuple[int, int]]] = defaultdict(list)
        for first, end in pairwise(sorted(borders)):
            classes[tuple(_contains(ranges, first) for ranges in sets)].append((first, end - 1))
        return list(filter(None, (intersection(tuple(each), UNICODE) for each in classes.values())))


def descendants(start: Expression) -> set[Expression]:
    """The expression and all that it is made of, without looking into rules."""
    found = {start}
    waiting = [start]
    while waiting:
        for child in waiting.pop().children:
            if child not in found:
                found.add(child)
                waiting.append(child)
    return found


def _contains(ranges: Ranges, code: int) -> bool:
    position = bisect(ranges, (code, LAST + 1))
    return position > 0 and code <= ranges[position - 1][1]
