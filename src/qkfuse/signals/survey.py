"""Observes a sampled step's calls of the model, for the signals that measure a model with nothing installed.

An uncompiled model is observed as it trains. Compiled code would compile again for an observer, so such a
model's batch is run once more, uncompiled and with no gradients.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from qkfuse import torch_private
from qkfuse.signals.calls import Call
from qkfuse.signals.observe import Observer
from qkfuse.signals.observe.kernels import flex_in_pieces
from qkfuse.signals.observe.modules import has_weights, module_paths
from qkfuse.signals.signal import Measurement, Signal, Step, Subject
from qkfuse.signals.tallies import Tallies, find_blocks

_MOST_CALLS = 8  # of one module, in one step
_SMALL_INPUT, _SHARE_OF_ROWS = 512, 4
_OWN_KEYS = (
    "the logits on other ranks' keys, under context parallel: the max logit and the entropy leave them out"
)


class Found(NamedTuple):
    """What was found on one rank, or on any. It tells every rank which shapes to send."""

    layers: dict[str, tuple[int, int]]
    """Their heads and KV heads."""
    routers: dict[str, int]
    """Their experts."""
    missed: dict[str, str]
    called: list[str]
    """The modules whose calls were kept."""
    needs_replay: bool


class Survey(Signal):
    """It measures nothing itself, and comes before the signals that read its `tallies`."""

    def __init__(self) -> None:
        self.tallies, self.found = Tallies({}), Found({}, {}, {}, [], False)
        self.saw_a_call = False
        """On every rank, in the latest sampled step."""
        self._sampled = self._needs_replay = self._has_trained = False
        self._calls: Counter[nn.Module] = Counter()

    def attach(self, subject: Subject) -> None:
        super().attach(subject)
        subject.calls.observers.append(self._around)

    def begin(self, step: Step) -> None:
        self._sampled = step.sampled
        if step.sampled:
            self._has_trained, self._calls = False, Counter()
            model, engine = self.subject.model, self.subject.engine
            self._paths = module_paths(model)
            parts = engine.entries() if engine.is_pipeline else [model]
            blocks = [x for part in parts for x in find_blocks(part) or filter(has_weights, part.children())]
            self.tallies = Tallies({block: self._paths[block] for block in blocks})
        else:
            self.tallies.log_z.clear()  # it holds the step's inputs

    def _around(self, call: Call) -> AbstractContextManager[None] | None:
        return self._observing(call) if self._sampled else None

    @contextmanager
    def _observing(self, call: Call) -> Iterator[None]:
        # A pass in evaluation mode counts only if the step has no other: some runs train in that mode.
        trains = call.training or self.subject.model.training
        counts = trains or not self._has_trained
        if counts and trains and not self._has_trained:
            self._has_trained, self.tallies, self._calls = True, Tallies(self.tallies.blocks), Counter()
        if counts and not self._needs_replay:
            self._calls[call.module] += 1
            self._needs_replay = torch_private.is_inside_compiled_call() or any(
                map(_must_not_be_observed, self.subject.engine.outermost.modules())
            )
        if not counts or self._needs_replay or self._calls[call.module] > _MOST_CALLS:
            yield
            return
        observer = self._observer(Observer, call)

        def step_aside() -> None:
            self._needs_replay = True
            observer.stop()

        with torch_private.on_entering_compiled_code(step_aside), observer:
            yield

    def _observer(self, kind: type[Observer], call: Call, rows: int | None = None) -> Observer:
        self.tallies.begin_call(call, rows)
        return kind(self.subject.model, self.tallies)

    def measure(self, step: Step) -> Sequence[Measurement]:
        if not step.sampled:
            return ()
        ranks = self.subject.engine.replicas
        calls: dict[str, Call] = {}
        names = {module: name for name, module in self.subject.model.named_modules()}  # stages share a path
        for call in sorted(self.subject.calls.of_step, key=lambda call: not call.training):
            calls.setdefault(names.get(call.module, ""), call)
        if any(call.in_context_parallel for call in calls.values()):
            self.tallies.unmeasured("attention", _OWN_KEYS)
        by_rank = ranks.gather_objects(self._found_here(list(calls)))
        # A sharded model's passes hold collectives, so all ranks make the same ones, or none.
        common = [path for path in by_rank[0].called if all(path in each.called for each in by_rank)]
        if common and any(each.needs_replay for each in by_rank):
            self._replay([calls[path] for path in common])
            by_rank = ranks.gather_objects(self._found_here(common))
        self.saw_a_call = bool(common)
        self.found = Found({}, {}, {}, common, self._needs_replay)
        for each in by_rank:
            self.found.layers.update(each.layers)
            self.found.routers.update(each.routers)
            self.found.missed.update(each.missed)
        return ()

    def _found_here(self, called: list[str]) -> Found:
        layers = {path: probe.shape for path, probe in self.tallies.layers.items()}
        routers = {path: load.counts.shape[1] for path, load in self.tallies.routers.items()}
        return Found(layers, routers, self.tallies.missed, called, self._needs_replay)

    def _replay(self, calls: list[Call]) -> None:
        """Of a large batch only the first rows, if the model takes that. It saves time and memory."""
        engine = self.subject.engine
        # Where a pass holds collectives, a failure on one rank alone would leave the others waiting.
        is_whole = engine.replicas.count == 1 or any(
            isinstance(x, DistributedDataParallel) for x in engine.outermost.modules()
        )
        for in_part in (True, False) if is_whole else (False,):
            self.tallies = Tallies(self.tallies.blocks)
            rows = [_rows_to_replay(call) if in_part else None for call in calls]
            for call, count in zip(calls, rows, strict=True):
                if (error := self._run_again(call, count)) is not None and count is not None:
                    break
                if error is not None:
                    why = f"all or part of it, since it failed when run again uncompiled ({error!r:.200})"
                    self.tallies.unmeasured(self._paths[call.module], why)
            else:
                return

    def _run_again(self, call: Call, rows: int | None) -> Exception | None:
        try:
            with warnings.catch_warnings(), torch.no_grad(), self.subject.calls.replaying():
                warnings.simplefilter("ignore")  # such as FlexAttention's, that it is not compiled
                with self._observer(_Replay, call, rows):
                    call.run(None if rows is None else slice(rows))
        except Exception as error:  # noqa: BLE001, since the training pass was sound
            return error.with_traceback(None)
        return None


class _Replay(Observer):
    def run(self, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if getattr(func, "__name__", None) == "flex_attention":
            return flex_in_pieces(func, *args, **kwargs)
        return func(*args, **kwargs)


def _must_not_be_observed(module: nn.Module) -> bool:
    """A frozen `nn.MultiheadAttention` has a kernel of its own, which it gives up when it is observed."""
    is_frozen = isinstance(module, nn.MultiheadAttention) and not module.training
    return is_frozen or torch_private.compiled_inner(module) is not None


def _rows_to_replay(call: Call) -> int | None:
    inputs, rows = [x for x in call.inputs().values() if x.ndim], call.rows()
    if rows <= 2 or inputs[0].numel() <= _SMALL_INPUT or inputs[0].ndim < 2:
        return None
    return max(rows // _SHARE_OF_ROWS, 2)
