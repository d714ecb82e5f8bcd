"""`narrowcast graph`: its flags, batch files, output and saved files."""

import json
import os
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

from narrowcast.runtimes.ort.runtime import OrtRuntime
from narrowcast.runtimes.registry import TARGETS

from faulty import on_ort
from graph_cases import COMPRESSED, QUANTIZED, attention, case, op, states, write
from in_process import run_workers_here

RELU = op("ReLU", "0[4x8]", "1")
CONVOLUTION = (
    op("Convolution", "0[2x5x5x3] 1[1x1x3x4]! 2[4]", "3"),
    op("Multiply", "3 4[1x1x1x4]", "5"),
    op("Add", "5 6[2x5x5x4]", "7"),
)


@pytest.fixture
def graph(cli, monkeypatch):
    run_workers_here(monkeypatch)
    return lambda *flags: cli("graph", *flags)


def repros(out):
    return re.findall(r"__REPRO: (.*)", out)


def saved(number=0):
    return {**np.load(f"saved/{number}/inputs.npz"), **np.load(f"saved/{number}/outputs.npz")}


def shapes(number=0):
    return {int(id): array.shape for id, array in saved(number).items()}


def port_types(number=0):
    ports = onnx.load(f"saved/{number}/model.onnx").graph
    name = onnx.TensorProto.DataType.Name
    return {int(port.name): name(port.type.tensor_type.elem_type) for port in (*ports.input, *ports.output)}


def test_the_output_has_benchdnns_lines(graph):
    gradient = write("gradient.json", op("ReLUBackward", "0[4] 1[4]", "2"))
    unknown = write("unknown.json", op("Wildcard", "0[4]", "1"))
    status, out, _ = graph(write("relu.json", RELU), gradient, unknown, "--dt=7:f16,0:s8", "--case=relu.json")
    assert status == 1
    assert re.sub(r"\(\d+ ms\)", "(1 ms)", out).splitlines() == [
        "Note: --expected-n-partitions was not checked, as ort-cpu does not report its partitions.",
        "0:PASSED (1 ms) __REPRO: --case=relu.json",
        "1:SKIPPED (op 0 is a gradient op) (1 ms) __REPRO: --case=gradient.json",
        "2:UNIMPLEMENTED (op 0 is of the unknown kind 'Wildcard') (1 ms) __REPRO: --case=unknown.json",
        "Error: in run 3, --dt names tensor 7, which is not in the graph.",
        "3:UNTESTED_FAILED (Rewriter failed) (1 ms) __REPRO: --dt=7:f16 --case=relu.json",
        "4:INVALID_ARGUMENTS (ReLU op 0 cannot take tensor 0 as s8, only as f32, f16, bf16) (1 ms) "
        "__REPRO: --dt=0:s8 --case=relu.json",
        "tests:5 passed:1 skipped:1 mistrusted:0 unimplemented:1 invalid_arguments:1 failed:3 listed:0",
    ]
    assert "partitions was" not in graph("--expected-n-partitions=0", "--case=relu.json")[1]


def test_flags_multiply_and_persist_until_reset(graph):
    flag = write("relu.json", RELU)
    _, out, _ = graph("--dt=f16,bf16", "--in-shapes=,0:3", flag, "--dt=undef", flag, "--reset", "--dt=0:f16", flag)
    assert [repro.removesuffix(flag).strip() for repro in repros(out)] == [
        *("--dt=f16", "--dt=bf16", "--in-shapes=0:3 --dt=f16", "--in-shapes=0:3 --dt=bf16"),
        *("--dt=undef", "--in-shapes=0:3 --dt=undef", "--dt=0:f16"),
    ]
    assert states(out) == ["PASSED"] * 7


def test_timing_outlasts_a_reset(graph, monkeypatch):
    monkeypatch.setattr("narrowcast.tools.onednn.running._TIMING_SECONDS", 0)
    status, out, _ = graph("--mode=P", "--mb=9", "--reset", "--dt=f16", write("relu.json", RELU))
    [(least, mean)] = re.findall(r"^perf,ort-cpu,--mode=P --dt=f16 --case=relu.json,(.+),(.+)$", out, re.MULTILINE)
    assert status == 0
    assert 0 < float(least) <= float(mean)


