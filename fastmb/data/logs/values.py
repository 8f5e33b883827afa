"""Recognises a column's role from a sample of its values."""

import collections
import re
from typing import NamedTuple

from fastmb.data.vocabulary import NULL_SPELLINGS, get_funnel_stage, normalize_name

_MAX_BEHAVIOR_LABELS = 100
_WORD_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_BEHAVIOR_NAME_PATTERN = re.compile(
    r"((?<!trans)(?<!fr)(?<!satisf)action|event|behaviou?r|activity)(type|name|code|kind)?$"
)
# Columns of free text, in which "View" or "Order" may be the name of a product or a page.
_TITLE_NAME_PATTERN = re.compile(
    r"(?<!event)(?<!action)title$|(item|product|article|goods|sku)(name|description)$"
)
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE_PATTERN = re.compile(
    r"(\d{4}([./-])\d\d?\2\d\d?|\d\d?/\d\d?/\d\d|\d\d?([./-])\d\d?\3(19|20)\d\d"
    rf"|(\w{{3}},? )?(\d\d?[ -]{_MONTH}[ -]|{_MONTH} \d\d?,? )\d\d(\d\d)?)([ T,].*)?",
    re.IGNORECASE,
)
# Unix times from 2004 to 2033, and digits such as 20240131.
_TIME_NUMBER_PATTERN = re.compile(
    r"(1[1-9]\d{8}(\d{3}){0,3}|20\d\d(0[1-9]|1[0-2])[0-3]\d(\d\d){0,3})(\.\d+)?"
)
_ID_NAME_PATTERN = re.compile(
    r"((?<!pa)id|no|num|number|code|key|sku|ean|gtin|order|session)$|phone|mobile|price|amount"
)
_TIME_NAME_PATTERN = re.compile(r"time|date|stamp|(day|step)$")
_CLOCK_PATTERN = re.compile(r"\d\d?:\d\d.*|\d{1,6}(\.0)?")
_TIME_OF_DAY_PATTERN = re.compile(r"[ T](?!0?0:00(:00)?(\.0+)?(\+00)?$)\d\d?:\d\d|\d{9}")


class BehaviorEvidence(NamedTuple):
    """Reasons to take a column for the behaviours, strongest first."""

    has_funnel: bool = False  # a purchase and another stage
    is_mostly_known: bool = False
    is_suggestive: bool = False  # words of behaviours in its values or its name
    has_later_stage: bool = False  # a stage other than "view", which Snowplow gives to site events


def assess_behaviors(name: str, values: list[str]) -> BehaviorEvidence:
    """Return the evidence that the column `name` with the sample `values` holds behaviours."""
    counts, key = collections.Counter(values), normalize_name(name)
    if not counts or len(counts) > _MAX_BEHAVIOR_LABELS:
        return BehaviorEvidence()
    words = [label for label in counts if not label[0].isdigit()]
    stages = {label: stage for label in words if (stage := get_funnel_stage(label))}
    word_stages = {
        get_funnel_stage(word)
        for label in words
        if " " not in label or len(counts) <= 12  # not titles or search terms
        for word in (label, *_WORD_PATTERN.findall(label))
    } - {None}
    is_flag = get_funnel_stage(re.sub("^(is|has)", "", key)) == "buy" and (
        {label.lower() for label in counts} in ({"0", "1"}, {"true", "false"})
    )
    evidence = BehaviorEvidence(
        "buy" in stages.values() and len(set(stages.values())) > 1,
        2 * sum(counts[label] for label in stages) > len(values),
        len(word_stages) > 1
        or "view" in stages.values()
        or is_flag
        or (len(counts) > 1 and bool(_BEHAVIOR_NAME_PATTERN.search(key))),
        bool(set(stages.values()) - {"view"}),
    )
    if _TITLE_NAME_PATTERN.search(key) and not (evidence.has_funnel and evidence.is_mostly_known):
        return BehaviorEvidence()
    return evidence


def is_date_column(name: str, values: list[str]) -> bool:
    """Return whether `values` are dates. Numbers count only under a `name` unlike an id's."""
    patterns = [_DATE_PATTERN]
    if not _ID_NAME_PATTERN.search(normalize_name(name)):
        patterns.append(_TIME_NUMBER_PATTERN)
    return any(_is_mostly_matched(pattern, values) for pattern in patterns)


def may_have_times(name: str, values: list[str]) -> bool:
    """Return whether the column `name` has any sign of times, in its name or in `values`."""
    return bool(_TIME_NAME_PATTERN.search(normalize_name(name))) or any(
        _DATE_PATTERN.match(value) or re.search(r"\d:\d\d|^[\d.]{8,}$", value) for value in values
    )


def is_clock_column(values: list[str]) -> bool:
    """Return whether `values` can be times of day, such as 9:30, 93000 or the hour 9."""
    return _is_mostly_matched(_CLOCK_PATTERN, values)


def has_time_of_day(values: list[str]) -> bool:
    """Return whether any of the dates `values` has a time other than midnight."""
    return any(map(_TIME_OF_DAY_PATTERN.search, values))


def count_filled(values: list[str]) -> int:
    """Return the number of `values` that are not a spelling of null."""
    return sum(value.lower() not in NULL_SPELLINGS for value in values)


def _is_mostly_matched(pattern: re.Pattern[str], values: list[str]) -> bool:
    match_count = sum(map(bool, map(pattern.fullmatch, values)))
    return match_count > 0 and match_count > 0.8 * count_filled(values)
