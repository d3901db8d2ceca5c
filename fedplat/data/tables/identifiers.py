"""Tells a column that identifies people or records, by its name and by its values."""

from __future__ import annotations

import re
from collections import Counter

import numpy as np
from numpy.typing import NDArray

_PEOPLE = (
    "patient|pat|pt|subject|subj|person|participant|resident|client|customer|cust|user|member|employee|emp|student"
    "|account|record|case|chart|encounter"
)
_NUMBER = "id|no|nr|num|number|code"
#: How an identifier's name ends. Names come folded, so the words of PatientName have run together.
_NAMES = re.compile(
    rf"(^| )(ids?|uid|uuid|guid|key|identifier|initials|nom|pr[eé]nom|nombre|apellidos?|фио|фамилия|имя|姓名|氏名"
    rf"|\w*names?|names? (first|last|middle)|u?({_PEOPLE})({_NUMBER})?|(mrn|ssn|nhs|passport|phone)({_NUMBER})?"
    rf"|hospital ?(no|number)|iban|e ?mail|telephone|address|postcode|zip|dob|birthday|birth ?date|date of birth)"
    rf"( ({_NUMBER}))?$"
)
#: A name that says something about a person, or names a thing, as `age_of_patient` and `drug_name` do.
_ATTRIBUTE = re.compile(
    rf"^(is|has|had|n|num) |\b(of|per|at|with) ({_PEOPLE}|address)$"
    r"|^(drug|product|item|brand|model|city|state|country|region|day|month|class|category|test|ward|species) ?name$"
)
_FLAGS = frozenset(("0", "1", "y", "n", "yes", "no", "true", "false"))
#: A mail address, or a long run of digits or of hexadecimal ones that is no round amount.
_CODE = re.compile(r"\S@\S|(\d[ -]?){6}\d(?<!000)(?<!999)$|\d{6}(?<!000)(?<!999)|[0-9a-f]{12}", re.IGNORECASE)
#: Words that are spread as evenly as more than so many equally common ones would be. A year's months are not.
_MOST_EVEN = 12.5
_LEAST_DIGITS = 7


def _has_an_identifiers_name(name: str) -> bool:
    words = " ".join(re.findall(r"[^\W\d_]+", name))
    return bool(_NAMES.search(words)) and not _ATTRIBUTE.search(words)


def _are_full_names(words: list[str]) -> bool:
    """Unlike `Stage One` and `Stage Two`, people's names have little in common."""
    parts = [re.split(r"[ ,.]+", word.strip(".")) for word in words]
    if len(words) < 4 or not all(1 < len(own) < 5 and own[0].istitle() and own[-1].istitle() for own in parts):
        return False
    return 2 * max(Counter(part for own in parts for part in set(own)).values()) <= len(words)


def _are_serial_codes(words: list[str]) -> bool:
    """Such as P001, P002 and P017."""
    prefixes = {match and match[1] for match in (re.fullmatch(r"(\D+)\d{3,}", word) for word in words)}
    return len(words) > 2 and len(prefixes) == 1 and None not in prefixes


def are_identifying_words(name: str, counts: dict[str, int]) -> bool:
    """`name` is the column's, folded. `counts` has each word, and how many rows hold it."""
    words = list(counts)
    if not words or _FLAGS.issuperset(map(str.casefold, words)):
        return False
    rows = sum(counts.values())
    coded = sum(count for word, count in counts.items() if _CODE.search(word))
    # Small numbers, such as hours, are categories only where the experiment says so.
    are_small_numbers = all(word.isdigit() and len(word) < 3 for word in words)
    is_spread = rows**2 / sum(count**2 for count in counts.values()) > _MOST_EVEN and not are_small_numbers
    is_named = _has_an_identifiers_name(name)
    return is_named or 2 * coded > rows or is_spread or _are_full_names(words) or _are_serial_codes(words)


def are_identifying_numbers(name: str, values: NDArray[np.float64]) -> bool:
    """Whole numbers under such a name, or that are long, of one length, and not round."""
    values = values[~np.isnan(values)]
    if not len(values) or (values % 1).any() or np.isin(values, (0, 1)).all():
        return False
    lowest, highest = values.min(), values.max()
    is_long = lowest >= 10 ** (_LEAST_DIGITS - 1) and int(np.log10(lowest)) == int(np.log10(highest))
    return _has_an_identifiers_name(name) or bool(is_long and (values % 10).any())
