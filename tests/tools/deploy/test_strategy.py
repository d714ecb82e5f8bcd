"""The strategy file, in both of its forms."""

import pytest

from narrowcast import InputError
from narrowcast.runtimes.registry import TARGETS
from narrowcast.tools.deploy import ipu_config
from narrowcast.tools.deploy.devices import devices_here
from narrowcast.tools.deploy.patterns import PATTERNS
from narrowcast.tools.deploy.strategy import CustomOp, Strategy, read_strategy

from deploying import compiled, hurry
from graphs import mlp
from places import ROOT

IPU = """ipu_device_num,2
ipu_micro_batch_size, 3
ipu_enable_pipelining,TRUE
ipu_batches_per_step,4
ipu_enable_fp16,1
ipu_replica_num,5
ipu_available_memory_proportion,0.25
ipu_enable_half_partial,False
ipu_enable_model_runtime_executor , tRuE
ipu_custom_ops_info,[[custom_relu, Relu, custom.ops, 1], [b, B, custom.ops, 1]]
ipu_custom_patterns,[[AccumulatePriorityPattern, false],[fuse_gelu, 0]]
"""
TOML = """format = 1
num_devices = 2
micro_batch_size = 3
pipelining = true
batches_per_step = 4
precision = "f16"
replicas = 5
available_memory_proportion = 0.25
half_partials = false
queued = true
custom_ops = [{op = "custom_relu", name = "Relu", domain = "custom.ops", version = 1}, ["b", "B", "custom.ops", 1]]
[patterns]
fuse_gelu = false
"""


@pytest.fixture
def read(tmp_path):
    def call(text):
        (tmp_path / "strategy").write_bytes(text.encode())
        return read_strategy(tmp_path / "strategy")

    return call


