"""Quantize a BERT-style SQuAD model through the Neural Compressor 2.x interface, and measure the result.

The questions are shuffled with a fixed seed. Tuning sees the first --tuning-questions, and F1 is reported on the rest.
Needs the [torch] extra and transformers.
"""

from __future__ import annotations

import argparse
import json
import random
import re
import string
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

from narrowcast import InputError
from narrowcast.compat import PostTrainingQuantConfig, benchmark, quantization
from narrowcast.compat.config import BenchmarkConfig
from narrowcast.compat.data import DataLoader
from narrowcast.compat.utils.pytorch import load

LONGEST_ANSWER, LONGEST_QUESTION = 30, 64  # tokens


@dataclass(frozen=True)
class Question:
    text: str
    context: str
    answers: Sequence[str]


def read_questions(file: Path) -> list[Question]:
    """From SQuAD's own JSON, or from a .jsonl file with `question`, `context` and `answers` on each line."""
    text = file.read_text(encoding="utf-8")
    try:
        if file.suffix == ".jsonl":
            rows = [json.loads(line) for line in text.split("\n") if line.strip()]
        else:
            paragraphs = [paragraph for article in json.loads(text)["data"] for paragraph in article["paragraphs"]]
            rows = [{**row, "context": paragraph["context"]} for paragraph in paragraphs for row in paragraph["qas"]]
        questions = [Question(row["question"].strip(), row["context"], answer_texts(row["answers"])) for row in rows]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{file} is not in SQuAD's format ({error!r}).") from error
    questions = [question for question in questions if question.answers]  # SQuAD 2.0 has some without
    random.Random(0).shuffle(questions)
    return questions


def answer_texts(answers: Any) -> list[str]:
    if isinstance(answers, dict):  # as Hugging Face's datasets write them
        return list(answers["text"])
    return [answer if isinstance(answer, str) else answer["text"] for answer in answers]


class Windows:
    """A long context is read in windows that overlap by `stride` tokens. Each item is one window's inputs."""

    def __init__(self, questions: Sequence[Question], tokenizer: Any, length: int, stride: int) -> None:
        if not questions:
            raise InputError("No question is left for this step. Check --data and --tuning-questions.")
        if length - stride <= LONGEST_QUESTION + tokenizer.num_special_tokens_to_add(pair=True):
            raise InputError(f"Windows of {length} that overlap by {stride} leave no room for a question.")
        texts = [question.text for question in questions]
        spans = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
        self.questions, self.names = questions, tokenizer.model_input_names
        self.encoded = tokenizer(
            [text[: span[:LONGEST_QUESTION][-1][1]] for text, span in zip(texts, spans, strict=True)],
            [question.context for question in questions],
            max_length=length,
            stride=stride,
            truncation="only_second",
            padding="max_length",
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
            return_tensors="pt",
        )

    def __len__(self) -> int:
        return len(self.encoded["input_ids"])

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return {name: self.encoded[name][index] for name in self.names}

    def best_span(self, index: int, starts: torch.Tensor, ends: torch.Tensor) -> tuple[int, float, str]:
        """The number of this window's question, and the score and text of its likeliest answer."""
        inside = torch.tensor([place for place, part in enumerate(self.encoded.sequence_ids(index)) if part == 1])
        widths = inside[None, :] - inside[:, None]
        scores = starts[inside, None] + ends[None, inside]
        scores = scores.masked_fill((widths < 0) | (widths >= LONGEST_ANSWER), -torch.inf)
        first, last = (inside[place] for place in divmod(int(scores.argmax()), len(inside)))
        number, offsets = int(self.encoded["overflow_to_sample_mapping"][index]), self.encoded["offset_mapping"][index]
        return number, float(scores.max()), self.questions[number].context[offsets[first, 0] : offsets[last, 1]]


def overlap(guess: str, answer: str) -> float:
    """SQuAD's F1: on words, without case, punctuation or articles."""

    def words(text: str) -> Counter[str]:
        bare = text.lower().translate(str.maketrans("", "", string.punctuation))
        return Counter(re.sub(r"\b(a|an|the)\b", " ", bare).split())

    return 2 * (words(guess) & words(answer)).total() / max(words(guess).total() + words(answer).total(), 1)


