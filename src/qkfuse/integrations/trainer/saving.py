"""Adds the supervisor's state to a Trainer's checkpoints, and spares the last good ones from its limit."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from torch import nn
from transformers import Trainer
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import sort_checkpoints

from qkfuse.checkpoint.manifests import Checkpoint
from qkfuse.checkpoint.retention import good_loss, to_delete
from qkfuse.distributed.wrappers import replaced
from qkfuse.integrations.trainer import private
from qkfuse.integrations.transformers.model import installation_of
from qkfuse.runlog.locate import checkpoints_in
from qkfuse.supervisor import Watch

STATE_KEY = "qkfuse"


class Saved(TypedDict):
    """Our entry in a checkpoint's trainer_state.json. The values are JSON."""

    watch: dict[str, Any]
    plan: NotRequired[dict[str, object]]
    health: NotRequired[dict[str, Any]]
    fuses: NotRequired[list[dict[str, object]]]
    """The first release stored this in place of those two."""


def saved_state(trainer_state: dict[str, Any]) -> Saved | None:
    """The supervisor's state, unless a run that was not supervised has only carried it along."""
    saved = (trainer_state.get("stateful_callbacks") or {}).get(STATE_KEY)
    return saved if saved is not None and saved["watch"]["steps"] == trainer_state["global_step"] else None


def trainer_state_in(checkpoint: Path) -> dict[str, Any] | None:
    """The Trainer writes its state last, so a save that was killed has none, or half of one."""
    try:
        return json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes())
    except (FileNotFoundError, ValueError):
        return None


class Saving:
    """Wraps a Trainer's `save_model` and its checkpoints."""

    def __init__(self, trainer: Trainer, current_watch: Callable[[], Watch | None]) -> None:
        self.trainer, self.current_watch = trainer, current_watch
        self._limit: int | None = None
        """The user's `save_total_limit`, while the Trainer's own is switched off."""
        private.wrap(trainer, "save_checkpoint", self._save_checkpoint)
        private.wrap(trainer, "save_model", self._save_model)

    def _save_checkpoint(self, save: Callable[..., None], model: nn.Module, trial: object) -> None:
        trainer, watch = self.trainer, self.current_watch()
        if watch is None:
            save(model, trial)
            return
        folder = private.checkpoint_folder(trainer, trial)
        installation = installation_of(private.model_of(trainer))
        health = watch.health() | {"finite": watch.engine.broken_weight() is None}
        entries = vars(trainer.state)["stateful_callbacks"]
        before = entries.get(STATE_KEY)  # of the last save, or of the checkpoint that was resumed
        health["good_loss"] = good_loss(health, [] if before is None else [_described(folder, before)])
        plan = {} if installation is None else installation.plan.to_dict()
        entries[STATE_KEY] = Saved(watch=watch.state_dict(), plan=plan, health=health)
        limit = trainer.args.save_total_limit
        with replaced(trainer.args, save_total_limit=None), replaced(self, _limit=limit):
            save(model, trial)
        if trainer.args.should_save and limit is not None and limit > 0:
            for path in _surplus(folder, health, limit, trainer.state.best_model_checkpoint):
                shutil.rmtree(path, ignore_errors=True)

    def _save_model(self, save: Callable[..., None], *args: object, **kwargs: object) -> None:
        """It stores the training arguments, which must be the user's."""
        limit = self._limit or self.trainer.args.save_total_limit
        with replaced(self.trainer.args, save_total_limit=limit):
            save(*args, **kwargs)


def _surplus(folder: Path, health: dict[str, Any], limit: int, best: str | None) -> list[Path]:
    """What the Trainer would delete, less this run's last good checkpoints and those from further on."""
    states = ((path, saved_state(trainer_state_in(path) or {})) for path in reversed(checkpoints_in(folder)))
    own = [
        _described(path, saved)
        for path, saved in states
        if saved and saved["watch"]["run_id"] == health["run_id"]
    ]
    reached = [checkpoint for checkpoint in own if checkpoint.step <= health["step"]]
    ahead = [checkpoint.path for checkpoint in own if checkpoint.step > health["step"]]
    # The newest `limit` are left to the Trainer's rule, by which the best checkpoint is one of them.
    doomed = to_delete(reached, limit) if reached else []
    spared = [checkpoint.path for checkpoint in reached[:1] + reached[limit:] if checkpoint not in doomed]
    oldest_first = map(Path, sort_checkpoints(str(folder), use_mtime=True, best_model_checkpoint=best))
    candidates = [path for path in oldest_first if path not in ahead][:-limit]
    return [path for path in candidates if path not in spared and (best is None or path != Path(best))]


def _described(path: Path, saved: Saved) -> Checkpoint:
    """As the rules for a Supervisor's checkpoints read it."""
    guard = saved["watch"]["guard"]
    health = saved.get("health") or {
        "step": saved["watch"]["steps"],
        "bad_steps": guard["counts"]["bad_in_a_row"],
        "loss_level": guard["rule"]["level"],
        "loss_noise": guard["rule"]["sigma"],
    }
    return Checkpoint(path, {**health, "fingerprint": 0.0 if health.get("finite", True) else None})
