"""`qkfuse compare`."""

from typing import Annotated

import typer

from qkfuse.cli import training as shared
from qkfuse.cli.training import option


def compare(
    call: typer.Context,
    recipes: Annotated[
        list[str] | None, typer.Argument(metavar="RECIPE", help=shared.RECIPE_HELP, show_default=False)
    ] = None,
    config: shared.Config = None,
    out: shared.Out = None,
    report: Annotated[bool, option(None, None, "Whether to write report.html.")] = True,
    data: shared.Data = None,
    tokenizer: shared.Tokenizer = None,
    token_dtype: shared.TokenDtype = None,
    size: shared.Size = None,
    model: shared.Model = None,
    from_scratch: shared.FromScratch = None,
    lr: Annotated[
        list[str] | None,
        option("Training", "RATE...", "Peak learning rates. By default 1e-2, or lower for a larger model."),
    ] = None,
    seeds: Annotated[int | None, option("Training", "N", "How many seeds, from 0. By default 1.")] = None,
    steps: shared.Steps = None,
    batch: shared.Batch = None,
    context: shared.Context = None,
    dtype: shared.Dtype = None,
    on_spike: shared.OnSpike = None,
    device: shared.Device = None,
    jobs: Annotated[
        int | None, option("Machine", "N", "Runs at a time. By default one for each core or GPU.")
    ] = None,
    micro_batch: shared.MicroBatch = None,
    backend: shared.Backend = None,
    checkpoint_every: shared.CheckpointEvery = None,
) -> None:
    """Train one model under several recipes, from the same weights and batches, and show which wins.

    With no arguments it is a demo of a few minutes. Run again, it goes on where it stopped.
    """
    from qkfuse.lab.experiment import first_seeds

    experiment = shared.build_experiment(call.params, seeds=None if seeds is None else first_seeds(seeds))

    from qkfuse.cli.progress import Screen
    from qkfuse.lab import commands, summary
    from qkfuse.lab.folder import RESULTS_NAME, default_folder
    from qkfuse.lab.plan import Plan

    screen = Screen(alarms=False)
    plan = Plan.of(experiment, screen)
    folder = out or default_folder(plan.identity("compare"))
    screen.introduce(plan, folder)
    results = commands.compare(plan, folder, screen)
    if len(results) < len(plan.experiment.arms()):
        screen.paused(folder)
        raise typer.Exit(shared.INTERRUPTED)
    written = [folder / RESULTS_NAME]
    if report:
        commands.write_page(plan, folder, results)
        written.append(folder / commands.REPORT_NAME)
    screen.results(summary.table(results), summary.conclusion(results), written)
