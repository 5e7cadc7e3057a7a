"""Runs one micro-batch through a pipeline again, a stage at a time, for the post-mortem and the rescue.

The schedule's own `eval` will not do: it rescales the gradients, and an error in one stage hangs the others.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from qkfuse.engines.pipeline import PipelineEngine
from qkfuse.errors import RunError
from qkfuse.nn.split import is_sharded
from qkfuse.signals.calls import Call
from qkfuse.signals.tensors import map_tensors, named_tensors
from qkfuse.supervisor.locate import first_broken


@dataclass(eq=False, kw_only=True)
class PipelineCall(Call):
    """One micro-batch's way through all the stages. Its `args` are empty unless this rank has the first."""

    engine: PipelineEngine
    by_stage: dict[int, Call]
    """This rank's calls, without the activations that they received."""
    loss_of: Callable[[Any], Tensor] | None
    """Of the last stage's output."""
    batch_rows: int

    def rows(self) -> int:
        return self.batch_rows

    def run(self, rows: slice | None = None) -> dict[str, Tensor]:
        """Every rank calls it, and gets its pipeline's loss, or the same error."""
        engine, output = self.engine, None
        for index in range(engine.own_stages[0].num_stages):
            error = None
            try:
                output = self._run_stage(index, output) if index in self.by_stage else None
            except Exception as failure:  # noqa: BLE001, since the other ranks are waiting
                output, error = None, repr(failure)
            # Over all ranks: those that shard one stage must stop at the same place.
            outcomes = engine.ranks.gather_objects((error, first_broken(output) is not None))
            errors, broken = zip(*outcomes, strict=True)
            if any(errors):
                raise RunError(f"Stage {index} cannot be run again: {next(filter(None, errors))}")
            if any(broken):  # so that the stages after it are not blamed
                return {"loss": torch.tensor(torch.nan, device=self.device)}
            output = engine.stages.broadcast_object(map_tensors(output, Tensor.cpu), engine.holder_of(index))
            output = map_tensors(output, lambda tensor: tensor.to(self.device))
        assert isinstance(output, Tensor)
        return {"loss": output.reshape(())}

    def _run_stage(self, index: int, received: Any) -> Any:
        """The last stage gives the loss."""
        call = self.by_stage[index]
        output = replace(call, args=received).run() if index else call.run()
        if index == self.engine.own_stages[0].num_stages - 1:
            assert self.loss_of is not None
            with torch.autocast(call.device.type, call.autocast, enabled=call.autocast is not None):
                loss = self.loss_of(output)
            return loss.full_tensor() if is_sharded(loss) else loss
        output = tuple(output) if isinstance(output, tuple | list) else (output,)
        # A traced stage may send its outputs to any later stage, in any order.
        is_traced = isinstance(call.module, torch.fx.GraphModule)
        if any(is_sharded(x) for _, x in named_tensors(output)) or (is_traced and len(output) > 1):
            raise RunError("only the schedule knows how to send its outputs")
        return output
