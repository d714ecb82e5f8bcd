"""Sound files as feeds: Whisper's log-mel features, or the waveform itself."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from narrowcast.data import hub, limits
from narrowcast.data.readers.listing import Labelled
from narrowcast.data.readers.preprocessor import PREPROCESSOR, Preprocessor, find_preprocessor, quiet_transformers
from narrowcast.data.readers.reading import Item, Reading
from narrowcast.data.signature import TensorSpec, require_names
from narrowcast.errors import InputError, brief

SUFFIXES = (".wav", ".flac")
_MASK = "attention_mask"
_WHISPER = {"sampling_rate": 16_000, "feature_size": 80, "n_fft": 400, "hop_length": 160, "chunk_length": 30}
_WHISPER_FRAMES = 3000
_SILENT_LEVEL = -10.0
_DEFAULTS: dict[str, Mapping[str, Any]] = {
    "Whisper": _WHISPER,
    "Wav2Vec2": {"sampling_rate": 16_000, "do_normalize": True},
}
"""For each class, the settings that its file may leave out."""
_INSTEAD = "give the model's inputs in an .npz file"


def read_audio(files: Labelled, source: Path, reading: Reading) -> Iterator[Item]:
    preprocessor = find_preprocessor(reading, "sound")
    if preprocessor and not _is_known(preprocessor):
        return _by_transformers(files, source, preprocessor, reading)
    return _by_own_steps(files, source, preprocessor, reading)


def _is_known(preprocessor: Preprocessor) -> bool:
    settings = preprocessor.settings
    if preprocessor.family == "Whisper":
        return not (settings.get("dither") or settings.get("padding_value") or settings.get("padding_side") == "left")
    return preprocessor.family in ("", "Wav2Vec2")


def _by_transformers(files: Labelled, source: Path, preprocessor: Preprocessor, reading: Reading) -> Iterator[Item]:
    name, inputs = preprocessor.class_name, reading.inputs
    masks = {"return_attention_mask": True} if any(spec.name == _MASK for spec in inputs) else {}
    extractor = preprocessor.in_transformers(masks, _INSTEAD)
    rate = _setting({"sampling_rate": getattr(extractor, "sampling_rate", None)}, "sampling_rate", 0)
    reading.notes.append(
        f"Sound was mixed to mono and went through {name} of transformers at {rate} Hz, as {preprocessor.file} says."
    )
    for batch in reading.batches(files, inputs[0].fixed(0)):
        clips = [decode_sound(file, rate, None)[0].astype(np.float32) for file, _ in batch]
        try:
            with quiet_transformers():
                arrays = dict(extractor(clips, sampling_rate=rate, return_tensors="np"))
        except Exception as error:  # transformers lets its libraries' errors through
            raise InputError(
                f"{name} fails on {batch[0][0]}: {brief(error, 160)} Check that clip, or {_INSTEAD}."
            ) from error
        unnamed = [spec.name for spec in inputs if spec.name not in arrays]
        if len(unnamed) == 1 and (main := extractor.model_input_names[0]) not in [spec.name for spec in inputs]:
            arrays[unnamed[0]] = arrays[main]
        require_names(arrays, inputs, f"What {name} makes of the sound in {source}")
        yield reading.labelled({spec.name: arrays[spec.name] for spec in inputs}, [label for _, label in batch])


def _by_own_steps(files: Labelled, source: Path, preprocessor: Preprocessor | None, reading: Reading) -> Iterator[Item]:
    spec, mask = reading.only_input(source, "sound", _MASK)
    family = preprocessor.family if preprocessor else ""
    config = {**_DEFAULTS.get(family, {}), **(preprocessor.settings if preprocessor else {})}
    is_whisper = family == "Whisper" if family else _looks_like_whisper(spec)
    convert = LogMel(config, spec.fixed(1)) if is_whisper else _Waveform(spec, config, files[0][0])
    note = f"Sound was mixed to mono and given as {convert}"
    if preprocessor:
        reading.notes.append(f"{note}, as {preprocessor.file} says.")
    else:
        reading.notes.append(
            f"{note}. That is a guess, as the model has no {PREPROCESSOR}: "
            f"give one with --preprocessor if it takes something else.{hub.offline_hint(reading.model)}"
        )
    limits.check_amount(source, len(files), len(files) * convert.size * spec.dtype.itemsize)
    read, cut = set[Path](), set[Path]()
    for batch in reading.batches(files, spec.fixed(0) if len(spec.shape or "nt") > 1 else 1):
        arrays, heard = zip(*(convert(file) for file, _ in batch), strict=True)
        read.update(file for file, _ in batch)
        cut.update(file for file, _ in batch if _seconds(file) > convert.seconds)
        if cut:
            ending = f"clips were cut to {convert.seconds:g} s, which is all that the model takes."
            reading.note_count(len(cut), len(read), ending)
            if reading.takes_transcripts:
                reading.label_problem = (
                    f"{min(cut)} is over {convert.seconds:g} s, so the model would hear only a part of its transcript. "
                    "Split it, or leave it out."
                )
        if len({array.shape for array in arrays}) > 1:
            raise InputError(f"The clips in {source} differ in length, but must share a batch. Cut them alike.")
        feeds = {spec.name: np.concatenate(arrays)}
        if mask:
            feeds[_MASK] = np.array(heard, mask.dtype)
        yield reading.labelled(feeds, [label for _, label in batch])


def _looks_like_whisper(spec: TensorSpec) -> bool:
    is_named = spec.name == "input_features" or spec.fixed(2) == _WHISPER_FRAMES
    return is_named and any(spec.takes((spec.fixed(0) or 1, bands, _WHISPER_FRAMES)) for bands in (80, 128))


def _setting(config: Mapping[str, Any], name: str, default: int) -> int:
    value = config.get(name, default)
    if not isinstance(value, int) or not 0 < value <= 2**20:
        raise InputError(f"The {name} in {PREPROCESSOR} cannot be {value!r}. Give a whole number above 0.")
    return value


class LogMel:
    def __init__(self, config: Mapping[str, Any], bands: int | None) -> None:
        usual = _WHISPER | {"feature_size": bands or _WHISPER["feature_size"]}
        self.rate, self._bands, width, self._hop, seconds = (_setting(config, *setting) for setting in usual.items())
        self.length, self.seconds, self._frames = self.rate * seconds, seconds, self.rate * seconds // self._hop
        limits.check_shape("The spectrogram", (self._frames, max(width, self._bands)))
        self._window, self.size = np.hanning(width + 1)[:-1], self._bands * self._frames
        # Each band reads a few bins. A dense product would wake BLAS's threads, which then spin while the model runs.
        filters = _mel_filters(self._bands, width, self.rate)
        owners, self._bins = np.nonzero((filters > 0) | (np.arange(filters.shape[1]) == 0))
        self._weights, self._starts = filters[owners, self._bins], np.searchsorted(owners, range(self._bands))

    def __str__(self) -> str:
        return f"Whisper's {self._bands} log-mel bands of the first {self.seconds} s at {self.rate} Hz"

    def __call__(self, file: Path) -> tuple[np.ndarray, np.ndarray]:
        """A batch of one, and which of its frames are not padding."""
        sound = decode_sound(file, self.rate, self.length)[0]
        return self.features(sound), np.arange(self._frames) * self._hop < len(sound)

    def features(self, sound: np.ndarray) -> np.ndarray:
        width, heard = len(self._window), min((len(sound) + len(self._window)) // self._hop + 1, self._frames)
        padded = np.pad(np.pad(sound, (0, self.length - len(sound))), width // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(padded, width)[:: self._hop][:heard]
        power = np.abs(np.fft.rfft(frames * self._window)) ** 2
        energy = np.add.reduceat(power[:, self._bins] * self._weights, self._starts, axis=1)
        levels = np.full((self._bands, self._frames), _SILENT_LEVEL)
        levels[:, :heard] = np.log10(np.maximum(energy.T, 10**_SILENT_LEVEL))
        return np.asarray((np.maximum(levels, levels.max() - 8) + 4) / 4, np.float32)[None]


def _mel_filters(bands: int, width: int, rate: int) -> np.ndarray:
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz (15 mels) and logarithmic above."""
    step = math.log(6.4) / 27
    mels = np.linspace(0, 15 + math.log(8) / step, bands + 2)  # Whisper's end at 8 kHz
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))
    hertz = np.fft.rfftfreq(width, 1 / rate)
    triangles = [edges[band : band + 3] for band in range(bands)]
    return np.array([np.interp(hertz, corners, [0, 2 / np.ptp(corners), 0]) for corners in triangles])


