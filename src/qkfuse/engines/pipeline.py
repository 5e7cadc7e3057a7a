"""`PipelineEngine`: torch's pipeline parallel, where a rank holds only some stages of the model."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from qkfuse.checkpoint.state import State, Trained
from qkfuse.distributed.ranks import Ranks
from qkfuse.distributed.wrappers import plain_name
from qkfuse.engines.engine import Engine, check_optimizers, compute_device, without_ddp
from qkfuse.engines.pipeline_private import PipelineSchedule, Stage, loss_function, stages_of
from qkfuse.errors import InputError
from qkfuse.nn import HeadLoss
from qkfuse.nn.split import is_sharded
from qkfuse.nn.state import MARKER


class PipelineEngine(Engine):
    """Its `model` is a container of this rank's stages.

    The layers keep their own names. If two stages use one name, all get a prefix such as `stage1.`.
    """

    name = "pipeline parallel"
    is_pipeline = True

    def __init__(
        self,
        schedule: PipelineSchedule,
        optimizers: Sequence[Optimizer],
        scaler: GradScaler | None,
        group: "dist.ProcessGroup | None",
    ) -> None:
        self.schedule, self.own_stages = schedule, stages_of(schedule)
        self.parts = {stage.stage_index: without_ddp(stage.submod) for stage in self.own_stages}
        first = self.own_stages[0]
        ranks = Ranks(group, compute_device(nn.ModuleList(self.parts.values())))
        ranks.each(lambda: self._check(optimizers, scaler))
        stages = Ranks(first.group, ranks.device)
        super().__init__(_container(self.parts, stages), optimizers, None, group)
        self.stages = stages
        self.replicas = self._replicas()

    def entries(self) -> list[nn.Module]:
        return list(self.parts.values())

    def _check(self, optimizers: Sequence[Optimizer], scaler: GradScaler | None) -> None:
        check_optimizers(optimizers)
        loss_function(self.schedule)
        if scaler is not None and scaler.is_enabled():
            raise InputError("In a pipeline, each stage's GradScaler would skip steps alone: use bfloat16.")
        if any(map(_has_traced_fuses, self.parts.values())):
            raise InputError(
                "pipeline() has traced the model's fuses into a fixed graph, where they cannot be driven. "
                "Split the model by hand, and give each part to a PipelineStage."
            )

    def _replicas(self) -> Ranks:
        own = (list(self.parts), dist.get_rank())
        members = [rank for stages, rank in self.ranks.gather_objects(own) if stages == own[0]]
        if len(members) * self.stages.count != self.ranks.count:
            raise InputError("Under pipeline parallel, group must hold every stage's ranks.")
        if len(members) == 1:
            return Ranks.alone(self.ranks.device)
        return Ranks(dist.new_group(members, use_local_synchronization=True), self.ranks.device)

    @property
    def last_stage(self) -> "Stage | None":
        return self.own_stages[-1] if self.own_stages[-1].is_last else None

    def holder_of(self, stage_index: int) -> int:
        """Its place among `stages`."""
        return self.own_stages[0].stage_index_to_group_rank[stage_index]

    def stage_numbers(self) -> dict[str, int]:
        """The stage of each of this rank's modules, by its path."""
        return {
            plain_name(f"{path}.")[:-1]: index
            for index, (name, part) in zip(self.parts, self.model.named_children(), strict=True)
            for path, _ in part.named_modules(prefix=name)
        }

    def takes_part(self, module: nn.Module) -> bool:
        """Each stage may be a copy of the whole model with layers removed, and so keep its `HeadLoss`."""
        if not isinstance(module, HeadLoss):
            return True
        return self.last_stage is not None and module in self.last_stage.submod.modules()

    def has_gradients(self) -> bool:
        return super().has_gradients() or not any(weight.requires_grad for weight in self.parameters())

    def begin_micro_batch(self, is_last: bool | None) -> None:
        raise InputError("In a pipeline, schedule.step() runs the backward passes: leave backward() out.")

    def update_obstacle(self) -> str | None:
        # The first replica decides, since another's shard may be empty.
        if tied := self.ranks.gather_objects(_tied_embedding(self.model, self.stages))[0]:
            return f"{tied} is tied to a weight of another stage, and the two would take other steps"
        return next(filter(None, self.stages.gather_objects(super().update_obstacle())), None)

    def broken_weight(self, limit: float = math.inf) -> str | None:
        return next(filter(None, self.stages.gather_objects(super().broken_weight(limit))), None)

    def trained(self, schedulers: Sequence[LRScheduler] = ()) -> Trained:
        layout = f"a pipeline of {self.own_stages[0].num_stages} stages on {self.ranks.count} ranks"
        return _StageState(self.model, self.optimizers, list(schedulers), None, layout)


@dataclass
class _StageState(Trained):
    stage_layout: str

    def layout(self) -> str:
        return self.stage_layout

    def state_dict(self) -> State:
        state = super().state_dict()
        return {**state, "model": {plain_name(name): x for name, x in state["model"].items()}}


def _container(parts: dict[int, nn.Module], stages: Ranks) -> nn.Module:
    weights = [plain_name(name) for part in parts.values() for name, _ in part.named_parameters()]
    # A buffer such as RoPE's may be in every stage. That matters only within one rank's state.
    saved = [plain_name(name) for part in parts.values() for name in part.state_dict()]
    repeated = [name for name, count in Counter(saved).items() if count > 1 and not name.endswith(MARKER)]
    names = [name for each in stages.gather_objects(weights + repeated * 2) for name in each]
    prefix = "_qkfuse_stage_" if len(set(names)) == len(names) else "stage"  # `plain_name` drops the first
    container = nn.ModuleDict({f"{prefix}{index}": part for index, part in parts.items()})
    sizes = {path: table.num_embeddings for path, table in _embeddings(container).items()}
    # The last stage knows its head by the size of an embedding that it does not hold.
    vars(container)["qkfuse_embeddings"] = stages.joined(sizes)
    return container


def _embeddings(model: nn.Module) -> dict[str, nn.Embedding]:
    return {plain_name(path): each for path, each in model.named_modules() if isinstance(each, nn.Embedding)}


def _tied_embedding(model: nn.Module, stages: Ranks) -> str | None:
    """torch ties nothing across stages. A script does it with two equal copies, whose gradients it adds."""

    def stamp(weight: Tensor) -> tuple[object, ...]:
        piece = weight.to_local() if is_sharded(weight) else weight
        return weight.shape, () if weight.is_meta else tuple(piece.flatten()[:8].tolist())

    tables = stages.joined({path: stamp(table.weight) for path, table in _embeddings(model).items()})
    stamps = [stamp(weight) for weight in model.parameters() if weight.ndim == 2]
    counts = Counter(each for of_rank in stages.gather_objects(stamps) for each in of_rank)
    return next((path for path, each in tables.items() if counts[each] > 1), None)


def _has_traced_fuses(part: nn.Module) -> bool:
    graphs = (getattr(module, "graph", None) for module in part.modules())
    nodes = (node for graph in graphs if isinstance(graph, torch.fx.Graph) for node in graph.nodes)
    return any("qkfuse." in str(node.meta.get("nn_module_stack")) for node in nodes)
