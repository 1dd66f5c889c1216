"""The text that a spreadsheet shows for a number. `xlfmt` applies the format, and this module fills its gaps."""

import locale
import math
import re
from collections.abc import Mapping
from datetime import date, timedelta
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
# The other ids are formats that each Asian edition of Excel spells in its own way. A workbook doesn't name its edition.
BUILT_IN |= dict.fromkeys((*range(27, 32), 36, 50, 51, 54, 57, 58, *range(71, 75), 81), "yyyy-mm-dd")
BUILT_IN |= dict.fromkeys((32, 33, 75, 76), "h:mm:ss") | {77: BUILT_IN[22]}
# These are dates in some editions and times in others, so the value decides.
BUILT_IN |= dict.fromkeys((34, 35, 52, 53, 55, 56), "[<1]h:mm:ss;yyyy-mm-dd")

# The first day of each era, and its name as the codes g, gg and ggg show it.
_JAPANESE_ERAS = (
    (date(2019, 5, 1), ("R", "令", "令和")),
    (date(1989, 1, 8), ("H", "平", "平成")),
    (date(1926, 12, 25), ("S", "昭", "昭和")),
    (date(1912, 7, 30), ("T", "大", "大正")),
    (date(1868, 1, 1), ("M", "明", "明治")),
)
_TAIWANESE_ERA = (date(1912, 1, 1), ("民國", "民國", "中華民國"))
# The numbers by which a format's locale names a calendar, as the 03 in `[$-30411]` does.
_JAPANESE, _TAIWANESE, _KOREAN, _BUDDHIST = 3, 4, 5, 7
_LUNAR_CALENDARS = (6, 8, *range(0x0E, 0x15), 0x17)
_YEAR_OFFSETS = {_KOREAN: 2333, _BUDDHIST: 543}

# Quoted text, an escaped character, padding, or a colour, condition or locale in brackets.
_LITERAL = r'"[^"]*"|[\\_*].|\[(?![hms]+\])[^\]]*\]'
_LOCALE = re.compile(r"\[\$-([^\]]*)\]")
_SECONDS_A_DAY = 86_400


def _replace_code(pattern: str, replacement: str, code: str) -> str:
    """Replaces `pattern` in a format, except in its literal text."""
    return re.sub(f"({_LITERAL})|{pattern}", lambda found: found[1] or replacement, code, flags=re.IGNORECASE)


@lru_cache(maxsize=1024)
def _symbols(code: str) -> str:
    """The format in lower case, without its literal text."""
    return re.sub(f"{_LITERAL}|general|e[+-](?=[0#])", "", code.lower())


def _is_date_format(code: str) -> bool:
    symbols = _symbols(code)
    has_digits = re.search("[0#?]", symbols)
    return bool(re.search("[ymdhs]" if has_digits else "[ymdhsge]|aaa|bb", symbols))


def _general(number: int | float) -> str:
    """Formats a number with all 15 digits that a spreadsheet keeps. A cell shows fewer only if its column is narrow."""
    digits = f"{number:.15g}"
    return f"{Decimal(digits):f}" if 1e-9 <= abs(number) < 1e15 else digits.upper()


def _locale_of(code: str) -> tuple[str, int]:
    """The locale that a format names, such as `ja_JP`, and the number of its calendar. Either may be empty."""
    tag = found[1] if (found := _LOCALE.search(code)) else ""
    if re.fullmatch(r"[0-9A-Fa-f]{3,8}", tag):  # The last four digits are the locale, the two before the calendar.
        return locale.windows_locale.get(int(tag[-4:], 16), ""), int(tag[-6:-4] or "0", 16)
    found = re.search(r",[0-9A-Fa-f]*?([0-9A-Fa-f]{1,2})$", tag)  # As in `[$-th-TH,107]`.
    return tag.partition(",")[0].replace("-", "_"), int(found[1], 16) if found else 0


def _write_in(code: str, symbols: Mapping[str, object]) -> str:
    """Replaces each symbol of a format, given as a regular expression, with literal text."""
    for pattern, text in symbols.items():
        code = _replace_code(pattern, f'"{text}"', code)
    return code


def _with_names(code: str, day: date, locale_name: str) -> str:
    """Writes the names of the month and the weekday into a format that has a locale, such as `[$-407]d. mmmm`."""
    from babel import Locale, UnknownLocaleError

    if "aaa" in _symbols(code):  # East Asian editions have this code for the weekday.
        code = _replace_code("aaa", "ddd", _replace_code("aaaa", "dddd", code))
        locale_name = locale_name or "ja"
    try:
        language = Locale.parse(locale_name.partition("_")[0])
    except (UnknownLocaleError, ValueError):  # The format has no locale, or asks for that of the computer.
        return code
    months = language.months["format" if re.search("(?<!d)dd?(?!d)", _symbols(code)) else "stand-alone"]
    weekdays = language.days["format"]
    names = {
        "(?<!m)mmmm(?!m)": months["wide"][day.month],
        "(?<!m)mmm(?!m)": months["abbreviated"][day.month],
        "d{4,}": weekdays["wide"][day.weekday()],
        "ddd": weekdays["abbreviated"][day.weekday()],
    }
    return _write_in(code, names)


