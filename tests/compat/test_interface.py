"""What `narrowcast.compat` has promised, and its parts that run no model. The surface only grows."""

import importlib
import inspect
import pkgutil
import re
from dataclasses import asdict

import numpy as np
import pytest

from narrowcast import InputError, compat
from narrowcast.compat import Metric, MixedPrecisionConfig, PostTrainingQuantConfig, config
from narrowcast.compat.data import DataLoader

from places import ROOT

PAGE = (ROOT / "docs/compat.md").read_text(encoding="utf-8")
QUANTIZATION = """device backend domain recipes quant_format inputs outputs approach calibration_sampling_size
    op_type_dict op_name_dict reduce_range example_inputs excluded_precisions quant_level accuracy_criterion
    tuning_criterion diagnosis *model_name *ni_workload_name"""
MIXED = """device backend precisions inputs outputs quant_level tuning_criterion accuracy_criterion excluded_precisions
    op_name_dict op_type_dict example_inputs *model_name *precision"""
SURFACE = {
    "": {
        "Metric": "name metric_cls **kwargs",
        "MixedPrecisionConfig": MIXED,
        "PostTrainingQuantConfig": QUANTIZATION,
        "set_random_seed": "seed",
        "set_resume_from": "resume_from",
        "set_workspace": "workspace",
    },
    ".benchmark": {"fit": "model conf b_dataloader b_func *config"},
    ".config": {
        "AccuracyCriterion": "higher_is_better criterion tolerable_loss",
        "BenchmarkConfig": """inputs outputs backend device warmup iteration cores_per_instance num_of_instance
            inter_num_of_threads intra_num_of_threads *diagnosis *model_name *ni_workload_name""",
        "MixedPrecisionConfig": MIXED,
        "PostTrainingQuantConfig": QUANTIZATION,
        "TuningCriterion": "strategy strategy_kwargs timeout max_trials objective",
    },
    ".data": {
        "DataLoader": """framework dataset batch_size collate_fn last_batch sampler batch_sampler num_workers pin_memory
            shuffle distributed"""
    },
    ".metric": {"METRICS": "framework", "Metric": "name metric_cls **kwargs"},
    ".mix_precision": {"fit": "model conf eval_func eval_dataloader eval_metric *config **kwargs"},
    ".quantization": {"fit": "model conf calib_dataloader calib_func eval_func eval_dataloader eval_metric **kwargs"},
    ".utils": {},
    ".utils.constant": {},
    ".utils.pytorch": {"load": "checkpoint_dir model layer_wise history_cfg **kwargs"},
}


def test_the_public_modules():
    found = {module.name for module in pkgutil.walk_packages(compat.__path__, "narrowcast.compat.")}
    assert {name for name in found if "._" not in name} == {f"narrowcast.compat{name}" for name in SURFACE if name}


@pytest.mark.parametrize("name", SURFACE)
def test_the_public_names_and_their_arguments(name):
    def arguments(function):
        marks = {inspect.Parameter.KEYWORD_ONLY: "*", inspect.Parameter.VAR_KEYWORD: "**"}
        return [marks.get(p.kind, "") + p.name for p in inspect.signature(function).parameters.values()]

    module = importlib.import_module(f"narrowcast.compat{name}")
    found = {public: arguments(getattr(module, public)) for public in getattr(module, "__all__", ())}
    assert found == {public: text.split() for public, text in SURFACE[name].items()}
    words = {word.lstrip("*") for public in found for word in (public, *found[public])}
    assert [word for word in words if not re.search(rf"\b{word}\b", PAGE)] == []


