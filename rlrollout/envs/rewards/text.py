"""Built-in rewards that compare a reply's text with a row's answer. A list of answers means that any will do."""

import difflib
import json
import re
import unicodedata
from collections.abc import Callable
from fractions import Fraction
from typing import Any

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|\.\d+)"
_NUMBER = re.compile(rf"(?:(?<![\w)])-\$?)?(?<![\d.]){_DIGITS}(?:[eE][-+]?\d{{1,3}}(?!\d))?(?:/[1-9]\d*)?")


def as_text(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, dict | bool) else str(value)
    return unicodedata.normalize("NFC", text).strip()


def alternatives(answer: Any) -> list[Any]:
    return [each for each in (answer if isinstance(answer, list) else [answer]) if each is not None and as_text(each)]


def _best(reply: str, answer: Any, compare: Callable[[str, str], float]) -> float:
    return float(max(compare(as_text(reply), as_text(expected)) for expected in alternatives(answer)))


def exact_match(reply: str, answer: Any, ignore_case: bool = False) -> float:
    return _best(reply, answer, lambda a, b: a.casefold() == b.casefold() if ignore_case else a == b)


def similarity(reply: str, answer: Any) -> float:
    return _best(reply, answer, lambda a, b: difflib.SequenceMatcher(None, a, b, autojunk=False).ratio())


def _numbers(text: str) -> list[Fraction]:
    found = _NUMBER.findall(text.replace("\N{MINUS SIGN}", "-"))
    # Python refuses to convert very long numbers, and no answer is one.
    quotients = (re.sub("[,$]", "", match[:4000]).partition("/") for match in found)
    return [Fraction(numerator) / int(denominator or 1) for numerator, _, denominator in quotients]


def expected_number(answer: Any) -> Fraction:
    numbers = _numbers(as_text(answer).rpartition("####")[2])
    if len(numbers) != 1:
        raise ValueError(f"the answer {answer!r} is not one number; write it as 1234.5")
    return numbers[0]


def number(reply: str, answer: Any, tolerance: float = 1e-6) -> float:
    """Whether the reply's last number is within `tolerance` of the answer."""
    given = _numbers(reply)
    return float(
        bool(given) and any(abs(given[-1] - expected_number(each)) <= tolerance for each in alternatives(answer))
    )


def regex(reply: str, answer: Any, pattern: str) -> float:
    """Whether the pattern is found. If it has a group called `answer`, that must also equal the answer."""
    matches = list(re.finditer(pattern, reply.strip(), re.DOTALL))
    if matches and "answer" in matches[-1].re.groupindex:
        return exact_match(matches[-1]["answer"] or "", answer)
    return float(bool(matches))


def expected_record(answer: Any) -> dict[str, Any]:
    try:
        record = json.loads(answer) if isinstance(answer, str) else answer
    except ValueError:
        record = None
    if not isinstance(record, dict) or not record:
        raise ValueError(f"the answer {answer!r} is not a JSON object with fields")
    return record


def json_fields(reply: str, answer: Any) -> float:
    """The share of fields on which the reply's first JSON object and the answer agree. A stray field counts against."""
    try:
        given = json.JSONDecoder().raw_decode(reply, reply.index("{"))[0]
    except (ValueError, RecursionError):
        return 0.0

    def share(expected: dict[str, Any]) -> float:
        same = [key for key in expected.keys() & given.keys() if given[key] == expected[key]]
        agreeing = sum(isinstance(given[key], bool) == isinstance(expected[key], bool) for key in same)
        return agreeing / len(expected.keys() | given.keys())

    return max(share(expected_record(each)) for each in alternatives(answer))
