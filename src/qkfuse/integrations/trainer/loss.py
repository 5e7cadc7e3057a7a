"""Follows a Trainer's loss from the model to the backward pass, and adds z-loss to a cross-entropy.

`compute_loss_func`, TRL's fused head and at times label smoothing build the loss outside the model.
Z-loss joins no other kind of loss. A policy's gradient is often zero, and Adam would then scale the
z-loss's own gradient up to full steps.
"""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from transformers import Trainer
from transformers.trainer_pt_utils import LabelSmoother

from qkfuse.distributed.wrappers import replaced
from qkfuse.errors import InputError
from qkfuse.integrations.trainer import log_z, private, trl
from qkfuse.integrations.trainer.log_z import Softmax
from qkfuse.integrations.transformers.model import ModelInstallation
from qkfuse.ops import Detail, LossOutput
from qkfuse.ops.linear_cross_entropy import LogZStats

Edge = tuple[Node | None, int]
"""Where a tensor enters the autograd graph."""
TokenCount = Tensor | int | None
_SAME_LOSS = 0.01  # relative; bfloat16 rounds a loss by up to 0.4%


class LossTrail:
    """One for a fused language model. `run` wraps the training, and `follow` each micro-batch."""

    def __init__(self, trainer: Trainer, installation: ModelInstallation) -> None:
        assert installation.head is not None
        self.trainer, self.installation = trainer, installation
        self.model, self.head_loss = installation.model, installation.head.head_loss
        self._causal = installation.record.traits.task == "causal"
        self._following = False
        self._forget()
        self._may_have_trl_head = trl.has_own_forward(self.model)
        if self._may_have_trl_head:
            if trl.trainer_name(trainer) is not None:
                self._refuse_cap("TRL's fused head")
            trl.after_fused_head(self.model, self._saw_log_probs)
        if self._z_loss_demanded and not trl.trains_on_labels(trainer):
            raise _misplaced_z_loss(f"the loss of TRL's {trl.trainer_name(trainer)}")

    @property
    def _z_loss_demanded(self) -> bool:
        """Whether the user installed it. If it only came with a checkpoint, it may be left out."""
        return "z_loss_weight" in self.installation.demanded

    @property
    def _z_loss_weight(self) -> float:
        return self.head_loss.fuses.z_loss_weight

    def _forget(self) -> None:
        self._batch: Mapping[str, object] = {}
        self._hidden: Tensor | None = None
        self._saw_logits = False
        self._own_losses: set[Edge] = set()
        """Each loss that the model returned."""
        self._factors: list[Tensor] = []
        """The gradient of the trained loss with respect to each of those."""
        self._passes: list[Callable[[], Softmax]] = []

    @contextmanager
    def run(self) -> Iterator[None]:
        """Z-loss that is left out is so for this run alone. The checkpoints keep it."""
        fuses = self.head_loss.fuses
        if fuses.z_loss_weight and not trl.trains_on_labels(self.trainer):
            self._leave_out_z_loss(f"the loss of TRL's {trl.trainer_name(self.trainer)}")
        try:
            yield
        finally:
            self.head_loss.fuses = fuses

    @contextmanager
    def follow(self, wrapped: nn.Module, batch: object, num_tokens: TokenCount) -> Iterator[None]:
        """Afterwards `added` is the z-loss put in here, and `factor` the weight of what the head recorded."""
        self.added: Tensor | float = 0.0
        self.factor: Tensor | float = private.loss_factor(self.trainer, num_tokens)
        self._batch = dict(batch) if isinstance(batch, Mapping) else {}  # the Trainer may pop the labels
        accelerator, smoother = self.trainer.accelerator, self.trainer.label_smoother
        with ExitStack() as stack:
            stack.callback(self._forget)
            stack.enter_context(wrapped.register_forward_hook(self._saw_output, with_kwargs=True))
            if self._may_have_trl_head:
                stack.enter_context(self.model.base_model.register_forward_hook(self._saw_hidden))
            if smoother is not None and self._can_fuse(smoother):
                stack.enter_context(replaced(self.head_loss, label_smoothing=smoother.epsilon))
                stack.enter_context(replaced(self.trainer, label_smoother=None))
            backward = partial(self._backward, accelerator.backward, num_tokens)
            stack.enter_context(replaced(accelerator, backward=backward))
            stack.enter_context(replaced(self, _following=True))
            yield

    def _can_fuse(self, smoother: LabelSmoother) -> bool:
        """Whether the fused loss is exactly the Trainer's smoothed one, which would build every logit."""
        record = self.installation.record
        routed = getattr(self.model.config, "output_router_logits", False)
        return (
            type(self.trainer) is Trainer
            and not self._user_builds_loss()
            and type(smoother) is LabelSmoother
            and smoother.ignore_index == log_z.IGNORED
            and (record.listed and record.fused_loss and self._causal)
            and self.model.loss_function is self.installation.head
            # Given labels, the model would use these too, and the smoother does not.
            and not self._batch.get("output_router_logits", routed)
            and "shift_labels" not in self._batch
            # A step in which other code bypassed our loss is then an error, and not an unsmoothed step.
            and bool(self._z_loss_weight)
        )

    def _user_builds_loss(self) -> bool:
        compute_loss = getattr(self.trainer.compute_loss, "__func__", self.trainer.compute_loss)
        is_stock = compute_loss is Trainer.compute_loss or trl.is_sft_loss(compute_loss)
        return not is_stock or callable(self.trainer.compute_loss_func)

    def _wants_log_z(self) -> bool:
        probe = self.head_loss.probe
        return bool(self._z_loss_weight) or (probe is not None and Detail.LOGITS in probe.switch.detail)

    @torch.compiler.disable
    def _saw_output(self, module: nn.Module, args: object, kwargs: dict[str, object], output: object) -> None:
        if not (torch.is_grad_enabled() and isinstance(output, Mapping)):
            return
        logits, loss = output.get("logits"), output.get("loss")
        if logits is None:
            self._refuse_cap("The code that replaced the model's forward")
            return
        self._saw_logits = True
        if loss is not None and loss.requires_grad:
            self._own_losses.add((loss.grad_fn, loss.output_nr))
            loss.register_hook(self._factors.append)
        inputs = kwargs if kwargs.get("labels") is not None else self._batch
        targets = log_z.targets_in(inputs, self._causal)
        if isinstance(logits, Tensor) and targets is not None and targets.shape == logits.shape[:-1]:
            self._passes.append(partial(log_z.from_logits, self.head_loss, logits, targets))

    @torch.compiler.disable
    def _saw_hidden(self, module: nn.Module, args: object, output: tuple[Tensor, ...]) -> None:
        self._hidden = output[0]

    @torch.compiler.disable
    def _saw_log_probs(self, inputs: Mapping[str, Tensor], output: trl.HeadOutput) -> None:
        if not (self._following and torch.is_grad_enabled()):
            return
        self._refuse_cap("TRL's fused head")
        if not trl.gives_plain_log_probs(self.trainer, inputs):
            return
        targets = log_z.targets_in(inputs, self._causal)
        assert targets is not None
        assert self._hidden is not None
        softmax = Softmax(output.log_probs, 0.0, output.label_mask, lambda: output.log_probs)  # never read
        if self._wants_log_z():
            head = self.model.get_output_embeddings()
            softmax = log_z.from_log_probs(self.head_loss, head, self._hidden, targets, output)
        self._passes.append(lambda: softmax)

    def _backward(
        self, backward: Callable[..., None], num_tokens: TokenCount, loss: Tensor, **options: object
    ) -> None:
        if not self._saw_logits and trl.trainer_name(self.trainer) is not None:
            self._refuse_cap(f"TRL's {trl.trainer_name(self.trainer)}")
        if not _depends_on(loss, self._own_losses):
            backward(self._completed(loss, num_tokens), **options)
            return
        self._passes.clear()  # or they would hold the logits all through the backward pass
        backward(loss, **options)
        factors, scaler = torch.stack(self._factors), private.scaler_of(self.trainer)
        if self._z_loss_weight and self._user_builds_loss() and (factors < 0).any():
            raise _misplaced_z_loss("a loss that subtracts the model's own")
        self.factor = factors.mean()
        if scaler is not None:
            self.factor = self.factor / scaler.scale(torch.ones_like(self.factor))

    def _completed(self, loss: Tensor, num_tokens: TokenCount) -> Tensor:
        """An outside loss with its z-loss. It is this micro-batch's part of the step's sum."""
        probe = self.head_loss.probe
        assert probe is not None
        if self._own_losses:
            probe.clear()  # of a loss that was thrown away
        with torch.set_grad_enabled(bool(self._z_loss_weight)):
            passes = [softmax() for softmax in self._passes] if self._wants_log_z() else []
        unproven = self._z_loss_weight and not self._z_loss_demanded and self._user_builds_loss()
        if unproven and not self._is_cross_entropy(loss, passes, num_tokens):
            self._leave_out_z_loss("this loss. To keep it, install the checkpoint's fuses again")
        if not self._passes:
            return loss
        z_loss, measured = torch.zeros_like(loss), None
        if passes:
            tokens = torch.stack([each.counted.sum() for each in passes]).sum()
            if self._z_loss_weight:
                squares = torch.stack([each.sum_of_squares() for each in passes]).sum()
                token_weight = self._token_weight(tokens, num_tokens, len(passes))
                z_loss = (self._z_loss_weight * squares * token_weight).to(loss.device)
            if self.head_loss.fuses.output_cap is None:  # a cap hides the raw log Z
                raw = [each.log_z.detach().where(each.counted, 0).flatten() for each in passes]
                measured = LogZStats(torch.cat(raw).to(loss.device), tokens.to(loss.device))
        probe.add(LossOutput(loss + z_loss, loss, z_loss, measured))
        self.added, self.factor = self.added + z_loss.detach(), 1.0
        self._passes.clear()
        return loss + z_loss

    @torch.no_grad()
    def _is_cross_entropy(self, loss: Tensor, passes: list[Softmax], num_tokens: TokenCount) -> bool:
        """Whether the user's loss is that of the labels, as a mean over this micro-batch or the step."""
        if not passes:
            return False
        total = sum(each.sum_of_cross_entropy().item() for each in passes)
        tokens = sum(each.counted.sum().item() for each in passes)
        if not (tokens and math.isfinite(total + loss.item())):
            return True  # this micro-batch cannot tell
        counts = [tokens, tokens * private.micro_batches(self.trainer)]
        if num_tokens is not None:
            counts += [float(num_tokens), float(num_tokens) / private.ranks_counted(self.trainer)]
        return any(
            math.isclose(loss.item() * count, total, rel_tol=_SAME_LOSS, abs_tol=1e-4 * tokens)
            for count in counts
        )

    def _token_weight(self, tokens: Tensor, num_tokens: TokenCount, passes: int) -> Tensor:
        """In a step, micro-batches are summed and ranks are averaged."""
        if num_tokens is None:
            return 1 / (tokens.clamp(min=1) * private.micro_batches(self.trainer))
        in_step = torch.as_tensor(num_tokens).to(tokens.device).clamp(min=1)
        return private.ranks_counted(self.trainer) / (in_step * passes)

    def _leave_out_z_loss(self, loss: str) -> None:
        self.head_loss.fuses = replace(self.head_loss.fuses, z_loss_weight=0.0)
        if self.trainer.is_world_process_zero():
            logging.getLogger("qkfuse").warning(
                "qkfuse: left out z-loss, which belongs with the labels' cross-entropy and not with %s", loss
            )

    def _refuse_cap(self, culprit: str) -> None:
        if self.installation.record.fuses.output_cap is not None:
            raise InputError(
                f"{culprit} reads the head's weight itself, and would train without the output cap. "
                "Use transformers' own Trainer, or leave output_cap out of the fuses."
            )


def _misplaced_z_loss(loss: str) -> InputError:
    return InputError(
        f"Z-loss cannot join {loss}: it belongs with the labels' cross-entropy, and beside a policy, "
        "preference or distillation loss it damages the model. Leave z-loss out of the fuses."
    )


def _depends_on(loss: Tensor, edges: set[Edge]) -> bool:
    """Breadth first, since a loss that is used at all is a few nodes from the end."""
    waiting: deque[Edge] = deque([(loss.grad_fn, loss.output_nr)] if edges else [])
    seen = set()
    while waiting:
        node, _ = edge = waiting.popleft()
        if edge in edges:
            return True
        if node is not None and node not in seen:
            seen.add(node)
            waiting.extend(node.next_functions)
    return False
