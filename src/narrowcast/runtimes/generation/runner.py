"""A generating model as a Runner."""

from __future__ import annotations

import os
import warnings
from collections import deque
from collections.abc import Iterator
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from narrowcast.data.drivers.decoder import MASK, TOKENS, Arrays
from narrowcast.data.drivers.opening import CONFIGS, Opening, merge_configs
from narrowcast.data.drivers.prompts import Prompts
from narrowcast.data.drivers.script import DECODER_TOKENS, KEPT, MOST_TOKENS, SCORED, WITH_TEXT, text_name
from narrowcast.data.drivers.speech import split_at_pauses
from narrowcast.data.feeds import Feeds
from narrowcast.data.readers.audio import LogMel, decode_sound
from narrowcast.data.readers.preprocessor import find_preprocessor
from narrowcast.data.readers.reading import Reading
from narrowcast.errors import InputError
from narrowcast.quantization.network import SWITCH
from narrowcast.runtimes.generation.pipeline import Pipeline
from narrowcast.runtimes.runner import Runner, Source
from narrowcast.runtimes.steps import Steps

MOST_NEW_TOKENS = 512
_CONTEXT_TOKENS = 4
_SHORTEST_SECONDS = 8


class GeneratingRunner(Runner):
    def __init__(self, folder: Path, pipeline: Pipeline, switch: dict[str, np.ndarray]) -> None:
        """Whatever is put in `switch` reaches the decoder's next calls."""
        self._folder, self._pipeline, self._manifest, self._switch = folder, pipeline, pipeline.manifest, switch
        self._reading, decoder = Reading(lambda _: (), {}, str(folder)), pipeline.manifest.steps
        self._configs = {file: self._reading.config_beside(str(folder), file) for file in CONFIGS}
        self._source = self._manifest.signature[0][0]
        gives_all = decoder.outputs[decoder.logits].fixed(1) != 1
        self._at_once = self._manifest.in_float and gives_all and not decoder.branches
        self._kept: tuple[object, Arrays, Steps] | None = None

    @property
    def model(self) -> Any:
        return self._pipeline.decoder.model

    def __call__(self, feeds: Feeds) -> list[np.ndarray]:
        """The logits after each token. Given no `decoder_input_ids`, an encoder's model also returns its own."""
        self._switch |= {SWITCH: feeds[SWITCH]} if SWITCH in feeds else {}
        if SCORED in feeds:
            return [self._timed(feeds)[None]] if KEPT in feeds else self._follow(feeds)
        if self._source.name not in feeds:
            raise ValueError(f"The feed lacks the model's input {self._source}.")
        if self._manifest.encoder is None:
            return [self._score_rows(feeds[TOKENS], feeds.get(MASK))]
        if len(feeds[self._source.name]) != 1 or not np.all(feeds.get(MASK, True)):
            raise ValueError("A model with an encoder takes one row at a time, without padding.")
        if DECODER_TOKENS in feeds:
            return self._follow({**feeds, SCORED: np.array(feeds[DECODER_TOKENS].shape[1])})
        opening, context = Opening(self._configs), self._pipeline.encode(feeds)
        prompt, count = self._pipeline.opening_tokens(opening, context), int(feeds.get(MOST_TOKENS, MOST_NEW_TOKENS))
        tokens, logits = zip(*self._pipeline.choose(opening, context, prompt, count), strict=True)
        return [np.stack(logits)[None], np.array([[*prompt, *tokens]])]

    def _score_rows(self, tokens: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        """Padded positions get zeros."""
        real = np.ones(tokens.shape, bool) if mask is None else np.asarray(mask, bool)
        rows = [row[kept][None] for row, kept in zip(tokens, real, strict=True) if kept.any()]
        found = np.concatenate([self._follow({TOKENS: row, SCORED: np.array(row.size)})[0][0] for row in rows])
        logits = np.zeros((*tokens.shape, found.shape[1]), found.dtype)
        logits[real] = found
        return logits

    def _follow(self, feeds: Feeds) -> list[np.ndarray]:
        context, scored = self._pipeline.encode(feeds), int(feeds[SCORED])
        logits = self._pipeline.follow(feeds, context, at_once=scored if self._at_once else 0)[None]
        if WITH_TEXT not in feeds:
            return [logits]
        prompt = feeds[DECODER_TOKENS][0, : feeds[DECODER_TOKENS].size - scored + 1].tolist()
        tokens = self._pipeline.transcribe(Opening(self._configs), context, prompt, MOST_NEW_TOKENS)[0]
        return [logits, np.array([self._prompts.decode(tokens)])]

    def _timed(self, feeds: Feeds) -> np.ndarray:
        if not (kept := int(feeds[KEPT])):
            return self._pipeline.follow(feeds, self._pipeline.encode(feeds))
        tokens = feeds[text_name(feeds)][0].tolist()
        if self._kept is None or self._kept[0] != (kept, tokens):
            steps = self._pipeline.start(context := self._pipeline.encode(feeds), len(tokens))
            steps.feed(tokens[:kept])
            self._kept = (kept, tokens), context, steps
        _, context, steps = self._kept
        steps.rewind(kept)
        return self._pipeline.follow(feeds, context, steps)

    @cached_property
    def _prompts(self) -> Prompts:
        return Prompts(self._folder)

    def generate_stream(
        self, source: Source, max_new_tokens: int | None = None, language: str | None = None, raw: bool = False
    ) -> Iterator[str]:
        is_count = isinstance(max_new_tokens, Integral) and not isinstance(max_new_tokens, bool) and max_new_tokens > 0
        if not (is_count or max_new_tokens is None):
            raise InputError(f"max_new_tokens cannot be {max_new_tokens!r}. Give a whole number of 1 or more.")
        if self._source.name != TOKENS:
            if not isinstance(source, str | os.PathLike):
                raise InputError(
                    f"This model transcribes, and was given a {type(source).__name__}. Give a file's path."
                )
            return self._transcribe(Path(source), max_new_tokens, language)
        if isinstance(source, os.PathLike) or language:
            raise InputError("This model reads text, so it takes neither a sound file nor a language. Give a prompt.")
        if not (prompt := self._prompts.encode(source, raw)):
            raise InputError("The prompt is empty. Give some text.")
        return self._write(prompt, max_new_tokens or MOST_NEW_TOKENS, self._prompts.continues(source, raw))

    def _write(self, prompt: list[int], count: int, continues: bool) -> Iterator[str]:
        if self._manifest.encoder is None:
            count = max(self._pipeline.fitting_tokens(prompt, count), 1)  # so that a prompt with no room is refused
            ends = [*np.ravel(merge_configs(self._configs).get("eos_token_id", [])).tolist(), *self._prompts.ends]
            tokens = self._pipeline.start({}, len(prompt) + count).greedy(prompt, count, ends)
            return self._prompts.stream(tokens, after=prompt[-_CONTEXT_TOKENS:] if continues else ())
        opening, context = Opening(self._configs), self._pipeline.encode({TOKENS: np.array([prompt])})
        chosen = self._pipeline.choose(opening, context, self._pipeline.opening_tokens(opening, context), count)
        return self._prompts.stream(token for token, _ in chosen if token not in opening.ends)

    @cached_property
    def _log_mel(self) -> LogMel:
        preprocessor = find_preprocessor(self._reading, "sound")
        if merge_configs(self._configs).get("model_type") != "whisper":
            raise InputError(f"generate reads text, and sound for Whisper. This model takes {self._source}.")
        return LogMel(preprocessor.settings if preprocessor else {}, self._source.fixed(1))

    def _transcribe(self, file: Path, most: int | None, language: str | None) -> Iterator[str]:
        if not os.path.isfile(file):  # noqa: PTH113 (Path.is_file raises on a prompt that is too long for a name)
            raise InputError(f"This model transcribes, and {str(file)[:200]!r} is no file. Give the path of a sound.")
        untimed = self._configs | {CONFIGS[-1]: self._configs[CONFIGS[-1]] | {"return_timestamps": False}}
        opening, log_mel, prompt, is_first = Opening(untimed, language), self._log_mel, None, True
        pieces = deque(split_at_pauses(decode_sound(file, log_mel.rate, None)[0], log_mel.length, log_mel.rate))
        while pieces and most != 0:
            context = self._pipeline.encode({self._source.name: log_mel.features(sound := pieces.popleft())})
            prompt = prompt or self._pipeline.opening_tokens(opening, context)
            tokens, has_ended = self._pipeline.transcribe(opening, context, prompt, most or MOST_NEW_TOKENS)
            if not has_ended and len(tokens) != most:  # it ran out of room, or could not leave a loop
                if len(sound) > _SHORTEST_SECONDS * log_mel.rate:
                    pieces.extendleft(reversed(list(split_at_pauses(sound, 3 * len(sound) // 4, log_mel.rate))))
                    continue
                warnings.warn(f"The model found no end to a part of {file}, so words may be missing.", stacklevel=2)
            if text := self._prompts.decode(opening.without_times(tokens)).rstrip():
                yield text.lstrip() if is_first else text
                is_first = False
            most = most and most - len(tokens)
