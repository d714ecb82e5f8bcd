"""A tokenizer whose word `wN` is token N."""

from tokenizers import Tokenizer, models, pre_tokenizers


def write_tokenizer(folder):
    tokenizer = Tokenizer(models.WordLevel({f"w{number}": number for number in range(100)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder / "tokenizer.json"
