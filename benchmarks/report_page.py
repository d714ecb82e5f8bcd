"""How quick report.html is with many layers, in the headless Chromium that is on PATH.

    python benchmarks/report_page.py FOLDER [--layers 5000]

FOLDER is any result with layers. They are repeated under new names until there are enough.
"""

import argparse
import itertools
import json
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from narrowcast.report.page import render_page
from narrowcast.store.report import Report

FLAGS = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
REPEATS = 5
# A task that is queued from an animation frame runs once that frame is drawn.
UNTIL_DRAWN = """async (selector) => {
    const started = selector ? performance.now() : 0, control = selector && document.querySelector(selector);
    if (selector === "#search") { control.value = "1"; control.oninput(); } else if (control) control.click();
    await new Promise((drawn) => requestAnimationFrame(() => setTimeout(drawn)));
    return performance.now() - started;
}"""
ACTIONS = {
    "open": None,
    "sort by name": "#layer-table th:nth-child(2) button",
    "sort by sensitivity": "#layer-table th:nth-child(5) button",
    "next page": "#next",
    "filter": "#search",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=5000)
    arguments = parser.parse_args()
    report = json.loads((arguments.folder / "report.json").read_bytes())
    copies = zip(range(arguments.layers), itertools.cycle(report["layers"]))
    report["layers"] = [layer | {"name": f"{layer['name']}/{number}"} for number, layer in copies]
    started = time.perf_counter()
    html = render_page(Report.parse(report, arguments.folder))
    print(f"write: {1000 * (time.perf_counter() - started):.0f} ms, {len(html.encode()) / 2**20:.1f} MiB")
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        (file := Path(folder) / "report.html").write_text(html, "utf-8")
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS.split())
        times = {action: [] for action in ACTIONS}
        for _ in range(REPEATS):
            with browser.new_page() as page:
                page.goto(file.as_uri())
                for action, selector in ACTIONS.items():
                    times[action].append(page.evaluate(UNTIL_DRAWN, selector))
    for action, found in times.items():
        print(f"{action}: median {statistics.median(found):.0f} ms, longest {max(found):.0f} ms")


if __name__ == "__main__":
    main()
