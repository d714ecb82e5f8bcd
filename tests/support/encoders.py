"""A small transformer with an attention mask, in the spellings that exporters use."""

import numpy as np

from graphs import dense, normal, parse

LENGTH = 8
_POSITIONS = """
    batch = Gather(ids_shape, zero)  mask_shape = Shape(mask)  width = Gather(mask_shape, one)
    rows = Range(zero, batch, one)  keys = Range(zero, width, one)
    row = Unsqueeze(rows, after_first)  query = Unsqueeze(positions, but_third)  key = Unsqueeze(keys, before_last)
    flags = Cast<to = 9>(mask)
"""
_FLAT = """flat = Flatten<axis = 2>(flags)  start = Mul(row, width)  index = Add(key, start)
    looked_up = Gather(flat, index)  seen = Squeeze(looked_up, last)"""
_PAIRS = """both = Add(row, key)  size = Shape(both)  each_row = Expand(row, size)  each_key = Expand(key, size)
    left = Unsqueeze(each_row, last)  right = Unsqueeze(each_key, last)  pairs = Concat<axis = -1>(left, right)
    seen = GatherND(flags, pairs)"""
_ARITHMETIC = "wide = Unsqueeze({}, middle)  ones = Cast<to = 1>(wide)  off = Sub(unit, ones)  bias = Mul(off, {})"
BIASES = {
    "arithmetic": _ARITHMETIC.format("mask", "least"),
    "oldest": _ARITHMETIC.format("mask", "ten_thousand"),
    "flat": f"{_POSITIONS} {_FLAT} bias = Where(seen, nothing, least)",
    "pairs": f"{_POSITIONS} {_PAIRS} bias = Where(seen, nothing, least)",
    "reshaped": "batch = Gather(ids_shape, first)  keys = Gather(ids_shape, second)"
    " size = Concat<axis = 0>(batch, second, second, keys)  off = Equal(mask, zero)  wide = Reshape(off, size)"
    " bias = Where(wide, least, nothing)",
    "causal table": "end = Gather(ids_shape, second)  start = Sub(end, end)  top = Slice(lower, start, end, first)"
    " past = Slice(top, first, end, second)  future = Where(past, nothing, ten_thousand)"
    " wide = Unsqueeze(mask, middle)  flags = Cast<to = 9>(wide)  padding = Where(flags, nothing, ten_thousand)"
    " bias = Add(future, padding)",
    "causal": f"{_POSITIONS} {_FLAT} past = LessOrEqual(key, query)  open = And(past, seen)"
    " bias = Where(open, nothing, least)",
}
WRONG_BIASES = {
    "too weak": _ARITHMETIC.format("mask", "minus_three"),
    "inverted": "wide = Unsqueeze(mask, middle)  ones = Cast<to = 1>(wide)  bias = Mul(ones, least)",
    "of queries": "wide = Unsqueeze(mask, second_and_last)  flags = Cast<to = 9>(wide)"
    " bias = Where(flags, nothing, least)",
    "of other rows": f"{_POSITIONS} flat = Flatten<axis = 2>(flags)  looked_up = Gather(flat, key)"
    " seen = Squeeze(looked_up, last)  bias = Where(seen, nothing, least)",
    "hides the query itself": f"{_POSITIONS} {_FLAT} past = Less(key, query)  open = And(past, seen)"
    " bias = Where(open, nothing, least)",
    "none": _ARITHMETIC.format("mask", "nothing"),
}
_WEIGHTS = "mask_column = Unsqueeze(mask, last)  weights = Cast<to = 1>(mask_column)"
HEADS = {
    "hidden": ("batch, length, 16", "y = Identity(h2)"),
    "logits": ("batch, length", "column = MatMul(h2, span)  y = Squeeze(column, last)"),
    "tokens last": ("batch, 16, length", "y = Transpose<perm = [0, 2, 1]>(h2)"),
    "mean": ("batch, 16", f"{_WEIGHTS} kept = Mul(h2, weights)  y = ReduceSum<keepdims = 0>(kept, second)"),
    "flattened": ("batch, length, 16", "parts = Reshape(h2, heads)  rows_ = Reshape(parts, by_row)"
        " product = MatMul(rows_, wo0)  full = Concat<axis = 0>(ids_shape, sixteen)  y = Reshape(product, full)"),
    "largest": ("batch, 16", f"{_WEIGHTS} on = Cast<to = 9>(weights)  kept = Where(on, h2, minus_three)"
        " y = ReduceMax<keepdims = 0>(kept, second)"),
    "weighted": ("batch, 1, 16", "mask_row = Unsqueeze(mask, second)  w = Cast<to = 1>(mask_row)  y = MatMul(w, h2)"),
    "computed": ("batch, 16", "flat_h = Flatten<axis = 2>(h2)  at_ = ArgMax<axis = 1, keepdims = 0>(ids)"
        " starts = Mul(rows, length)  picks = Add(starts, at_)  y = Gather(flat_h, picks)"),
    "first": ("batch, 16", "y = Gather<axis = 1>(h2, zero)"),
    "last": ("batch, 1, 16", "y = Gather<axis = 1>(h2, last)"),
}  # fmt: skip
WRONG_HEADS = {
    "unmasked mean": ("batch, 16", "y = ReduceMean<keepdims = 0>(h2, second)"),
    "softmax over tokens": ("batch, length, 16", "y = Softmax<axis = 1>(h2)"),
    "mean over rows": ("length, 16", "y = ReduceMean<keepdims = 0>(h2, first)"),
    "convolution": ("batch, 16, length", "t = Transpose<perm = [0, 2, 1]>(h2)  y = Conv<pads = [1, 1]>(t, taps)"),
    "attention map": ("batch, 2, length, length", "y = Identity(p1)"),
    "mask added": ("batch, 16", f"{_WEIGHTS} kept = Add(h2, weights)  y = ReduceSum<keepdims = 0>(kept, second)"),
}  # fmt: skip
_LAYER = """
    q# = MatMul(h#, wq#)  k# = MatMul(h#, wk#)  v# = MatMul(h#, wv#)
    qh# = Reshape(q#, heads)  kh# = Reshape(k#, heads)  vh# = Reshape(v#, heads)
    qt# = Transpose<perm = [0, 2, 1, 3]>(qh#)  kt# = Transpose<perm = [0, 2, 3, 1]>(kh#)
    vt# = Transpose<perm = [0, 2, 1, 3]>(vh#)
    s# = MatMul(qt#, kt#)  scaled# = Mul(s#, scale)  masked# = Add(scaled#, bias)  p# = Softmax(masked#)
    c# = MatMul(p#, vt#)  ct# = Transpose<perm = [0, 2, 1, 3]>(c#)  joined# = Reshape(ct#, whole)
    o# = MatMul(joined#, wo#)  r# = Add(o#, h#)  n# = LayerNormalization(r#, gain)
    up# = MatMul(n#, wu#)  lit# = Gelu(up#)  down# = MatMul(lit#, wd#)  sum# = Add(down#, n#)
    h@ = LayerNormalization(sum#, gain)
"""


