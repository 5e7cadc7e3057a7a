"""`qkfuse.watch` on a pipeline's schedule, whose ranks meet only between its passes.

A `Loop` learns of a step inside the forward and backward passes, where the stages wait for each other.
"""

import gc
from collections.abc import Callable, Iterable, KeysView, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from qkfuse.engines.pipeline_private import PipelineSchedule, stages_of
from qkfuse.integrations.script import saves
from qkfuse.integrations.script.handle import Handle
from qkfuse.integrations.script.models import trained_by, without_overlap
from qkfuse.supervisor.pipeline import PipelineWatch
from qkfuse.supervisor.supervisor import clip_factor


class PipelineLoop(Handle):
    """The script need not keep it: the schedule does."""

    watch: PipelineWatch

    def __init__(
        self,
        schedule: PipelineSchedule,
        optimizers: Sequence[Optimizer],
        run_dir: Path | None,
        options: dict[str, Any],
        max_grad_norm: float | None = None,
        failed: Callable[[Exception], None] | None = None,
    ) -> None:
        """With `failed`, an error ends the watching and goes there, and not to the script."""
        self.run_dir, self.max_grad_norm, self.failed = run_dir, max_grad_norm, failed
        self.watch = PipelineWatch(schedule, optimizers, run_dir=run_dir, scaler=_live_scaler(), **options)
        self.optimizers = self.watch.engine.optimizers
        self._stepped: set[Optimizer] | None = None
        """The optimizers that have had their turn in the step that was judged. None between steps."""
        self._norm: Tensor | None = None
        """Of this rank's gradients as the schedule left them, before the script clips them."""
        self._started = self._busy = self._closed = False
        self.watch.before_passes = self._event(self._before_passes)
        self.watch.after_passes = self._event(self._after_passes)
        self.watch.wrapped.callback(setattr, self, "_closed", True)
        self._hooks = [
            hook
            for each in self.optimizers
            for hook in (
                each.register_step_pre_hook(self._event(self._before_update)),
                each.register_step_post_hook(self._event(self._after_update)),
                each.register_state_dict_post_hook(self._event(self._save)),
            )
        ]

    def close(self) -> None:
        self.watch.close()
        for hook in self._hooks:
            hook.remove()

    def _event(self, handle: Callable[..., None]) -> Callable[..., None]:
        @torch.compiler.disable
        def event(*args: Any) -> None:
            if self._busy or self._closed:  # a snapshot takes the optimizers' state too
                return
            self._busy = True
            try:
                handle(*args)
            except Exception as error:
                if self.failed is None:
                    raise
                # torch may be going through the hooks, so they come off later.
                self._closed, self.watch.before_passes = True, self.close
                self.failed(error)
            finally:
                self._busy = False

        return event

    def _before_passes(self) -> None:
        if not self._started:  # by now the script has loaded any checkpoint
            self._started = True
            saves.resume(self.watch, self.run_dir)
        elif self._stepped is not None:
            self._finish()
        elif self.watch.has_micro_batches:
            self._after_passes()
            assert self._norm is not None
            if not self.watch.ranks.gather(self._norm.reshape(1).float()).any():
                self.watch.drop_step()  # the script has cleared the gradients, as it does to drop a bad batch

    def _after_passes(self) -> None:
        self._norm = self.watch.engine.gradient_norms(self.watch.ranks.device)[0]

    def _before_update(self, *_: object) -> None:
        """On a skipped step the gradients become None, so that the optimizers do nothing."""
        if self._stepped is not None or self._norm is None or not self.watch.has_micro_batches:
            return
        engine = self.watch.engine
        self.result = self.watch.judge(self._norm.maximum(engine.gradient_norms(engine.ranks.device)[0]))
        self._stepped = set()
        if self.max_grad_norm and not self.result.skipped:
            engine.scale_gradients(clip_factor(self.result.scalars["grad_norm"], self.max_grad_norm))

    def _after_update(self, optimizer: Optimizer, *_: object) -> None:
        if self._stepped is not None:
            self._stepped.add(optimizer)
            if len(self._stepped) == len(self.optimizers):
                self._finish()

    def _finish(self) -> None:
        self._stepped = None
        self.result = self.watch.finish()

    def _save(self, optimizer: Optimizer, *_: object) -> None:
        if self.run_dir is not None and self.watch.ranks.leads and self.result and self._stepped is None:
            saves.keep(self.run_dir, optimizer, self.watch.state_dict())


def optimizers_of(schedule: PipelineSchedule, known: Iterable[Optimizer]) -> list[Optimizer]:
    """Those that train this rank's stages, in the order of their weights. Not one that only wraps others."""
    places = {weight: place for place, weight in enumerate(weights_of(schedule))}
    found = {each: trained_by([each]) & places.keys() for each in known if not _wraps_others(each)}
    first = {each: min(map(places.__getitem__, held)) for each, held in found.items() if held}
    return without_overlap(sorted(first, key=first.__getitem__))


def weights_of(schedule: PipelineSchedule) -> KeysView[int]:
    """The ids of this rank's, in order."""
    return dict.fromkeys(id(x) for stage in stages_of(schedule) for x in stage.submod.parameters()).keys()


def _wraps_others(optimizer: Optimizer) -> bool:
    values = (value if isinstance(value, list) else [value] for value in vars(optimizer).values())
    return any(isinstance(item, Optimizer) for items in values for item in items)


def _live_scaler() -> GradScaler | None:
    scalers = (each for each in gc.get_objects() if issubclass(type(each), GradScaler))
    return next((scaler for scaler in scalers if scaler.is_enabled()), None)