def test_batches_nest_share_state_and_find_their_files(graph):
    write("cases/ops/relu.json", RELU)
    Path("cases/ops/inner").write_bytes(b"\xef\xbb\xbf--in-shapes=0:2,\\\r\n   0x:3 # --reset\r\n\r\n--case=relu.json")
    Path("cases/outer").write_text("#--mb=x\n--dt=f16 --batch=ops/inner\n--dt=bf16\t--case=relu.json\n")
    status, out, _ = graph("--batch=outer", "--root", "cases")
    assert status == 0
    assert repros(out) == [
        f"--in-shapes={shape} --dt={dtype} --case=relu.json" for dtype in ("f16", "bf16") for shape in ("0:2", "0x:3")
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dt=f16 --case=relu.json --dt=0:f16", "--dt is specified twice with different styles"),
        ("--dt=0:f16 --dt=f16", "--dt is specified twice with different styles"),
        ("--dt=f16,0:f16", "--dt is specified twice with different styles"),
        ("--dt=f16+0:f16", "--dt is specified twice with different styles"),
        ("--dt=0:f16+0:f16", "id 0 is given twice"),
        ("--dt=f33", "Unknown type 'f33'"),
        ("--dt=x:f16", "'x:f16' is not ID:VALUE"),
        ("--in-shapes=0:2xx3", "'2xx3' is not a shape"),
        ("--in-shapes=0:2x3*aa", "'aa' is not a layout"),
        ("--in-shapes=0", "'0' is not ID:VALUE"),
        ("--op-attrs=0:axis", "'axis' has no name or no value"),
        ("--op-kind=0:Relu", "Unknown op kind 'Relu'"),
        ("--tensor-property=0:const", "Unknown property 'const'"),
        ("--attr-fpmath=bf16:yes", "'yes'"),
        ("--mb=-1", "'-1' is not a count"),
        ("--mode=X", "Unknown --mode 'X'"),
        ("--mb", "--mb has no value"),
        ("--shapes=0:1", "Unknown flag '--shapes'"),
        ("--case=absent.json", "no case file 'absent.json'"),
        ("--target=torch-cpu", "torch-cpu does not read"),
        ("--save=relu.json", "is a file"),
    ],
)
def test_a_bad_flag_is_named_before_anything_runs(graph, flags, message):
    flag = write("relu.json", RELU)
    status, out, err = graph(flag, *flags.split(), flag)
    assert (status, out) == (2, "")
    assert message in err


def test_convert_gives_the_same_error_for_mixed_styles(cli):
    _, _, err = cli("convert", "absent.onnx", "--dt", "f16", "--dt", "0:f16", "-o", "out.onnx")
    assert err == cli("graph", "--dt=f16", "--dt=0:f16")[2]


def test_flags_that_apply_to_no_case_are_pointed_out(graph):
    assert "no case to run" in graph("--dt=f16")[2]
    with pytest.warns(match="--dt comes after the last case"):
        assert repros(graph(write("relu.json", RELU), "--dt=f16")[1]) == ["--case=relu.json"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("--reset\n\n--mb=two", "batch, line 3: In --mb=two"),
        ("--batch=batch", "batch, line 1: The batch batch includes itself"),
        ("--mb=1,\\", "batch, line 1: the file ends in a backslash"),
    ],
)
def test_a_bad_batch_is_named_with_its_line(graph, text, message):
    Path("batch").write_text(text)
    status, _, err = graph("--batch=batch")
    assert status == 2
    assert message in err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"graph":\n [,]}', "line 2 column 3"),
        ("[]", "at the top level"),
        ('{"graph": []}', "at graph:"),
        (json.dumps(case(op("ReLU", "0:f64[4]", "1"))), "at graph[0].inputs[0].dtype"),
        (json.dumps(case(op("SoftMax", "0[4]", "1", axis=0))).replace('"value": 0', '"value": "x"'), "attrs.axis"),
        (json.dumps(case(op("Add", "0[4] 2", "1"), op("ReLU", "1", "2"))), "has a cycle"),
        (json.dumps(case(RELU, RELU)), "graph[1]: tensor 1 is already an output of op 0"),
    ],
)
def test_a_malformed_file_is_named_with_the_place(graph, text, message):
    Path("bad.json").write_text(text)
    status, _, err = graph("--case=bad.json")
    assert status == 2
    assert "bad.json" in err
    assert message in err


def test_only_the_inputs_shapes_are_trusted(graph):
    ops = op("End", "1[9]", ""), op("Exp", "1", "2[7x7]"), op("ReLU", "0[4x8]", "1")
    graph("--save=saved", write("case.json", *ops, input_ports=[5, 5], output_ports=[0]))
    assert shapes() == {0: (4, 8), 1: (4, 8), 2: (4, 8)}


