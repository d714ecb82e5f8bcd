"""report.html in headless Chromium."""

import json
import re
import shutil

import pytest
from playwright.sync_api import sync_playwright

import narrowcast
from narrowcast.report.page import render_page
from narrowcast.store.report import Report

from graphs import mlp, mlp_feeds
from places import SAMPLES

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="there is no chromium on PATH")
FLAGS = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
SAMPLE = SAMPLES / "format-1/result-with-page/report.json"
ROWS = "#layer-table tbody tr"
SHOWN_AS = {
    "<img src=x onerror=alert(1)>": "<img src=x onerror=alert(1)>",
    "</script></style></title></pre><!--": "</script></style></title></pre><!--",
    '" onclick="alert(1)\' &amp; {{ 1 + 1 }}': '" onclick="alert(1)\' &amp; {{ 1 + 1 }}',
    "a\x00\x1b[31m\r\nb": r"a\x00\x1b[31m\r\nb",
    "left\u202ethgir\u2066": r"left\u202ethgir\u2066",
    "层/שכבה": "层/שכבה",
    "x" * 5000: "x" * 5000,
}


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=[*FLAGS.split(), "--disable-sync"])


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report's page. Any error, dialog or request for another file fails the test."""
    file, trouble = tmp_path / "report.html", []

    def open_page(report, width=1280, **settings):
        file.write_text(render_page(Report.parse(report, file)), "utf-8")
        page = browser.new_page(viewport={"width": width, "height": 900}, offline=True, **settings)
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda found: trouble.append(found))
        page.on("request", lambda request: request.url == file.as_uri() or trouble.append(request))
        page.goto(file.as_uri())
        return page

    open_page.trouble = trouble
    yield open_page
    for context in browser.contexts:
        context.close()
    assert not trouble


@pytest.fixture
def report():
    return json.loads(SAMPLE.read_text())


def with_layers(report, count):
    """Every seventh is in float, and has no sensitivity."""
    first = report["layers"][0]
    floating = {"format": "f32", "float_reason": "fell back for the budget", "sensitivity": None}
    report["layers"] = [
        first
        | {"name": f"block{n}/dense", "sensitivity": {"share": n * 37 % count / count**2, "layers": 1}}
        | (floating if n % 7 == 0 else {})
        for n in range(count)
    ]
    return report


def names(page):
    return page.locator(f"{ROWS} bdi").all_text_contents()


