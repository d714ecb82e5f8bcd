"""The work that a result leaves out, for its report."""

from __future__ import annotations

from narrowcast.quantization.network import Network
from narrowcast.search.objective import Objective
from narrowcast.search.outcome import Outcome
from narrowcast.search.trial import Trial
from narrowcast.store.report import Figure, LessWorkRecord, PrunedBlock


def describe_less_work(outcome: Outcome, network: Network, objective: Objective) -> LessWorkRecord | None:
    winner, plan = outcome.winner, outcome.winner.plan
    if not (plan.unpadding or plan.is_fitted):
        return None
    blocks = {block.name: block for block in network.blocks()} if plan.cuts else {}
    pruned = [
        PrunedBlock(layer=cut.block, kind=block.kind, before=block.units, after=block.units - len(cut.removed))
        for cut in plan.cuts
        if cut.removed and (block := blocks[cut.block])
    ]
    label_free = outcome.final.distance if outcome.guarded and outcome.final else None
    return LessWorkRecord(
        text=" ".join(filter(None, [_unpadded_text(winner), _fitted_text(outcome, pruned, network, objective)])),
        unpadding=("pack" if plan.unpadding.pack else "trim") if plan.unpadding else None,
        fills=dict(plan.unpadding.fills) if plan.unpadding else {},
        pruned=pruned,
        merges=dict(plan.merges),
        hard_swishes=[fit.layer for fit in plan.hard_swishes],
        fitted_samples=len(winner.fit.samples) if winner.fit else 0,
        label_free_loss=Figure.of(label_free),
        unfitted=outcome.unfitted.record() if plan.is_fitted and outcome.unfitted else None,
    )


def _unpadded_text(winner: Trial) -> str:
    if (unpadding := winner.plan.unpadding) is None:
        return ""
    fills = " and ".join(f"{fill:g} in {name}" for name, fill in unpadding.fills)
    return f"It skips padding, whose positions hold {fills}." if fills else "It skips padding."


def _fitted_text(outcome: Outcome, pruned: list[PrunedBlock], network: Network, objective: Objective) -> str:
    winner, steps = outcome.winner, []
    if not winner.plan.is_fitted:
        return ""
    for kind, words in (("heads", "attention heads"), ("channels", "FFN channels")):
        if removed := sum(block.before - block.after for block in pruned if block.kind == kind):
            total = sum(block.units for block in network.blocks() if block.kind == kind)
            steps.append(f"{removed} of {total} {words} are pruned")
    if winner.plan.merges:
        steps.append(f"{sum(count for _, count in winner.plan.merges)} tokens are merged")
    if winner.plan.hard_swishes:
        steps.append(f"{len(winner.plan.hard_swishes)} of {len(network.silus())} SiLUs are computed as hard-swish")
    text = f"It was fitted to the samples: {', and '.join(steps) or 'its weights are refitted'}."
    if outcome.ending == "replayed":
        return text
    if outcome.guarded and outcome.final and (distance := outcome.final.distance):
        text += f" Its label-free loss is {distance.value:.2%}, on samples that the fit never saw."
    else:
        text += " As asked, it was judged only on data like theirs."
    if winner.fit and winner.fit.is_fed:
        text += " Its score may be too kind, as evaluate feeds some samples that it was fitted to."
    if other := outcome.unfitted:
        ratio = objective.cost(other) / objective.cost(winner)
        cost = f"is {ratio:.2f} times as large" if objective.for_size else f"takes {ratio:.2f} times as long"
        text += f" The best without that is {other}, which {cost}."
    return f"{text} If your data changes, run `narrowcast check`."
