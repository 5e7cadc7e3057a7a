"""`install` and `uninstall`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import get_args

from torch import Tensor, nn
from transformers import PreTrainedModel

from qkfuse.attach.harm import HarmCheck, OutputChange, Run
from qkfuse.attach.mixins import is_tap
from qkfuse.attach.planning import demands, make_plan, recipe_names
from qkfuse.attach.summary import Summary, summarize
from qkfuse.engines.zero_init import is_run_by_deepspeed
from qkfuse.errors import InputError, unknown_name
from qkfuse.fuses import Fuses, Plan
from qkfuse.integrations.transformers import private
from qkfuse.integrations.transformers.families import (
    find_model,
    find_sites,
    is_listed,
    read_traits,
    tried_layers,
)
from qkfuse.integrations.transformers.head_trial import NO_HEAD
from qkfuse.integrations.transformers.model import ModelInstallation, installation_of, place, source_of
from qkfuse.integrations.transformers.record import FIRST_RECIPES, Record
from qkfuse.integrations.transformers.running import Pass, has_no_weights, sample_inputs, whole_pass
from qkfuse.integrations.transformers.stock import forecast_export
from qkfuse.integrations.transformers.trial import try_model
from qkfuse.nn.head_loss import is_bare_linear
from qkfuse.nn.split import is_sharded
from qkfuse.ops import Backend
from qkfuse.torch_private import is_compiled

_ORDER = "The order is: install, PEFT, shard, compile, optimizer, Supervisor."


def install(
    model: nn.Module,
    recipe: str | Fuses,
    *,
    from_scratch: bool = False,
    sample: object = None,
    targets: str | Sequence[str] | None = None,
    fused_loss: bool | None = None,
    backend: Backend = "auto",
) -> Summary:
    """Fit fuses to a transformers model, in place. If they are refused, the model is left as it was.

    Args:
        recipe: A recipe name or `Fuses`.
        from_scratch: Says that the weights are untrained, so nothing is refused for its harm.
        sample: A batch of real data, on which the harm is measured.
        targets: Patterns such as "decoder.*.self_attn". Only attention layers whose path matches get fuses.
        fused_loss: Whether training with labels skips the logits. False keeps `.logits` readable.
            It is on by default, except under "none", "limit" and "finetune", which leave the outputs alone.
    """
    target, wanted = find_model(model), Fuses.of(recipe)
    if backend not in get_args(Backend):
        raise unknown_name("backend", backend, get_args(Backend))
    _check_order(model, "install")
    if (present := installation_of(target)) is not None:
        return _install_again(present, recipe, targets, fused_loss, backend)

    name, listed = type(target).__name__, is_listed(target)
    if listed:
        traits = read_traits(target)
    else:
        traits = try_model(
            target,
            None if sample is None else sample_inputs(target, sample, causal=False),
            attention=_picks_layers(wanted, targets),
            needed=wanted != wanted.on_side("model"),
        )
    plan, notes = make_plan(recipe, find_sites(target, traits, listed), name, targets)
    _check_own_code(target, plan.joined().on_side("output"))
    fused_loss = wanted != wanted.on_side("model") if fused_loss is None else fused_loss
    record = Record(
        plan, traits, target.config.model_type, listed, fused_loss, backend, source_of(target), name
    )
    inputs = None if sample is None else sample_inputs(target, sample, traits.task == "causal")
    run: Run = partial(_loss, target, inputs, labelled=traits.task is not None)
    has_loss = inputs is not None and (traits.task is not None or any("label" in name for name in inputs))
    if inputs is not None and not has_loss:  # as with an encoder inside a larger model
        run = OutputChange(partial(Pass("", inputs).output, target), logits=None)
    check = HarmCheck(
        target,
        run,
        has_sample=sample is not None,
        from_scratch=from_scratch,
        loaded=any(map(private.was_loaded, target.parameters())),
    )
    installation = ModelInstallation(target, record, demands(recipe))
    try:
        notes += check.judge(installation, can_run=not has_no_weights(target))
        if has_no_weights(target) and plan.lasting():
            installation.await_weights()
        return _summary(installation, notes, check.losses if has_loss else ())
    except BaseException:
        installation.undo()
        raise


def _picks_layers(wanted: Fuses, targets: str | Sequence[str] | None) -> bool:
    return bool(wanted.on_side("attention").settings()) or targets is not None


def _loss(model: PreTrainedModel, inputs: dict[str, object] | None, *, labelled: bool) -> Tensor | None:
    if inputs is not None:
        return Pass("", inputs).run(model).get("loss")
    whole = whole_pass(model)
    return (whole.run(model, labels=whole.labels) if labelled else whole.run(model)).get("loss")


def _install_again(
    installation: ModelInstallation,
    recipe: str | Fuses,
    targets: str | Sequence[str] | None,
    fused_loss: bool | None,
    backend: Backend,
) -> Summary:
    model, record = installation.model, installation.record
    name, traits = type(model).__name__, record.traits
    differs = InputError(
        f"{name} already has {record.fuses} with fused_loss={record.fused_loss}, and fuses do not "
        "stack. Call qkfuse.uninstall first, or qkfuse.export if it was trained with them."
    )
    if _picks_layers(Fuses.of(recipe), targets) and not traits.layers_tried:
        raise differs
    sites = installation.sites if traits.layers is None else find_sites(model, traits, record.listed)
    plan, notes = make_plan(recipe, sites, name, targets)
    if traits.layers is not None:
        _, plan = place(plan, model, traits, record.listed)
    retuned = _is_retuned(recipe, installation.plan, plan)
    same_options = fused_loss in (None, record.fused_loss) and backend == record.backend
    if not (same_options and (retuned or plan == installation.plan)):
        raise differs
    if retuned:  # the model stays the same, with any QK-clip factors, and trains under today's recipe
        for site in installation.sites:
            site.added = Fuses(**plan[site.path].settings() | site.added.lasting().settings())
            site.layer.fuses = site.applied
    installation.demanded = demands(recipe)
    installation.fit_whole_model(plan)
    installation.record = replace(record, plan=installation.plan)
    return _summary(installation, [*notes, "These fuses were already installed."])


def _is_retuned(recipe: str | Fuses, stored: Plan, plan: Plan) -> bool:
    """Whether `stored` is what the recipe gave in the first release. They differ only in training."""
    first = {item for name in recipe_names(recipe) for item in FIRST_RECIPES.get(name, {}).items()}
    before, now = (set(each.with_whole_model(Fuses()).joined().settings().items()) for each in (stored, plan))
    same_layers = plan.lasting().keys() <= stored.lasting().keys()
    return bool(first) and stored != plan and same_layers and now <= before <= first | now


def _summary(installation: ModelInstallation, notes: list[str], losses: tuple[float, ...] = ()) -> Summary:
    model, record = installation.model, installation.record
    if installation.head is None:
        loss = "the model's own"
    elif record.traits.own_loss:
        loss = "the model's own, and z-loss on its logits"
    elif not record.fused_loss:
        loss = "from full logits (fused_loss=False)"
    elif not is_bare_linear(model.get_output_embeddings(), is_tap):
        loss = "from full logits, since the head is not a plain linear layer"
    else:
        loss = (
            "fused: training with labels builds no logits, unless tensor parallel splits the head or FSDP1 "
            "wraps it alone"
        )
    export = forecast_export(model, record.fuses)
    untouched = {path for path, _, _ in tried_layers(model, record.traits)} - installation.layers.keys()
    if untouched or not record.traits.layers_tried:
        which = "All other attention is" if installation.layers else "Any attention is"
        notes = [*notes, f"{which} left as it came: a Supervisor measures it, and lists what it cannot."]
    summary = summarize(installation, loss=loss, export=export, notes=notes, losses=losses)
    return replace(summary, logit_bound=None) if untouched else summary


def install_probes(model: PreTrainedModel) -> ModelInstallation:
    """No fuse, but a site in each layer that can be measured. Under "none" a supervisor finds the layers."""
    installation = installation_of(model)
    if installation is not None and installation.record.traits.layers_tried:
        return installation
    listed = is_listed(model)
    record = Record(Plan(), NO_HEAD, model.config.model_type, listed, False, source=source_of(model))
    if installation is not None:
        record = installation.record
        installation.undo()
    traits = read_traits(model) if listed else try_model(model, None, attention=True, needed=True)
    return ModelInstallation(model, replace(record, traits=traits))


def uninstall(model: nn.Module) -> None:
    """Take the fuses off. Refused once training has made the weights depend on them."""
    target = find_model(model)
    installation = installation_of(target)
    if installation is None:
        raise InputError(f"{type(target).__name__} has no fuses to uninstall.")
    _check_order(model, "uninstall")
    lasting = installation.record.fuses.lasting()
    if installation.has_trained():
        if installation.has_adapter:
            raise InputError(
                f"The adapter may have been trained with {lasting}. Remove it with unload(), "
                "or fold it and the fuses into a stock model with qkfuse.export(model, folder)."
            )
        raise InputError(
            f"The weights have been trained with {lasting}, and would be another model "
            "without it. qkfuse.export(model, folder) folds the fuses into a stock model."
        )
    clipped, layers = installation.clipped_layers(), list(installation.layers.values())
    if clipped and installation.has_adapter:
        raise InputError("QK-clip has rescaled some heads: merge the adapter first, or use qkfuse.export.")
    for index in clipped:
        layers[index].fold_clip_scale()
    installation.undo()


def fuses_of(model: nn.Module) -> Fuses | None:
    """The fuses that were installed on a transformers model, or None for a stock one."""
    installation = installation_of(find_model(model))
    return None if installation is None else installation.record.fuses


def _check_order(model: nn.Module, action: str) -> None:
    for module in model.modules():
        classes = {kind.__name__ for kind in type(module).__mro__}
        if is_compiled(module):
            stage = "torch.compile"
        elif "DistributedDataParallel" in classes:
            stage = "DistributedDataParallel"
        elif is_run_by_deepspeed(module):
            stage = "deepspeed.initialize"
        elif classes & {"FSDPModule", "FullyShardedDataParallel"} or any(
            map(is_sharded, module.parameters(False))
        ):
            stage = "sharding"
        else:
            continue
        hint = _ORDER if action == "install" else "Save the model, and use qkfuse.load or qkfuse.export."
        raise InputError(f"Cannot {action} after {stage}. {hint}")


def _check_own_code(model: PreTrainedModel, output_side: Fuses) -> None:
    """Code that replaced the model's forward or loss would leave the output fuses out."""
    for fuse in output_side.active():
        in_loss = fuse.adds_to_loss
        if (
            "forward" in vars(model)
            and not private.is_dispatched(model)
            and (in_loss or fuse.lasts(output_side))
        ):
            raise InputError(
                "The model's forward has been replaced, as accelerator.prepare, TRL and Liger do, and would "
                f"bypass {fuse.label}. Install first. {_ORDER}"
            )
        if in_loss and private.own_loss_function(model) is not None:
            raise InputError(
                f"The model cannot take {fuse.label} ({fuse.fields[0]}): it has a loss_function of its own."
            )
