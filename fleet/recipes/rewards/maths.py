"""Reads and compares mathematics through math-verify, at any magnitude and in any spelling.

Left to itself, math-verify takes the e of 2e-8 for Euler's number, reads 1\\,000 as a product, and
compares to six decimal places however small the numbers are.
"""

import math
import re
from decimal import Decimal
from typing import Any, NamedTuple

SIGNIFICANT = 6  # digits, with which a decimal may stand for the value that it rounds
TRUSTED = 12  # digits, beyond which a decimal holds the noise of a float

SYMBOLS = str.maketrans(
    {
        "\N{MINUS SIGN}": "-",
        "\N{EN DASH}": "-",
        "\N{MULTIPLICATION SIGN}": r"\times ",
        "\N{MIDDLE DOT}": r"\cdot ",
        "\N{NO-BREAK SPACE}": " ",
        "\N{THIN SPACE}": " ",
        "\N{NARROW NO-BREAK SPACE}": " ",
        "°": r"^\circ",
        "½": r"\frac{1}{2}",
        "¼": r"\frac{1}{4}",
        "¾": r"\frac{3}{4}",
        **{chr(0xFF10 + digit): str(digit) for digit in range(10)},  # full-width
        **dict.fromkeys("€£¥", r"\$"),
    }
)
SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺", "0123456789-+")
SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
MANTISSA = r"(?<![\d.^_/])((?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+)"
SPELLINGS: list[tuple[str, Any]] = [
    (r"[⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺]+", lambda m: f"^{{{m[0].translate(SUPERSCRIPTS)}}}"),
    (r"(?<=[\d)])\*\*(?=[-(]?\d)", "^"),
    (r"\*\*|`", ""),  # Markdown
    (r"\^(?:\(([-+]?\d+)\)|([-+]\d+))", r"^{\1\2}"),
    (r"√(?:\(([^()]*)\)|(\w+))", r"\\sqrt{\1\2}"),
    (r"(?<![\\A-Za-z])pi\b", r"\\pi"),
    (r"\\(?:text|mathrm)\{\s*([eE]|thousand|[a-z]+illion)\s*\}", r"\1"),
    (r"(?<=\d) ?percent\b", "%"),
    (r"(?<![\d./])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    (
        r"(?<![\d.])[1-9]\d{0,2}(?:(?:\\,|\\ |\{,\}|,\\!|[ _])\d{3})+(?!\d)",
        lambda m: re.sub(r"\D", "", m[0]),
    ),
    (r"(?<![A-Za-z])" + MANTISSA + r"[eE]([-+]?\d{1,3})(?!\w)", lambda m: _shifted(m[1], m[2])),
    (
        MANTISSA + r"\s*(?:\\times|\\cdot|[*x])\s*10\^(?:\{\s*([-+]?\d{1,3})\s*\}|(\d{1,3})(?!\d))",
        lambda m: _shifted(m[1], m[2] or m[3]),
    ),
    (MANTISSA + rf"[\\ ]*({'|'.join(SCALES)})\b", lambda m: _shifted(m[1], SCALES[m[2]])),
    (r"(?<=\d)\.0+(?!\d)", ""),
]

FUNCTIONS = "sqrt|sin|cos|tan|cot|sec|csc|arc|log|exp|mod|gcd|lcm|and|inf"
WORDS = r"[^\W\d_]{3,}|(?:[Ss]o|[Ii][st]|[Ww]e|of|to|k?m/[hs])\b"  # shorter ones may be variables
WORD = rf"(?<![\\A-Za-z])(?!(?:{FUNCTIONS})(?:sin|cos|tan|h)?\b)(?:{WORDS})"
REMARK = re.compile(  # a unit or a sentence after a value, unless the sum goes on after it
    rf"""(?<=[\d}})$%]) (?:
        [.!] \s+ [A-Z]
        | [.,;:]? \s+ [-(—]? \s* (?: (?!or\b) (?:and|[A-Za-z']{{1,2}}) \s+ )*
          (?>{WORD} | (?:[A-Z][a-z]|[ckm]m|kg|ft)\b) (?! \s*[+*=] )
    )""",
    re.VERBOSE,
)
PROSE = re.compile(rf"(?:^|\s){WORD}(?:[:,.!]?\s|[.!]?$)|[\u3040-\u9fff]")
ONLY_WORDS = re.compile(r"[^\W\d]{3,}|[^\W\d]{2,}( [^\W\d]+)+")
DELIMITER = re.compile(r"(?<!\\)(\\[()\[\]]|\$)")
LATEX_TEXT = re.compile(r"\\(?:text\w*|mathrm|mbox|operatorname)\s*\{([^{}]*)\}")
LABEL = re.compile(r"\A(?:[A-Za-z]+:\s|[A-Za-z]+['\N{RIGHT SINGLE QUOTATION MARK}]s\s|=)")
MISSING = {"nan", "n/a", "#n/a", "null"}  # as tables export an empty cell
DECIMAL = re.compile(r"\d*\.\d+")


