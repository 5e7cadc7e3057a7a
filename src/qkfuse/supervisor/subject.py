"""Finds the fuses in a model, and refuses a set-up in which training would go wrong in silence."""

import hashlib
import logging
from dataclasses import replace

import torch
from torch import nn

from qkfuse.distributed.gradients import parameters_of
from qkfuse.distributed.wrappers import plain_name
from qkfuse.engines import Engine
from qkfuse.engines.choice import PASS_THE_SCHEDULE
from qkfuse.errors import InputError
from qkfuse.fuses import Fuses, Plan
from qkfuse.nn import Attention, HeadLoss
from qkfuse.nn.split import is_sharded
from qkfuse.nn.whole_model import WholeModel, take_whole_model
from qkfuse.signals import Subject
from qkfuse.signals.calls import Calls


def find_subject(engine: Engine, total_steps: int | None, recipe: Fuses) -> Subject:
    model = engine.model
    if any(parameter.is_meta for parameter in model.parameters()):
        raise InputError("The model has weights on the meta device: load or initialise them first.")
    attentions: dict[str, Attention] = {}
    losses: dict[str, HeadLoss] = {}
    devices: dict[nn.Module, torch.device] = {}
    for name, module in fused_modules(engine).items():
        # What `install` adds stands for the module that it was added to.
        path = plain_name(f"{name}.").removesuffix("qkfuse.").removesuffix(".")
        parent = _parent_with_weights(model, name)
        devices[module] = engine.device_of(parent)
        if isinstance(module, HeadLoss):
            losses[path] = module
            continue
        attentions[path] = module
        if module.split.mesh is None:
            _find_head_split(module, parent)
    engine.stages.each(lambda: _check_optimizers(engine, attentions))
    plan = _plan(engine, attentions, losses).with_whole_model(_whole_model_fuses(engine, recipe))
    _check_ranks_agree(engine, plan, total_steps)
    return Subject(engine, attentions, losses, devices, plan, total_steps, Calls(engine))


def fused_modules(engine: Engine) -> dict[str, Attention | HeadLoss]:
    named = engine.model.named_modules()
    return {name: x for name, x in named if isinstance(x, Attention | HeadLoss) and engine.takes_part(x)}


def _check_optimizers(engine: Engine, attentions: dict[str, Attention]) -> None:
    owned = [id(p) for optimizer in engine.optimizers for p in set(parameters_of([optimizer]))]
    if len(set(owned)) < len(owned):
        raise InputError("A parameter is in two of the optimizers, and would be updated twice.")
    trained = set(map(id, engine.parameters()))
    gains = (gain for layer in attentions.values() for gain in layer.parameters())
    if any(gain.requires_grad and id(gain) not in trained for gain in gains):
        raise InputError(
            "The optimizer lacks the QK-norm gains, so they would never train. "
            "Build it after qkfuse.install and after sharding, from all of model.parameters()."
        )


def _whole_model_fuses(engine: Engine, recipe: Fuses) -> Fuses:
    """Those of `recipe`, or else the model's. A recipe such as "pretrain" goes on without what cannot run."""
    found = take_whole_model(engine.model)
    if recipe.settings():
        found = {WholeModel(recipe, demanded=True)}
    choices = {each.fuses for each in found}
    if len(choices) > 1:
        raise InputError(f"Parts of the model have {' and '.join(sorted(map(repr, choices)))}: choose one.")
    if choices and (reason := engine.update_obstacle()):
        if any(each.demanded for each in found):
            raise InputError(f"The update limit cannot run: {reason}.")
        if engine.ranks.leads:
            logging.getLogger("qkfuse").warning("qkfuse: left out the update limit: %s", reason)
        return Fuses()
    return next(iter(choices), Fuses())


def _plan(engine: Engine, attentions: dict[str, Attention], losses: dict[str, HeadLoss]) -> Plan:
    """Each module applies its own side. What it names of the other side must act somewhere."""
    of_layers = engine.stages.joined({path: layer.fuses for path, layer in attentions.items()})
    of_heads = engine.stages.joined({path: head.fuses for path, head in losses.items()})
    for fuses in dict.fromkeys([*of_layers.values(), *of_heads.values()]):
        for fuse in fuses.active():
            if fuse.side == "model":
                continue
            takers = of_heads if fuse.side == "output" else of_layers
            if any(fuse in taken.active() for taken in takers.values()):
                continue
            if not takers or fuse.side == "attention" or fuse.lasts(fuses):
                kind = "HeadLoss" if fuse.side == "output" else "Attention"
                raise InputError(
                    f"The fuses include {fuse.label}, but the model has no qkfuse.nn.{kind} that applies it. "
                    "Give the same fuses to both kinds of module, and make each a submodule of the model."
                )
            for path, taken in of_heads.items():  # it acts only in training, so a head can take it up now
                of_heads[path] = replace(taken, **{field: getattr(fuses, field) for field in fuse.fields})
    for path, head in losses.items():
        head.fuses = of_heads[path]
    plan = Plan({path: fuses.on_side("attention") for path, fuses in of_layers.items()})
    plan.update({path: fuses.on_side("output") for path, fuses in of_heads.items()})
    return plan


def _check_ranks_agree(engine: Engine, plan: Plan, total_steps: int | None) -> None:
    names = " ".join(name for name, _ in engine.model.named_parameters())
    mine = (hashlib.sha256(names.encode()).hexdigest(), plan, total_steps)
    models, plans, totals = zip(*engine.ranks.gather_objects(mine), strict=True)
    if len(set(models)) > engine.stages.count:
        raise InputError(f"The ranks hold different parameters. {PASS_THE_SCHEDULE}")
    if len(set(totals)) > 1:
        raise InputError(f"The ranks disagree on total_steps: {', '.join(map(str, totals))}.")
    for other in plans:
        if difference := plans[0].difference(other):
            raise InputError(f"The ranks disagree: the first has {difference}.")


def _parent_with_weights(model: nn.Module, name: str) -> nn.Module:
    while name:
        name = name.rpartition(".")[0]
        if any(parameter.ndim > 1 for parameter in model.get_submodule(name).parameters()):
            break
    return model.get_submodule(name)


def _find_head_split(attention: Attention, parent: nn.Module) -> None:
    """Tensor parallel splits the inputs of the layer after attention, on the mesh's last axis."""
    for weight in parent.parameters():
        if is_sharded(weight) and weight.ndim == 2 and weight.placements[-1].is_shard(1):
            mesh = weight.device_mesh
            mesh = mesh if mesh.mesh_dim_names is None else mesh[mesh.mesh_dim_names[-1]]
            width = attention.heads * attention.head_dim
            if mesh.size() > 1 and weight.shape[1] == width * mesh.size():
                raise InputError("Under tensor parallel, give Attention the heads of all ranks together.")
            if attention.kv_heads % mesh.size() == 0:
                attention.split_heads(mesh)
            return
