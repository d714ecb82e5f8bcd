"""A decoder's steps, built from text or tokens, and how they are compared and timed."""

import json
from functools import partial

import numpy as np
import onnx
import pytest
from decoders import END, START, WEIGHTS, WIDTH, WORDS, decoder, export, logits

import narrowcast
from narrowcast.backends.onnx.network import OnnxNetwork
from narrowcast.data.drivers import decoding
from narrowcast.data.drivers.decoder import Decoder
from narrowcast.data.drivers.decoding import RunnableGraph
from narrowcast.data.samples import Generated, Samples
from narrowcast.data.serving import serving_feed
from narrowcast.data.signature import TensorSpec
from narrowcast.errors import InputError
from narrowcast.measure.comparison import Comparison
from narrowcast.models.model import sample_reader
from narrowcast.progress import Progress
from narrowcast.runtimes.context import Context
from narrowcast.runtimes.workers import remote
from narrowcast.tasks.output_kind import LOSS, worst_ratio
from narrowcast.tasks.registry import fit_kind

from graphs import normal, parse, run, saved
from in_process import run_workers_here

TEXTS = np.random.default_rng(0).integers(WORDS, size=(12, 20))


class OpByOp(narrowcast.Runner):
    model = None

    def __init__(self, model):
        self.model = model

    def __call__(self, feeds):
        return run(self.model, feeds)


def here(network, *_):
    return RunnableGraph(network.inputs, network.outputs, partial(OpByOp, network.source))


@pytest.fixture
def read(tmp_path, monkeypatch):
    def call(data, form="plain", model=None):
        run_workers_here(monkeypatch, lambda launch: OpByOp(launch.file))
        call.network = OnnxNetwork(model or export(tmp_path, form), tmp_path)
        reader = sample_reader(data, here(call.network), str(call.network.source), {}, Context(tmp_path / "scratch"))
        samples = list(reader)
        call.notes = " ".join(reader.notes)
        return samples

    return call


def stepped_logits(read, sample):
    return np.concatenate([run(read.network.source, feeds)[0][0] for feeds in sample.steps()])


def written(folder, texts, name="a.csv"):
    header = ["text"] if name.endswith(".csv") else []
    (folder / name).write_text("\n".join([*header, *(" ".join(f"w{token}" for token in text) for text in texts)]))
    return folder / name


def padded(texts):
    ids = np.pad(texts, ((0, 0), (3, 2)))
    return {"input_ids": ids, "attention_mask": np.pad(np.ones_like(texts), ((0, 0), (3, 2)))}


@pytest.mark.parametrize("form", ["csv", "npy", "npz", "array", "columns", "batch", "lists"])
def test_the_steps_give_the_logits_of_the_whole_text(read, tmp_path, form):
    texts = TEXTS[:2]
    np.save(tmp_path / "a.npy", texts)
    np.savez(tmp_path / "a.npz", **padded(texts))
    forms = {"array": texts, "columns": padded(texts), "batch": [padded(texts)], "lists": texts.tolist()}
    written(tmp_path, texts)
    for sample, text in zip(read(forms.get(form, tmp_path / f"a.{form}")), texts, strict=True):
        shapes = [(step["input_ids"].shape[1], step["past_key"].shape[1]) for step in sample.steps()]
        assert shapes == [(12, 0), *((1, past) for past in range(12, 20))]
        np.testing.assert_allclose(stepped_logits(read, sample), logits(text), atol=1e-4)


def test_the_lines_of_a_text_file_are_joined_and_cut_into_windows(read, tmp_path):
    samples = read(written(tmp_path, lines := np.arange(300).reshape(30, 10) % 97, "a.txt"))
    assert [sample.sequence.tokens[0].tolist() for sample in samples] == lines.ravel()[:256].reshape(2, 128).tolist()


def greedy(tokens, length, encoded=None, end=None):
    while len(tokens) < length and (token := logits(tokens, encoded)[-1].argmax()) != end:
        tokens = [*tokens, token]
    return tokens


