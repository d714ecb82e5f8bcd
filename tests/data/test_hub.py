"""Hub names, against a hub and a cache that are set up here."""

import os

import huggingface_hub
import numpy as np
import onnx
import pytest
from huggingface_hub import constants, errors

import narrowcast
from narrowcast.data import hub
from narrowcast.data.samples import SampleReader
from narrowcast.data.signature import TensorSpec
from narrowcast.errors import InputError
from narrowcast.models.model import open_model
from narrowcast.runtimes.context import Context

from graphs import normal, parse

COMMIT = "1" * 40


class Response:
    request = None

    def __init__(self, status):
        self.status_code, self.headers = status, {}


def answered(status):
    """As the client reports a status for which the server gave no reason."""
    error = errors.LocalEntryNotFoundError("not in the cache")
    error.__cause__ = errors.HfHubHTTPError(f"status {status}", response=Response(status))
    return error


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (folder := tmp_path / "cache/models--a--b/snapshots" / COMMIT).mkdir(parents=True)
    (folder.parents[1] / "refs").mkdir()
    (folder.parents[1] / "refs/main").write_text(COMMIT)
    return folder


@pytest.fixture
def serve(snapshot, monkeypatch):
    def call(*files, otherwise=404):
        def download(repository, file, revision="main"):
            if file not in files:
                raise answered(otherwise)
            return f"{repository}/{revision}/{file}"

        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)

    return call


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("a/b", "a/b/main/model.onnx"),
        ("a/b/text/x.onnx", "a/b/main/text/x.onnx"),
        ("a/b@v2", "a/b/v2/model.onnx"),
        ("a/b@refs/pr/3/text/x.onnx", "a/b/refs/pr/3/text/x.onnx"),
        ("a/b@my%2Fbranch/", "a/b/my/branch/model.onnx"),
    ],
)
def test_a_name_gives_the_file_and_the_revision(serve, name, file):
    serve("model.onnx", "text/x.onnx")
    assert hub.model_file(f"hf://{name}").as_posix() == file


@pytest.mark.parametrize("name", ["hf://name", "hf://a/b@", "hf://a@v/b"])
def test_what_is_no_hub_name_is_refused(name):
    with pytest.raises(InputError, match="not a hub name"):
        hub.model_file(name)


@pytest.mark.parametrize(
    ("path", "beside_model", "file"),
    [
        ("", False, "tokenizer.json"),
        ("text/tokenizer.json", False, "text/tokenizer.json"),
        ("text/other.json", False, "text/other.json"),
        ("text", False, "text/tokenizer.json"),
        ("text/onnx/x.onnx", True, "text/tokenizer.json"),
        ("onnx/x.onnx", True, "tokenizer.json"),
    ],
)
def test_the_path_in_a_name_is_kept(serve, path, beside_model, file):
    serve("tokenizer.json", "text/tokenizer.json", "text/other.json")
    assert hub.tokenizer_file(f"hf://a/b@v2/{path}", beside_model).as_posix() == f"a/b/v2/{file}"
    with pytest.raises(InputError, match=r"no tokenizer\.json at"):
        hub.tokenizer_file("hf://a/b/typo/tokenizer.json", False)


def test_the_rest_of_an_export_lies_beside_the_file_that_was_chosen(serve):
    serve("model.onnx", "encoder_model.onnx", "onnx/encoder_model.onnx")
    assert hub.sibling("hf://a/b@v2", "encoder_model.onnx") == "hf://a/b@v2/encoder_model.onnx"


@pytest.mark.parametrize("offline", [True, False])
def test_a_cached_onnx_file_is_used_when_the_hub_is_out_of_reach(snapshot, serve, offline):
    for name in ("model.onnx", "config.json", "model.safetensors"):
        (snapshot / name).touch()
    if not offline:
        serve(otherwise=503)
    assert not hub.is_pretrained("hf://a/b", or_beside_onnx=False)
    assert hub.model_file("hf://a/b") == snapshot / "model.onnx"


def test_only_a_file_that_is_absent_gives_way_to_another(serve, snapshot):
    serve("config.json")
    assert hub.is_pretrained("hf://a/b", or_beside_onnx=False)
    serve("config.json", "model.onnx", otherwise=503)
    with pytest.raises(InputError, match=r"Cannot download onnx/model\.onnx .*503"):
        hub.is_pretrained("hf://a/b", or_beside_onnx=False)
    (absent := snapshot.parents[1] / ".no_exist" / COMMIT / "onnx").mkdir(parents=True)
    (absent / "model.onnx").touch()
    assert hub.model_file("hf://a/b").as_posix() == "a/b/main/model.onnx"


def test_a_failed_download_does_not_change_the_preprocessing(serve, tmp_path):
    serve(otherwise=503)
    (tmp_path / "a.png").touch()
    with pytest.raises(InputError, match=r"Cannot download preprocessor_config\.json"):
        list(SampleReader(tmp_path / "a.png", [TensorSpec("x", np.dtype("f"), (1, 3, 6, 8))], {}, "hf://a/b"))


@pytest.fixture
def shared_blobs(snapshot, tmp_path):
    """A model and its weights, each a link to the repository's blob, which is a link into the shared store."""
    model = parse("g (float[n, 32] x) => (float[n, 32] y) { y = MatMul(x, w) }", w=normal(32, 32))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    (blobs := snapshot.parents[1] / "blobs").mkdir()
    for name in ("model.onnx", "weights"):
        (stored := tmp_path / "cache/blobs" / name[:2] / name).parent.mkdir(parents=True)
        (tmp_path / name).rename(stored)
        (blobs / name).symlink_to(os.path.relpath(stored, blobs))
        (snapshot / name).symlink_to(f"../../blobs/{name}")
    return snapshot


@pytest.mark.parametrize("by_name", [True, False])
def test_weights_in_the_shared_store_load_on_every_runtime(shared_blobs, tmp_path, target, by_name):
    network = open_model(f"hf://a/b@{COMMIT}" if by_name else shared_blobs / "model.onnx", Context(tmp_path)).network
    (found,) = target.runtime.open(network.runnable, target.capabilities.float_options, 1)({"x": normal(2, 32)})
    np.testing.assert_allclose(found, normal(2, 32) @ normal(32, 32), atol=1e-4)


def test_a_link_out_of_the_cache_is_still_refused(shared_blobs, tmp_path):
    (tmp_path / "private").write_bytes(bytes(4096))
    (shared_blobs / "weights").unlink()
    (shared_blobs / "weights").symlink_to(tmp_path / "private")
    with pytest.raises(narrowcast.InputError, match="leads outside its folder"):
        open_model("hf://a/b", Context(tmp_path))
