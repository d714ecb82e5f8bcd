"""Questions with their contexts and answers: SQuAD's JSON, or a flat object for each."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from narrowcast.data import limits
from narrowcast.data.readers.reading import Reading, read_utf8
from narrowcast.data.readers.tables import column_key
from narrowcast.data.readers.text_rows import TextRow, is_json_lines, json_objects
from narrowcast.errors import InputError, brief

SEPARATOR = "\x1f"
_OTHER_TEXT = "Save other text as .jsonl, a row a line."


@dataclass(frozen=True)
class Answers:
    context: str
    texts: Sequence[str]
    may_abstain: bool
    """Some questions in the data have no answer."""

    def for_tokens(self, encoding: Any) -> list[str]:
        """The context from each token up to the next, the answers, and whether none is a choice."""
        pieces, inside = [""] * len(encoding), [place for place, part in enumerate(encoding.sequence_ids) if part == 1]
        offsets = encoding.offsets
        edges = [offsets[place][0] for place in inside] + [offsets[place][1] for place in inside[-1:]]
        for place, (start, end) in zip(inside, pairwise(edges), strict=True):
            pieces[place] = self.context[start:end].replace(SEPARATOR, " ")
        return [SEPARATOR.join(pieces), SEPARATOR.join(self.texts), "yes" * self.may_abstain]


def read_questions(path: Path, reading: Reading) -> list[TextRow]:
    defaults = {"text_column": "question", "pair_column": "context", "labels": "answers"}
    question, context, label = (reading.option(option) or name for option, name in defaults.items())
    found: list[tuple[str, str, list[str] | None]] = []
    for where, given in _objects(path):
        cells = {column_key(name): cell for name, cell in given.items()}
        texts = [cells.get(column_key(name)) for name in (question, context)]
        if not all(isinstance(text, str) and text.strip() for text in texts):
            fix = "Complete or remove it." if found or reading.task == "question-answering" else _OTHER_TEXT
            raise InputError(f"{where} of {path} lacks its {question!r} or its {context!r}. {fix}")
        answers = cells.get(column_key(label), cells.get("answer"))
        found.append((str(texts[0]).strip(), str(texts[1]), None if answers is None else _texts(answers)))
        limits.check_amount(path, len(found))
    may_abstain = any(answers == [] for _, _, answers in found)
    return [
        TextRow(text, pair, None if answers is None else Answers(pair, answers, may_abstain))
        for text, pair, answers in found
    ]


def _objects(path: Path) -> Iterator[tuple[str, Mapping[str, Any]]]:
    text, flat = read_utf8(path), list[Mapping[str, Any]]()
    if is_json_lines(text, path):
        yield from ((f"Line {line}", given) for line, given in json_objects(text, path))
        return
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON ({brief(error, 120)}). Mend it there.") from error
    try:
        for article in content if isinstance(content, list) else content.get("data", [content]):
            for paragraph in article.get("paragraphs", [article]):
                flat += [{**paragraph, **asked} for asked in paragraph.get("qas", [{}])]
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not in SQuAD's form, with data, paragraphs and qas. {_OTHER_TEXT}") from error
    yield from ((f"Question {number}", given) for number, given in enumerate(flat, 1))


def _texts(answers: object) -> list[str]:
    """From a text, a list of them, SQuAD's list of objects, or the object of lists that Hugging Face has."""
    if isinstance(answers, Mapping):
        return _texts(answers.get("text", []))
    if isinstance(answers, list):
        return [text for answer in answers for text in _texts(answer)]
    return [text] if (text := str(answers).replace(SEPARATOR, " ").strip()) else []