class Reading(NamedTuple):
    text: str
    values: list[Any]
    """What math-verify made of it, which may be nothing."""
    words: str = ""
    """The text in a normal form, if it holds only words."""


def read_marked(text: str, runs_on: bool) -> Reading:
    """Reads a marked final answer. Its value comes first, unless it shows its working."""
    return _read(_without_remark(_respelled(text), runs_on=runs_on))


def read_unmarked(reply: str) -> Reading:
    """Reads the value that a reply concludes with, when it marks no answer."""
    reading = _read(text := LABEL.sub("", _respelled(reply)), is_working="\n" in text)
    texts = LATEX_TEXT.findall(text)
    return reading if reading.words or not texts else reading._replace(words=_words(texts[-1]))


def read_answer(text: str) -> Reading:
    """Reads a dataset's answer. Raises ValueError unless it is one value, or words."""
    shown, text = text[:80], _without_remark(_respelled(text))
    if text.casefold() in MISSING:
        raise ValueError(f"the answer {shown!r} stands for a missing value")
    if re.fullmatch(r"-?\d{1,1000}(\.\d+)?", text, re.ASCII):
        from sympy import Number  # math-verify's parser would take minutes over a large dataset

        return Reading(text, [Number(re.sub(r"(?<![\d.])0+(?=\d)", "", text))])
    reading = _read(text)
    if not (reading.values or reading.words):
        raise ValueError(f"cannot read the answer {shown!r} as mathematics")
    if _is_prose(text) and len(re.findall(r"\$[^$]+\$|\d+(?:[.,/]\d+)*", text)) > 1:
        raise ValueError(f"cannot read the answer {shown!r}: put its value in \\boxed{{}}")
    return reading


def equivalent(answer: Reading, reply: Reading) -> bool:
    from math_verify import verify

    if answer.words:  # as a product of letters, "east" would equal "seat"
        return answer.words == reply.words
    zeros = max(map(_leading_zeros, answer.values))
    rounded = filter(None, (_rounded_to(reading.text) for reading in (answer, reply)))
    places = max(SIGNIFICANT + zeros, min(rounded, default=0))
    return bool(
        verify(answer.values, reply.values, float_rounding=places, numeric_precision=30 + zeros)
    )


def _respelled(text: str) -> str:
    text = text.translate(SYMBOLS)
    for pattern, plain in SPELLINGS:
        text = re.sub(pattern, plain, text)
    return text.strip()


def _shifted(mantissa: str, exponent: str | int) -> str:
    return format(Decimal(f"{mantissa.replace(',', '')}e{exponent}"), "f")


def _without_remark(text: str, *, runs_on: bool = False) -> str:
    """Where the answer's end is marked, another number in the same sentence is part of it."""
    for remark in REMARK.finditer(text):
        value, rest = text[: remark.start()], text[remark.start() :]
        ends = runs_on or not re.match(r"[^.!]*(?<![\^{])\d", rest)
        if ends and value.count("{") == value.count("}") and not _is_prose(value):
            return value
    return text


def _is_prose(text: str) -> bool:
    return bool(PROSE.search(LATEX_TEXT.sub("", text)))


def _read(text: str, *, is_working: bool = False) -> Reading:
    from math_verify import LatexExtractionConfig, parse

    words = _words(LATEX_TEXT.sub(r"\1", text))
    if is_working or _is_prose(text):
        return Reading(text, parse(text, fallback_mode="no_fallback"), words)
    inner = DELIMITER.sub("", text).rstrip(". ")  # all of it or nothing: a part is another value
    values = parse(f"\\boxed{{{inner}}}", [LatexExtractionConfig()], "no_fallback", "first_match")
    return Reading(text, values, words)


def _words(text: str) -> str:
    bare = text.strip("$. ").casefold()
    return "".join(bare.split()) if ONLY_WORDS.fullmatch(bare) else ""


def _leading_zeros(value: Any) -> int:
    """How many zeros follow the decimal point in the smallest number of an expression."""
    from sympy import Expr, log, preorder_traversal

    parts = (p for p in preorder_traversal(value) if isinstance(p, Expr) and p.is_number)
    sizes = (abs(part.doit(deep=False).evalf()) for part in parts)
    small = (size for size in sizes if size.is_Float and 0 < size < 1)
    return max((math.ceil(-log(size, 10).evalf()) - 1 for size in small), default=0)


def _rounded_to(text: str) -> int:
    """The places of its decimals that are too long to be mistaken for a rounder number."""
    decimals = (Decimal(found) for found in DECIMAL.findall(text))
    places = (
        min(-int(number.as_tuple().exponent), TRUSTED + max(0, -number.adjusted() - 1))
        for number in decimals
    )
    return min((count for count in places if count >= SIGNIFICANT), default=0)
