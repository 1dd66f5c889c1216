"""The text that a spreadsheet shows for a number. `xlfmt` applies the format, and this module fills its gaps."""

import locale
import math
import re
from decimal import Decimal
from functools import lru_cache

from openpyxl.styles.numbers import BUILTIN_FORMATS
from xlfmt import format_value

# Excel shows formats 14 and 22 as the reader's computer writes dates. ISO 8601 cannot be misread anywhere.
# openpyxl's table misspells 44 and 47.
BUILT_IN: dict[int, str] = BUILTIN_FORMATS | {
    14: "yyyy-mm-dd",
    22: "yyyy-mm-dd hh:mm",
    44: r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)',
    47: "mm:ss.0",
}
# The other ids up to 58 are dates and times that each East Asian edition of Excel spells in its own way.
BUILT_IN |= dict.fromkeys((*range(27, 32), 36, *range(50, 59)), "yyyy-mm-dd") | dict.fromkeys(range(32, 36), "h:mm:ss")

# Quoted text, an escaped character, padding, or a colour, condition or locale in brackets.
_LITERAL = r'"[^"]*"|[\\_*].|\[(?![hms]+\])[^\]]*\]'
_LOCALE = re.compile(r"\[\$-([^\]]*)\]")
_SECONDS_A_DAY = 86_400


def _replace_code(pattern: str, replacement: str, code: str) -> str:
    """Replaces `pattern` in a format, except in its literal text."""
    return re.sub(f"({_LITERAL})|{pattern}", lambda found: found[1] or replacement, code, flags=re.IGNORECASE)


@lru_cache(maxsize=1024)
def _symbols(code: str) -> str:
    return re.sub(f"{_LITERAL}|general|e[+-]", "", code.lower())


def _general(number: int | float) -> str:
    """All 15 digits that a spreadsheet keeps. How many of them a cell shows depends only on its column's width."""
    digits = f"{number:.15g}"
    return f"{Decimal(digits):f}" if 1e-9 <= abs(number) < 1e15 else digits.upper()


def _in_its_language(code: str, serial: float, *, date1904: bool) -> str:
    """Writes the names of the month and the day into a format that has a locale, such as `[$-407]d. mmmm`."""
    from babel import Locale, UnknownLocaleError

    tag = found[1] if (found := _LOCALE.search(code)) else ""
    name = locale.windows_locale.get(int(tag[-4:], 16), "") if re.fullmatch(r"[0-9A-Fa-f]{3,8}", tag) else tag
    try:
        language = Locale.parse(re.split("[-_]", name)[0])
    except (UnknownLocaleError, ValueError):  # The format has no locale, or asks for that of the computer.
        return code
    month = int(format_value(serial, "m", date1904))
    weekday = (int(serial) + (4 if date1904 else 5)) % 7  # Monday is 0.
    months = language.months["format" if re.search("(?<!d)dd?(?!d)", _symbols(code)) else "stand-alone"]
    days = language.days["format"]
    for symbol, names, index in (("m", months, month), ("d", days, weekday)):
        for length, width in ((4, "wide"), (3, "abbreviated")):
            code = _replace_code(f"(?<!{symbol}){symbol * length}(?!{symbol})", f'"{names[width][index]}"', code)
    return code


def _date(serial: float, code: str, *, date1904: bool) -> str:
    symbols = _symbols(code)
    if "s" not in symbols:  # Excel shows 9:30:50 as 9:30, and xlfmt would round it up.
        unit = 3600 if "h" in symbols and not re.search(r"h\W*m", symbols) else 60
        serial = round(serial * _SECONDS_A_DAY) // unit * unit / _SECONDS_A_DAY
    if "mmm" in symbols or "ddd" in symbols:
        code = _in_its_language(code, serial, date1904=date1904)
    # xlfmt takes every dot for that of a fraction of a second, also those of dd.mm.yyyy.
    return format_value(serial, _replace_code(r"\.(?!0)", r"\.", code), date1904)


def as_shown(number: int | float, code: str, *, date1904: bool = False) -> str:
    """`code` is the cell's number format. Raises `ValueError` where the sheet shows only `####`."""
    if not math.isfinite(number):
        raise ValueError(f"{number} is no number")
    if code.lower() in ("general", "@", ""):
        return _general(number)
    if not re.search("[ymdhs]", _symbols(code)):
        # xlfmt takes a locale without a currency for a dollar sign. The spaces around a number only align it.
        return str(format_value(Decimal(f"{number:.15g}"), _LOCALE.sub("", code)).strip())
    if not (date1904 or number >= 0) or abs(number) >= 2_958_466:  # That is the year 10000.
        raise ValueError(f"{number} is no date")
    return str(_date(number, code, date1904=date1904).strip())


def text_as_shown(text: str, code: str) -> str:
    """A format can put words around a cell's text, as `"Dept "@` does, or hide it, as `;;;` does."""
    shapes_text = code == ";;;" or ("@" in code and '"' in code.rpartition(";")[2])
    return str(format_value(text, code)) if shapes_text else text
