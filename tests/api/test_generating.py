"""From a model's folder to one that generates."""

import json
import re

import numpy as np
import onnx
import onnxruntime_genai
import pytest
import soundfile
import transformers

import narrowcast
from narrowcast import InputError
from narrowcast.runtimes.ort.genai import GenAiDecoder
from narrowcast.search.checks import Checks

from generators import RATE, TEMPLATE, VOCABULARY, greedy, logits_of, save_model, tokenizer_in, write_clip, write_text


def by_size(trial):
    """Fewer bits and each rewrite save time, and ONNX Runtime is the faster."""
    plan = trial.plan
    rewrites = [*plan.rewrites, *(plan.encoder.rewrites if plan.encoder else ())]
    steps = sum(name.startswith(("int8_cache", "shortlist", "short_window", "last_logits")) for name in rewrites)
    bits = sum(choice.format.bits for site, choice in plan.choices if site.role == "weight")
    return (bits or 1e5) * 0.8**steps * (1 if trial.target == "ort-cpu" else 2)


@pytest.fixture
def stopwatch(stopwatch):
    stopwatch.milliseconds = by_size
    return stopwatch


def optimized(tmp_path, kind, chat=False, changes=None, **settings):
    """The module, the result's folder and its report."""
    model = save_model(tmp_path / "model", kind, chat, **changes or {})
    data = settings.pop("data", None) or write_text(tmp_path / "text.txt")
    result = narrowcast.optimize(tmp_path / "model", data, threads=1, **settings)
    result.save(tmp_path / "fast")
    return model, tmp_path / "fast", result.report


def chosen(report):
    return next(trial["name"] for trial in report["trials"] if trial["status"] == "chosen")


def divergence(own, other):
    own, other = (x - np.log(np.exp(x).sum(-1, keepdims=True)) for x in (own.astype(float), other.astype(float)))
    return (np.exp(own) * (own - other)).sum(-1).mean()


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_language_model_is_in_budget_in_onnxruntime_genai(tmp_path, stopwatch, kind):
    model, folder, report = optimized(tmp_path, kind, budget="2%")
    assert chosen(report).startswith("w8, int8 cache, shortlist")
    assert [speed["context"] for speed in report["generation"]["speeds"]] == [0, 128, 312]
    assert [check["where"] for check in report["coverage"]["checks"]] == ["at a length of 320"]

    tokens = tokenizer_in(folder).encode(write_text(tmp_path / "other.txt", 4, seed=1).read_text()).ids
    theirs = onnxruntime_genai.Model(str(folder))
    generator = onnxruntime_genai.Generator(theirs, onnxruntime_genai.GeneratorParams(theirs))
    logits = []
    for part in [tokens[:50], *([token] for token in tokens[50:])]:
        generator.append_tokens(np.array(part, np.int32))
        logits.append(generator.get_logits().ravel())
    assert 0 < divergence(logits_of(model, input_ids=[tokens])[0, 49:], np.array(logits)) < 0.02
    assert (
        onnxruntime_genai.Tokenizer(theirs).encode("some words").tolist()
        == tokenizer_in(folder).encode("some words").ids
    )

    narrowcast.optimize(tmp_path / "model", plan=folder).save(tmp_path / "again")
    assert (tmp_path / "again/model.onnx").read_bytes() == (folder / "model.onnx").read_bytes()
    assert narrowcast.check(folder, write_text(tmp_path / "new.txt", 30, seed=2))
    assert not narrowcast.check(folder, tmp_path / "new.txt", budget="0.0001%")


