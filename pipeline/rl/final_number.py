r"""Reads the final number of an answer, in prose, Markdown or LaTeX. Nothing is evaluated as code.

An answer that is an expression, such as `3\sqrt{2}` or `x + 1`, has no number. Taking one of its parts would reward
wrong answers. math-verify isn't used: it misreads `1 1/4`, `10,\!000` and `3 \times 10^{5}` outside of `$…$`.
"""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction

SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12, "万": 10**4, "亿": 10**8}

# In this order, these reduce the many spellings of a number to one.
RESPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"[−–]|(?i:\bnegative |(?<!\d )\bminus )(?=\d)", "-"),
        (r"(?<=\d)(?:-| and )(?=\d+/\d)", " "),  # A mixed fraction, as in 1-1/2.
        (r"(?<=[$€£])([\d.]+)M\b", r"\1 million"),
        ("⁄", "/"),
        (r"\{,\}|(?<=\d)(?:\\[,; ]|['’_])(?=\d{3}(?!\d))", ","),
        (r"\\?[$€£¥₹]|\\!|\\(?:left|right|displaystyle)\b|\*\*+|__+|`", ""),
        (r"\\?%|\^\\circ|\^\{\\circ\}|\\degree|\\[()\[\],; \\]|\\q?quad|\\end\{\w+\*?\}|~", " "),
        (r"\\(?:approx|equiv|implies|to|[Rr]ightarrow)\b", "="),
        (r"\\(?:mathbf|textbf|boldsymbol)\{([^{}]*)\}", r"\1"),
        (r"\\(?:text|textrm|mathrm|mbox)\{([^{}]*)\}", r" \1"),
        (r"\\times|\\cdot|[*·]|(?<=\d) ?x ?(?=10\^)", "×"),
        (r"\\[dtc]?frac ?(?:(\d)|\{([^{}]*)\}) ?(?:(\d)|\{([^{}]*)\})", r"\\frac{\1\2}{\3\4}"),
        (r"(?:(?<=[^\W\d]{2})|(?<=m)|(?<=/s))\^(?:[23]|\{[23]\})", ""),  # The power of a unit, as in cm^2.
    ]
]

_GROUPED = r"(?!0\D)\d{1,3}(?:(?:,\d\d){1,5},\d{3}|(?:,\d{3})+|(?:[ ]\d{3})+(?!/))(?!\d)"
_DECIMAL_COMMA = r"(?<!\d,)(?:\d{1,3}(?:\.\d{3})+,\d+|\d+,\d+|\d{1,3}(?:\.\d{3}){2,})(?!,?\d)"
_PLAIN = rf"(?:(?:{_GROUPED}|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{{1,3}}(?!\d))?"
# A dash after a digit, a bracket or a letter of an alphabet is a hyphen. Chinese has no space before a sign.
_SIGN = r"(?<![\d)}A-Za-z\u00c0-\u052f])-"
NUMBER = re.compile(
    rf"""(?P<sign>{_SIGN})?(?<![\dA-Z])(?:
        (?:(?P<whole>\d+)[ ]?)?\\frac\{{(?P<tex_above>-?{_PLAIN})\}}\{{(?P<tex_below>-?{_PLAIN})\}}
      | (?:(?P<mixed>\d+)[ ])?(?P<above>{_PLAIN})[ ]?/[ ]?(?P<below>{_PLAIN})
      | (?:(?P<factor>{_PLAIN})[ ]?×[ ]?)?(?P<base>\d{{1,20}})\^[{{(]?(?P<power>[-+]?\d{{1,3}})(?![\d./])[}})]?
      | (?!{_GROUPED})(?P<continental>{_DECIMAL_COMMA})
      | (?P<plain>{_PLAIN})
    )(?:[ ]?(?P<scale>(?i:{"|".join(SCALES)})))?""",
    re.VERBOSE,
)

