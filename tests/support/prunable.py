"""A transformer layer in several spellings, with the same thing in NumPy."""

from dataclasses import dataclass

import numpy as np

from graphs import dense, normal, parse

WIDTH, HEADS, CHANNELS, LENGTH = 32, 4, 64, 6
_PROJECTIONS = {
    "apart": "q0 = MatMul(x, wq)  q = Add(q0, bq)  k = MatMul(x, wk)  v = MatMul(x, wv)",
    "joined": "all = MatMul(x, wqkv)  biased = Add(bqkv, all)  q, k, v = Split<axis = 2>(biased, thirds)",
}
_FFNS = {
    "plain": "u = MatMul(n, wu)  ub = Add(u, bu)  a = Relu(ub)",
    "gated": "g = MatMul(n, wg)  u = MatMul(n, wu)  ub = Add(u, bu)  s = Sigmoid(g)  on = Mul(g, s)  a = Mul(on, ub)",
    "gated in one": "both = MatMul(n, wgu)  g, u = Split<axis = -1, num_outputs = 2>(both)  ub = Add(u, bu)"
    " s = Sigmoid(g)  on = Mul(g, s)  a = Mul(on, ub)",
}


@dataclass
class Layer:
    projections: str = "apart"
    ffn: str = "plain"
    position_bias: bool = False
    more: str = ""
    """Further nodes, which make `extra`."""

    def __post_init__(self):
        sizes = dict.fromkeys(("wq", "wk", "wv", "wo"), (WIDTH, WIDTH))
        sizes |= {"wu": (WIDTH, CHANNELS), "wg": (WIDTH, CHANNELS), "wd": (CHANNELS, WIDTH)}
        self.w = {name: dense(*size, seed) for seed, (name, size) in enumerate(sizes.items())}
        self.w |= {"bq": normal(WIDTH, seed=7), "bu": normal(CHANNELS, scale=0.3), "bd": normal(WIDTH, seed=8)}
        self.w["table"] = normal(1, HEADS, LENGTH, LENGTH)

    def model(self):
        w, extra = self.w, ", float[] extra" if self.more else ""
        return parse(
            f"""layer (float[batch, {LENGTH}, {WIDTH}] x) => (float[batch, {LENGTH}, {WIDTH}] y{extra}) {{
                {_PROJECTIONS[self.projections]}
                qh = Reshape(q, cut)  kh = Reshape(k, cut)  vh = Reshape(v, cut)
                qt = Transpose<perm = [0, 2, 1, 3]>(qh)  kt = Transpose<perm = [0, 2, 3, 1]>(kh)
                vt = Transpose<perm = [0, 2, 1, 3]>(vh)  qk = MatMul(qt, kt)  scaled = Mul(qk, scale)
                {"scores = Add(scaled, table)  p = Softmax(scores)" if self.position_bias else "p = Softmax(scaled)"}
                c = MatMul(p, vt)  ct = Transpose<perm = [0, 2, 1, 3]>(c)  joined = Reshape(ct, whole)
                o = MatMul(joined, wo)  n = Add(o, x)  {_FFNS[self.ffn]}
                d = MatMul(a, wd)  db = Add(d, bd)  y = Add(db, n)  {self.more}
            }}""",
            **w,
            wqkv=np.hstack([w["wq"], w["wk"], w["wv"]]),
            bqkv=np.pad(w["bq"], (0, 2 * WIDTH)),
            wgu=np.hstack([w["wg"], w["wu"]]),
            **{"thirds": [WIDTH] * 3, "cut": [0, 0, HEADS, WIDTH // HEADS], "whole": [0, 0, WIDTH], "scale": 0.35},
        )

    def answer(self, x, heads=(), channels=()):
        """With these heads and channels silenced."""
        w = self.w
        parts = x @ w["wq"] + w["bq"], x @ w["wk"], x @ w["wv"]
        q, k, v = (part.reshape(len(x), LENGTH, HEADS, -1).swapaxes(1, 2) for part in parts)
        weights = np.exp(0.35 * q @ k.swapaxes(2, 3) + (w["table"] if self.position_bias else 0))
        mixed = weights / weights.sum(-1, keepdims=True) @ v
        mixed[:, list(heads)] = 0
        n = x + mixed.swapaxes(1, 2).reshape(x.shape) @ w["wo"]
        up, gate = n @ w["wu"] + w["bu"], n @ w["wg"]
        active = np.maximum(up, 0) if self.ffn == "plain" else up * gate / (1 + np.exp(-gate))
        active[..., list(channels)] = 0
        return n + active @ w["wd"] + w["bd"]

    def with_twins(self):
        """The second half of its heads and channels repeats the first, so a refit can do without it."""
        for name in ("wq", "wk", "wv", "wu", "wg", "bq", "bu"):
            half = self.w[name].shape[-1] // 2
            self.w[name][..., half:] = self.w[name][..., :half]
        return self


def layer_feeds(count, seed=0):
    return [{"x": normal(1, LENGTH, WIDTH, seed=1000 * seed + number)} for number in range(count)]