@pytest.mark.parametrize("target", ["ort-cpu", "openvino-cpu"])
def test_a_chat_model_answers_as_its_module_does(tmp_path, stopwatch, cli, target):
    model, folder, report = optimized(tmp_path, "llama", chat=True, recipes="f32", targets=target)
    assert (chosen(report), report["target"]) == ("f32", target)
    tokenizer, run = tokenizer_in(folder), narrowcast.load(folder)
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", chat_template=TEMPLATE)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]

    def answer(messages):
        prompt = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        return tokenizer.decode(greedy(model, prompt, 12))

    assert run.generate(messages, max_new_tokens=12) == answer(messages) != ""
    assert run.generate("Why?", max_new_tokens=12) == answer(messages[1:])
    assert run.generate("Why?", 12, raw=True) == tokenizer.decode(greedy(model, tokenizer.encode("Why?").ids, 12))
    assert cli("generate", folder, "Why?", "--max-new-tokens", 12)[:2] == (0, answer(messages[1:]) + "\n")

    tokens, mask = np.array([[9, 8, 7, 0], [20, 30, 40, 50]]), np.array([[1, 1, 1, 0], [1, 1, 1, 1]])
    wanted = logits_of(model, input_ids=tokens) * mask[..., None]
    np.testing.assert_allclose(run({"input_ids": tokens, "attention_mask": mask})[0], wanted, atol=1e-4)
    for source, settings, cause in [
        ("", {"raw": True}, "prompt is empty"),
        ("x" * 400, {}, "takes at most 320"),
        (["Why?"], {}, "messages such as"),
        ("Why?", {"max_new_tokens": 0}, "max_new_tokens cannot be 0"),
        ("Why?", {"language": "en"}, "neither a sound file nor a language"),
    ]:
        with pytest.raises(InputError, match=cause):
            run.generate(source, **settings)


def test_each_row_of_a_padded_batch_gets_the_logits_of_its_own_last_token(tmp_path, stopwatch):
    model, folder, _ = optimized(tmp_path, "llama", recipes="f32", targets="ort-cpu")
    theirs = onnxruntime_genai.Model(str(folder))
    settings = onnxruntime_genai.GeneratorParams(theirs)
    settings.set_search_options(batch_size=2)
    generator, tokens = onnxruntime_genai.Generator(theirs, settings), np.array([[9, 8, 0, 0], [20, 30, 40, 50]])
    generator.append_tokens(tokens.astype(np.int32))
    wanted = logits_of(model, input_ids=tokens)[[0, 1], [1, 3]]
    np.testing.assert_allclose(generator.get_logits()[:, 0], wanted, atol=1e-4)


def test_options_that_are_added_to_the_report_reach_the_decoder(tmp_path, stopwatch, monkeypatch):
    folder = optimized(tmp_path, "gpt2", recipes="f32", targets="ort-cpu")[1]
    stored = json.loads((folder / "report.json").read_text())
    stored["runtime_options"]["session.set_denormal_as_zero"] = "0"
    (folder / "report.json").write_text(json.dumps(stored))
    opened = []
    monkeypatch.setattr(GenAiDecoder, "__init__", lambda _, folder, options, threads: opened.append(options))
    narrowcast.load(folder)
    assert opened == [stored["runtime_options"]]


def test_a_wider_budget_buys_four_bits_and_a_tight_one_falls_back(tmp_path, stopwatch):
    settings = {"targets": "ort-cpu", "methods": {"cache": "off", "shortlist": "off"}, "metric": "perplexity"}
    report = optimized(tmp_path / "wide", "llama", budget="10%", **settings)[2]
    assert "layers in int4" in chosen(report) and "cache" not in chosen(report)
    assert 0 < report["quality"]["distance"]["value"] < 0.1

    first = next(trial for trial in report["trials"] if trial["name"] == "w8")
    del settings["metric"]
    tight = optimized(tmp_path / "tight", "llama", budget="0.01%", **settings)[2]
    assert "fell back" in chosen(tight) and tight["quality"]["loss"]["value"] < 0.0001
    assert tight["size_bytes"] > first["size_bytes"] > report["size_bytes"]


def test_t5_writes_what_its_module_does(tmp_path, stopwatch):
    data = write_text(tmp_path / "text.txt", 9)
    model, folder, report = optimized(tmp_path, "t5", data=data, recipes="f32", targets="ort-cpu", max_length=100)
    assert [check["where"] for check in report["coverage"]["checks"]] == ["at a length of 100"]
    tokenizer = tokenizer_in(folder)
    wanted = tokenizer.decode(greedy(model, [0], 10, input_ids=np.array([tokenizer.encode("Why so?").ids])))
    assert narrowcast.load(folder).generate("Why so?", max_new_tokens=10) == wanted
    assert all(example["text"] == example["float_text"] for example in report["generation"]["examples"])