def f1(model: torch.nn.Module, loader: DataLoader, device: str) -> float:
    windows, best, index = loader.dataset, dict[int, tuple[float, str]](), 0
    for batch in loader:
        with torch.no_grad():
            output = model(**{name: tensor.to(device) for name, tensor in batch.items()})
        for starts, ends in zip(output.start_logits.float().cpu(), output.end_logits.float().cpu(), strict=True):
            number, score, text = windows.best_span(index, starts, ends)
            best[number], index = max(best.get(number, (score, text)), (score, text)), index + 1
    scores = [max(overlap(best[n][1], a) for a in question.answers) for n, question in enumerate(windows.questions)]
    return 100 * sum(scores) / len(scores)


def run(given: argparse.Namespace) -> None:
    device = "xpu" if given.xpu else "cpu"
    if given.xpu and not torch.xpu.is_available():
        raise InputError("PyTorch sees no Intel GPU. --xpu needs its driver and the XPU build of torch.")
    questions, tokenizer = read_questions(given.data)[: given.max_questions], AutoTokenizer.from_pretrained(given.model)
    seen, unseen = questions[: given.tuning_questions], questions[given.tuning_questions :]

    def batches(part: Sequence[Question]) -> DataLoader:
        return DataLoader("pytorch", Windows(part, tokenizer, given.max_length, given.stride), given.batch_size)

    scored = batches(unseen) if given.accuracy_only else None
    if given.tune or not given.int8:
        model = AutoModelForQuestionAnswering.from_pretrained(given.model, dtype=torch.float32).eval().to(device)

    if given.tune:
        conf, loader = PostTrainingQuantConfig(backend="ipex", device=device), batches(seen)
        q_model = quantization.fit(model, conf, loader, eval_func=lambda candidate: f1(candidate, loader, device))
        if q_model is None:
            sys.exit("No quantized model is within 1% of the float model's F1.")
        q_model.save(given.output)
        print(f"Saved {given.output}")

    if given.int8:
        model = load(given.output)
    kind = "int8" if given.int8 else "float"
    if scored is not None:
        print(f"F1 ({kind}): {f1(model, scored, device):.3f} on {len(unseen)} questions that tuning did not see")
    if given.benchmark:
        conf = BenchmarkConfig(
            backend="ipex",
            device=device,
            iteration=given.iteration,
            cores_per_instance=given.cores_per_instance,
            num_of_instance=given.num_of_instance,
        )
        print(f"The {kind} model:")
        benchmark.fit(model, conf, b_dataloader=batches(seen))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--data", type=Path, required=True, help="SQuAD's dev-v1.1.json, or a .jsonl file")
    parser.add_argument("--tune", action="store_true", help="quantize, within 1%% of F1")
    parser.add_argument("--output", type=Path, default=Path("int8"), help="where --tune saves and --int8 loads")
    parser.add_argument("--benchmark", action="store_true", help="print latency and throughput")
    parser.add_argument("--accuracy-only", action="store_true", help="print F1")
    parser.add_argument("--int8", action="store_true", help="measure the quantized model, not the float one")
    parser.add_argument("--xpu", action="store_true", help="run on an Intel GPU")
    parser.add_argument("--max-length", type=int, default=384)
    parser.add_argument("--stride", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--tuning-questions", type=int, default=400)
    parser.add_argument("--max-questions", type=int, help="in all")
    parser.add_argument("--iteration", type=int, default=100)
    parser.add_argument("--cores-per-instance", type=int)
    parser.add_argument("--num-of-instance", type=int, default=1)
    given = parser.parse_args()
    if not (given.tune or given.benchmark or given.accuracy_only):
        parser.error("give --tune, --benchmark or --accuracy-only")
    try:
        run(given)
    except (InputError, OSError) as error:
        parser.exit(2, f"Error: {error}\n")


if __name__ == "__main__":
    main()
