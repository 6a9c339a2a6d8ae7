"""The texts of the JSON numbers in a range. Every part of a number has a bounded length, so none runs on for ever."""

import math
from fractions import Fraction

from bulkhead.guides.frontends.schema.shapes import Bound, Numbers, exact
from bulkhead.guides.ir.expressions import EMPTY, NOTHING, Chars, Expr, Text, alt, every, repeat, seq
from bulkhead.guides.ir.memo import memoised
from bulkhead.guides.ir.predicates import MAX_DIGITS, Multiple
from bulkhead.guides.ir.regex import translate

_EXPONENT = "(?:[12]?[0-9]?[0-9]|30[0-7])"
"""As far as a double reaches."""

_MINUS, _POINT = Text("-"), Text(".")
_FRACTION = rf"(?:\.[0-9]{{1,{MAX_DIGITS}}})?"
_ANY_NUMBER = translate(rf"-?(?:0|[1-9][0-9]{{0,{MAX_DIGITS - 1}}}){_FRACTION}(?:[eE][+-]?{_EXPONENT})?").expr
_BELOW_ONE = translate(rf"[1-9]{_FRACTION}[eE]-(?:0?[1-9]|[1-9][0-9]|[12][0-9][0-9]|30[0-7])").expr
_FROM_ONE = translate(rf"[1-9]{_FRACTION}[eE]\+?{_EXPONENT}").expr
_NOT_WHOLE = translate(r"-?[0-9]{1,9}\.[0-9]{0,5}[1-9][0-9]*").expr


def number_texts(shape: Numbers) -> Expr:
    texts = every(_range(shape.low, shape.high, bool(shape.whole)), shape.texts)
    if shape.whole is False:
        texts = every(texts, _NOT_WHOLE)
    if not shape.steps:
        return texts
    steps = [*map(exact, shape.steps), *([Fraction(1)] if shape.whole else [])]
    step = Fraction(math.lcm(*(each.numerator for each in steps)), math.gcd(*(each.denominator for each in steps)))
    places = _places(step)
    if not shape.whole:
        texts = every(texts, translate(rf"-?[0-9]+(?:\.[0-9]{{0,{places}}}0*)?").expr)
    units = int(step * 10**places)
    return every(texts, Multiple(units, places)) if units > 1 else texts


def _places(value: Fraction) -> int:
    """The decimal places that write `value`, or 400, beyond any double's, if none do."""
    return next((places for places in range(400) if not 10**places % value.denominator), 400)


@memoised(1024)
def _range(low: Bound | None, high: Bound | None, whole: bool) -> Expr:
    if not (low or high or whole):
        return _ANY_NUMBER
    given = [bound.value for bound in (low, high) if bound]
    of_bounds = [min(_places(value) + 1, 2 * MAX_DIGITS) for value in given if abs(value) < 1]
    places = 0 if whole else max([MAX_DIGITS, *of_bounds])
    nearest = max(low.value if low else 0, -high.value if high else 0, 0)
    limit = 10 ** (max(MAX_DIGITS, len(str(int(nearest))) + 1) + places) - 1
    # From here on a number is a count of units in the last place.
    first = max(_lowest(low, places), -limit) if low else -limit
    last = min(-_lowest(Bound(-high.value, high.exclusive), places), limit) if high else limit
    options = []
    for sign, start, end in ((EMPTY, max(first, 0), last), (_MINUS, max(-last, 1), -first)):
        texts = _unsigned(start, end, places)
        if places and start <= 1 and end >= 10**places:
            texts = alt(texts, _BELOW_ONE)
        if places and start <= 10**places and not (high if sign is EMPTY else low):
            texts = alt(texts, _FROM_ONE)
        options.append(seq(sign, texts))
    return alt(*options)


def _lowest(bound: Bound, places: int) -> int:
    value = bound.value
    if bound.exclusive and places and abs(value) < 1e300:
        # Digits that a double cannot hold would round the number back onto the bound.
        value = exact(math.nextafter(float(value), math.inf))
    units = math.ceil(value * 10**places)
    return units + 1 if bound.exclusive and units == bound.value * 10**places else units


def _unsigned(start: int, end: int, places: int) -> Expr:
    if start > end:
        return NOTHING
    if not places:
        return _integers(start, end)
    (first, above), (last, below) = divmod(start, 10**places), divmod(end, 10**places)
    low = f"{above:0{places}}".rstrip("0")
    high = None if below == 10**places - 1 else f"{below:0{places}}".rstrip("0")

    def part(wholes: Expr, low: str, high: str | None) -> Expr:
        return seq(wholes, alt(NOTHING if low else EMPTY, seq(_POINT, _decimals(low, high, places))))

    if first == last:
        return part(Text(str(first)), low, high)
    return alt(
        part(Text(str(first)), low, None) if low else NOTHING,
        part(_integers(first + 1 if low else first, last if high is None else last - 1), "", None),
        NOTHING if high is None else part(Text(str(last)), "", high),
    )


def _digits(low: int, high: int) -> Expr:
    return Chars(((48 + low, 48 + high),)) if low <= high else NOTHING


def _decimals(low: str, high: str | None, room: int) -> Expr:
    """One to `room` digits d with 0.low <= 0.d <= 0.high. None is no upper bound."""
    if not room:
        return NOTHING
    if not low and not high:
        return repeat(_digits(0, 9 if high is None else 0), 1, room)

    def after(first: int, last: int, low: str, high: str | None) -> Expr:
        return seq(_digits(first, last), alt(NOTHING if low else EMPTY, _decimals(low, high, room - 1)))

    first, last = int(low[:1] or 0), 9 if high is None else int(high[:1] or 0)
    if first == last:
        return after(first, last, low[1:], high and high[1:])
    middle = after(first + 1, last if high is None else last - 1, "", None)
    return alt(after(first, first, low[1:], None), middle, NOTHING if high is None else after(last, last, "", high[1:]))


def _integers(start: int, end: int) -> Expr:
    if start > end:
        return NOTHING
    low, high = str(start), str(end)
    if len(low) == len(high):
        return _between(low, high)
    shortest = len(low) if start == 10 ** (len(low) - 1) else len(low) + 1
    longest = len(high) if end == 10 ** len(high) - 1 else len(high) - 1
    return alt(
        _between(low, "9" * len(low)) if shortest > len(low) else NOTHING,
        seq(_digits(1, 9), repeat(_digits(0, 9), shortest - 1, longest - 1)),
        _between(str(10 ** (len(high) - 1)), high) if longest < len(high) else NOTHING,
    )


def _between(low: str, high: str) -> Expr:
    """Digit strings of one length."""
    if low == high:
        return Text(low)
    first, last, room = int(low[0]), int(high[0]), len(low) - 1
    if first == last:
        return seq(Text(low[0]), _between(low[1:], high[1:]))
    cut_low, cut_high = low[1:] != "0" * room, high[1:] != "9" * room
    middle = _digits(first + 1 if cut_low else first, last - 1 if cut_high else last)
    return alt(
        seq(Text(low[0]), _between(low[1:], "9" * room)) if cut_low else NOTHING,
        seq(middle, repeat(_digits(0, 9), room, room)),
        seq(Text(high[0]), _between("0" * room, high[1:])) if cut_high else NOTHING,
    )