def write_clips(folder, count=9):
    folder.mkdir()
    lines = [f"{write_clip(folder / f'{n}.wav', 0.5 + n / 9, n).name}\tWell, that is clip {n}" for n in range(count)]
    (folder / "transcripts.tsv").write_text("\n".join(["file\ttext", *lines]))
    return folder


@pytest.mark.filterwarnings("ignore:The model found no end")  # its weights are random
def test_whisper_transcribes_as_its_module_does_however_long_the_sound(tmp_path, stopwatch, monkeypatch):
    settings = {"recipes": "f32", "targets": "ort-cpu", "methods": {"window": "off"}, "metric": "wer", "budget": 0.01}
    monkeypatch.setattr("narrowcast.tasks.metrics._USELESS_RATE", np.inf)
    model, folder, report = optimized(tmp_path, "whisper", data=write_clips(tmp_path / "clips"), **settings)
    assert report["quality"]["method"] == "wer" and report["quality"]["float_score"] >= 1
    extractor, run = transformers.WhisperFeatureExtractor.from_pretrained(folder), narrowcast.load(folder)

    def heard(sound, language):
        features = extractor(sound, sampling_rate=RATE).input_features
        return tokenizer_in(folder).decode(greedy(model, [2, language, 5], 21, range(1, 7), input_features=features))

    first, second = (soundfile.read(write_clip(tmp_path / f"{n}.wav", 3, n))[0] for n in (3, 4))
    assert run.generate(tmp_path / "3.wav", language="de") == heard(first, 4).strip() != heard(first, 3).strip()
    pause = np.zeros(RATE // 4)
    soundfile.write(tmp_path / "long.wav", np.concatenate([first, pause, second]), RATE)
    halves = np.concatenate([first, pause[: RATE // 8]]), np.concatenate([pause[RATE // 8 :], second])
    assert (
        run.generate(str(tmp_path / "long.wav"), language="en").split()
        == "".join(heard(h, 3).rstrip() for h in halves).split()
    )
    with pytest.warns(UserWarning, match="found no end"), pytest.MonkeyPatch.context() as patch:
        patch.setattr("narrowcast.runtimes.generation.runner._SHORTEST_SECONDS", 2.5)
        assert len(run.generate(tmp_path / "3.wav", language="en")) > len(heard(first, 3))  # in two pieces
    (tmp_path / "long.tsv").write_text("long.wav\tsome words")
    with pytest.raises(InputError, match=r"long\.wav is over 4 s"):
        narrowcast.check(folder, tmp_path / "long.tsv", metric="wer")
    for source, language, cause in [("Why?", None, "is no file"), (tmp_path / "3.wav", "xx", "no language 'xx'")]:
        with pytest.raises(InputError, match=cause):
            run.generate(source, language=language)


def test_an_encoder_and_its_decoder_share_one_budget_and_replay(tmp_path, stopwatch):
    stopwatch.milliseconds = lambda t: by_size(t) / (3 if "on openvino" in t.name else 1)
    _, folder, report = optimized(tmp_path, "whisper", data=write_clips(tmp_path / "clips"), budget="90%")
    assert (report["target"], report["generation"]["encoder_target"]) == ("ort-cpu", "openvino-cpu")
    assert "short window 4" in chosen(report) and 0 < report["quality"]["loss"]["value"] < 0.9
    narrowcast.optimize(tmp_path / "model", plan=folder).save(tmp_path / "again")
    for file in ("model.onnx", "encoder.onnx", "generation.json"):
        assert (tmp_path / "again" / file).read_bytes() == (folder / file).read_bytes()


def test_an_architecture_that_cannot_be_fused_works_in_the_plain_form(tmp_path, stopwatch):
    changes = {"sliding_window": 8, "num_hidden_layers": 1}
    model, folder, report = optimized(tmp_path, "mistral", changes=changes, recipes="f32", targets="ort-cpu")
    assert "plain form, which is slower, as its attention has a sliding window" in report["verdict"]
    tokenizer = tokenizer_in(folder)
    wanted = greedy(model, prompt := tokenizer.encode("A longer prompt").ids, 12)
    assert "A longer prompt" + narrowcast.load(folder).generate("A longer prompt", 12) == tokenizer.decode(
        prompt + wanted
    )
    assert report["generation"]["loads_in_genai"]


@pytest.mark.parametrize(
    "flags",
    [["--objective", "size"], ["--pin", "*mlp*:f32"], ["--trace"], ["--time-limit", "0.01"], ["--recipe", "qoperator"]],
)
def test_the_usual_flags_and_commands_take_such_a_model(tmp_path, stopwatch, cli, flags):
    save_model(tmp_path / "model", "llama", num_hidden_layers=1, max_position_embeddings=64)
    data = ["--data", write_text(tmp_path / "text.txt", 12)]
    status, out, errors = cli(
        "optimize", "model", *data, "--target", "ort-cpu", "--budget", "20%", *flags, "-o", "fast"
    )
    assert status == 0, errors
    assert "run.generate(" in out and ("original model" in out) == ("--time-limit" in flags)
    formats = {
        layer["name"]: layer["format"] for layer in json.loads((tmp_path / "fast/report.json").read_text())["layers"]
    }
    assert (formats.get("model.layers.0.mlp.up_proj/MatMul", "f32") == "f32") == (flags[0] in ("--pin", "--time-limit"))
    if "--trace" in flags:
        assert "last_logits" in out
        assert cli("run", "fast", *data, "-o", "out.npz")[0] == 0
        assert np.load(tmp_path / "out.npz")["logits"].shape == (5, 64, 263)
        assert cli("bench", "fast", *data, "--iterations", "2", "--loads", "2")[0] == 0


def test_saving_replaces_an_earlier_result_whole_and_none_of_the_users_files(tmp_path, stopwatch, cli):
    save_model(tmp_path / "model", "gpt2")
    assert "config.json exists" in cli("optimize", "model", "--data", "absent.txt", "-o", "model")[2]
    result = narrowcast.optimize(tmp_path / "model", write_text(tmp_path / "text.txt", 12), recipes="f32")
    with pytest.raises(InputError, match=r"config\.json exists and is not part of an earlier result"):
        result.save(tmp_path / "model")
    result.save(folder := tmp_path / "fast")
    (folder / "chat_template.jinja").write_text("mine")
    result.save(folder)
    assert (folder / "chat_template.jinja").read_text() == "mine"

    config = json.loads((tmp_path / "model/config.json").read_text())
    (tmp_path / "model/config.json").write_text(json.dumps(config | {"layer_norm_epsilon": 0.1}))
    with pytest.raises(InputError, match="made for another model"):
        narrowcast.optimize(tmp_path / "model", plan=folder)
    with pytest.raises(InputError, match="is a result of narrowcast"):
        narrowcast.optimize(folder, tmp_path / "text.txt")
    (folder / "tokenizer.json").unlink()
    with pytest.raises(InputError, match=r"tokenizer\.json is missing"):
        narrowcast.load(folder)
    assert json.loads((folder / "plan.json").read_text())["generates"]


def favouring_columns(trial):
    return by_size(trial) * (0.5 if "rotate" in trial.name else 1)


def test_four_bits_and_a_shortlist_build_on_a_rotation(tmp_path, stopwatch):
    stopwatch.milliseconds = favouring_columns
    model, folder, report = optimized(tmp_path, "llama", budget="10%", targets="ort-cpu", methods={"cache": "off"})
    assert re.fullmatch(r"int8 dynamic, rotate outliers, shortlist, \d+ layers in int4", chosen(report))
    tokens = np.array([tokenizer_in(folder).encode("Some words that it has not seen").ids])
    assert divergence(logits_of(model, input_ids=tokens), narrowcast.load(folder)({"input_ids": tokens})[0]) < 0.1


def test_every_input_is_rotated_if_the_outliers_alone_fail_the_final_check(tmp_path, stopwatch, monkeypatch):
    def check(checks, trial):
        if "outliers" in trial.name:
            trial.status = "failed final check"
            return 1.5
        return usual(checks, trial)

    usual, stopwatch.milliseconds = Checks._check_finally, favouring_columns
    monkeypatch.setattr(Checks, "_check_finally", check)
    settings = {"targets": "ort-cpu", "methods": {"cache": "off"}, "recipes": ["w8", "dynamic"]}
    _, folder, report = optimized(tmp_path, "llama", changes={"num_hidden_layers": 1}, **settings)
    assert chosen(report) == "int8 dynamic, rotate all"
    rotations = [node for node in onnx.load(folder / "model.onnx").graph.node if "hadamard" in node.input]
    assert len(rotations) == 5  # before attention, twice in the MLP, at the head, and back from the table


def test_the_most_sensitive_layers_stay_in_groups_if_a_rotation_is_not_enough(tmp_path, stopwatch, monkeypatch):
    def score(checks, trial):
        excess = usual(checks, trial)
        if "rotate" in trial.name and "fell back" not in trial.name:
            trial.status, excess = "over budget", 1.5
        return excess

    usual, stopwatch.milliseconds = Checks.score, favouring_columns
    monkeypatch.setattr(Checks, "score", score)
    settings = {"targets": "ort-cpu", "methods": {"cache": "off"}, "recipes": ["w8", "dynamic"]}
    model, folder, report = optimized(tmp_path, "llama", **settings)
    assert re.fullmatch(r"int8 dynamic, rotate all, \d+ fell back", chosen(report))
    assert {"MatMulNBits", "DynamicQuantizeMatMul"} <= {n.op_type for n in onnx.load(folder / "model.onnx").graph.node}
    tokens = np.array([tokenizer_in(folder).encode("Some words that it has not seen").ids])
    assert divergence(logits_of(model, input_ids=tokens), narrowcast.load(folder)({"input_ids": tokens})[0]) < 0.002
    narrowcast.optimize(tmp_path / "model", plan=folder).save(tmp_path / "again")
    assert (tmp_path / "again/model.onnx").read_bytes() == (folder / "model.onnx").read_bytes()


def test_the_plain_kernel_is_taken_where_it_is_faster_and_its_table_is_stored_once(tmp_path, stopwatch):
    stopwatch.milliseconds = favouring_columns
    settings = {"targets": "ort-cpu", "methods": {"cache": "off", "shortlist": "off"}, "recipes": ["w8", "dynamic"]}
    model, folder, report = optimized(tmp_path, "gpt2", budget="2%", **settings)
    assert chosen(report) == "int8 dynamic, rotate outliers"
    tokens = np.array([tokenizer_in(folder).encode("Some words that it has not seen").ids])
    found = narrowcast.load(folder)({"input_ids": tokens})[0]
    assert 0 < divergence(logits_of(model, input_ids=tokens), found) < 0.002
    stored = onnx.load(folder / "model.onnx").graph.initializer
    assert sum(VOCABULARY in tensor.dims and min(tensor.dims) > 1 and len(tensor.dims) > 1 for tensor in stored) == 1

    narrowcast.optimize(tmp_path / "model", plan=folder).save(tmp_path / "again")
    assert (tmp_path / "again/model.onnx").read_bytes() == (folder / "model.onnx").read_bytes()
    (folder / "plan.json").write_text((folder / "plan.json").read_text().replace("uint8/dynamic", "uint8"))
    with pytest.raises(InputError, match=r"With rotate_outliers, the input of .* has no known range"):
        narrowcast.optimize(tmp_path / "model", plan=folder)


def test_a_link_to_one_of_the_users_files_is_not_copied(tmp_path, stopwatch):
    save_model(tmp_path / "model", "gpt2")
    (tmp_path / "private.txt").write_text("secret")
    (tmp_path / "model" / "chat_template.jinja").symlink_to(tmp_path / "private.txt")
    with pytest.raises(InputError, match=r"chat_template\.jinja is a link to a file outside"):
        narrowcast.optimize(tmp_path / "model", write_text(tmp_path / "text.txt"))
