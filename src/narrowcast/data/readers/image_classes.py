"""What the common image processors of transformers do with their settings, in the terms of our options."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from narrowcast.data.readers.preprocessor import Preprocessor

FILTERS = ("nearest", "Lanczos", "bilinear", "bicubic", "box", "Hamming")  # in the order of Pillow's numbers
_INCEPTION = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_OPENAI = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
_BICUBIC, _CROPS, _SHORTER = {"resample": 3}, {"do_center_crop": True, "crop_size": 224}, {"default_to_square": False}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "Beit": {"size": 224, "crop_size": 224, **_BICUBIC, **_INCEPTION},
    "Bit": {"size": 224, **_SHORTER, **_BICUBIC, **_CROPS, **_OPENAI},
    "Blip": {"size": 384, **_BICUBIC, **_OPENAI},
    "CLIP": {"size": 224, **_SHORTER, **_BICUBIC, **_CROPS, **_OPENAI},
    "ConvNext": {"size": 384, "crop_pct": 224 / 256, **_SHORTER, **_BICUBIC, **_INCEPTION},
    "DeiT": {"size": 256, **_BICUBIC, **_CROPS, **_INCEPTION},
    "Detr": {"size": 800, "max_size": 1333, **_SHORTER, **_IMAGENET},
    "Levit": {"size": 224, **_SHORTER, **_BICUBIC, **_CROPS, **_IMAGENET},
    "MobileNetV1": {"size": 256, **_SHORTER, **_CROPS, **_INCEPTION},
    "MobileNetV2": {"size": 256, **_SHORTER, **_CROPS, **_INCEPTION},
    "MobileViT": {"size": 224, **_SHORTER, **_BICUBIC, **_CROPS, "crop_size": 256, "do_flip_channel_order": True},
    "PoolFormer": {"size": 224, "crop_pct": 0.9, **_SHORTER, **_BICUBIC, **_CROPS, **_IMAGENET},
    "Segformer": {"size": 512, **_IMAGENET},
    "Siglip": {"size": {"height": 224, "width": 224}, **_SHORTER, **_BICUBIC, **_INCEPTION},
    "ViT": {"size": 224, **_INCEPTION},
}
"""For each class, the settings that its file may leave out."""
_READ_ONLY_BY = {
    "crop_pct": ("ConvNext", "PoolFormer"),
    "max_size": ("Detr",),
    "do_flip_channel_order": ("MobileViT",),
    "do_flip_channels": (),
}
_IGNORED_BY = {"image_mean": ("MobileViT",), "image_std": ("MobileViT",), "do_center_crop": ("Detr", "Segformer")}
_CONVNEXT_SQUARE_FROM = 384


def is_known(preprocessor: Preprocessor) -> bool:
    """Whether `stated_steps` gives all that transformers would do."""
    settings = preprocessor.settings
    if preprocessor.family == "timm":
        return True
    size = settings.get("size")
    is_unusual = settings.get("pad_size") or settings.get("use_square_size") or "max_height" in str(size)
    return not preprocessor.class_name or (preprocessor.family in _DEFAULTS and not is_unusual)


def stated_steps(preprocessor: Preprocessor) -> dict[str, Any]:
    family = preprocessor.family
    if family == "timm":
        return _timm_steps(preprocessor.settings)
    config = _DEFAULTS.get(family, {}) | {
        key: value
        for key, value in preprocessor.settings.items()
        if _is_read(key, family) and (value is not None or key.startswith("do_"))  # a null switch is off
    }
    stated: dict[str, Any] = {"resample": range(len(FILTERS)).index(config.get("resample", 2))}
    if config.get("do_resize", True) and config.get("size"):
        stated |= _read_resizing(config, family)
    if config.get("do_center_crop") and config.get("crop_size"):
        stated["crop"] = _height_and_width(config["crop_size"])
    stated["pixel_scale"] = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    if config.get("do_normalize", True):
        stated |= {name: config[f"image_{name}"] for name in ("mean", "std") if config.get(f"image_{name}")}
    if config.get("do_flip_channel_order") or config.get("do_flip_channels"):
        stated["channel_order"] = "bgr"
    return stated


def _timm_steps(config: Mapping[str, Any]) -> dict[str, Any]:
    """timm's transform for evaluation."""
    size, mode = tuple(config.get("input_size", (3, 224, 224))[-2:]), config.get("crop_mode") or "center"
    if mode == "border" or (mode != "squash" and size[0] != size[1]):
        raise ValueError(f"timm's crop_mode {mode} at {size[0]}x{size[1]} is not known here")
    grown = tuple(int(side / (config.get("crop_pct") or 0.875)) for side in size)
    return {
        "resize": grown if mode == "squash" else grown[0],
        "crop": size,
        "rounds_crop": True,
        "resample": [name.lower() for name in FILTERS].index(config.get("interpolation") or "bicubic"),
        **{name: config.get(name) or _IMAGENET[f"image_{name}"] for name in ("mean", "std")},
    }


def _is_read(key: str, family: str) -> bool:
    """Files carry keys that their class never looks at. In a file without a class, every key counts."""
    if family not in _DEFAULTS:
        return True
    return family in _READ_ONLY_BY.get(key, (family,)) and family not in _IGNORED_BY.get(key, ())


def _read_resizing(config: Mapping[str, Any], family: str) -> dict[str, Any]:
    size, share = config["size"], config.get("crop_pct")
    if isinstance(size, int) and (share or not config.get("default_to_square", True)):
        size = {"shortest_edge": size, "longest_edge": config.get("max_size")}
    if not (isinstance(size, dict) and size.get("shortest_edge")):
        height, width = _height_and_width(size)
        if family == "PoolFormer":
            return {"resize": int(height / share) if height == width else (int(height / share), int(width / share))}
        return {"resize": (height, width)}
    side = int(size["shortest_edge"])
    if family == "Levit":
        return {"resize": int(256 / 224 * side)}
    if family == "ConvNext" and side >= _CONVNEXT_SQUARE_FROM:
        return {"resize": (side, side)}
    if share:
        return {"resize": int(side / share), "crop": None if family == "PoolFormer" else side}
    return {"resize": side, "longest": int(size.get("longest_edge") or 0) or None}


def _height_and_width(size: Any) -> Any:
    if isinstance(size, dict):
        return size["height"], size["width"]
    return (size, size) if isinstance(size, int) else size
