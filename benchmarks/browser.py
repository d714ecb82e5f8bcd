"""An embedding model in transformers.js, on a page in the headless Chromium that is on PATH, beside the hub's files.

    npm install --ignore-scripts @huggingface/transformers
    narrowcast optimize hf://Xenova/all-MiniLM-L6-v2 --data examples/sentences.txt --for transformers.js -o fast
    python benchmarks/browser.py fast --texts other-sentences.txt

Give it texts that the search did not see, one a line. The page loads everything from this script's own server.
The exit status is 1 if the result loses over 1%, or is slower than the hub's model_quantized.onnx.
"""

import argparse
import shutil
import subprocess
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

from narrowcast.measure.timing import Timings

FLAGS = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
ORIGINAL, PEER, OURS = "model.onnx", "model_quantized.onnx", "narrowcast"
MODELS = {ORIGINAL: ("hub", {"dtype": "fp32"}), PEER: ("hub", {"dtype": "q8"}), OURS: ("result", {})}
BUDGET, TIMED_TEXTS = 0.01, 16
FIND = """const library = require.resolve("@huggingface/transformers");
console.log(library + "\\n" + require("node:module").createRequire(library).resolve("onnxruntime-web"));"""
LOAD = """async (models) => {
    const { env, pipeline } = await import("/library/transformers.min.js");
    Object.assign(env, { allowRemoteModels: false, allowLocalModels: true, useBrowserCache: false });
    env.localModelPath = "/";
    const { wasm, versions } = env.backends.onnx, here = (address) => `/runtime/${address.split("/").pop()}`;
    const paths = wasm.wasmPaths;
    wasm.wasmPaths = paths.wasm ? { mjs: here(paths.mjs), wasm: here(paths.wasm) } : "/runtime/";
    wasm.numThreads = 1;
    window.pipelines = {};
    for (const [name, [folder, options]] of Object.entries(models))
        pipelines[name] = await pipeline("feature-extraction", folder, options);
    return `transformers.js ${env.version}, onnxruntime-web ${versions.web}`;
}"""
EMBED = """async ([name, texts]) => {
    const results = [], started = performance.now();
    for (const text of texts) results.push(await pipelines[name](text, { pooling: "mean", normalize: true }));
    return [(performance.now() - started) / texts.length, results.map((result) => [...result.data])];
}"""


def serve(folders: dict[str, Path]) -> ThreadingHTTPServer:
    class Handler(SimpleHTTPRequestHandler):
        def translate_path(self, path: str) -> str:
            name, _, rest = path.lstrip("/").partition("/")
            self.directory = str(folders.get(name, folders["library"]))
            return super().translate_path(f"/{rest}")

        def end_headers(self) -> None:
            self.send_header("Content-Security-Policy", "default-src 'self' blob: 'unsafe-eval'")
            super().end_headers()

        def log_message(self, *arguments: object) -> None:
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


def main() -> None:
    from huggingface_hub import hf_hub_download  # after narrowcast, which turns its telemetry off

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a result for transformers.js")
    parser.add_argument("--texts", type=Path, required=True)
    parser.add_argument("--model", default="Xenova/all-MiniLM-L6-v2")
    parser.add_argument("--rounds", type=int, default=24)
    arguments = parser.parse_args()
    texts = list(filter(None, arguments.texts.read_text("utf-8").splitlines()))
    timed = texts[:: max(len(texts) // TIMED_TEXTS, 1)][:TIMED_TEXTS]
    files = {name: Path(hf_hub_download(arguments.model, f"onnx/{name}")) for name in (ORIGINAL, PEER)}
    files[OURS] = arguments.folder / "onnx/model.onnx"
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        hub = Path(hf_hub_download(arguments.model, name)).parent
    found = subprocess.run(["node", "-e", FIND], stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    library, runtime = (Path(entry).parent for entry in found)
    server = serve({"library": library, "runtime": runtime, "hub": hub, "result": arguments.folder})

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS.split())
        page = browser.new_page()
        page.goto(f"http://127.0.0.1:{server.server_port}/")
        print(f"Chromium {browser.version}, {page.evaluate(LOAD, MODELS)}, one thread")
        # This also gives V8 the time to optimize the kernels.
        embeddings = {name: np.array(page.evaluate(EMBED, [name, texts])[1]) for name in MODELS}
        rounds, order = {name: [] for name in MODELS}, list(MODELS)
        for _ in range(arguments.rounds):
            for name in order:
                rounds[name].append(page.evaluate(EMBED, [name, timed])[0])
            order.reverse()

    timings = Timings({name: np.array(times) for name, times in rounds.items()}, {})
    losses = {name: 1 - np.sum(rows * embeddings[ORIGINAL], axis=1) for name, rows in embeddings.items()}
    print(f"{'':22}{'MB':>6}{'ms a text':>11}{'1 - cosine':>12}{'worst':>8}   on {len(texts)} texts")
    for name, loss in losses.items():
        size, latency = files[name].stat().st_size / 1e6, timings.latency(name).value
        print(f"{name:22}{size:6.1f}{latency:11.2f}{abs(loss.mean()):12.2%}{abs(loss.max()):8.2%}")
    lead = timings.speedup(OURS, PEER)
    print(f"{lead.value:.3f} times as fast as {PEER} ({lead.interval[0]:.3f} to {lead.interval[1]:.3f})")
    sys.exit(int(losses[OURS].mean() > BUDGET or lead.value < 1))


if __name__ == "__main__":
    main()
