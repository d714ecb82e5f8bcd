"""Sets of ONNX files that other tools exported."""

import json

import decoders
import numpy as np
import onnx
import onnxruntime
import pytest

import narrowcast
from narrowcast import InputError
from narrowcast.models.generation.opening import open_generating
from narrowcast.runtimes.context import Context

from generators import logits_of, save_model, write_text
from graphs import normal, parse, saved


def folder_of(tmp_path, form):
    """As Optimum names the files."""
    (folder := tmp_path / "export").mkdir()
    name = {"merged": "decoder_model_merged", "with_past": "decoder_with_past_model", "plain": "model"}[form]
    decoders.export(folder, form).rename(folder / f"{name}.onnx")
    kind = "TinyForCausalLM" if form == "plain" else "TinyForConditionalGeneration"
    config = {"architectures": [kind], "is_encoder_decoder": form != "plain", "max_position_embeddings": 256}
    config |= {"decoder_start_token_id": decoders.START, "eos_token_id": decoders.END}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("target", ["ort-cpu", "openvino-cpu"])
@pytest.mark.parametrize("form", ["plain", "merged", "with_past"])
def test_a_folder_of_exports_is_searched_as_it_is(tmp_path, stopwatch, form, target):
    stopwatch.milliseconds = lambda trial: 10.0 if trial.plan.form == "original" else 5.0
    data = [{"input_ids": np.random.default_rng(seed).integers(3, 100, (1, 12))} for seed in range(6)]
    result = narrowcast.optimize(folder_of(tmp_path, form), data, recipes="f32", targets=target)
    result.save(tmp_path / "fast")
    assert result.report["target"] == target and "plain form" in result.report["verdict"]

    tokens, source = np.array([[1, 9, 8, 7, 6]]), np.array([[5, 50, 60]])
    feeds = {"input_ids": tokens} if form == "plain" else {"input_ids": source, "decoder_input_ids": tokens}
    wanted = decoders.logits(tokens[0], None if form == "plain" else decoders.WEIGHTS["words"][source[0]])
    np.testing.assert_allclose(narrowcast.load(tmp_path / "fast")(feeds)[0][0], wanted, atol=1e-4)


def test_a_set_without_its_encoder_names_the_file(tmp_path):
    ((folder := folder_of(tmp_path, "merged")) / "encoder_model.onnx").unlink()
    with pytest.raises(InputError, match=r"cannot generate without encoder_model\.onnx"):
        narrowcast.optimize(folder, "random")


@pytest.mark.parametrize(
    ("form", "metric", "fix"),
    [("plain", "wer", "Use perplexity"), ("plain", "accuracy", "Use perplexity"), ("merged", "perplexity", "Leave it")],
)
def test_a_metric_that_does_not_fit_is_refused(tmp_path, form, metric, fix):
    with pytest.raises(InputError, match=f"{metric} does not fit .* {fix}"):
        narrowcast.optimize(folder_of(tmp_path, form), "random", metric=metric, budget=0.1)


def test_an_export_whose_cache_has_an_open_head_size(tmp_path, stopwatch):
    """As onnxruntime-genai's builder writes it: with its own config in the place of the model's."""
    model = save_model(tmp_path / "model", "llama")
    folder = open_generating(str(tmp_path / "model"), Context(tmp_path), {}).network.source.parent
    for file in ("config.json", "generation_config.json", "generation.json"):
        (folder / file).unlink()
    graph = onnx.load(folder / "model.onnx")
    for value in (*graph.graph.input[2:], *graph.graph.output[1:]):
        value.type.tensor_type.shape.dim[3].dim_param = "kv_cache_dim"
    onnx.save(graph, folder / "model.onnx")

    stopwatch.milliseconds = lambda trial: 10 * 0.8 ** len(trial.plan.rewrites)
    result = narrowcast.optimize(
        folder / "model.onnx", write_text(tmp_path / "text.txt"), budget="5%", targets="ort-cpu"
    )
    result.save(tmp_path / "fast")
    assert "int8 cache" in result.report["verdict"] and result.report["generation"]["loads_in_genai"]
    tokens = np.arange(20, 40)[None]
    error = narrowcast.load(tmp_path / "fast")({"input_ids": tokens})[0] - (
        wanted := logits_of(model, input_ids=tokens)
    )
    assert np.square(error).mean() < 0.02 * wanted.var()


def test_unwanted_outputs_go_with_their_work_even_inside_a_branch(tmp_path, stopwatch):
    branch = "g{0} () => (float[n, 8] y{0}, float[n, 8] m{0}) {{ y{0} = MatMul(x, {0}) m{0} = Exp(x) }}"
    body = f"y, maps = If (c) <then_branch = {branch.format('a')}, else_branch = {branch.format('b')}>"
    text = f"g (float[n, 8] x, bool[1] c) => (float[n, 8] maps, float[n, 8] y) {{ {body} }}"
    file = saved(parse(text, a=normal(8, 8), b=normal(8, 8, seed=1)), tmp_path / "model.onnx")
    data = [{"x": normal(2, 8, seed=seed), "c": np.array([seed % 2 == 0])} for seed in range(9)]

    result = narrowcast.optimize(file, data, outputs="y", recipes="f32")
    result.save(tmp_path / "fast")
    assert result.report["outputs"] == ["y"] and b"Exp" not in (tmp_path / "fast/model.onnx").read_bytes()
    [wanted] = onnxruntime.InferenceSession(file).run(["y"], data[1])
    np.testing.assert_allclose(narrowcast.load(tmp_path / "fast")(data[1])[0], wanted, rtol=1e-5)
    assert narrowcast.check(tmp_path / "fast", data)
    with pytest.raises(InputError, match=r"Unknown output 'z'\. Choose from: maps, y"):
        narrowcast.optimize(file, data, outputs="y,z")