def test_the_model_continues_a_short_text(read):
    (sample,) = read([[5, 6]])
    np.testing.assert_allclose(stepped_logits(read, sample), logits(greedy([5, 6], 9)), atol=1e-4)


@pytest.mark.parametrize(("form", "skipped"), [("merged", 0), ("with_past", 2)])
@pytest.mark.parametrize("given", ["text", "encoded"])
def test_a_decoder_follows_its_encoder(read, tmp_path, form, skipped, given):
    encoded = WEIGHTS["words"][TEXTS[0]]
    (sample,) = read(written(tmp_path, TEXTS[:1]) if given == "text" else [{"encoder_hidden_states": encoded}], form)
    wanted = logits(greedy([START, 7], 26, encoded, END), encoded)
    np.testing.assert_allclose(stepped_logits(read, sample), wanted[skipped:], atol=1e-4)
    own = [outputs[0][0] for outputs in sample.sequence.follow(partial(run, read.network.source))]
    np.testing.assert_allclose(np.concatenate(own), wanted[skipped:], atol=1e-4)
    assert "[1, 7], as config.json says" in read.notes


def test_generation_config_overrules_config(read, tmp_path):
    encoded, model = normal(5, WIDTH), export(tmp_path, "merged")
    language = 20 + int(logits([START], encoded)[-1, 20:30].argmax())
    opening = [START, language, 8, 9]
    barred = int(logits(opening, encoded)[-1].argmax())
    settings = {"forced_decoder_ids": [[1, None], [2, 8]], "no_timestamps_token_id": 9, "suppress_tokens": [barred]}
    settings["lang_to_id"] = {f"<|{token}|>": token for token in range(20, 30)}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    (sample,) = read([{"encoder_hidden_states": encoded}], model=model)
    second_best = int(logits(opening, encoded)[-1].argsort()[-2])
    assert (sample.sequence.prompt, sample.sequence.tokens[0, :5].tolist()) == (4, [*opening, second_best])


def test_generation_stops_at_the_end_token(read, tmp_path):
    encoded, model = normal(5, WIDTH), export(tmp_path, "merged")
    tokens = greedy([START], 25, encoded)
    (tmp_path / "config.json").write_text(f'{{"decoder_start_token_id": {START}, "eos_token_id": [{tokens[4]}]}}')
    (sample,) = read([{"encoder_hidden_states": encoded}], model=model)
    assert sample.sequence.tokens.tolist() == [tokens[: tokens.index(tokens[4], 2)]]


