"""A folder of checkpoints that a kill, a full disk or damage cannot spoil. See docs/checkpoints.md."""

import hashlib
import json
import logging
import math
import os
import pickle
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

import torch

from qkfuse.checkpoint.manifests import CHECKPOINT_VERSION, MANIFEST, Checkpoint, damaged, find, seal, serial
from qkfuse.checkpoint.retention import good_loss, to_delete
from qkfuse.checkpoint.state import State, Trained, check_fits, from_version_1
from qkfuse.distributed.ranks import Ranks
from qkfuse.errors import InputError, RunError
from qkfuse.files import flush, staged
from qkfuse.nn.split import is_sharded

_LEFTOVERS = (".*-step-*.partial", ".unfinished", ".discarded")  # of a killed save, also of version 1


class Checkpoints:
    def __init__(self, folder: str | os.PathLike[str], trained: Trained, ranks: Ranks) -> None:
        self.folder, self.trained, self.ranks = Path(folder).absolute(), trained, ranks
        self.claimed = False
        """Whether this run has saved to the folder, or resumed from it."""

    def newest_first(self) -> list[Checkpoint]:
        """Those that lead to the newest. A later step from before a resume went back is not among them."""
        line: list[Checkpoint] = []
        for checkpoint in self.ranks.leader(lambda: find(self.folder)):
            if not line or checkpoint.step <= line[-1].step:
                line.append(checkpoint)
        return line

    def save(self, supervisor: State, own: State, facts: State, keep: int) -> Path:
        """`own` is this rank's alone. `facts` go into the manifest."""
        with ExitStack() as staging:  # the first rank's
            target, draft = self.ranks.leader(lambda: self._begin(facts, staging))
            state = self.trained.state_dict()
            shards: dict[str, torch.Tensor] = {}
            for name, (holder, key, _) in self.trained.slots(state, state).items():
                if is_sharded(value := holder[key]):
                    shards[name] = value
                    holder[key] = torch.empty(value.shape, dtype=value.dtype, device="meta")
            if layout := self.trained.layout():
                state, own, facts = {}, {**own, "state": state}, {**facts, "layout": layout}
            self.ranks.each(lambda: self._write(draft, {**state, "supervisor": supervisor}, own))
            self._exchange(shards, draft, save=True)
            files = self.ranks.leader(
                lambda: [p.relative_to(draft).as_posix() for p in draft.rglob("*") if p.is_file()]
            )
            fingerprint = sum(self.ranks.each(self.trained.fingerprint))
            manifest = {
                "version": CHECKPOINT_VERSION,
                **facts,
                "ranks": self.ranks.count,
                "fingerprint": fingerprint if math.isfinite(fingerprint) else None,
                "sha256": self._digests(draft, files, written=True),
            }
            self.ranks.leader(lambda: self._commit(draft, manifest, staging, keep))
        return target

    def read(self, checkpoint: Checkpoint) -> tuple[State, State]:
        """The checked state, and this rank's own part, or the first rank's if it had none."""
        path, manifest = checkpoint.path, checkpoint.manifest
        if (layout := manifest.get("layout")) != self.trained.layout():
            there, here = (each or "plain torch, DDP or FSDP2" for each in (layout, self.trained.layout()))
            raise InputError(f"{path} was saved under {there}, and cannot be loaded under {here}.")
        for name, digest in self._digests(path, list(manifest["sha256"]), written=False).items():
            if digest != manifest["sha256"][name]:
                raise damaged(path, f"{name} {'is missing' if digest is None else 'has changed'}")
        known = self.ranks.rank < manifest["ranks"]
        try:
            state = torch.load(path / "state.pt", "cpu", weights_only=True)
            own = torch.load(path / f"rank-{self.ranks.rank if known else 0}.pt", "cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise damaged(path, "it holds more than tensors and plain values") from error
        if not known:
            own["random"] = None  # two ranks must not draw the same numbers
        state |= own.pop("state", {})
        live, shards = self.trained.state_dict(), {}
        if manifest["version"] == 1:
            state = from_version_1(state, live)
        self.ranks.each(lambda: check_fits(state, live))
        for name, (holder, key, weight) in self.trained.slots(state, live, manifest["version"]).items():
            if isinstance(value := holder[key], torch.Tensor) and value.is_meta:
                if is_sharded(weight) and weight.shape == value.shape:
                    shards[name] = holder[key] = torch.empty_like(weight, dtype=value.dtype)
                else:
                    shards[name] = holder[key] = torch.empty_like(value, device="cpu")
        self._exchange(shards, path, save=False)
        return state, own

    def set_aside(self, checkpoint: Checkpoint) -> None:
        """Renames it, so that `resume` passes over it and nothing is lost."""

        def rename() -> None:
            names = (self.folder / f"undone-{number}" for number in count(1))
            with _tidying(checkpoint):
                checkpoint.path.rename(next(name for name in names if not name.exists()))

        self.ranks.leader(rename)

    def _begin(self, facts: State, staging: ExitStack) -> tuple[Path, Path]:
        with self._writing():
            saved = find(self.folder)
            if saved and saved[0].path == self.folder:
                raise InputError(f"{self.folder} is a checkpoint: save to the folder that holds it.")
            # A run that starts again takes its record's id at its first step, perhaps after a save.
            owners = {c.manifest["run_id"] for c in saved if c.error is None}
            if owners and facts["run_id"] not in owners and not self.claimed:
                raise RunError(
                    f"{self.folder} holds another run's checkpoints: resume it, or save elsewhere."
                )
            for leftover in [path for pattern in _LEFTOVERS for path in self.folder.glob(pattern)]:
                shutil.rmtree(leftover, ignore_errors=True)
            target = self.folder / f"{serial(saved[0].path) + 1 if saved else 1:04d}-step-{facts['step']}"
            draft = staging.enter_context(staged(target))
            draft.mkdir(parents=True)
        return target, draft

    def _write(self, draft: Path, state: State, own: State) -> None:
        files = {f"rank-{self.ranks.rank}.pt": own} | ({"state.pt": state} if self.ranks.leads else {})
        for name, content in files.items():
            try:
                with self._writing(), (draft / name).open("wb") as file:
                    torch.save(content, file)
                unsafe = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(draft / name))
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                unsafe = str(error)
            if unsafe:
                raise InputError(
                    f"A checkpoint holds only tensors and plain Python values, so that it loads safely. "
                    f"Found in {'`extra`' if content is own else 'an optimizer or scheduler'}: {unsafe}."
                )

    def _exchange(self, shards: dict[str, torch.Tensor], path: Path, save: bool) -> None:
        if not any(self.ranks.gather_objects(bool(shards))):  # a pipeline may shard only some stages
            return
        from qkfuse.checkpoint.shards import exchange_shards  # slow to import

        exchange_shards(shards, path, self.ranks, save=save)

    def _digests(self, path: Path, names: list[str], written: bool) -> dict[str, str | None]:
        def digest(name: str) -> str | None:
            if not (path / name).is_file():
                return None
            with self._writing("write" if written else "read"):
                if written:
                    flush(path / name)
                with (path / name).open("rb") as file:
                    return hashlib.file_digest(file, "sha256").hexdigest()

        mine = sorted(names)[self.ranks.rank :: self.ranks.count]
        shares = self.ranks.each(lambda: {name: digest(name) for name in mine})
        return {name: value for share in shares for name, value in share.items()}

    def _commit(self, draft: Path, manifest: State, staging: ExitStack, keep: int) -> None:
        with self._writing():
            manifest["good_loss"] = good_loss(manifest, find(self.folder))
            (draft / MANIFEST).write_text(json.dumps({**manifest, "seal": seal(manifest)}, indent=1))
            flush(draft / MANIFEST)
            staging.close()
            flush(self.folder)
        for old in to_delete(find(self.folder), keep):
            with _tidying(old):  # renamed first, so that a kill leaves no half of it in sight
                shutil.rmtree(old.path.rename(self.folder / f".{old.path.name}.partial"))

    @contextmanager
    def _writing(self, action: str = "write") -> Iterator[None]:
        try:
            yield
        except RunError:
            raise
        except (OSError, RuntimeError) as error:  # torch.save turns a failed write into a RuntimeError
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            reason = getattr(cause, "strerror", None) or cause
            raise RunError(
                f"Cannot {action} a checkpoint in {self.folder}: {reason}. "
                "The earlier checkpoints are untouched."
            ) from error


@contextmanager
def _tidying(checkpoint: Checkpoint) -> Iterator[None]:
    """An old checkpoint that cannot be moved, as in a read-only folder, is no reason to stop the run."""
    try:
        yield
    except OSError as error:
        logging.getLogger("qkfuse").warning("Cannot clear away %s: %s", checkpoint.path, error.strerror)