def encoder(bias="arithmetic", head="hidden", fixed=False):
    """Two layers, with learned positions. If `fixed`, it takes only 3 rows of LENGTH tokens."""
    shape, ending = (HEADS | WRONG_HEADS)[head]
    signature = f"(int64[batch, length] ids, int64[batch, length] mask) => (float[{shape}] y)"
    if fixed:
        signature = signature.replace("batch", "3").replace("length", str(LENGTH))
    layers = "".join(_LAYER.replace("#", str(n)).replace("@", str(n + 1)) for n in range(2))
    sizes = {"wq": (16, 16), "wk": (16, 16), "wv": (16, 16), "wo": (16, 16), "wu": (16, 32), "wd": (32, 16)}
    names = [(f"{name}{n}", size) for n in range(2) for name, size in sizes.items()]
    return parse(
        f"""encoder {signature} {{
            ids_shape = Shape(ids)  length = Gather(ids_shape, one)  positions = Range(zero, length, one)
            words = Gather(table, ids)  at = Gather(position_table, positions)  embedded = Add(words, at)
            h0 = LayerNormalization(embedded, gain)
            {(BIASES | WRONG_BIASES)[bias]} {layers} {ending}
        }}""",
        **{name: dense(*size, seed) for seed, (name, size) in enumerate(names)},
        **{"table": normal(20, 16), "position_table": normal(32, 16), "gain": 1 + normal(16, scale=0.1)},
        **{"span": dense(16, 1, 0), "taps": normal(16, 16, 3), "scale": 0.35, "unit": 1.0, "nothing": 0.0},
        **{"least": np.finfo(np.float32).min, "ten_thousand": -1e4, "minus_three": -3.0, "zero": 0, "one": 1},
        **{"first": [0], "second": [1], "last": [-1], "middle": [1, 2], "second_and_last": [1, 3]},
        **{"after_first": [1, 2, 3], "but_third": [0, 1, 3], "before_last": [0, 1, 2]},
        **{
            "heads": [0, 0, 2, 8],
            "whole": [0, 0, 16],
            "by_row": [-1, 16],
            "sixteen": [16],
            "lower": np.tri(32, dtype=bool),
        },
    )


def feeds_of(*rows):
    """Each row of the mask as text, such as "1100"."""
    mask = np.array([[int(flag) for flag in row] for row in rows])
    return {"ids": np.random.default_rng(0).integers(20, size=mask.shape), "mask": mask}