@pytest.mark.parametrize(
    "saved",
    [
        str,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: f"\n# mine\n{text}\n\n".replace("\n", " \n"),
    ],
)
def test_both_forms_say_the_same(read, saved):
    (ours, silent), (theirs, warnings) = read(saved(TOML)), read(saved(IPU))
    assert ours == theirs
    assert (ours.devices_needed, ours.in_flight, ours.micro_batch_size, ours.precision) == (10, 4, 3, "f16")
    assert ours.custom_ops[0] == CustomOp(op="custom_relu", name="Relu", domain="custom.ops", version=1)
    assert (silent, ["AccumulatePriorityPattern" in warning for warning in warnings]) == ([], [True])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("replica = 2", "unknown key 'replica'. Did you mean replicas"),
        ("ipu_device_num = 2", "Did you mean num_devices"),
        ("[strategy]\nreplicas = 2", "unknown key 'strategy'"),
        ("replicas = 0", "sets replicas to 0. Give a whole number"),
        ("replicas = true", "sets replicas to True"),
        ("replicas = 1.5", "sets replicas to 1.5"),
        ("replicas = 64\nnum_devices = 64", "over 1024"),
        ("queued = 'yes'", "Give true or false"),
        ("format = 2", "upgrade narrowcast"),
        ("devices = []", "sets devices"),
        ("devices = [0, [1]]", "sets devices"),
        ("device_memory = 'lots'", "512 MiB"),
        ("device_memory = true", "512 MiB"),
        *(
            (f"device_memory = '{size}'", "with no comma")
            for size in ("1,024 MiB", "1,5 GB", "1,000,000", "2 GB 512 MB", "1.5", "1.024.000 kB", "8 GB/s", "2*4 GB")
        ),
        ("ipu_available_memory_proportion,0,5", "to '0,5'"),
        ("available_memory_proportion = 0", r"\(0, 1\]"),
        ("available_memory_proportion = 1.1", r"\(0, 1\]"),
        ("available_memory_proportion = nan", r"\(0, 1\]"),
        (
            "pipelining = true\nnum_devices = 3\nbatches_per_step = 2",
            r"batches_per_step \(2\) is below num_devices \(3",
        ),
        ("patterns = {fuse_all = true}", "Unknown pattern 'fuse_all'"),
        ("custom_ops = [['a', 'b']]", "an op, a name, a domain and a version"),
        ("custom_ops = [['a', 'b', 'c', 1], ['a', 'd', 'c', 1]]", "'a' twice"),
        ("replicas: 2", "is not TOML"),
        ("ipu_device_num,2\nipu_devices,2", "Line 2 .* unknown key 'ipu_devices'"),
        ("My config\nipu_device_num,2", "Line 1 .* unknown key 'myconfig'"),
        ("ipu_device_num,two", "sets ipu_device_num to 'two'"),
        ("ipu_device_num,inf", "sets ipu_device_num to inf"),
        ("ipu_device_num,1\nipu_device_num,2", "second value"),
        ("ipu_enable_fp16,ture", "Give true, 1, false or 0"),
        ("ipu_custom_ops_info,[[a, b, c]]", "op, name, domain, version"),
        ("ipu_enable_pipelining,1\nipu_device_num,2\nipu_batches_per_step,1", "ipu_batches_per_step .* ipu_device_num"),
    ],
)
def test_a_fault_is_named(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_paths_are_taken_from_the_file_and_sizes_have_units(read, tmp_path):
    strategy, _ = read("op_library = 'ops.so'\ncache_dir = 'cache'\ndevice_memory = '1.5 GiB'")
    assert (strategy.libraries, strategy.cache_dir) == ([str(tmp_path / "ops.so")], str(tmp_path / "cache"))
    assert strategy.device_memory == 3 * 2**29


def test_a_setting_without_effect_says_so(tmp_path, monkeypatch):
    hurry(monkeypatch)
    strategy = """replicas = 2\nbatches_per_step = 4\nhalf_partials = true\ncustom_ops = [["Absent", "A", "b", 1]]
        patterns = {transpose_keys_late = true, fuse_gelu = true, split_gemms = true}"""
    warnings = compiled(tmp_path, mlp(), strategy)[1]["warnings"]
    idle = ("batches_per_step", "micro_batch_size", "half_partials", "'Absent'", "transpose_keys_late")
    assert [sum(word in warning for warning in warnings) for word in (*idle, "share", "gelu", "gemms")] == [1] * 7 + [0]
    assert compiled(tmp_path, mlp(), "micro_batch_size = 2")[1]["warnings"] == []


@pytest.mark.parametrize(
    ("size", "count"), [("1024", 1024), ("'1024'", 1024), ("' 2gb '", 2 * 10**9), ("'.5 KiB'", 512), ("'8 MiB'", 2**23)]
)
def test_a_size_is_read_whole(read, size, count):
    assert read(f"device_memory = {size}")[0].device_memory == count


def test_devices_are_counted_grouped_or_listed(monkeypatch):
    def cores(devices, each=None):
        return [device.cpus for device in devices_here(TARGETS["ort-cpu"], devices, each)]

    monkeypatch.setattr("narrowcast.tools.deploy.devices.usable_cpus", lambda: [0, 1, 2, 3, 4])
    monkeypatch.setattr("narrowcast.measure.cores.usable_cpus", lambda: [0, 1, 2, 3, 4])
    monkeypatch.setattr("narrowcast.measure.cores._core_of", str)
    assert cores(None) == [(0,), (1,), (2,), (3,), (4,)]
    assert (cores(None, 2), cores(1, 2), cores(None, 6)) == ([(0, 1), (2, 3)], [(0, 1)], [])
    assert (cores([4, 3, 1, 0], 2), cores([[4, 2], [8, 9]])) == ([(4, 3), (1, 0)], [(4, 2)])
    with pytest.raises(InputError, match=r"the cores \[2\], but each must have 2"):
        cores([0, 1, 2], 2)


def test_a_gpu_is_chosen_by_its_runtime_s_option():
    def options(name):
        return devices_here(TARGETS[name], [3, 1], None)[0].options

    assert options("ort-cuda") == {"ep.cudaexecutionprovider.device_id": "3"}
    assert list(options("ort-tensorrt").values()) == ["3", "3"]
    assert options("openvino-gpu") == {"DEVICE_ID": "3"}


def test_every_key_and_pattern_is_documented():
    page = (ROOT / "docs/deploy.md").read_text(encoding="utf-8")
    assert [key for key in (*Strategy.model_fields, *ipu_config.KEYS, *PATTERNS) if f"`{key}`" not in page] == []