def test_the_defaults_are_the_old_ones():
    accuracy = {"higher_is_better": True, "criterion": "relative", "tolerable_loss": 0.01}
    tuning = {"strategy": "basic", "strategy_kwargs": None, "timeout": 0, "max_trials": 100, "objective": "performance"}
    shared = {"device": "cpu", "backend": "default", "inputs": [], "outputs": [], "model_name": ""}
    fitting = {**shared, "accuracy_criterion": accuracy, "tuning_criterion": tuning, "quant_level": "auto"}
    fitting |= {"example_inputs": None, "excluded_precisions": []}
    assert asdict(MixedPrecisionConfig()) == {**fitting, "precisions": "bf16", "op_name_dict": {}, "op_type_dict": {}}
    assert asdict(PostTrainingQuantConfig()) == {
        **fitting,
        **{"domain": "auto", "recipes": {}, "quant_format": "default", "approach": "static", "diagnosis": False},
        **{"calibration_sampling_size": [100], "op_type_dict": None, "op_name_dict": None, "reduce_range": None},
        "ni_workload_name": "quantization",
    }
    assert asdict(config.BenchmarkConfig()) == {
        **shared,
        **{"warmup": 5, "iteration": -1, "cores_per_instance": None, "num_of_instance": 1, "diagnosis": False},
        **{"inter_num_of_threads": None, "intra_num_of_threads": None, "ni_workload_name": "profiling"},
    }


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": "npu"}, "The pairs that work are ONNX: default on cpu, .* onnxrt_dml_ep on npu; PyTorch: "),
        ({"approach": "qat"}, "Unknown approach 'qat'. Choose from: static"),
        ({"quant_format": "qdq"}, "Choose from: default, QDQ, QOperator"),
        ({"recipes": {"smoothquant": True}}, "Unknown key of recipes 'smoothquant'"),
        ({"recipes": {"smooth_quant_args": {"alfa": 0.5}}}, "Unknown key of smooth_quant_args 'alfa'"),
        ({"recipes": {"smooth_quant_args": {"alpha": 5}}}, "a number from 0 to 1"),
        ({"op_type_dict": {"Conv": {"weights": {}}}}, r"Unknown key of op_type_dict\['Conv'\] 'weights'"),
        ({"op_name_dict": {"a": {"activation": {"bits": 4}}}}, "Unknown key of .* 'bits'"),
        ({"op_name_dict": {"a": {"weight": {"dtype": ["int8", "nf4"]}}}}, "Unknown weight dtype in .* 'nf4'"),
        ({"op_name_dict": {"*conv": {}}}, "is no regular expression"),
        ({"calibration_sampling_size": [0]}, "calibration_sampling_size cannot be 0"),
        ({"accuracy_criterion": 0.01}, "Give one of the type AccuracyCriterion"),
    ],
)
def test_a_bad_config_is_refused_at_once(settings, message):
    with pytest.raises(InputError, match=message):
        PostTrainingQuantConfig(**settings)


def test_an_unknown_setting_cannot_be_added_later():
    with pytest.raises(AttributeError, match="performance_only"):
        PostTrainingQuantConfig().performance_only = True


SCORES = np.array([[0.1, 0.7, 0.2], [0.5, 0.2, 0.3], [0.2, 0.3, 0.5], [0.6, 0.3, 0.1]])


@pytest.mark.parametrize(
    ("metric", "preds", "labels", "wanted"),
    [
        (Metric("topk"), SCORES, [1, 2, 2, 2], 2 / 4),
        (Metric("topk", k=2), SCORES, [1, 2, 2, 2], 3 / 4),
        (Metric("topk"), SCORES[..., None, None], np.eye(3)[[1, 2, 2, 0]], 3 / 4),
        (Metric("Accuracy"), SCORES, [1, 0, 2, 2], 3 / 4),
        (Metric("Accuracy"), np.array([0, 1, 4, 2]), [0, 1, 3, 1], 2 / 4),
        (Metric("Accuracy"), np.stack([SCORES, SCORES], axis=2), [[1, 1], [0, 2], [2, 2], [0, 0]], 7 / 8),
        (Metric("F1"), np.array([1, 1, 1, 0]), [1, 0, 0, 1], 2 * 1 / (3 + 2)),
        (Metric("F1"), np.array([0, 1, 2, 2]), [0, 1, 1, 2], (1 + 2 / 3 + 2 / 3) / 3),
        (Metric("Loss"), np.array([1.0, 2, 3, 6]), [0] * 4, 3),
        (Metric("MAE"), np.array([1.0, 2, 3, 4]), [1, 1, 1, 5], 1),
        (Metric("MSE"), np.array([1.0, 2, 3, 4]), [1, 1, 1, 5], 1.5),
        (Metric("RMSE"), np.array([1.0, 2, 3, 4]), [1, 1, 1, 5], 1.5**0.5),
    ],
)
def test_the_built_in_metrics_add_up_over_batches(metric, preds, labels, wanted):
    metric.update(preds[::-1], labels)
    metric.reset()
    metric.update([preds[:2]], labels[:2])  # as a session gives its outputs
    metric.update(preds[2:], labels[2:])
    assert metric.result() == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("arguments", "message"), [({"name": "mAP"}, "Choose from: topk"), ({"name": "topk", "n": 1}, "It takes k")]
)
def test_an_unknown_metric_or_argument_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        Metric(**arguments)


def test_a_loader_stacks_each_part_of_its_samples():
    class Endless:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return {"a": np.full(2, index), "b": (np.zeros(index),)}, index

    batches = DataLoader("onnxruntime", Endless(), batch_size=2)
    (first, labels), (_, last) = batches
    assert (len(batches), labels, last, first["a"].tolist()) == (2, [0, 1], [2], [[0, 0], [1, 1]])
    assert [part.shape for part in first["b"][0]] == [(0,), (1,)]
    assert list(DataLoader("tensorflow", iter(range(5)), 2, collate_fn=sum)) == [1, 5, 4]
