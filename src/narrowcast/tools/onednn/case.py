"""A case as data: ops, tensors, and the ways in which a run of it can be refused."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

Shape = tuple[int, ...]


class CaseError(Exception):
    """The case breaks a rule of the format. It costs that run alone."""


class RewriteError(CaseError):
    """The flags cannot be applied to this case."""


class UnknownKindError(CaseError):
    """The case has an op that the format does not describe."""


@dataclass
class Tensor:
    dtype: str
    shape: Shape | None
    """None until it is inferred."""
    property: str = "undef"


@dataclass
class Op:
    id: int
    kind: str
    attrs: dict[str, Any]
    inputs: list[int]
    outputs: list[int]

    def __str__(self) -> str:
        return f"{self.kind} op {self.id}"


@dataclass
class Case:
    ops: list[Op]
    """Each comes after those that it reads."""
    tensors: dict[int, Tensor]
    declared_outputs: frozenset[int] = field(default_factory=frozenset)
    fpmath: str = "strict"

    def shape(self, tensor: int) -> Shape:
        shape = self.tensors[tensor].shape
        if shape is None:
            raise CaseError(f"the shape of the input tensor {tensor} is unknown; give it with --in-shapes")
        return shape

    def dtype(self, tensor: int) -> str:
        return self.tensors[tensor].dtype

    def producers(self) -> dict[int, Op]:
        return {tensor: op for op in self.ops for tensor in op.outputs}

    def readers(self) -> dict[int, list[Op]]:
        found = defaultdict(list)
        for op in self.ops:
            for tensor in dict.fromkeys(op.inputs):
                found[tensor].append(op)
        return found

    def inputs(self) -> list[int]:
        produced = self.producers()
        return sorted({tensor for op in self.ops for tensor in op.inputs if tensor not in produced})

    def outputs(self) -> list[int]:
        readers = self.readers()
        return sorted(t for t in self.producers() if not readers[t] or any(op.kind == "End" for op in readers[t]))


def shape_text(shape: Shape) -> str:
    return "x".join(map(str, shape)) or "scalar"