_VARIABLE = r"(?<![^\W\d])[abcdeijknpqrtuvwxyzπ](?![^\W\d])"
_OPERAND = rf"(?:[\d)}}]|{_VARIABLE}|\\[a-zA-Z]+)"
# What makes a number a part of an expression, a time or a pair.
_LEADS_AN_EXPRESSION = re.compile(
    rf"(?:(?:\\[a-zA-Z]+|[√^]|\w_|sqrt)[ \[\]\d]{{0,3}}[{{(]?|\}}\{{|\d:|[(\[] ?-?[\d.]+, ?"
    rf"|{_OPERAND} ?[+×÷/±] ?|{_OPERAND} - |(?:[)}}]|{_VARIABLE})-)$"
)
_CONTINUES_AN_EXPRESSION = re.compile(rf" ?(?:\\[a-zA-Z]|[π√^]|[-+×/] ?(?:[\\√]|{_VARIABLE}))|{_VARIABLE}|:\d")
CONTEXT = 30

_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
# As GSM8K marks its answers. A numbered heading of Markdown is none.
_HASHES = re.compile(r"####\s*(?!\d+[.)] \w.*\n)")


def _respelled(text: str) -> str:
    text = re.sub("[⁻⁰¹²³⁴-⁹]+", r"^\g<0>", text)
    text = unicodedata.normalize("NFKC", re.sub("[¼-¾⅐-⅞]", r" \g<0>", text))
    for pattern, replacement in RESPELLINGS:
        text = pattern.sub(replacement, text)
    return re.sub(r"[ \t]+", " ", text)


def _decimal(digits: str | None, default: int = 0) -> Fraction:
    return Fraction(Decimal(re.sub("[, ]", "", digits)) if digits else default)


def _magnitude(found: re.Match[str]) -> Fraction:
    if above := found["tex_above"] or found["above"]:
        fraction = _decimal(above) / _decimal(found["tex_below"] or found["below"])
        return _decimal(found["whole"] or found["mixed"]) + fraction
    if found["base"]:
        return _decimal(found["factor"], 1) * _decimal(found["base"]) ** int(found["power"])
    return _decimal(found["plain"] or found["continental"].replace(".", "").replace(",", "."))


def _value(found: re.Match[str]) -> Fraction | None:
    text = found.string
    before = text[max(0, found.start() - CONTEXT) : found.start()]
    is_pair = found["continental"] and before.endswith(("(", "["))
    if is_pair or _LEADS_AN_EXPRESSION.search(before) or _CONTINUES_AN_EXPRESSION.match(text, found.end()):
        return None
    try:
        return _magnitude(found) * SCALES.get((found["scale"] or "").lower(), 1) * (-1 if found["sign"] else 1)
    except ZeroDivisionError:
        return None


def _only_number(text: str) -> Fraction | None:
    """The value of a text that is one number with any unit, or an equation that ends in one. Else None."""
    result = text.rpartition("=")[2]
    found = list(NUMBER.finditer(result))
    is_several_equations = re.search(r"=.*(,|;|\bor\b|\band\b).*=", text)
    if len(found) != 1 or is_several_equations or re.search(r"[!<>≤≥|]|[A-Za-z]\(", result):
        return None
    return _value(found[0])


def _boxed_number(text: str) -> Fraction | None:
    """`text` starts inside the box."""
    depth = 1
    for brace in re.finditer("[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return _only_number(text[: brace.start()])
    return None


def final_number(text: str) -> Fraction | None:
    r"""The number that is marked last, by `\boxed{}` or by `####`. Without a mark, the last number in the text."""
    text = _respelled(text)
    after_hashes = [found for mark in _HASHES.finditer(text) if (found := NUMBER.match(text, mark.end()))]
    box_starts = [box.end() for box in _BOX.finditer(text)]
    if box_starts and not (after_hashes and after_hashes[-1].start() > box_starts[-1]):
        return _boxed_number(text[box_starts[-1] :])
    candidates = after_hashes or list(NUMBER.finditer(text))
    return _value(candidates[-1]) if candidates else None
