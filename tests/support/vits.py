"""A small vision transformer, and the same in NumPy with its tokens merged."""

from dataclasses import dataclass, field

import numpy as np

from graphs import normal, parse

PATCHES, WIDTH, HEADS, DEPTH = 16, 32, 2, 3
HEAD_TEXTS = {
    "class": "pooled = Gather<axis=1>(z, zero)",
    "two": "a = Gather<axis=1>(z, zero) b = Gather<axis=1>(z, one) pooled = Add(a, b)",
    "mean": "pooled = ReduceMean<keepdims=0>(z, ones)",
    "patches": "a = Slice(z, ones, end, ones) pooled = ReduceMean<keepdims=0>(a, ones)",
    "both": "a = Slice(z, ones, end, ones) b = ReduceMean<keepdims=0>(a, ones) c = Gather<axis=1>(z, zero)"
    " pooled = Add(b, c)",
}


def norm(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def softmax(x):
    return (e := np.exp(x - x.max(-1, keepdims=True))) / e.sum(-1, keepdims=True)


def merge(x, sizes, weights, protected, count):
    lengths = np.linalg.norm(x, axis=1)
    cosines, patches = x @ x.T / np.outer(lengths, lengths), range(protected, len(x))

    def cost(i):
        return weights[i] * (1 - max((cosines[i, j] for j in patches if weights[j] > weights[i]), default=-1))

    going = sorted(patches, key=cost)[:count]
    groups = {i: [i] for i in range(len(x)) if i not in going}
    for i in going:
        groups[max((j for j in groups if j >= protected), key=lambda j: cosines[i, j])].append(i)
    sums = [sizes[group] @ x[group] for group in groups.values()]
    mean_lengths = [np.average(lengths[group], weights=sizes[group]) for group in groups.values()]
    rows = [total / np.linalg.norm(total) * length for total, length in zip(sums, mean_lengths, strict=True)]
    return np.array(rows), np.array([sizes[group].sum() for group in groups.values()])


@dataclass
class Vit:
    head: str = "class"
    special: int = 1
    inner: int = WIDTH
    """The width of all heads together, which pruning may have cut."""
    positions: float = 1.0
    edits: dict = field(default_factory=dict)
    """Replacements in the graph's text."""

    def __post_init__(self):
        shapes = {"patch": (WIDTH, 3, 2, 2), "lead": (1, self.special, WIDTH), "out": (WIDTH, 10)}
        for i in range(DEPTH):
            shapes |= {f"w{part}{i}": (WIDTH, self.inner) for part in "qkv"} | {f"bk{i}": (self.inner,)}
            shapes |= {f"wo{i}": (self.inner, WIDTH), f"up{i}": (WIDTH, 48), f"down{i}": (48, WIDTH), f"g{i}": (WIDTH,)}
        self.w = {name: normal(*shape, seed=seed, scale=0.2) for seed, (name, shape) in enumerate(shapes.items())}
        self.w["position"] = normal(1, self.tokens, WIDTH, scale=0.2 * self.positions)

    @property
    def tokens(self):
        return PATCHES + self.special

    def model(self):
        lead = "n = Shape<end=1>(image) size = Concat<axis=0>(n, ones, ones) leads = Expand(lead, size)"
        text = f"""g (float[batch, 3, 8, 8] image) => (float[batch, 10] y) {{
            grid = Conv<strides=[2, 2]>(image, patch) flat = Reshape(grid, flatten) t = Transpose<perm=[0, 2, 1]>(flat)
            {lead + " all = Concat<axis=1>(leads, t)" if self.special else "all = Identity(t)"}
            x0 = Add(all, position)"""
        for i in range(DEPTH):
            text += f"""
            h{i} = LayerNormalization(x{i}, gain) q{i} = MatMul(h{i}, wq{i}) v{i} = MatMul(h{i}, wv{i})
            kk{i} = MatMul(h{i}, wk{i}) k{i} = Add(kk{i}, bk{i})
            qc{i} = Reshape(q{i}, cut) kc{i} = Reshape(k{i}, cut) vc{i} = Reshape(v{i}, cut)
            qh{i} = Transpose<perm=[0, 2, 1, 3]>(qc{i}) kh{i} = Transpose<perm=[0, 2, 3, 1]>(kc{i})
            vh{i} = Transpose<perm=[0, 2, 1, 3]>(vc{i})
            qk{i} = MatMul(qh{i}, kh{i}) s{i} = Mul(qk{i}, scale) p{i} = Softmax(s{i}) pv{i} = MatMul(p{i}, vh{i})
            back{i} = Transpose<perm=[0, 2, 1, 3]>(pv{i}) a{i} = Reshape(back{i}, join)
            o{i} = MatMul(a{i}, wo{i}) scaled{i} = Mul(o{i}, g{i}) r{i} = Add(x{i}, scaled{i})
            m{i} = LayerNormalization(r{i}, gain) u{i} = MatMul(m{i}, up{i}) f{i} = Relu(u{i})
            d{i} = MatMul(f{i}, down{i}) x{i + 1} = Add(r{i}, d{i})"""
        text += f" z = LayerNormalization(x{DEPTH}, gain) {HEAD_TEXTS[self.head]} y = MatMul(pooled, out) }}"
        for old, new in self.edits.items():
            assert old in text
            text = text.replace(old, new)
        shapes = {"flatten": [0, WIDTH, PATCHES], "join": [0, self.tokens, self.inner]}
        shapes["cut"] = [0, self.tokens, HEADS, self.inner // HEADS]
        numbers = {"zero": 0, "one": 1, "last": -1, "ones": [1], "end": [2**62], "scale": 0.25, "gain": np.ones(WIDTH)}
        others = {"bias": normal(1, HEADS, self.tokens, self.tokens), "table": normal(50, WIDTH)}
        return parse(text, **self.w, **shapes, **numbers, **others)

    def answer(self, image, merges):
        w, sizes = self.w, np.ones(self.tokens)
        patches = np.einsum("cyixj,ocij->yxo", image.reshape(3, 4, 2, 4, 2), w["patch"]).reshape(PATCHES, WIDTH)
        x = np.concatenate([w["lead"][0], patches]).astype(np.float64) + w["position"][0]
        for i in range(DEPTH):
            q, k, v = (norm(x) @ w[f"w{part}{i}"] for part in "qkv")
            q, k, v = (part.reshape(len(x), HEADS, -1).swapaxes(0, 1) for part in (q, k + w[f"bk{i}"], v))
            scores = 0.25 * q @ k.swapaxes(1, 2) + np.log(sizes)
            x = x + (softmax(scores) @ v).swapaxes(0, 1).reshape(len(x), -1) @ w[f"wo{i}"] * w[f"g{i}"]
            if count := merges.get(f"p{i}_node"):
                x, sizes = merge(x, sizes, softmax(scores.mean(1)).mean(0), self.special, count)
            x = x + np.maximum(norm(x) @ w[f"up{i}"], 0) @ w[f"down{i}"]
        z = norm(x)
        mean, patch_mean = np.average(z, 0, sizes), np.average(z[1:], 0, sizes[1:])
        pooled = {"class": z[0], "two": z[0] + z[1], "mean": mean, "patches": patch_mean, "both": z[0] + patch_mean}
        return pooled[self.head] @ w["out"]
