"""Loading a PyTorch model that `fit` saved."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from narrowcast.compat._modules import load_module
from narrowcast.compat._notices import no_effect
from narrowcast.errors import InputError
from narrowcast.models.artifact import open_artifact
from narrowcast.store.folder import REPORT

__all__ = ["load"]


def load(
    checkpoint_dir: str | os.PathLike[str],
    model: Any = None,
    layer_wise: bool = False,
    history_cfg: Any = None,
    **kwargs: Any,
) -> Any:
    """An nn.Module that is called like the original. It has the `config` of a Hugging Face `model`."""
    folder = Path(checkpoint_dir).expanduser().absolute()
    if not (folder / REPORT).is_file() and any(
        (folder / name).is_file() for name in ("best_model.pt", "pytorch_model.bin")
    ):
        raise InputError(f"{folder} was not saved by narrowcast. Run fit on the float model, and save its result.")
    if not (target := open_artifact(folder).saved.target).startswith("torch-"):
        raise InputError(f"{folder} holds a model for {target}, not for PyTorch. Open it with narrowcast.load.")
    config = getattr(model, "config", None)
    unused = {"model": model if config is None else None, "layer_wise": layer_wise, "history_cfg": history_cfg}
    for name, value in (unused | kwargs).items():
        if value is not None and value is not False:
            no_effect(f"The {name} given to load", "the folder holds the whole model")
    return load_module(folder, config)
