"""One run: the training loop under a `Supervisor`."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

import qkfuse
from qkfuse.errors import InputError
from qkfuse.lab.experiment import DTYPES, RESCUE, Arm, Experiment
from qkfuse.lab.plan import Plan
from qkfuse.lab.ranks import Placement
from qkfuse.lab.results import Result
from qkfuse.runlog import RECORD_NAME
from qkfuse.supervisor import RunStopped

Watcher = Callable[[int, float], bool]
"""Is given each step and its loss, and returns whether to go on."""

_SAMPLES = 50
_LONGEST_GAP = 100  # steps between samples, and between snapshots


def lr_share(experiment: Experiment, steps_done: int) -> float:
    """Linear warm-up, a level stretch until `decay_from`, and a cosine to zero."""
    if steps_done < experiment.warmup:
        return (steps_done + 1) / experiment.warmup
    begin = max(experiment.warmup, round(experiment.decay_from * experiment.steps))
    progress = max(steps_done - begin, 0) / max(experiment.steps - begin, 1)
    return (1 + math.cos(math.pi * progress)) / 2


@dataclass
class Progress:
    """What a checkpoint holds besides the Supervisor's own state."""

    initial_loss: float
    val_loss: float = math.nan
    batches: int = 0
    """Batches drawn. A rollback takes steps back but not this, so the run goes on with new data."""
    timed_batches: int = 0
    seconds: float = 0.0


class Trainer:
    def __init__(self, plan: Plan, arm: Arm, folder: Path, ranks: Placement) -> None:
        self.plan, self.arm, self.folder, self.ranks = plan, arm, folder, ranks
        self.experiment = experiment = plan.experiment
        self.batches = plan.batches()
        per_rank = math.ceil(experiment.batch / ranks.count)
        self.micro_batches = math.ceil(per_rank / (experiment.micro_batch or per_rank))
        if self.micro_batches * ranks.count > experiment.batch:
            raise InputError(
                f"A batch of {experiment.batch} cannot give each of {ranks.count} ranks "
                f"{self.micro_batches} micro-batches. Raise batch or micro_batch."
            )

        for kind in (np.float32, np.float64):
            np.finfo(kind)  # NumPy before 2.4 works these out once, and warns if denormals are flushed then
        torch.set_flush_denormal(True)  # a collapsed softmax is full of them, and a CPU is slow on each
        if ranks.device.type == "cuda":
            torch.cuda.set_device(ranks.device)
        dtype = getattr(torch, DTYPES[experiment.dtype])
        self.autocast = partial(torch.autocast, ranks.device.type, dtype, enabled=dtype != torch.float32)
        self.bare_model = plan.build_model(arm)
        self.model = ranks.parallelize(self.bare_model)
        if experiment.compile:
            self.model.compile()
        torch.manual_seed(arm.seed + (ranks.rank + 1 << 20))  # dropout: alike in all arms, not on all ranks

        groups = qkfuse.param_groups(self.model, experiment.independent_decay / arm.lr)
        optimizer = torch.optim.AdamW(groups, arm.lr, experiment.betas, fused=True)
        on_spike = RESCUE if arm.is_rescued else experiment.on_spike
        snapshot_every = min(max(experiment.steps // 20, 1), _LONGEST_GAP)
        self.supervisor = qkfuse.Supervisor(
            self.model,
            optimizer,
            total_steps=experiment.steps,
            scheduler=torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: lr_share(experiment, step)),
            scaler=torch.amp.GradScaler(ranks.device.type) if dtype == torch.float16 else None,
            max_grad_norm=experiment.clip,
            on_spike=on_spike,
            snapshot_every=snapshot_every if on_spike == "rollback" else None,
            sample_every=min(max(experiment.steps // _SAMPLES, 1), _LONGEST_GAP),
            run_dir=folder,
            dtype=dtype,
            metadata={
                "name": experiment.label(arm),
                **{"recipe": arm.recipe, "lr": arm.lr, "seed": arm.seed},
                "pretrained": experiment.pretrained,
            },
        )
        extra = self.supervisor.resume()
        if extra is None:  # the folder is this experiment's, and holds no result
            self.supervisor.watch.restart(finished_too=True)
        self.progress = Progress(**extra) if extra else Progress(self.evaluate())

    def run(self, watcher: Watcher, *, keep_weights: bool) -> Result | None:
        """Trains to the end, or until the guard stops the run. None if the watcher asked for a pause."""
        experiment, supervisor = self.experiment, self.supervisor
        save_every = experiment.checkpoint_every or min(max(experiment.steps // 5, 10), 1000)
        warm = False
        try:
            while supervisor.steps < experiment.steps:
                start = time.perf_counter()
                loss = self.step()
                if warm:  # a process's first step loads and compiles kernels
                    self.progress.timed_batches += 1
                    self.progress.seconds += time.perf_counter() - start
                warm, done = True, supervisor.steps
                last = done == experiment.steps
                if last or (done and done % experiment.eval_every == 0):
                    self.progress.val_loss = self.evaluate()
                    supervisor.record(val_loss=self.progress.val_loss)
                pause = not watcher(done, loss) and not last
                is_due = keep_weights if last else done % save_every == 0
                if is_due or pause:
                    supervisor.save(asdict(self.progress))
                if pause:
                    return None
        except RunStopped as stop:
            return self.result(math.nan, str(stop))
        return self.result(self.progress.val_loss, None)

    def step(self) -> float:
        """One optimizer step. Every rank draws the whole batch and takes its share."""
        windows = self.batches.training(self.arm.seed, self.progress.batches, self.experiment.batch)
        self.progress.batches += 1
        pieces = np.array_split(windows, self.micro_batches * self.ranks.count)
        uneven = len(pieces[0]) != len(pieces[-1])
        for index, piece in enumerate(pieces[self.ranks.rank :: self.ranks.count], 1):
            with self.ranks.accumulating(self.model, more_to_come=index < self.micro_batches):
                tokens = len(piece) * self.experiment.context if uneven else None
                self.supervisor.backward(self.loss(piece), tokens=tokens)
        return self.supervisor.step().loss

    def loss(self, windows: np.ndarray) -> torch.Tensor:
        with self.autocast():
            return self.plan.loss(self.model, torch.from_numpy(windows).to(self.ranks.device))

    @torch.no_grad()
    def evaluate(self) -> float:
        """Cross-entropy on the held-out text, which each rank reads in full."""
        windows = self.batches.validation(self.experiment.eval_tokens)
        size = self.experiment.batch // (self.micro_batches * self.ranks.count)
        self.model.eval()
        pieces = np.split(windows, range(size, len(windows), size))
        total = torch.stack([self.loss(piece).float() * len(piece) for piece in pieces]).sum()
        self.model.train()
        return total.item() / len(windows)

    def result(self, val_loss: float, stop_reason: str | None) -> Result:
        """The first rank, which wrote the record, reads it back and judges it."""
        result = None
        if self.ranks.rank == 0:
            progress, tokens = self.progress, self.experiment.batch * self.experiment.context
            result = Result.of(
                self.arm,
                qkfuse.diagnose(self.folder / RECORD_NAME),
                val_loss=val_loss,
                initial_loss=progress.initial_loss,
                stop_reason=stop_reason,
                tokens_per_second=tokens * progress.timed_batches / progress.seconds
                if progress.seconds
                else None,
                device=self.ranks.device.type,
            )
        return self.ranks.from_first(result)