@pytest.mark.parametrize(
    ("ops", "flags", "message"),
    [
        (attention(), "--dt=s8", "--dt=s8 cannot retype a whole graph"),
        (QUANTIZED, "--dt=f16", "Dequantize op 0 sets the type of tensor 1"),
        (attention(), "--dt=6:u8", "Add op 2 cannot take tensor 6 as u8"),
        (QUANTIZED, "--dt=0:f8_e4m3", "Dequantize op 0 has a zero point, which tensor 0 cannot take"),
        (attention(), "--in-shapes=2:4x4", "tensor 2, an inner result of MatMul op 0"),
        (attention(), "--in-shapes=8:2x2x15x8", "MatMul op 4 cannot take tensor 8 as 2x2x15x8"),
        (attention(), "--in-shapes=9:2x2", "MatMul op 4 makes tensor 9 as 2x2x16x8"),
        (attention(), "--in-shapes=0:*ab", "the tag ab does not fit tensor 0"),
        (attention(), "--in-shapes=0:99999x99999x16", "the limit is"),
        (attention(), "--op-attrs=9:axis:1", "names op 9"),
        (attention(), "--op-attrs=3:axes:1", "SoftMax op 3 has no attribute 'axes'"),
        (attention(), "--op-attrs=3:axis:last", "SoftMax op 3 cannot take 'last' as axis"),
        (attention(), "--op-attrs=3:axis:4", "SoftMax op 3 cannot take tensor 6 as 2x2x16x16: it has no axis 4"),
        (attention(), "--op-attrs=2:auto_broadcast:none", "Add op 2 cannot take tensor 5"),
        (attention(), "--op-kind=1:ReLU", "Divide op 1, which reads tensor 2, cannot become ReLU"),
        (attention(), "--op-kind=0:Add", "and not MatMul op 0"),
        (CONVOLUTION[1:], "--in-shapes=3:4 --op-kind=0:undef", "Multiply op 0 cannot be deleted"),
        ([op("Add", "0[] 1[]", "2")], "--mb=2", "--mb finds no input"),
        (COMPRESSED, "--op-attrs=0:group_shape:5x1", "DynamicDequantize op 0 cannot take tensor 0"),
        (COMPRESSED, "--op-attrs=0:group_shape:16x1 --in-shapes=1:4x32", "group_shape is 16x1"),
    ],
)
def test_a_rewrite_that_cannot_be_taken_fails_its_case_alone(graph, ops, flags, message):
    flag = write("case.json", *ops, output_ports=[9])
    status, out, _ = graph(*flags.split(), flag, "--reset", write("relu.json", RELU))
    assert status == 1
    assert message in out
    assert states(out) in (["UNTESTED_FAILED", "PASSED"], ["INVALID_ARGUMENTS", "PASSED"])


def test_the_whole_graphs_type_spares_conditions_indices_and_statistics(graph):
    ops = (
        op("LayerNorm", "0[4x8] 1[8] 2[8]", "3 4 5"),
        op("RMSNorm", "3 6[8]", "7"),
        op("Select", "8:boolean[8] 7 9[]", "10"),
        op("GenIndex", "10", "11:s32", axis=0),
        op("Add", "11 12:s32[]", "13:s32"),
        op("End", "10", ""),
    )
    assert graph("--save=saved", "--dt=bf16", write("case.json", *ops))[0] == 0
    assert port_types() == {
        **dict.fromkeys((0, 6, 9, 10), "BFLOAT16"),
        **dict.fromkeys((1, 2, 4, 5), "FLOAT"),
        **{8: "BOOL", 12: "INT32", 13: "INT32"},
    }


def test_single_tensors_turn_int4_into_int8(graph):
    _, out, _ = graph("--save=saved", "--dt=0:undef,0:s8+2:int8", write("case.json", *COMPRESSED))
    assert states(out) == ["PASSED"] * 2
    assert [port_types(number)[0] for number in (0, 1)] == ["INT4", "INT8"]
    assert [int(saved(number)["0"].max()) for number in (0, 1)] == [7, 127]


def test_mb_sets_the_inputs_that_carry_the_batch(graph):
    graph(
        "--save=saved", "--mb=3", write("a.json", *attention()), "--in-shapes=0:9x5x5x3", write("b.json", *CONVOLUTION)
    )
    assert {id: shape[:1] for id, shape in shapes(0).items()} == {**dict.fromkeys((0, 1, 5, 8, 9), (3,)), 3: ()}
    assert {id: shape[0] for id, shape in shapes(1).items()} == {0: 3, 1: 1, 2: 4, 4: 1, 6: 3, 7: 3}


