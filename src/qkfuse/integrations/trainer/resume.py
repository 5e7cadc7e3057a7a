"""What a Trainer's resume needs beyond its own: a whole checkpoint, and the same model."""

import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Literal, Protocol

from torch import nn
from torch.optim.optimizer import Optimizer, StateDict
from transformers import Trainer
from transformers.trainer import TRAINER_STATE_NAME

from qkfuse.errors import InputError
from qkfuse.fuses import Fuses, Plan
from qkfuse.integrations.trainer import factors, private
from qkfuse.integrations.trainer.saving import Saved, saved_state, trainer_state_in
from qkfuse.integrations.transformers.model import ModelInstallation, installation_of
from qkfuse.integrations.transformers.record import MODEL_TYPE, RECORD_FILE, Record
from qkfuse.nn import Attention
from qkfuse.nn.state import ExactState
from qkfuse.runlog.locate import checkpoints_in
from qkfuse.supervisor.watch import peak_learning_rates


class _LoadReport(Protocol):
    missing_keys: list[str]


class Loading:
    """Wraps each of a Trainer's loads from a checkpoint."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.learning_rates_asked: list[float] = []
        """The optimizer's own, from before the checkpoint replaced them."""
        private.wrap(trainer, "load_weights", self._load_weights)
        private.wrap(trainer, "load_optimizer", self._load_optimizer)
        private.wrap(trainer, "load_best", self._load_best)

    def under_deepspeed(self) -> AbstractContextManager[None]:
        enabled = self.trainer.is_deepspeed_enabled
        return private.around_deepspeed_load(self._load_deepspeed) if enabled else nullcontext()

    def _load_deepspeed(
        self, load: Callable[..., None], engine: nn.Module, checkpoint: str, **kwargs: object
    ) -> None:
        """One call loads the weights and the optimizer, for a resume or for the best model."""
        self.learning_rates_asked = peak_learning_rates([private.torch_optimizer(self.trainer)])
        with self._checked(Path(checkpoint)):
            load(engine, checkpoint, **kwargs)

    def _load_weights(
        self, load: Callable[..., None], checkpoint: str, *args: object, **kwargs: object
    ) -> None:
        with self._checked(Path(checkpoint)):
            load(checkpoint, *args, **kwargs)

    def _load_best(self, load: Callable[[], None]) -> None:
        best = Path(str(self.trainer.state.best_model_checkpoint))
        with nullcontext() if self.trainer.is_deepspeed_enabled else self._checked(best):
            load()

    def _load_optimizer(self, load: Callable[[str | None], None], checkpoint: str | None) -> None:
        if self.trainer.is_deepspeed_enabled:  # only the scheduler is left
            return load(checkpoint)
        optimizer = private.torch_optimizer(self.trainer)
        self.learning_rates_asked = peak_learning_rates([optimizer])
        with optimizer.register_load_state_dict_pre_hook(
            partial(_admit_gains, private.model_of(self.trainer))
        ):
            load(checkpoint)

    @contextmanager
    def _checked(self, checkpoint: Path) -> Iterator[None]:
        """The Trainer only warns of weights that do not match, so those are refused or reset here."""
        model, layers = private.model_of(self.trainer), {}
        installation = installation_of(model)
        is_fsdp1 = private.is_fsdp1(self.trainer)
        adapter_keys = private.adapter_keys_kept(model) if is_fsdp1 else nullcontext()
        _make_ready(installation, checkpoint, flat=is_fsdp1 or self.trainer.is_deepspeed_enabled)
        if is_fsdp1:
            from qkfuse.engines.fsdp1 import keep_fuses_exact  # slow to import

            keep_fuses_exact(model)
        if installation is not None:
            model, layers = installation.model, installation.layers
        with (
            adapter_keys,
            factors.restored(layers, checkpoint, self.trainer.args.device),
            model.register_load_state_dict_post_hook(_excuse_new_state),
        ):
            yield


def choose_checkpoint(wanted: Literal[True] | str | os.PathLike[str], output_dir: str) -> Path:
    """What `resume_from_checkpoint` means. True is the latest whose save was finished."""
    if wanted is not True:
        if trainer_state_in(Path(wanted)) is None:
            raise InputError(f"Cannot resume from {wanted}: its {TRAINER_STATE_NAME} is missing or damaged.")
        return Path(wanted)
    for checkpoint in reversed(checkpoints_in(Path(output_dir))):
        if trainer_state_in(checkpoint) is not None:
            return checkpoint
        logging.getLogger("qkfuse").warning("qkfuse: passing over %s, whose save was cut short", checkpoint)
    raise InputError(f"{output_dir} holds no finished checkpoint to resume from.")


