"""Hugging Face models that come as PyTorch weights."""

from __future__ import annotations

import importlib.util
import inspect
from typing import Any

import numpy as np

from narrowcast.backends.torch.setup import silence_warnings
from narrowcast.data import hub
from narrowcast.data.options import DataOptions
from narrowcast.data.readers.images import stated_size
from narrowcast.data.readers.preprocessor import TIMM_SETTINGS
from narrowcast.data.readers.reading import Reading
from narrowcast.errors import InputError, brief

_TOKENS, _AUDIO_SAMPLES = 16, 16000


def load_pretrained(name: str) -> Any:
    """With the head that it was saved with. None of a repository's own code is run, and nothing is unpickled."""
    import transformers

    source, revision = hub.pretrained_source(name)
    is_timm = TIMM_SETTINGS in Reading(lambda _: [], {}, name).config_beside(name, "config.json")
    if is_timm and not importlib.util.find_spec("timm"):
        raise InputError(f"{name} is a model of timm, which is not installed: pip install timm")
    shows_bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        with silence_warnings():
            config = transformers.AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=False)
            kind = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
            if is_timm and config.num_labels:
                kind = transformers.TimmWrapperForImageClassification
            model, loading = kind.from_pretrained(
                source, revision=revision, dtype="float32", use_safetensors=True, output_loading_info=True
            )
    except Exception as error:  # transformers lets its libraries' errors through
        raise InputError(
            f"transformers cannot load {name}: {brief(error, 300)} Give an ONNX file, or load it and give the module."
        ) from error
    finally:
        if shows_bars:
            transformers.logging.enable_progress_bar()
    # Speech encoders mask their frames with that vector only while they train, and many are saved without it.
    if missing := sorted(key for key in loading["missing_keys"] if not key.endswith("masked_spec_embed")):
        raise InputError(f"{name} has no weights for {missing[0]}, which would be random. Load it and give the module.")
    return model


def usual_call(model: Any, name: str | None, options: DataOptions) -> dict[str, Any] | None:
    """For a model of text, images or sound whose data is in files, and so cannot show how it is called."""
    config, main = getattr(model, "config", None), getattr(model, "main_input_name", None)
    parameters = inspect.signature(model.forward).parameters
    if getattr(config, "is_encoder_decoder", False) and "decoder_input_ids" in parameters:  # DETR's decoder takes none
        return None
    if main == "input_ids":
        tokens = np.arange(_TOKENS)[None] % getattr(config, "vocab_size", _TOKENS)
        # A tokenizer may give token types to a model that has no such parameter.
        names_types = "token_type_ids" in parameters
        types = {} if names_types and getattr(config, "type_vocab_size", 0) < 2 else {"token_type_ids": 0 * tokens}
        return {main: tokens, "attention_mask": np.ones_like(tokens), **types}
    random = np.random.default_rng(0)
    if main == "pixel_values":
        side = getattr(config, "image_size", 224)
        size = stated_size(Reading(lambda _: [], options, name)) or np.broadcast_to(side, 2)
        return {main: random.standard_normal((1, getattr(config, "num_channels", 3), *size), np.float32)}
    return {main: random.standard_normal((1, _AUDIO_SAMPLES), np.float32)} if main == "input_values" else None
