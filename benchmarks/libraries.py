"""Results of `--for` in the libraries themselves: is ours the file that runs, and how does it compare with float?

    python benchmarks/libraries.py RESULT... --float FOLDER --data FILE

Run it in an environment that has the libraries; it does not import narrowcast. Each result is loaded by the code that
its report prints, and so is the float model's FOLDER. For an embedding model, FILE is STS-B as .jsonl, with
`sentence1`, `sentence2` and `score`. For genai it is a text. transformers.js is found by Node from the current folder,
and there uses the native runtime, not WebAssembly. Triton's config is only parsed, by tritonclient's schema.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import subprocess
import time
from pathlib import Path

for switch in ("ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_OFFLINE"):
    os.environ[switch] = "1"

import numpy as np  # noqa: E402
import onnxruntime  # noqa: E402
from tokenizers import Tokenizer  # noqa: E402

TIMED, ROUNDS, TOKENS = 20, 8, 256
# It follows the report's code, and answers each line of its input with an embedding and the seconds taken.
SERVE = """
for await (const line of (await import("node:readline")).createInterface({ input: process.stdin })) {
  const started = performance.now(), { data } = await run(JSON.parse(line), { pooling: "mean" });
  console.log(JSON.stringify([Array.from(data), (performance.now() - started) / 1000]));
}"""


def printed(report, folder):
    """The names that the report's code leaves, when it is run in the folder."""
    with contextlib.chdir(folder), contextlib.redirect_stdout(None):
        exec("\n".join(report["code"]), names := {})
    return names


def timed(function):
    def call(given):
        started = time.perf_counter()
        return function(given), time.perf_counter() - started

    return call


def in_sentence_transformers(report, folder):
    return timed(printed(report, folder)["model"].encode)


def in_optimum(report, folder):
    names = printed(report, folder)
    model, tokenizer = names["model"], names["AutoTokenizer"].from_pretrained(folder)
    return timed(lambda text: model(**tokenizer(text, return_tensors="np")).last_hidden_state[0].mean(axis=0))


def in_transformers_js(report, folder):
    settings = {"dtype": None, "session_options": {"intraOpNumThreads": report["threads"] or 1}}
    code = "\n".join(report["code"]).replace('"."', f"{json.dumps(str(folder))}, {json.dumps(settings)}")
    command = ["node", "--input-type=module", "-e", code + SERVE]
    node = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def embed(text):
        print(json.dumps(text), file=node.stdin, flush=True)
        return json.loads(node.stdout.readline())

    return embed


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def plain_embedding(file, folder, text):
    (tokenizer := Tokenizer.from_file(str(folder / "tokenizer.json"))).no_padding()
    ids, session = np.array([tokenizer.encode(text).ids]), onnxruntime.InferenceSession(file)
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    return session.run(["last_hidden_state"], {port.name: feeds[port.name] for port in session.get_inputs()})[0][0]


def compare_embeddings(load, report, folder, given):
    from scipy.stats import spearmanr

    rows = [json.loads(line) for line in given.data.read_text("utf-8").splitlines()]
    rows = rows[:: max(len(rows) // given.pairs, 1)][: given.pairs]
    texts = [row[key] for row in rows for key in ("sentence1", "sentence2")]
    models = [load(report, place) for place in (given.float.resolve(), folder)]
    before, after = (unit(np.array([embed(text)[0] for text in texts])) for embed in models)
    own = unit(plain_embedding(folder / report["file"], folder, texts[0]).mean(axis=0))
    to_ours, to_float = (np.linalg.norm(after[0] - other) for other in (own, before[0]))
    assert to_ours < to_float / 2, f"another file ran: {to_ours:.2g} from ours, {to_float:.2g} from the float model"
    scores = [spearmanr((e[::2] * e[1::2]).sum(1), [row["score"] for row in rows])[0] for e in (before, after)]
    sentences = texts[:: len(texts) // TIMED]
    rounds = [[np.mean([embed(text)[1] for text in sentences]) for embed in models] for _ in range(ROUNDS)]
    slow, fast = 1000 * np.min(rounds, axis=0)
    return (
        f"ours ran ({to_ours:.1g} from it, {to_float:.1g} from float); Spearman {scores[0]:.4f} to {scores[1]:.4f} on "
        f"{len(rows)} pairs, mean cosine {(before * after).sum(1).mean():.4f}; "
        f"{slow:.2f} to {fast:.2f} ms a sentence, {slow / fast:.2f}x"
    )


def compare_genai(report, folder, given):
    import onnxruntime_genai as og

    assert json.loads((folder / "genai_config.json").read_bytes())["model"]["decoder"]["filename"] in report["files"]
    tokens = printed(report, folder)["tokenizer"].encode(given.data.read_text("utf-8")[: 16 * TOKENS])[: TOKENS + 1]
    generators, losses, seconds = [], np.zeros(2), np.zeros((2, len(tokens) - 1))
    for place in (given.float, folder):
        threads = {"intra_op_num_threads": report["threads"] or 0}
        (config := og.Config(str(place))).overlay(json.dumps({"model": {"decoder": {"session_options": threads}}}))
        (settings := og.GeneratorParams(model := og.Model(config))).set_search_options(max_length=len(tokens))
        generators.append((og.Generator(model, settings), model))
    for step, following in enumerate(tokens[1:]):
        for side, (generator, _) in enumerate(generators):
            _, seconds[side, step] = timed(generator.append_tokens)(tokens[step : step + 1])
            logits = generator.get_logits().ravel().astype(float)
            losses[side] += np.logaddexp.reduce(logits) - logits[following]
    (before, after), (slow, fast) = np.exp(losses / seconds.shape[1]), 1 / np.percentile(seconds, 25, axis=1)
    return (
        f"its config names our file; perplexity {before:.2f} to {after:.2f} on {seconds.shape[1]} tokens; "
        f"{slow:.0f} to {fast:.0f} tokens/s, {fast / slow:.2f}x"
    )


def parse_triton(report, folder, given):
    from google.protobuf import text_format

    # The schema alone: the package around it needs grpc.
    file = Path(importlib.util.find_spec("tritonclient").origin).parent / "grpc/model_config_pb2.py"
    exec(file.read_text("utf-8"), schema := {"__name__": "model_config_pb2"})
    config = text_format.Parse((folder / "config.pbtxt").read_text("utf-8"), schema["ModelConfig"]())
    session = onnxruntime.InferenceSession(folder / "1/model.onnx")
    for stated, ports in ((config.input, session.get_inputs()), (config.output, session.get_outputs())):
        assert [(port.name, len(port.dims)) for port in stated] == [(port.name, len(port.shape)) for port in ports]
    return "its config fits the schema and the file's ports; no server was run"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("--float", type=Path, required=True, help="the float model's folder, for the same library")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--pairs", type=int, default=300)
    given = parser.parse_args()
    loaders = {"sentence-transformers": in_sentence_transformers, "optimum": in_optimum}
    loaders["transformers.js"] = in_transformers_js
    for folder in map(Path.resolve, given.results):
        report = json.loads((folder / "report.json").read_bytes())
        if (library := report["library"]) in loaders:
            line = compare_embeddings(loaders[library], report, folder, given)
        else:
            line = {"genai": compare_genai, "triton": parse_triton}[library](report, folder, given)
        print(f"{library}: {line}", flush=True)


if __name__ == "__main__":
    main()
