"""An answer taken apart into its value and its unit. The mathematics itself is left to math-verify."""

import re
import unicodedata
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from typing import Any

# Spellings of one unit; the first stands for all. Units that are not listed never conflict.
_UNIT_TABLE = """
% percent pct; ° deg degree 度; rad radian; mm millimeter millimetre 毫米; cm cms centimeter centimetre 厘米
dm decimeter decimetre 分米; m meter metre 米; km kms kilometer kilometre 千米 公里; in inch inche; ft foot feet
yd yds yard; mi mile; mg milligram; g gram 克; kg kgs kilogram 千克; lb lbs pound; t ton tonne 吨
ml milliliter millilitre; l liter litre 升; s sec second 秒; ms millisecond; min minute 分钟; h hr hrs hour 小时
day 天; week; month; year; $ dollar usd; € euro eur; £ gbp; RM rm myr ringgit
¢ cent; 元 yuan; dozen; hundred; thousand; million mn
billion bn; trillion; 万 万元; 亿 亿元; N newton; J joule; W watt; V volt; A amp ampere; Hz; kHz; Pa; kPa; kJ; kW; kN
¥ jpy yen; ₹ inr rs rupee; cad; aud; sgd; chf; cny rmb
mA; Ω ohm; eV; mol; km/h kph kmh; m/s; mph; °c celsius; °f fahrenheit; K kelvin
"""
_UNITS = {
    spelling + plural: row.split()[0]
    for row in re.split(r"[;\n]", _UNIT_TABLE.strip())
    for spelling in row.split()
    for plural in (("", "s") if len(spelling) > 2 else ("",))
}
SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12, "万": 10**4, "亿": 10**8}
# Unlike millions, these are never the unit in which a chart or a question counts, unless it says so.
MULTIPLES = {"dozen": 12, "hundred": 100}
_NUMBER_NAMES = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
NUMBER_WORDS = {
    word: str(number) for number, word in enumerate(f"{_NUMBER_NAMES} seventeen eighteen nineteen twenty".split())
}
CURRENCY = r"(?:USD|EUR|GBP|RM|MYR|JPY|INR|Rs|CAD|AUD|SGD|CHF|CNY|RMB)"
_SPELLINGS: list[tuple[str, Any]] = [
    (rf"\b({CURRENCY})\.?(?=\d)", r"\1 "),
    (r"\\(?:left|right|big|Big|displaystyle|boxed|quad)(?![a-zA-Z])|\\[()\[\]!]|\*\*|`", ""),
    (r"\\[,;: ]|~", " "),
    (r"\\(?:text(?:bf|rm|it)?|math(?:rm|bf|sf)|mbox|operatorname|pu) ?\{([^{}]*)\}", r" \1"),
    (r"\^ ?\{? ?\\circ ?\}?|\\circ|\\degree|º", "°"),
    (r"\\([%$])", r"\1"),
    (r"\\[dt]frac", r"\\frac"),
    (r"\{,\}", ","),
    (r"[−–]", "-"),
    (r"⁄", "/"),
    (r"√ ?(\d+(?:\.\d+)?)|(?:√|(?<!\\)\bsqrt) ?\(([^()]*)\)", r"\\sqrt{\1\2}"),
    (r"√", r"\\sqrt"),
    (r"π|(?<![\\a-zA-Z])pi\b", r"\\pi "),
    (r"×", r"\\times "),
    (r"∞", r"\\infty "),
    (r"∪", r"\\cup "),
    (r"≤|<=", r"\\le "),
    (r"≥|>=", r"\\ge "),
    (r"≈|\\approx", "="),
    (r"\s+", " "),
    (r"(?<![\d.,])(\d{1,3})((?:[ '’]\d{3})+)(?=[.,]\d\d\b)", lambda groups: groups[1] + re.sub(r"\D", "", groups[2])),
]
_COMPILED_SPELLINGS = [(re.compile(pattern), replacement) for pattern, replacement in _SPELLINGS]
# Unicode's own normalisation would make 25 of 2⁵, and 21/2 of 2½.
_POWER = re.compile("[⁻⁺]?[⁰¹²³⁴⁵⁶⁷⁸⁹ⁿ]+")
_SIGNS = str.maketrans({"º": "°"} | {sign: f" {unicodedata.normalize('NFKC', sign)}" for sign in "½¼¾⅓⅔⅕⅖⅗⅘⅙⅚⅛⅜⅝⅞"})
DECIMAL = r"(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
# A comma that cannot separate thousands.
DECIMAL_COMMA = re.compile(r"-?(?:\d+,(?:\d\d?|\d{4,})|(?:0|\d{4,}|\d{1,3}(?:\.\d{3})+),\d+)")
_NUMBER = re.compile(rf"([-+]?) ?((?:{DECIMAL})(?:[eE][-+]?\d{{1,3}})?)\.?")
_FRACTION = re.compile(r"([-+]?) ?(?:(\d+)(?: |(?=\\)))? ?(?:(\d+) ?/ ?(\d+)|\\frac ?\{(\d+)\} ?\{(\d+)\})")
_WORDS = r"(?:[^\W\d_]|[%°€£¢])(?:[^\W\d_]|[ /.°-])*"
_TRAILING_UNIT = re.compile(rf"(.*?(?:[\d}})]|\\pi\b)\.?)( ?)({_WORDS})(?:\^ ?\{{?([23])\}}?)?")
_POWER_WORD = re.compile(r"\b(?:(squared?|sq)|cub(?:ic|ed))\b\.?|(平方)|立方")
_LABEL = re.compile(r"(?:So, )?(?:[^\W\d_]|[ .'∠△]|\\[a-zA-Z]++|_\{?\w++\}?|(?<=[∠e ])\d|\([a-zθ, ]+\)|[{}])*+")


