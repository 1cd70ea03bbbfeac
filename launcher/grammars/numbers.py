"""The grammar of the numbers in a range, or of the multiples of a step."""

import math
from collections import defaultdict
from dataclasses import dataclass
from fractions import Fraction

from launcher.grammars import expressions as ex
from launcher.grammars.cases import Case, exact
from launcher.grammars.expressions import Expression
from launcher.grammars.rules import Rules
from launcher.grammars.schemas import BOUNDS

WHOLE_DIGITS = 19  # as in a 64-bit integer; a bound may ask for more
DECIMALS = 16
DIGIT = ex.one_of("0123456789")
WHOLE = ex.choice(
    [ex.one_of("0"), ex.sequence(ex.one_of("123456789"), ex.repeat(DIGIT, 0, WHOLE_DIGITS - 1))]
)
INTEGER = ex.sequence(ex.optional(ex.one_of("-")), WHOLE)
NUMBER = ex.sequence(
    INTEGER,
    ex.optional(ex.sequence(ex.one_of("."), ex.repeat(DIGIT, 1, WHOLE_DIGITS))),
    ex.optional(ex.sequence(ex.one_of("eE"), ex.optional(ex.one_of("+-")), ex.repeat(DIGIT, 1, 2))),
)


def number(case: Case, is_integer: bool, rules: Rules) -> Expression:
    """With any limit, a number is written without an exponent."""
    steps = [exact(step) for step in case.every("multipleOf")]
    bounds = [exact(bound) for keyword in BOUNDS for bound in case.every(keyword)]
    if not steps and not bounds:
        return INTEGER if is_integer else NUMBER
    if is_integer:
        steps.append(Fraction(1))
    step = Fraction(1, 10 ** max([DECIMALS, *(_decimals(bound) + 2 for bound in bounds)]))
    if steps:
        numerator = math.lcm(*(each.numerator for each in steps))
        step = Fraction(numerator, math.gcd(*(each.denominator for each in steps)))
    decimals = _decimals(step)
    scale = 10**decimals
    lows = [*map(exact, case.every("minimum")), *(_next(at, 1) for at in case.every("exclusiveMinimum"))]
    highs = [*map(exact, case.every("maximum")), *(_next(at, -1) for at in case.every("exclusiveMaximum"))]
    largest = max([10**WHOLE_DIGITS - 1, *(10 * low for low in lows), *(-10 * high for high in highs)])
    low = math.ceil(max([-largest, *lows]) * scale)
    high = math.floor(min([largest, *highs]) * scale)
    digits = _Digits(rules, decimals, int(step * scale))
    negative = ex.sequence(ex.one_of("-"), digits.between(max(1, -high), -low))
    return ex.choice([digits.between(max(0, low), high), negative])


def _next(bound: float, direction: int) -> Fraction:
    """The nearest number beyond a bound that a client does not read as the bound itself."""
    beyond = math.nextafter(bound, direction * math.inf)
    return exact(beyond) if math.isfinite(beyond) else exact(bound) * 2


def _decimals(value: Fraction) -> int:
    decimals = 0
    while 10**decimals % value.denominator:
        decimals += 1
    return decimals


@dataclass(frozen=True)
class _Digits:
    """Writes numbers from the first digit on. Each is counted in units of its last decimal place."""

    rules: Rules
    decimals: int
    step: int

    def between(self, low: int, high: int) -> Expression:
        lengths = []
        for places in range(self.decimals + 1, max(len(str(high)), self.decimals + 1) + 1):
            smallest = 10 ** (places - 1) if places > self.decimals + 1 else 0
            lengths.append(self._rest(places, max(low, smallest), high, 0))
        return ex.choice(lengths)

    def _rest(self, places: int, low: int, high: int, remainder: int) -> Expression:
        """The last digits of a number. They lie in a range, and with the remainder make a multiple."""
        low = max(low, 0)
        high = min(high, 10**places - 1)
        if low + -(low + remainder) % self.step > high:
            return ex.NOTHING
        if not places:
            return ex.EMPTY

        def write() -> Expression:
            unit = 10 ** (places - 1)
            followers: dict[Expression, str] = defaultdict(str)
            for digit in range(10):
                taken = digit * unit
                rest = self._rest(places - 1, low - taken, high - taken, (remainder + taken) % self.step)
                followers[rest] += str(digit)
            point = ex.one_of(".") if places == self.decimals else ex.EMPTY
            ways = [ex.sequence(point, ex.one_of(digits), rest) for rest, digits in followers.items()]
            may_end = places <= self.decimals and low == 0 and remainder == 0
            return ex.choice([*ways, *[ex.EMPTY] * may_end])

        keyword = "multipleOf" if self.step > 1 else "minimum"
        return self.rules.rule((self.decimals, self.step, places, low, high, remainder), keyword, write)
