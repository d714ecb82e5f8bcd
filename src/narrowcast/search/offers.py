"""The whole-model recipes that a search has yet to build, the likeliest winners first."""

from __future__ import annotations

from collections.abc import Sequence

from narrowcast.search.recipes import Offer
from narrowcast.search.trial import Trial, milliseconds

_REACH = 1.6
"""One runtime's int8 recipes share their kernels, so none is this much faster than another."""


class Offers:
    def __init__(self, offers: Sequence[Offer], has_float_convs: bool = False) -> None:
        self._has_float_convs = has_float_convs
        self._waiting = list(offers)
        self._built: dict[object, list[Trial]] = {}

    def take_firsts(self) -> list[Offer]:
        """Each target's likeliest."""
        firsts = {target.name: (target, recipe) for target, recipe in reversed(self._waiting)}
        return self._take([offer for offer in self._waiting if offer in firsts.values()])

    def take_hopeful(self, to_beat: float, most: int | None = None) -> list[Offer]:
        """Those that could take under `to_beat` milliseconds. The others wait, in case that one fails."""
        return self._take([offer for offer in self._waiting if self._could_beat(offer, to_beat)][:most])

    def note_built(self, offer: Offer, trial: Trial) -> None:
        self._built.setdefault(self._kind(offer), []).append(trial)

    def _could_beat(self, offer: Offer, to_beat: float) -> bool:
        alike = [milliseconds(trial) for trial in self._built.get(self._kind(offer), ()) if trial.latency]
        return min(alike, default=0) < _REACH * to_beat

    def _take(self, offers: list[Offer]) -> list[Offer]:
        self._waiting = [offer for offer in self._waiting if offer not in offers]
        return offers

    def _kind(self, offer: Offer) -> object:
        """A dynamic recipe quantizes layers that a static one cannot, and convolutions as MatMuls use other kernels."""
        target, recipe = offer
        as_matmuls = self._has_float_convs and recipe.convs_as_matmuls
        return target.name, recipe.activations, recipe.weights, recipe.floats, as_matmuls