def test_groups_and_scales_follow_each_other(graph):
    flag = write("case.json", *COMPRESSED)
    regrouped, reshaped = "--op-attrs=0:group_shape:16x2", "--in-shapes=1:2x32+2:2x32*ba+77:1"
    _, out, _ = graph("--save=saved", regrouped, flag, "--reset", reshaped, flag)
    assert states(out) == ["PASSED"] * 2
    assert (shapes(0)[1], shapes(0)[2]) == ((2, 16), (2, 16))
    a = {id: array.astype(np.float64) for id, array in saved(1).items()}
    weights = (a["0"] - a["2"].repeat(16, 0)) * a["1"].repeat(16, 0)
    np.testing.assert_allclose(a["5"], a["4"] @ weights, atol=5e-3)


def test_ops_are_swapped_and_deleted(graph):
    flag = write("case.json", op("Exp", "0[8]", "1"), op("Add", "2[8] 1", "3"), op("Abs", "3", "4"))
    leaky = "--op-kind=0:undef+2:LeakyReLU", "--op-attrs=2:alpha:0.5", flag
    graph("--save=saved", *leaky, "--reset", "--op-kind=1:undef+2:Square,1:Subtract+2:undef", flag)
    first, second, third = map(saved, range(3))
    total = first["2"] + first["0"]
    np.testing.assert_allclose(first["4"], np.where(total < 0, total / 2, total), rtol=1e-6)
    np.testing.assert_allclose(second["4"], np.exp(2 * second["0"]), rtol=1e-5)
    np.testing.assert_allclose(third["3"], third["2"] - np.exp(third["0"]), atol=1e-5)


def test_a_constant_is_in_the_model_and_among_the_saved_inputs(graph):
    graph("--save=saved", "--tensor-property=1:undef,2:constant", write("case.json", *CONVOLUTION))
    assert [sorted(port_types(number)) for number in (0, 1)] == [[0, 1, 2, 4, 6, 7], [0, 4, 6, 7]]
    assert shapes(0) == shapes(1)


def test_saving_again_leaves_nothing_of_an_earlier_run(graph):
    graph("--save=saved", flag := write("relu.json", RELU))
    graph("--save=saved", "--dt=0:s8", flag)
    assert not list(Path("saved/0").iterdir())


@pytest.mark.parametrize("ops", [attention("bf16"), COMPRESSED, CONVOLUTION], ids=["bf16", "int4", "f32"])
def test_a_saved_model_works_with_the_other_commands(graph, cli, ops):
    graph("--save=saved", write("case.json", *ops))
    assert all(array.dtype.kind in "fiub" for array in saved().values())
    model, data = "saved/0/model.onnx", ("--data", "saved/0/inputs.npz")
    assert cli("convert", model, "--dt", "f16", *data, "-o", "f16.onnx")[0] == 0
    assert cli("verify", model, "f16.onnx", *data)[0] == 0


def test_a_saved_model_can_be_benchmarked(graph, cli):
    graph("--save=saved", write("case.json", *attention()))
    assert cli("bench", "saved/0/model.onnx", "--data=saved/0/inputs.npz", "--loads=2", "--iterations=2")[0] == 0


class CrashesOnRelu(OrtRuntime):
    def open(self, path, options, threads):
        if b"Relu" in path.read_bytes():
            os._exit(139)
        return super().open(path, options, threads)


def test_a_crash_of_the_runtime_costs_one_case(cli, monkeypatch):
    monkeypatch.setitem(TARGETS, "ort-cpu", on_ort(CrashesOnRelu))
    status, out, _ = cli("graph", "--op-kind=0:ReLU,0:Exp", write("relu.json", RELU))
    assert (status, states(out)) == (1, ["FAILED", "PASSED"])
    assert "the runtime crashed [exit status 139]" in out


def test_an_attribute_that_an_op_lacks_is_ignored_with_a_note(graph):
    status, out, _ = graph(write("c.json", op("RMSNorm", "0[4x8] 1[8]", "2", use_affine=False)))
    assert (status, states(out)) == (0, ["PASSED"])
    assert "has no attribute 'use_affine'" in out
    out = graph("--op-kind=0:Elu,0:Tanh", "--op-attrs=0:alpha:0.5", write("r.json", RELU))[1]
    assert (states(out), out.count("has no attribute 'alpha'")) == (["PASSED"] * 2, 1)


def test_mb_overrules_an_output_shape_too(graph):
    file = write("r.json", RELU, output_ports=[1])
    assert states(graph("--save=saved", "--mb=5", "--in-shapes=0:3x8+1:3x8", file)[1]) == ["PASSED"]
    assert shapes()[1] == (5, 8)


def test_a_long_sum_of_magnitudes_does_not_saturate_the_curve_after_it(graph):
    graph("--save=saved", write("c.json", op("ReduceL1", "0[4x4096]", "1", axes=[1]), op("Tanh", "1", "2")))
    assert saved()["2"].max() < 0.999
