"""`qkfuse train`."""

from typing import Annotated

import typer

from qkfuse.cli import training as shared
from qkfuse.cli.training import option


def train(
    call: typer.Context,
    recipes: Annotated[
        list[str] | None, typer.Argument(metavar="RECIPE", help=shared.RECIPE_HELP, show_default=False)
    ] = None,
    config: shared.Config = None,
    out: shared.Out = None,
    data: shared.Data = None,
    tokenizer: shared.Tokenizer = None,
    token_dtype: shared.TokenDtype = None,
    size: shared.Size = None,
    model: shared.Model = None,
    from_scratch: shared.FromScratch = None,
    lr: Annotated[
        list[str] | None,
        option("Training", "RATE", "The peak learning rate. By default 1e-2, or lower for a larger model."),
    ] = None,
    seed: Annotated[
        int | None, option("Training", "N", "Decides the first weights and the batches. By default 0.")
    ] = None,
    steps: shared.Steps = None,
    batch: shared.Batch = None,
    context: shared.Context = None,
    dtype: shared.Dtype = None,
    on_spike: shared.OnSpike = None,
    device: shared.Device = None,
    parallel: Annotated[
        str | None, option("Machine", "NAME", "Under torchrun: ddp (the default) or fsdp.")
    ] = None,
    micro_batch: shared.MicroBatch = None,
    backend: shared.Backend = None,
    checkpoint_every: shared.CheckpointEvery = None,
) -> None:
    """Train one run, with checkpoints. Run again, it goes on where it stopped, on any number of ranks.

    Exit code 1 means that the guard stopped the run.
    """
    experiment = shared.build_experiment(call.params, seeds=None if seed is None else (seed,))

    from qkfuse.cli.progress import Screen
    from qkfuse.lab import commands, summary
    from qkfuse.lab.folder import RESULTS_NAME, default_folder
    from qkfuse.lab.plan import Plan
    from qkfuse.lab.ranks import join_ranks

    with join_ranks(experiment.device, experiment.parallel) as ranks:
        screen = Screen(alarms=True, quiet=ranks.rank > 0)
        plan = Plan.of(experiment, screen)
        folder = out or default_folder(plan.identity("train"))
        screen.introduce(plan, folder)
        result = commands.train(plan, folder, ranks, screen)
    if result is None:
        screen.paused(folder)
        raise typer.Exit(shared.INTERRUPTED)
    written = [folder / RESULTS_NAME, folder / commands.MODEL_NAME]
    screen.results(summary.table([result]), result.summary, [path for path in written if path.exists()])
    if result.interrupted:
        raise typer.Exit(1)
