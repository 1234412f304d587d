"""Parsing numbers in the notations of spreadsheets and of different locales."""

import math
import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress

_MISSING_VALUES = {
    *("", "na", "n/a", "<na>", "nan", "null", "none", "nil", "-", "--", "–", "—", "?"),
    *("#n/a", "#div/0!", "#value!", "#ref!", "#num!"),
}
_BOOLEAN_VALUES = {"true": 1.0, "yes": 1.0, "on": 1.0, "false": 0.0, "no": 0.0, "off": 0.0}
# Normalises minus signs, and removes spaces, apostrophes and currency symbols.
_SYMBOL_TRANSLATION = str.maketrans("−–", "--", " \t'’$€£¥")
_MAX_NUMBER_LENGTH = 64  # characters
# By decimal mark. The other mark may only group thousands.
_NUMBER_PATTERNS = {
    ".": re.compile(r"[+-]?([1-9]\d{0,2}(,\d{2,3})*,\d{3}|\d*)(\.\d*)?(e[+-]?\d+)?"),
    ",": re.compile(r"[+-]?([1-9]\d{0,2}(\.\d{3})+|\d*)(,\d*)?(e[+-]?\d+)?"),
}
_DATE_PATTERN = re.compile(
    r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}|\d{1,2}:\d\d|\b\d{8}t\d|(\d[ -.]*|^|, )"
    r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[ -.,]+\d"
)
_MAX_DATE_LENGTH = 40  # characters


def is_missing(cell: str) -> bool:
    return cell.strip().casefold() in _MISSING_VALUES


def is_date(cell: str) -> bool:
    """Return whether `cell` holds a date or a time of day."""
    return len(cell) <= _MAX_DATE_LENGTH and bool(_DATE_PATTERN.search(cell.lower()))


def is_number(cell: str) -> bool:
    return bool(parse_number_candidates(cell))


def parse_number_candidates(cell: str) -> dict[str, float]:
    """Return the value of `cell` under each decimal mark that fits it. `1.234` has two."""
    text = cell.strip().casefold().removesuffix(";")  # some loggers end each line so
    if text in _BOOLEAN_VALUES:
        return dict.fromkeys(_NUMBER_PATTERNS, _BOOLEAN_VALUES[text])
    if text.lstrip("+-") in ("inf", "infinity"):
        return dict.fromkeys(_NUMBER_PATTERNS, math.nan)
    if len(text) > _MAX_NUMBER_LENGTH:
        return {}
    text = unicodedata.normalize("NFKC", text).translate(_SYMBOL_TRANSLATION)
    if text.endswith("-"):
        text = "-" + text[:-1]
    if text.startswith("(") and text.endswith(")"):  # a negative number in accounting notation
        text = "-" + text[1:-1]
    exponent = "e-2" if text.endswith("%") else ""
    text = text.removesuffix("%")
    candidates = {}
    for decimal_mark, pattern in _NUMBER_PATTERNS.items():
        if pattern.fullmatch(text):
            thousands_separator = "." if decimal_mark == "," else ","
            literal = text.replace(thousands_separator, "").replace(",", ".")
            with suppress(ValueError):
                candidates[decimal_mark] = float(literal + exponent)
    return candidates


def estimate_number(cell: str) -> float:
    """Return the value of `cell` for inference, before its decimal mark is known, or NaN."""
    try:
        return float(cell)
    except ValueError:
        return min(parse_number_candidates(cell).values(), key=abs, default=math.nan)


def detect_decimal_marks(cells: Iterable[str]) -> set[str]:
    """Return each decimal mark that is the only one to fit at least one of `cells`."""
    return {
        decimal_mark
        for candidates in map(parse_number_candidates, cells)
        if len(candidates) == 1
        for decimal_mark in candidates
    }


def parse_number(cell: str, decimal_mark: str) -> float:
    """Return the value of `cell`, or NaN if it is missing.

    Raises `ValueError` if `cell` is not a number, or if it is ambiguous and `decimal_mark` is
    empty. The message is a predicate, to which the caller adds the cell and its position.
    """
    if is_missing(cell):
        return math.nan
    candidates = parse_number_candidates(cell)
    if decimal_mark in candidates:
        return candidates[decimal_mark]
    if not candidates:
        raise ValueError("is not a number; correct it or leave it empty")
    # Unlike `!=`, this comparison is false for two NaNs.
    if len(candidates) == 2 and abs(candidates["."] - candidates[","]) > 0:
        raise ValueError(
            f"could be {candidates['.']:.10g} or {candidates[',']:.10g};"
            ' set data.decimal to the decimal mark, "." or ","'
        )
    return next(iter(candidates.values()))
