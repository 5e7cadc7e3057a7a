"""A plain loop over two stages, which starts its own ranks and sets up nothing of qkfuse."""

import math
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from tests.pipeline.models import Run, batch, whole_state

STEPS, BAD_STEP = 4, 3


def main(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=60), world_size=2, rank=rank)
    run = Run("Schedule1F1B", None)
    for step in range(1, STEPS + 1):
        run.spoil = math.nan if step == BAD_STEP else 1
        run.passes(*batch(step), None)
        run.optimizer.step()
        run.optimizer.zero_grad()
    torch.save(whole_state(run.parts), Path(folder, f"rank-{rank}.pt"))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (sys.argv[1],), 2, start_method="fork")