def test_grouped_query_attention_agrees_with_its_own_prompt(read, tmp_path):
    model = parse(
        """g (int64[b, n] input_ids, int64[b, total] attention_mask,
              float[b, 1, past, 16] past_key_values_0, float[b, 1, past, 16] past_key_values_1)
           => (float[b, n, 100] logits, float[b, 1, total, 16] present_0, float[b, 1, total, 16] present_1) {
            x = Gather(words, input_ids)
            k = MatMul(x, wk)
            v = MatMul(x, wv)
            mask = Cast <to = 6> (attention_mask)
            lengths = ReduceSum <keepdims = 0> (mask, ones)
            last = Sub(lengths, one)
            total = ReduceMax <keepdims = 0> (lengths)
            y, present_0, present_1 = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 1> (
                x, k, v, past_key_values_0, past_key_values_1, last, total)
            logits = MatMul(y, head)
        }""",
        **{name: WEIGHTS[name] for name in ("words", "head")},
        **{name: WEIGHTS[name][:, :16] for name in ("wk", "wv")},
        ones=[1],
        one=np.int32(1),
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    (sample,) = read(TEXTS[:1], model=saved(model, tmp_path / "gqa.onnx"))
    whole = sample.feeds | {"input_ids": TEXTS[:1], "attention_mask": np.ones((1, 20), np.int64)}
    np.testing.assert_allclose(stepped_logits(read, sample), run(model, whole)[0][0], atol=1e-4)


@pytest.mark.parametrize("spelling", [dict, lambda feeds: tuple(feeds.values())])
def test_feeds_that_hold_the_cache_are_used_as_they_are(read, spelling):
    feeds = list(read(TEXTS[:1])[0].steps())[3]
    (sample,) = read([spelling(feeds)])
    np.testing.assert_equal(list(sample.steps()), [feeds])


@pytest.mark.parametrize(
    ("data", "past", "new"),
    [
        ("random", 127, 1),
        (Generated(1, shapes={"input_ids": [1, 30]}), 29, 1),
        (Generated(1, shapes={"input_ids": [2, 3], "past_key": [2, 5, WIDTH]}), 5, 3),
        (Generated(1, fills={"attention_mask": 1}), 0, 128),
    ],
)
def test_generated_steps_are_consistent(read, data, past, new):
    *_, feeds = read(data)[0].steps()
    assert (feeds["past_value"].shape[1], feeds["attention_mask"].shape[1]) == (past, past + new)
    assert feeds["position_ids"][0].tolist() == list(range(past, past + new))


def test_the_caps_are_kept_and_stated(read, monkeypatch):
    monkeypatch.setattr(decoding, "MOST_SEQUENCES", 2)
    assert [sample.sequence.tokens.shape for sample in read(np.ones((3, 200), int))] == [(1, 200)] * 2
    assert "first 2 samples" in read.notes
    assert "cut" not in read.notes


@pytest.mark.parametrize("as_text", [False, True])
def test_tokens_are_cut_at_the_models_limit(read, tmp_path, as_text):
    model, texts = export(tmp_path, "plain"), np.ones((2, 200), int)
    (tmp_path / "config.json").write_text('{"n_positions": 150}')
    samples = read(written(tmp_path, texts) if as_text else texts, model=model)
    assert [sample.sequence.tokens.shape for sample in samples] == [(1, 150)] * 2
    assert read.notes == "2 of the 2 texts were cut to 150 tokens, which is all that the model takes."


@pytest.mark.parametrize(
    ("form", "removed", "data", "cause"),
    [
        ("merged", "encoder_model.onnx", TEXTS, "without encoder_model.onnx"),
        ("with_past", "decoder_model.onnx", TEXTS, "without decoder_model.onnx"),
        ("merged", "config.json", TEXTS, "decoder_start_token_id"),
        ("plain", "config.json", [[1, 2], [1, WORDS]], "from sample 2"),
        ("plain", "config.json", [{"input_ids": [1], "attention_mask": [0]}], "no tokens"),
        ("plain", "config.json", [{"input_ids": [1], "past_key": normal(1, 2, WIDTH)}], "lacks the model's input"),
    ],
)
def test_what_is_missing_is_named(read, tmp_path, form, removed, data, cause):
    model = export(tmp_path, form)
    (tmp_path / removed).unlink()
    with pytest.raises(InputError, match=cause):
        read(data, model=model)


def test_a_cache_that_does_not_grow_by_its_tokens_is_refused(read, tmp_path):
    model = saved(decoder(fault="Concat <axis = 1> (values@, values@)"), tmp_path / "odd.onnx")
    with pytest.raises(InputError, match="after 20 tokens, the cache for past_value holds 40"):
        read(TEXTS, model=model)


@pytest.mark.parametrize(
    ("past", "shape", "present", "axes"),
    [
        ("past_key_values.0.key", ("batch", 3, "past", 64), "present.0.key", (0, 2)),
        ("past_0", (2, "batch", 12, "past", 64), "present_0", (1, 3)),
        ("past_key_values.0.key", (1, 3, "?", 64), "present_key_values.0.key", (None, 2)),
        ("past_key_values.0.key", ("batch", 3, 512, 64), "present.0.key", None),
        ("past_key_values.0.key", ("batch", 3, "past", 64), "present.1.key", None),
    ],
)
def test_caches_are_known_by_name_and_shape(past, shape, present, axes):
    inputs = [TensorSpec("input_ids", np.dtype("i"), ("b", "n")), TensorSpec(past, np.dtype("f"), shape)]
    found = Decoder.of(inputs, [TensorSpec(name, np.dtype("f"), None) for name in ("logits", present)])
    assert (found and (found.slots[0].batch_axis, found.slots[0].length_axis)) == axes


@pytest.mark.parametrize(
    ("batch", "shapes", "wanted"),
    [
        (None, {}, (1, 19, 1)),
        (4, {}, (4, 19, 1)),
        (None, {"attention_mask": [2, 50]}, (2, 49, 1)),
        (None, {"past_value": [3, 7, WIDTH], "input_ids": [3, 2]}, (3, 7, 2)),
        (None, {"input_ids": [1, 40], "attention_mask": [1, 40]}, (1, 0, 40)),
        (None, {"past_key": [1, 7, WIDTH], "attention_mask": [1, 40]}, None),
        (2, {"input_ids": [1, 1]}, None),
    ],
)
def test_the_timed_feed_is_a_consistent_step(read, tmp_path, batch, shapes, wanted):
    typical, network = Samples(read(TEXTS[:3]), tmp_path / "spool").typical(), read.network
    if wanted is None:
        with pytest.raises(InputError, match="contradicts"):
            serving_feed(typical, network.inputs, batch, shapes, network.outputs)
        return
    feeds, (rows, past, new) = serving_feed(typical, network.inputs, batch, shapes, network.outputs), wanted
    assert (feeds["past_key"].shape, feeds["attention_mask"].shape) == ((rows, past, WIDTH), (rows, past + new))
    assert feeds["position_ids"].tolist() == [list(range(past, past + new))] * rows
    assert run(network.source, feeds)[0].shape == (rows, new, WORDS)


@pytest.mark.parametrize(("form", "count"), [("plain", 10), ("merged", 72)])
def test_calibration_meets_both_kinds_of_step(read, tmp_path, form, count):
    more = {"encoder_hidden_states": normal(12, 5, WIDTH)} if form == "merged" else {}
    samples = Samples(read({"input_ids": TEXTS, **more}, form), tmp_path / "spool")
    feeds = [feed for index in samples.search for feed in samples.calibration_feeds(index)]
    assert (len(samples.search), len(feeds), samples.calibration_count(samples.search)) == (8, count, count)
    assert sum(feed["past_key"].size == 0 for feed in feeds) == 8


def losses(read, tmp_path, runner):
    """For the prompt and for the decode steps: of the logits, and the worse of the two caches."""
    samples = Samples(read(TEXTS[:1]), tmp_path / "spool")
    opener = here(read.network).running
    comparison = Comparison(samples, read.network.outputs, opener, {}, None, tmp_path / "outputs", Progress())
    comparison.fit_kinds()
    terms = comparison.read(runner, 0).terms[LOSS][None]
    return [worst_ratio(terms[:, parts]) for parts in ([0], [1, 2], [3], [4, 5])]


def test_a_wrong_cache_counts_by_what_it_does_to_later_logits(read, tmp_path):
    model = decoder(fault="Mul(values@, factor)", factor=0.0)
    prompt, state, decode, later_state = losses(read, tmp_path, partial(run, model))
    x = WEIGHTS["words"][TEXTS[0]] + WEIGHTS["places"][:20]
    scores = np.exp(x @ WEIGHTS["wq"] @ (x @ WEIGHTS["wk"]).T / 8) * np.tri(20)
    forgetful = (x + (np.diag(scores) / scores.sum(1))[:, None] * (x @ WEIGHTS["wv"])) @ WEIGHTS["head"]
    own, other = (np.exp(z[12:]) / np.exp(z[12:]).sum(1, keepdims=True) for z in (logits(TEXTS[0]), forgetful))
    assert (prompt, state, later_state) == (0, 0, 0)
    assert decode == pytest.approx(np.sum(own * np.log(own / other)) / 8, rel=1e-3)
    assert decode > 0.01


@pytest.mark.parametrize("spoil", [lambda cache: cache * np.nan, lambda cache: cache[:, 1:]])
def test_new_nan_or_another_shape_fails_even_in_the_last_cache(read, tmp_path, spoil):
    def spoiled(feeds):
        *outputs, cache = run(decoder(), feeds)
        return [*outputs, spoil(cache) if cache.shape[1] == 20 else cache]

    assert losses(read, tmp_path, spoiled) == [0, 0, 0, np.inf]


def test_attention_maps_are_values():
    maps = np.full((1, 2, 4, 4), 0.25, np.float32)
    assert fit_kind(TensorSpec("encoder_attentions.0", maps.dtype, None), [maps], None).name == "values"


def test_optimize_run_and_verify_take_text(cli, tmp_path, stopwatch):
    model, text = export(tmp_path), written(tmp_path, TEXTS)
    result = narrowcast.optimize(model, text, targets="ort-cpu", recipes="qdq", budget="5%", batch=2)
    report = result.report
    assert report["quality"]["output_kinds"] == {"logits": "tokens", "present_key": "state", "present_value": "state"}
    assert report["quality"]["loss"]["samples"] == 4
    assert 0 < report["quality"]["loss"]["value"] <= 0.05
    rates = {"float_tokens_per_second": 200, "tokens_per_second": 2000 / report["latency_ms"]["value"]}
    assert report["decoder"] == pytest.approx({"batch": 2, "new_tokens": 1, "cached_tokens": 19, **rates})
    assert "Tokens/s     200.0 to" in str(result)

    result.save("fast")
    status, out, _ = cli("run", "fast", "--data", text, "--tokenizer", tmp_path, "-o", "y.npz")
    assert (status, "Ran 108 feeds" in out, len(np.load("y.npz"))) == (0, True, 108)
    np.testing.assert_allclose(np.load("y.npz")["logits/8"][0], logits(TEXTS[0])[-1:], atol=0.2)
    assert narrowcast.verify(model, "fast", text).report["samples"] == 108


def test_both_branches_are_calibrated_and_profiled(tmp_path, stopwatch, monkeypatch):
    def profile(launch, feeds, clock):
        branches.append(feeds["use_cache_branch"].item())
        return remote.profile(launch, feeds, clock)

    branches = []
    monkeypatch.setattr("narrowcast.report.evidence.profile", profile)
    data = {"input_ids": TEXTS[:4], "encoder_hidden_states": normal(4, 5, WIDTH)}
    report = narrowcast.optimize(export(tmp_path, "merged"), data, targets="ort-cpu", recipes="qdq", budget=0.5).report
    assert (branches, report["kernels"]["not_on_integer_kernels"]) == ([True, False], [])
    assert not [warning for warning in report["warnings"] if "no sample reached" in warning]


def test_convert_calibrates_both_branches(tmp_path):
    model, encoded = export(tmp_path, "merged"), normal(4, 5, WIDTH)
    narrowcast.convert(model, "int8", tmp_path / "8.onnx", {"input_ids": TEXTS[:4], "encoder_hidden_states": encoded})
    (choice,) = (node for node in onnx.load(tmp_path / "8.onnx").graph.node if node.op_type == "If")
    assert ["QuantizeLinear" in {node.op_type for node in branch.g.node} for branch in choice.attribute] == [True] * 2


def test_verify_generates_steps_that_reach_both_branches(tmp_path):
    model, other = export(tmp_path, "merged"), decoder("merged")
    later = next(graph.g for graph in other.graph.node[0].attribute if graph.name == "then_branch")
    next(node for node in later.node if node.op_type == "MatMul").input[1] = "wk"
    assert narrowcast.verify(model, model, input_dims={"input_ids": [1, 12]})
    assert not narrowcast.verify(model, other, input_dims={"input_ids": [1, 12]})


def test_a_metric_names_why_it_cannot_use_the_labels(tmp_path):
    model = export(tmp_path)
    with pytest.raises(InputError, match="A decoder's steps have no labels"):
        narrowcast.optimize(model, [(TEXTS[0], 1)], metric="accuracy")
    (tmp_path / "config.json").write_text('{"label2id": {"good": 0, "poor": 1}}')
    (tmp_path / "a.csv").write_text("text,label\nw1,good\nw2,bad")
    with pytest.raises(InputError, match=r"'bad' are not among the 2 classes in the model's config\.json"):
        narrowcast.optimize(tmp_path / "encoder_model.onnx", tmp_path / "a.csv", metric="accuracy")
