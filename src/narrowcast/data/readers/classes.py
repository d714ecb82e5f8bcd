"""Labels that were written as text, turned into numbers."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence

from narrowcast.data.readers.reading import Reading, some
from narrowcast.errors import InputError

_NUMBER = re.compile(r"[-+]?(\d{1,18}([.,]\d*)?|\.\d+)(e[-+]?\d{1,3})?", re.IGNORECASE)
_INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")
_TYPESET = str.maketrans("\u2018\u2019\u2010\u2013_", "''-- ")
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
# A number as a spreadsheet displays it. Taken as a class name, it would turn a score into its rank.
_FORMATTED = re.compile(r"[-+($€£¥ ]*\d[\d,.' ]*[)%$€£¥ ]*")


def compose(text: str) -> str:
    """One spelling for what looks the same: macOS saves accents apart from their letters, and editors add marks."""
    return unicodedata.normalize("NFC", _INVISIBLE.sub("", text)).replace("\N{NO-BREAK SPACE}", " ").strip()


def number_in(text: str) -> int | float | None:
    text = unicodedata.normalize("NFKC", text).strip().replace("\N{MINUS SIGN}", "-")
    if not _NUMBER.fullmatch(text):
        return None
    return int(text) if text.lstrip("+-").isdecimal() else float(text.replace(",", "."))


def _numbers(texts: Collection[str]) -> dict[str, int | float | None]:
    """The comma in 1,234 could mark thousands, unless the other numbers show that it is a decimal one."""
    numbers = {text: number_in(text) for text in texts}
    unclear = {text for text in texts if _MAYBE_THOUSANDS.fullmatch(text)}
    marks = {mark for text in numbers.keys() - unclear for mark in ".," if mark in text}
    return numbers if marks == {","} else numbers | dict.fromkeys(unclear)


def number_labels(labels: Sequence[object], source: object, reading: Reading) -> list[object]:
    """Numbers stand for themselves. Names go by the model's config.json, or else by their sorted order."""
    labels = [compose(label) if isinstance(label, str) else label for label in labels]
    numbers = _numbers(dict.fromkeys(text for text in labels if isinstance(text, str)))
    names = sorted(label for label, number in numbers.items() if number is None)
    if names:
        classes, count = _classes_of_model(reading)
        if all(_fold(name) in classes for name in names):
            reading.notes.append("The class names were numbered as in the model's config.json.")
            numbers |= {name: classes[_fold(name)] for name in names}
        elif all(_FORMATTED.fullmatch(unicodedata.normalize("NFKC", name)) for name in names):
            raise InputError(
                f"The labels {some(names, 3)} in {source} are not plain numbers. "
                "Write them with a decimal point, and with no unit or mark for thousands."
            )
        elif len(names) < len(numbers) or any(isinstance(label, int | float) for label in labels):
            raise InputError(
                f"The labels in {source} mix numbers with {some(names, 3)}. Use only plain numbers, or only names."
            )
        elif order := _sorted_order(names, classes, count, reading):
            numbers |= order
        else:
            return list(labels)
    return [numbers[label] if isinstance(label, str) else label for label in labels]


def _sorted_order(names: Sequence[str], classes: dict[str, int], count: int, reading: Reading) -> dict[str, int]:
    """Empty where the model's own classes show that it would be wrong."""
    distinct = list(dict.fromkeys(map(_fold, names)))
    if len(distinct) < len(names):  # spellings vary, so their letter case must not decide the order
        distinct.sort()
    order = {name: number for number, name in enumerate(distinct)}
    if count and (count != len(order) or any(classes.get(name, number) != number for name, number in order.items())):
        reading.label_problem = (
            f"The labels {some([name for name in names if _fold(name) not in classes], 3)} are not among the "
            f"{count} classes in the model's config.json, so no metric can use them. Give class numbers."
        )
        reading.notes.append(reading.label_problem)
        return {}
    reading.notes.append(
        f"The classes were numbered from 0 in sorted order: {some(distinct, 5)}. "
        "If the model numbers them otherwise, give class numbers as the labels."
    )
    return {name: order[_fold(name)] for name in names}


def _classes_of_model(reading: Reading) -> tuple[dict[str, int], int]:
    config = reading.config_beside(reading.model, "config.json")
    by_number, by_name = (
        table if isinstance(table := config.get(key), dict) else {} for key in ("id2label", "label2id")
    )
    pairs = [*by_name.items(), *((name, number) for number, name in by_number.items())]
    whole = {(_fold(str(name)), int(number)) for name, number in pairs if str(number).isdecimal()}
    # ImageNet's names are lists of synonyms, and a few of them belong to two classes.
    synonyms = {(part.strip(), number) for name, number in whole for part in name.split(",")}
    classes: dict[str, int] = {}
    for spellings in (synonyms, whole):
        meanings = Counter(name for name, _ in spellings)
        classes |= {name: number for name, number in spellings if meanings[name] == 1}
    return classes, len({number for _, number in whole})


def _fold(name: str) -> str:
    caseless = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", compose(name)).casefold())
    return " ".join(caseless.translate(_TYPESET).rstrip(". ").split())