class _Waveform:
    def __init__(self, spec: TensorSpec, config: Mapping[str, Any], first: Path) -> None:
        self._rank = len(spec.shape or "nt")
        long_axes = [axis for axis in range(min(self._rank - 1, 1), self._rank) if spec.fixed(axis) != 1]
        if len(long_axes) != 1 or config.get("feature_size", 1) != 1:
            raise InputError(
                f"The model takes {spec}, which is neither a waveform nor Whisper's features. "
                "Compute its features, and give them in an .npz file."
            )
        self._axis, self._length = long_axes[0], spec.fixed(long_axes[0])
        self._rate = (
            _setting(config, "sampling_rate", 0) if "sampling_rate" in config else decode_sound(first, None, 1)[1]
        )
        self._normalize = bool(config.get("do_normalize"))
        self._padding, self._pads_left = config.get("padding_value") or 0, config.get("padding_side") == "left"
        self.size, self.seconds = self._length or 0, (self._length or math.inf) / self._rate

    def __str__(self) -> str:
        level = "with mean 0 and variance 1" if self._normalize else "from -1 to 1"
        fitted = f", cut or padded to {self.size} values" if self.size else ""
        return f"a waveform {level} at {self._rate} Hz{fitted}"

    def __call__(self, file: Path) -> tuple[np.ndarray, np.ndarray]:
        sound = decode_sound(file, self._rate, self._length)[0]
        if self._normalize:
            sound = (sound - sound.mean()) / np.sqrt(sound.var() + 1e-7)
        short = (self._length or len(sound)) - len(sound)
        sides = (short, 0) if self._pads_left else (0, short)
        padded = np.pad(sound, sides, constant_values=self._padding).astype(np.float32)
        shape = [-1 if axis == self._axis else 1 for axis in range(self._rank)]
        return padded.reshape(shape), np.pad(np.ones(len(sound), bool), sides)