def _with_year(code: str, day: date, locale_name: str, calendar: int) -> str:
    """Writes in the era (`g`), the year of the era (`e`) and the years of other calendars. xlfmt knows none of them."""
    buddhist_year = day.year + _YEAR_OFFSETS[_BUDDHIST]
    code = _write_in(code, {"b{3,}": buddhist_year, "bb": f"{buddhist_year % 100:02}"})
    if calendar in _YEAR_OFFSETS:
        year = day.year + _YEAR_OFFSETS[calendar]
        return _write_in(code, {"y{3,}|e+": year, "y+": f"{year % 100:02}"})
    if calendar == _TAIWANESE or locale_name.startswith("zh_TW"):
        start, names = _TAIWANESE_ERA
    elif calendar == _JAPANESE or locale_name.startswith("ja") or (not locale_name and "g" in _symbols(code)):
        start, names = next(era for era in _JAPANESE_ERAS if era[0] <= day)
    else:
        return _write_in(code, {"e+": day.year})
    year = day.year - start.year + 1
    if year == 1 and locale_name.endswith("gannen"):  # The first year of an era has a word of its own.
        code = _write_in(code, {r'e+(?=["\\]?年)': "元"})
    return _write_in(code, {"ggg": names[2], "gg": names[1], "g": names[0], "ee": f"{year:02}", "e": year})


def _calendar_day(serial: float, *, date1904: bool) -> date:
    """Excel counts a 29 February 1900 that never was."""
    epoch = date(1904, 1, 1) if date1904 else date(1899, 12, 30 if serial >= 61 else 31)
    return epoch + timedelta(days=int(serial))


def _date(serial: float, code: str, *, date1904: bool) -> str:
    symbols = _symbols(code)
    if "s" not in symbols:  # Excel shows 9:30:50 as 9:30, and xlfmt would round it up.
        unit = 3600 if "h" in symbols and not re.search(r"h\W*m", symbols) else 60
        serial = round(serial * _SECONDS_A_DAY) // unit * unit / _SECONDS_A_DAY
    locale_name, calendar = _locale_of(code)
    if (calendar in _LUNAR_CALENDARS or symbols.startswith("b2")) and re.search("[yde]", symbols):
        # Their months and days are not computed here. The Gregorian date in ISO 8601 is the same day.
        return str(format_value(serial, BUILT_IN[22 if "h" in symbols else 14], date1904))
    day = _calendar_day(serial, date1904=date1904)
    if calendar or re.search("[geb]", symbols):
        code = _with_year(_replace_code("b1", '""', code), day, locale_name, calendar)
    if re.search("mmm|ddd|aaa", symbols):
        code = _with_names(code, day, locale_name)
    if not re.search("[ymdhs]", _symbols(code)):  # All of it is literal text by now.
        return str(format_value(serial, re.sub(r"\[\$[^\]]*\]", "", _replace_code(r"\.", r"\.", code))))
    # xlfmt takes every dot for that of a fraction of a second, also those of dd.mm.yyyy.
    return format_value(serial, _replace_code(r"\.(?!0)", r"\.", code), date1904)


def as_shown(number: int | float, code: str, *, date1904: bool = False) -> str:
    """Formats a number with a cell's number format. Raises `ValueError` where the sheet would show only `####`."""
    if not math.isfinite(number):
        raise ValueError(f"{number} is not a finite number")
    if code.lower() in ("general", "@", ""):
        return _general(number)
    if not _is_date_format(code):
        # xlfmt takes a locale without a currency for a dollar sign. The spaces around a number only align it.
        return str(format_value(Decimal(f"{number:.15g}"), _LOCALE.sub("", code)).strip())
    if not (date1904 or number >= 0) or abs(number) >= 2_958_466:  # That is the year 10000.
        raise ValueError(f"{number} is outside the range of dates")
    return str(_date(number, code, date1904=date1904).strip())


def text_as_shown(text: str, code: str) -> str:
    """A format can put words around a cell's text, as `"Dept "@` does, or hide it, as `;;;` does."""
    shapes_text = code == ";;;" or ("@" in code and '"' in code.rpartition(";")[2])
    return str(format_value(text, code)) if shapes_text else text