@dataclass(frozen=True)
class Value:
    whole: str  # tidied, with nothing taken away
    label: str  # what stands before "=", as in "Area = 5 cm^2"
    body: str
    unit: str  # a known unit, or empty
    words: str  # whatever else follows the number: "increase" in "5% increase"
    number: Fraction | None  # where the body is a plain number
    decimals: int | None  # where it is written in decimal notation


def tidy(text: str) -> str:
    """One spelling for what LaTeX, Markdown and Unicode write in several ways."""
    text = _POWER.sub(lambda power: f"^{power[0]}" if len(power[0]) == 1 else f"^{{{power[0]}}}", text)
    text = unicodedata.normalize("NFKC", text.translate(_SIGNS))
    # A dollar sign is a price if escaped, or if unpaired and before a digit. The others open and close formulas.
    unpaired = len(re.findall(r"(?<!\\)\$", text := text.replace("US$", "USD "))) % 2
    text = re.sub(r"(?<!\\)\$(?!\d)" if unpaired else r"(?<!\\)\$", "", text)
    for pattern, replacement in _COMPILED_SPELLINGS:
        text = pattern.sub(replacement, text)
    return text.strip(' .。,;:"')


@lru_cache(maxsize=4096)
def read_value(text: str) -> Value:
    whole = tidy(text)
    whole = whole[1:-1].strip() if re.fullmatch(r"\{[^{}]*\}|\([^(),]*\)|\*[^*]+\*|_[^_]+_", whole) else whole
    label, body = "", whole
    sides = whole.split("=")
    is_product = re.fullmatch(r"[xyz] ?[xyz] ?", sides[0])
    if (
        len(sides) > 1
        and not is_product
        and not re.search(r",|\b(?:or|and)\b", "".join(sides[1:-1]))
        and (_LABEL.fullmatch(sides[0]) or len(sides) > 2)
    ):
        label, body = sides[0].strip(), sides[-1].strip()
    body, unit, words = _split_unit(NUMBER_WORDS.get(body.lower(), body))
    return Value(whole, label, body, unit, words, *_read_number(body))


def _split_unit(text: str) -> tuple[str, str, str]:
    price = re.fullmatch(rf"(-?)([$€£¥₹]|{CURRENCY}(?= )) ?(.+)", text)
    text, currency = (price[1] + price[3], _UNITS[price[2].lower()]) if price else (text, "")
    match = _TRAILING_UNIT.fullmatch(text)
    if not match:
        return text, currency, ""
    value, space, words, power = match.groups()
    if power_word := _POWER_WORD.search(words):
        words, power = _POWER_WORD.sub("", words), "2" if any(power_word.groups()) else "3"
    words = words.replace(" / ", "/").replace("° ", "°").strip(" .")
    first = words.partition(" ")[0]
    if first.startswith("或") or first.lower() in ("or", "to", "and", "pi", "sin", "cos", "tan", "ln", "log", "x", "y"):
        return text, currency, ""
    unit = _UNITS.get(first) or _UNITS.get(first.lower()) or ("°" if first.startswith("°") else "")
    if (
        len(first) == 1
        and first.isascii()
        and first.isalpha()
        and not (unit and (space or "." in value or first == "m"))
    ):
        return text, currency, ""  # "2a" is a product
    if not unit and not space and first.isascii():
        return text, currency, ""
    rest = words.removeprefix("°" if unit == "°" and first[0] == "°" else first if unit else "")
    return value.strip(), (f"{unit}^{power}" if unit and power else unit) or currency, rest.strip().lower().rstrip("s")


def _read_number(text: str) -> tuple[Fraction | None, int | None]:
    if len(text) > 100:
        return None, None
    if match := _NUMBER.fullmatch(text):
        number = Decimal(match[1] + match[2].replace(",", ""))
        return Fraction(number), max(0, -int(number.as_tuple().exponent))
    if (match := _FRACTION.fullmatch(text)) and int(match[4] or match[6]):
        size = int(match[2] or 0) + Fraction(int(match[3] or match[5]), int(match[4] or match[6]))
        return (-size if match[1] == "-" else size), None
    return None, None


def plain_words(text: str) -> str:
    """For comparing text: no case, articles or punctuation between words."""
    words = re.findall(r"-?\d+(?:[.:]\d+)*[+]?|[^\W\d_]+[+#]*|[<>%]", tidy(text).casefold())
    kept = [word for index, word in enumerate(words) if word not in ("the", "an") and (index or word != "a")]
    return " ".join(kept or words)


def is_prose(text: str) -> bool:
    """Whether there are words in it, which math-verify would read as products of letters."""
    return bool(re.search(r"(?<![\\a-zA-Z])(?!sin|cos|tan|log|exp|arc)[a-zA-Z][a-z]{2,}|[\u3400-\u9fff]", text))
