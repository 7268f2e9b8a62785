"""The number, date or time in a workbook's cell as the text that was typed, which only its format remembers."""

import datetime
import re
from decimal import Decimal
from fractions import Fraction

# The parts of a format that are no digits: text in quotes, an escaped letter, a currency, and what shows nothing.
_LITERAL = re.compile(r'"([^"]*)"|\\(.)|\[\$([^]-]*)[^]]*]|[_*].|\[(?![hms]+])[^]]*]')
_DIGITS = re.compile(r"(?P<whole>[#,]*0+)(?:\.(?P<places>0*)#*)?(?P<percent>%?)")
_FRACTION = re.compile(r"(?P<mixed># +)?[?#]+/(?P<digits>[?#]+)")
_EXACT_BELOW = 1e15  # A spreadsheet keeps 15 digits.


def _pattern(number_format: str) -> str:
    """That of positive numbers, in lower case, with a space in place of each character of its literals."""
    return _LITERAL.sub(lambda literal: " " * len(literal[0]), number_format).partition(";")[0].lower()


def _shown(part: str) -> str:
    return _LITERAL.sub(lambda literal: "".join(filter(None, literal.groups())), part)


def number_text(value: float, number_format: str) -> str:
    """With its zeros, separators and unit, unless the format hides digits."""
    pattern, sign = _pattern(number_format), "-" if value < 0 else ""
    exact = abs(Decimal(f"{value:.15g}"))
    if "e+" in pattern or exact >= _EXACT_BELOW:
        return f"{value:.15g}" if isinstance(value, float) else str(value)
    if form := _FRACTION.search(pattern):
        ratio = Fraction(exact).limit_denominator(10 ** len(form["digits"]) - 1)
        if ratio.denominator > 1 and f"{float(ratio):.12g}" == f"{float(exact):.12g}":
            whole, rest = divmod(ratio, 1) if form["mixed"] else (0, ratio)
            return f"{sign}{whole} {rest}" if whole else f"{sign}{rest}"
    forms = list(_DIGITS.finditer(pattern))
    if len(forms) != 1 or "/" in pattern or pattern.startswith(",", forms[0].end()):  # The last shows thousands.
        return f"{sign}{exact:f}"
    (form,) = forms
    exact = exact.scaleb(2) if form["percent"] else exact
    places = max(len(form["places"] or ""), -int(exact.as_tuple().exponent))
    width = form["whole"].count("0") + places + bool(places)
    digits = f"{exact:0{width}{',' if ',' in form['whole'] else ''}.{places}f}"
    before, after = number_format[: form.start()], number_format[form.end() : len(pattern)]
    return f"{sign}{_shown(before)}{digits}{form['percent']}{_shown(after)}".strip()


def is_part_of_date(number_format: str) -> bool:
    """A month with only a day or a year, which is what Excel makes of 1/2, 3-4 or MARCH1."""
    pattern = _pattern(number_format)
    return "m" in pattern and ("d" in pattern) != ("y" in pattern)


def time_text(value: datetime.datetime | datetime.time | datetime.timedelta, number_format: str) -> str:
    """A date is as in ISO 8601, since its order on the screen depends on the computer."""
    pattern = _pattern(number_format)
    if isinstance(value, datetime.datetime):
        day = value.date().isoformat()
        return day if value.time() == datetime.time() else f"{day} {time_text(value.time(), number_format)}"
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
    minutes, seconds = divmod(round(abs(value.total_seconds()), 3), 60)
    hours, minutes = divmod(int(minutes), 60)
    rest = f":{'0' * (seconds < 10)}{seconds:g}" if seconds or "s" in pattern else ""
    sign = "-" if value.days < 0 else ""
    if "h" not in pattern and "s" in pattern:
        return f"{sign}{60 * hours + minutes:0{pattern.count('m') or 1}}{rest}"
    half = ""
    if "am/pm" in pattern:
        hours, half = (hours - 1) % 12 + 1, " AM" if hours < 12 else " PM"
    return f"{sign}{hours:0{pattern.count('h') or 2}}:{minutes:02}{rest}{half}"