def overflows(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


def test_five_thousand_layers_sort_filter_and_page_by_keyboard(show, report):
    page = show(with_layers(report, 5000))
    ranked = [f"block{n}/dense" for n in sorted((n for n in range(5000) if n % 7), key=lambda n: -(n * 37 % 5000))]
    assert names(page) == [f"block{n}/dense" for n in range(100)]
    page.get_by_role("button", name="Sensitivity").press("Enter")
    assert names(page) == ranked[:100]
    page.get_by_role("button", name="Next").press("Space")
    assert (names(page), page.text_content("#showing")) == (ranked[100:200], "101\u2013200 of 5,000 layers")
    page.get_by_role("button", name="Sensitivity").press("Enter")
    assert names(page) == ranked[::-1][:100]
    assert page.locator("th[aria-sort=ascending]").inner_text().strip() == "Sensitivity"
    page.get_by_role("button", name="Layer", exact=True).press("Enter")
    page.focus("#search")
    page.keyboard.type("BLOCK49 budget")
    assert names(page) == [f"block{n}/dense" for n in range(0, 5000, 7) if str(n).startswith("49")]
    page.fill("#search", "")
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowDown")
    assert page.text_content("#showing") == "1\u2013100 of 715 matching, of 5,000 layers"
    page.fill("#search", "nothing has this")
    assert (names(page), page.text_content("#showing")) == ([], "0 matching, of 5,000 layers")


def test_without_scripts_every_layer_is_there(show, report):
    page = show(with_layers(report, 150), java_script_enabled=False)
    assert page.locator(f"{ROWS}:visible").count() == 150
    assert not page.is_visible("#search")


def test_the_plot_puts_each_trial_where_its_figures_say(show, report):
    def trial(status, ms, loss):
        figures = {"latency_ms": ms, "loss": loss}
        spans = {key: value and {"value": value[0], "low": None, "high": None} for key, value in figures.items()}
        return report["trials"][0] | {"status": status} | spans

    report["trials"] = [
        trial("over budget", [2], [0.02]),
        trial("chosen", [4], [0.005]),
        trial("no faster", [5], [0.008]),
        trial("not scored", [6], None),
        trial("over budget", [7], [None]),
        trial("in budget", [8], [0.0]),
        trial("failed", None, None),
    ]
    page = show(report | {"budget": "1%"})

    def centre(selector):
        return page.eval_on_selector(
            selector, "e => { const b = e.getBoundingClientRect(); return [b.x + b.width / 2, b.y + b.height / 2] }"
        )

    x, y = zip(*(centre(f".frame a[href='#trial-{n}'] .symbol") for n in range(1, 7)), strict=True)
    budget = centre("line.budget")[1]
    assert [2 + 6 * (at - x[0]) / (x[5] - x[0]) for at in x] == pytest.approx([2, 4, 5, 6, 7, 8], abs=0.02)
    assert [(y[5] - at) / (y[5] - budget) for at in y[:3]] == pytest.approx([2, 0.5, 0.8], abs=0.02)
    lanes = {
        lane.locator("span").inner_text(): lane.locator("text").all_text_contents()
        for lane in page.locator(".lane").all()
    }
    assert lanes == {"not scored": ["4"], "unbounded loss": ["5"]}
    assert page.locator("#trial-table tr:has(.tag) td:first-child").all_inner_texts() == ["1", "2", "6"]
    page.locator(".unplaced a").press("Enter")
    assert "not timed" in page.inner_text("tr:target")


def test_names_from_a_real_model_stay_text(show, stopwatch):
    hostile, shown = list(SHOWN_AS), list(SHOWN_AS.values())
    model = mlp(output="y")
    model.graph.node[-1].output[0] = model.graph.output[0].name = hostile[0]
    for node, name in zip((n for n in model.graph.node if n.op_type in ("MatMul", "Gemm")), hostile[:3], strict=True):
        node.name = name
    page = show(narrowcast.optimize(model, mlp_feeds(30), targets="ort-cpu", recipes="qdq").report)
    assert names(page) == shown[:3]
    assert f"{shown[0]} as values" in page.inner_text("#repeat")


def test_any_text_stays_text_wherever_it_stands(show, report):
    name, shown = "".join([*SHOWN_AS, "\udc80"]), "".join([*SHOWN_AS.values(), r"\udc80"])

    def filled(text):
        for layer in report["layers"]:
            layer.update(name=text, op=text, float_reason=text, time={"share": 0.5, "kernel": text, "layers": 1})
        for trial in report["trials"]:
            trial.update(name=text, note=text)
        report["repeat"].update(command=text, call=[text])
        report["quality"]["output_kinds"] = {text: "values"}
        keyed = {"timed_shapes": {text: [1]}, "runtime_options": {text: text}, "time_outside_layers": {text: 0.1}}
        return report | keyed | {"model": text, "verdict": text, "warnings": [text], "code": [text]}

    tags = "[...document.querySelectorAll(':not(tspan)')].map(element => element.tagName)"
    plain, page = show(filled("plain")), show(filled(name), width=360)
    assert page.evaluate(tags) == plain.evaluate(tags)
    assert {*names(page), page.text_content("h1"), page.locator("pre").last.text_content()} == {shown}
    assert not overflows(page)


def test_the_policy_stops_any_script_but_the_pages_own(show, report):
    page = show(report)
    with page.expect_console_message() as refusal:
        page.evaluate("document.body.append(Object.assign(document.createElement('script'), {text: 'ran = 1'}))")
    assert "Content Security Policy" in refusal.value.text
    assert page.evaluate("typeof ran") == "undefined"
    show.trouble.clear()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_each_scheme_is_legible_and_fits_a_phone(show, report, scheme):
    def luminance(selector, part):
        colour = page.eval_on_selector(selector, f"element => getComputedStyle(element).{part}")
        channels = [int(level) / 255 for level in re.findall(r"\d+", colour)]
        linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
        return 0.05 + sum(weight * c for weight, c in zip((0.2126, 0.7152, 0.0722), linear, strict=True))

    page = show(report, width=320, color_scheme=scheme)
    paper = luminance("section", "backgroundColor")
    assert (paper > 0.5) == (scheme == "light")
    for selector in ("h1", ".figures dt", ".figure", f"{ROWS} b", ".tag"):
        ink = luminance(selector, "color")
        assert max(paper / ink, ink / paper) >= 4.5
    assert not overflows(page)
