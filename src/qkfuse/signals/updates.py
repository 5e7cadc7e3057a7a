"""What the optimizer did to each tensor, from a few hundred of its entries: no weight is copied whole."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from qkfuse.distributed.gradients import joined
from qkfuse.engines import Shard
from qkfuse.signals.signal import Measurement, Reading, Report, Signal, Step

_ENTRIES = 512


class UpdateSignal(Signal):
    """`update_ratio` is the update's RMS over the weights'. `adam_rms` is √mean(g² / v): near 1 while Adam's
    second moment is up to date, and far above it just before a spike (arXiv 2304.13013).
    `moments_lost` is the share of second moments that fell faster than by β2 a step, which no update does."""

    latest: tuple[int, Tensor] | None = None
    """The last step that was measured, and the second moments after it."""

    def before_update(self, step: Step) -> None:
        self.before = self._sample()

    def measure_update(self, step: Step) -> Iterator[Measurement]:
        engine = self.subject.engine
        (weights, sizes, moments), (new_weights, _, new_moments) = self.before, self._sample()
        del self.before
        device = weights.device
        owner = (
            torch.arange(len(sizes), device="cpu")
            .repeat_interleave(torch.tensor(sizes, device="cpu"))
            .to(device)
        )
        groups = zip(engine.groups(), engine.grouped_parameters(), strict=True)
        betas = [group.get("betas", (0, 0))[1] for group, parameters in groups for _ in parameters]
        beta = torch.tensor([float(each) for each in betas], device="cpu").to(device)[owner]
        counts = (state.get("step") for each in engine.optimizers for state in each.state.values())
        steps = torch.as_tensor(next((count for count in counts if count is not None), torch.nan)).to(device)
        # The gradient that Adam saw, after any clipping, shows in how its second moment moved.
        squares = ((new_moments - beta * moments) / (1 - beta)).clamp(min=0)
        has_moment = new_moments > 0
        ratios = (squares * (1 - beta**steps) / new_moments).where(has_moment, 0)
        change = new_weights - weights
        then, earlier = self.latest or (step.number, moments)
        if then >= step.number or earlier.shape != moments.shape:
            then, earlier = step.number, moments
        fallen = moments < earlier * beta ** (step.number - then) / 2
        self.latest = step.number, new_moments
        columns = [
            weights.square(),
            new_weights.square(),
            change.square(),
            change == 0,
            change == change,
            ratios,
            has_moment,
            fallen,
        ]
        sums = weights.new_zeros(len(columns), len(sizes)).index_add_(1, owner, torch.stack(columns))
        yield Measurement("sums", sums, "sum", engine.parameter_names())
        yield Measurement("optimizer_steps", steps, "min")

    def report(self, step: Step, readings: Mapping[str, Reading], report: Report) -> None:
        if not readings:
            return
        before, after, change, unchanged, entries, ratios, moments, fallen = readings["sums"].values
        columns = {
            "update_ratio": (change / before.maximum(after)).sqrt(),
            "adam_rms": (ratios / moments).sqrt(),
        }
        for name, values in columns.items():
            pairs = zip(readings["sums"].paths, values.tolist(), values.isfinite().tolist(), strict=True)
            if by_path := {path: value for path, value, known in pairs if known}:
                report.by_path[name], report.scalars[name] = by_path, max(by_path.values())
        if entries.any() and any(self.subject.engine.learning_rates()):
            report.scalars["unchanged_share"] = float(unchanged.sum() / entries.sum())
        if fallen.any():
            report.scalars["moments_lost"] = float(fallen.sum() / entries.sum())
        if (steps := readings["optimizer_steps"].values).isfinite():
            report.scalars["optimizer_steps"] = float(steps)

    def _sample(self) -> tuple[Tensor, list[int], Tensor]:
        engine = self.subject.engine
        shards, moments = engine.shards(), []
        weights = [sample_weight(shard) for shard in shards]
        for shard, weight in zip(shards, weights, strict=True):
            squares = shard.state.get("exp_avg_sq")
            moment = _entries(squares) if isinstance(squares, Tensor) else weight[:0]
            moments.append(moment if moment.numel() == weight.numel() else torch.zeros_like(weight))
        device = engine.ranks.device
        return joined(weights, device), list(map(Tensor.numel, weights)), joined(moments, device)


def sample_weight(shard: Shard) -> Tensor:
    """A view of some of its entries, which is empty if it is frozen."""
    return (
        _entries(shard.weight)
        if shard.parameter.requires_grad
        else torch.empty(0, device=shard.weight.device)
    )


def _entries(piece: Tensor) -> Tensor:
    if type(piece) not in (Tensor, nn.Parameter) or not piece.is_floating_point():  # quantised, or complex
        return torch.empty(0, device=piece.device)
    entries, stride = piece.flatten(), piece.numel() // _ENTRIES | 1  # an odd one does not stay in a column
    return entries if stride == 1 else entries[::stride]
