"""A one-layer decoder with a KV cache, in each of the forms that exports take, and its logits in NumPy."""

import json

import numpy as np

from graphs import normal, parse, saved
from words import write_tokenizer

WIDTH, WORDS, START, END = 32, 100, 1, 2
WEIGHTS = {name: normal(WIDTH, WIDTH, seed=seed, scale=0.2) for seed, name in enumerate(("wq", "wk", "wv", "wc"))}
WEIGHTS |= {"words": normal(WORDS, WIDTH), "places": normal(256, WIDTH), "head": normal(WIDTH, WORDS, scale=0.1)}


def logits(tokens, encoded=None):
    """For a whole text at once, with no cache."""
    x = WEIGHTS["words"][tokens] + WEIGHTS["places"][: len(tokens)]
    scores = np.exp(np.float64(x @ WEIGHTS["wq"] @ (x @ WEIGHTS["wk"]).T / 8)) * np.tri(len(tokens))
    x = x + scores / scores.sum(1, keepdims=True) @ (x @ WEIGHTS["wv"])
    return (x if encoded is None else x + (encoded @ WEIGHTS["wc"]).mean(0)) @ WEIGHTS["head"]


def _body(s, cached, cross, fault):
    """`s` ends each name. The results are logits, keys and values and, with `cross`, the cross-attention cache."""
    join = "Concat <axis = 1> (past_{0}, {1}@)" if cached else "Identity({1}@)"
    text = f"""
        e@ = Gather(words, input_ids)
        p@ = Gather(places, position_ids)
        x@ = Add(e@, p@)
        q@ = MatMul(x@, wq)
        k@ = MatMul(x@, wk)
        v@ = MatMul(x@, wv)
        present_key@ = {join.format("key", "k")}
        values@ = {join.format("value", "v")}
        present_value@ = {fault}
        t@ = Transpose <perm = [0, 2, 1]> (present_key@)
        raw@ = MatMul(q@, t@)
        s@ = Div(raw@, eight)
        counts@ = CumSum(attention_mask, one)
        columns@ = Unsqueeze(counts@, ones)
        rows@ = Unsqueeze(position_ids, twos)
        limits@ = Add(rows@, one)
        seen@ = LessOrEqual(columns@, limits@)
        masked@ = Where(seen@, s@, low)
        a@ = Softmax(masked@)
        mixed@ = MatMul(a@, values@)
        y@ = Add(x@, mixed@)
    """
    if cross:
        text += "present_cross@ = " + ("Identity(past_cross)" if cached else "MatMul(encoder_hidden_states, wc)")
        text += " heard@ = ReduceMean(present_cross@, ones) z@ = Add(y@, heard@)"
    return (text + f" logits@ = MatMul({'z@' if cross else 'y@'}, head)").replace("@", s)


def decoder(form="plain", fault="Identity(values@)", factor=1.0):
    """`plain`; or, after an encoder, `merged`, `with_past` or `first`. `fault` spoils only the returned cache."""
    cross, cached = form != "plain", form != "first"
    inputs = ["int64[b, n] input_ids", "int64[b, total] attention_mask", "int64[b, n] position_ids"]
    inputs += [f"float[b, past, {WIDTH}] past_{part}" for part in ("key", "value")] * cached
    inputs += [f"float[b, frames, {WIDTH}] past_cross"] * (cross and cached)
    inputs += [f"float[b, frames, {WIDTH}] encoder_hidden_states"] * (form in ("merged", "first"))
    outputs = [f"float[b, n, {WORDS}] logits", *(f"float[b, total, {WIDTH}] present_{p}" for p in ("key", "value"))]
    outputs += [f"float[b, frames, {WIDTH}] present_cross"] * (form in ("merged", "first"))
    body = _body("", cached, cross, fault)
    if form == "merged":
        inputs.append("bool[1] use_cache_branch")
        later, first = (
            f"g{s} () => ({', '.join(output + s for output in outputs)}) {{ {_body(s, s == '_later', True, fault)} }}"
            for s in ("_later", "_first")
        )
        body = f"""logits, present_key, present_value, present_cross =
            If (use_cache_branch) <then_branch = {later}, else_branch = {first}>"""
    constants = {"eight": 8.0, "low": -1e9, "one": 1, "ones": [1], "twos": [2], "factor": factor}
    return parse(f"g ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {body} }}", **WEIGHTS, **constants)


def export(folder, form="plain"):
    """The model's file, with the rest of an export beside it. The encoder takes text, as T5's does."""
    write_tokenizer(folder)
    config = {"decoder_start_token_id": START, "forced_decoder_ids": [[1, 7], [3, 9]], "eos_token_id": END}
    (folder / "config.json").write_text(json.dumps(config))
    text = f"g (int64[b, n] input_ids) => (float[b, n, {WIDTH}] y) {{ y = Gather(words, input_ids) }}"
    saved(parse(text, words=WEIGHTS["words"]), folder / "encoder_model.onnx")
    saved(decoder("first"), folder / "decoder_model.onnx")
    return saved(decoder(form), folder / f"{form}.onnx")
