"""Ready values for `op_type_dict` and `op_name_dict`. The floats are whole rules; the rest set one part of a rule."""

from __future__ import annotations


def _float(dtype: str) -> dict[str, dict[str, list[str]]]:
    return {part: {"dtype": [dtype]} for part in ("weight", "activation")}


def _integer(dtype: str, scheme: str, algorithm: str, granularity: str) -> dict[str, list[str]]:
    return {"dtype": [dtype], "scheme": [scheme], "algorithm": [algorithm], "granularity": [granularity]}


FP32 = _float("fp32")
BF16 = _float("bf16")
INT8_SYM_MINMAX_PERCHANNEL = _integer("int8", "sym", "minmax", "per_channel")
INT8_SYM_MINMAX_PERTENSOR = _integer("int8", "sym", "minmax", "per_tensor")
INT8_SYM_KL_PERCHANNEL = _integer("int8", "sym", "kl", "per_channel")
INT8_SYM_KL_PERTENSOR = _integer("int8", "sym", "kl", "per_tensor")
UINT8_ASYM_MINMAX_PERCHANNEL = _integer("uint8", "asym", "minmax", "per_channel")
UINT8_ASYM_MINMAX_PERTENSOR = _integer("uint8", "asym", "minmax", "per_tensor")
UINT8_ASYM_KL_PERCHANNEL = _integer("uint8", "asym", "kl", "per_channel")
UINT8_ASYM_KL_PERTENSOR = _integer("uint8", "asym", "kl", "per_tensor")