def is_same_run(saved: Saved, installation: ModelInstallation | None) -> bool:
    """Whether the model has the fuses of `saved`. It may have dropped those that act only in training."""
    before, now = _saved_plan(saved, installation), Plan() if installation is None else installation.plan
    before, now = before.with_whole_model(Fuses()), now.with_whole_model(Fuses())  # a limit may come or go
    same_function = before.keys() == now.keys() and before.lasting() == now.lasting()
    return same_function and all(
        now[path].settings().items() <= before[path].settings().items() for path in now
    )


def _saved_plan(saved: Saved, installation: ModelInstallation | None) -> Plan:
    """The first release stored only the first layer's fuses, with the model's own caps among them."""
    if "plan" in saved or not saved["fuses"]:
        return Plan.from_dict(saved.get("plan", {}))
    fuses = Fuses.from_dict(saved["fuses"][0])
    if installation is None:
        return Plan({"every layer": fuses})
    traits, layers = installation.record.traits, installation.layers
    if traits.attention_cap:
        fuses = replace(fuses, attention_cap=None)
    if traits.output_cap:
        fuses = replace(fuses, output_cap=None)
    return Plan(
        {path: fuses.on_side("attention" if path in layers else "output") for path in installation.plan}
    ).with_whole_model(Fuses())


def _make_ready(installation: ModelInstallation | None, checkpoint: Path, flat: bool) -> None:
    """`flat` says that the optimizer's state is stored in flat shards."""
    now = None if installation is None else replace(installation.record, plan=installation.plan)
    if (record := _saved_record(checkpoint)) is not None:
        before, difference = record.plan, record.difference(now)
    else:  # FSDP's sharded checkpoints name their fuses only in our state
        saved = saved_state(trainer_state_in(checkpoint) or {})
        before = Plan() if saved is None else _saved_plan(saved, installation)
        difference = before.lasting().difference(Plan() if now is None else now.plan.lasting())
    if before.lasting():
        if difference:
            raise InputError(
                f"{checkpoint} was trained with {difference}, and would load as another model. "
                "Install the same fuses, or build the model with qkfuse.load."
            )
    elif installation is not None and now is not None:
        if now.fuses.acts_at_once() and now.source != str(checkpoint.resolve()):
            raise InputError(
                f"{checkpoint} was trained without {now.fuses.lasting()}, which could ruin it. Resume with "
                '"ramp" or "finetune", or load that checkpoint and measure the harm with install(sample=...).'
            )
        if flat and now.fuses.qk_norm and now.fuses.qk_gain:
            raise InputError(
                f"{checkpoint} has no place for QK-norm's gains in the flat state of DeepSpeed or FSDP1. "
                "Load its weights, install the fuses, and train without resume_from_checkpoint."
            )
        # The checkpoint holds none of the fuses' state, and the model may have trained since install.
        for module in installation.model.modules():
            if isinstance(module, ExactState):
                module.reset_parameters()


def _saved_record(checkpoint: Path) -> Record | None:
    if not (checkpoint / RECORD_FILE).is_file():
        return None
    config = checkpoint / "config.json"
    if config.is_file() and json.loads(config.read_bytes()).get("model_type") != MODEL_TYPE:
        return None  # a stock model, whatever an earlier run left in its folder
    return Record.read(checkpoint / RECORD_FILE)


def _excuse_new_state(model: nn.Module, report: _LoadReport) -> None:
    """After `_make_ready`, the fuses' state is right where a checkpoint has none."""
    report.missing_keys[:] = [key for key in report.missing_keys if ".qkfuse." not in key]


def _admit_gains(model: nn.Module, optimizer: Optimizer, state: StateDict) -> None:
    """A `load_state_dict` hook: gains that were fitted after the checkpoint start with no optimizer state."""
    gains = {gain for each in model.modules() if isinstance(each, Attention) for gain in each.parameters()}
    unused = count(sum(len(group["params"]) for group in state["param_groups"]))
    for group, saved in zip(optimizer.param_groups, state["param_groups"], strict=False):
        if len(saved["params"]) == sum(weight not in gains for weight in group["params"]):
            old = iter(saved["params"])
            saved["params"] = [next(unused if weight in gains else old) for weight in group["params"]]
