"""Tiny models that generate, saved as transformers saves them, with its own modules as the reference."""

import json
import string

import numpy as np
import soundfile
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL = ["<pad>", "<end>", "<start>", "<|en|>", "<|de|>", "<|transcribe|>", "<|notimestamps|>"]
VOCABULARY = 256 + len(SPECIAL)
END = 1
TEMPLATE = (
    "{% for message in messages %}<start>{{ message['role'] }}: {{ message['content'] }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant:{% endif %}"
)
_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 2, "eos_token_id": END, "pad_token_id": 0}
_LLAMA = {
    **_TOKENS, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 320, "initializer_range": 0.1,
}  # fmt: skip
_T5 = {**_TOKENS, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 3, "decoder_start_token_id": 0}
_WHISPER = {
    **_TOKENS, "d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_attention_heads": 2,
    "decoder_attention_heads": 4, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "num_mel_bins": 80,
    "max_source_positions": 200, "max_target_positions": 24, "decoder_start_token_id": 2, "init_std": 0.2,
    "suppress_tokens": [2, 3, 4, 5, 6], "begin_suppress_tokens": [END],
}  # fmt: skip
KINDS = {
    "llama": ("LlamaForCausalLM", _LLAMA | {"tie_word_embeddings": True}),
    "mistral": ("MistralForCausalLM", _LLAMA | {"sliding_window": None}),
    "qwen2": ("Qwen2ForCausalLM", _LLAMA),
    "qwen3": ("Qwen3ForCausalLM", _LLAMA | {"head_dim": 32}),
    "gpt2": (
        "GPT2LMHeadModel",
        _TOKENS | {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 320, "initializer_range": 0.1},
    ),
    "t5": ("T5ForConditionalGeneration", _T5),
    "whisper": ("WhisperForConditionalGeneration", _WHISPER),
}
WINDOW_SECONDS, RATE = 4, 16000


def save_model(folder, kind, chat=False, **changes):
    """Returns the module. No gain is 1 and no bias is 0, so a misplaced one shows."""
    name, settings = KINDS[kind]
    architecture = getattr(transformers, name)
    torch.manual_seed(0)
    model = architecture(architecture.config_class(**settings | changes)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter) if parameter.ndim == 1 else 0
    model.save_pretrained(folder)
    _save_tokenizer(folder, chat)
    if kind == "whisper":
        transformers.WhisperFeatureExtractor(chunk_length=WINDOW_SECONDS).save_pretrained(folder)
        generation = {key: _WHISPER[key] for key in ("suppress_tokens", "begin_suppress_tokens", "eos_token_id")}
        generation |= {"lang_to_id": {"<|en|>": 3, "<|de|>": 4}, "task_to_id": {"transcribe": 5}}
        generation |= {"decoder_start_token_id": 2, "forced_decoder_ids": [[1, None], [2, 5]]}
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return model


def _save_tokenizer(folder, chat):
    vocabulary = {token: index for index, token in enumerate([*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"eos_token": "<end>", "bos_token": "<start>", "pad_token": "<pad>", "tokenizer_class": "GPT2Tokenizer"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | ({"chat_template": TEMPLATE} if chat else {})))


def tokenizer_in(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def write_text(file, lines=60, seed=0):
    random = np.random.default_rng(seed)
    words = ["".join(random.choice(list(string.ascii_lowercase), 4)) for _ in range(lines * 6)]
    file.write_text("".join(" ".join(words[6 * line : 6 * line + 6]) + "\n" for line in range(lines)))
    return file


def write_clip(file, seconds, seed=0):
    sound = 0.1 * np.random.default_rng(seed).standard_normal(int(seconds * RATE))
    soundfile.write(file, sound * np.sin(np.arange(len(sound)) / (900 + 99 * seed)), RATE)
    return file


def logits_of(model, **arrays):
    with torch.no_grad():
        return model(**{name: torch.tensor(array) for name, array in arrays.items()}).logits.numpy()


def greedy(model, prompt, count, barred=(), **source):
    """One whole call for each token, with no cache."""
    tokens, name = list(prompt), "decoder_input_ids" if source else "input_ids"
    for _ in range(count):
        scores = logits_of(model, **source, **{name: np.array([tokens])})[0, -1]
        scores[list(barred)] = -np.inf
        if scores.argmax() == END:
            break
        tokens.append(int(scores.argmax()))
    return tokens[len(prompt) :]