def _seconds(file: Path) -> float:
    import soundfile  # type: ignore[import-untyped]

    with file.open("rb") as stream:
        return float(soundfile.info(stream).duration)


def decode_sound(file: Path, rate: int | None, most: int | None) -> tuple[np.ndarray, int]:
    """At `most` so many mono values at `rate`, which defaults to the file's own, and that rate."""
    import soundfile

    try:
        with file.open("rb") as stream, soundfile.SoundFile(stream) as clip:
            own, rate = clip.samplerate, rate or clip.samplerate
            # A second more than is kept, so that the cut does not ring into it.
            frames = min(clip.frames, most * own // rate + own) if most else clip.frames
            limits.check_shape(str(file), (max(frames, frames * rate // own), clip.channels))
            sound = clip.read(frames, always_2d=True).mean(axis=1)
    except soundfile.LibsndfileError as error:
        raise InputError(f"{file} cannot be read as sound ({error.error_string}) Replace or remove it.") from error
    if not len(sound):
        raise InputError(f"{file} holds no sound. Replace or remove it.")
    return _resample(sound, own, rate)[:most], rate


def _resample(sound: np.ndarray, old: int, new: int) -> np.ndarray:
    if old == new:
        return sound
    # Padding to whole seconds makes the ratio exact, and keeps the clip's end from wrapping round to its start.
    seconds = len(sound) // old + 2
    spectrum = np.fft.rfft(sound, seconds * old)[: seconds * min(old, new) // 2]
    spectrum *= np.interp(np.linspace(0, 1, len(spectrum)), [0.95, 1], [1, 0])  # a sharp edge would ring
    return np.fft.irfft(spectrum, seconds * new)[: -(-len(sound) * new // old)] * (new / old)
