"""Runs a test's module on two ranks, over the loopback interface."""

import os
import pickle
import re
import subprocess
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def as_torchrun_sets(rank):
    sizes = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    return {"RANK": rank, "LOCAL_RANK": rank, "MASTER_ADDR": "127.0.0.1", **sizes}


def run_two_ranks(module, folder, environment=lambda rank: {}, timeout=240):
    """Each rank gets the folder and its number as arguments, and must succeed."""
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", module, folder, rank],
            cwd=Path(__file__).parents[1],
            env=os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK} | environment(rank),
        )
        for rank in "01"
    ]
    try:
        codes = [process.wait(timeout=timeout) for process in processes]
        assert codes == [0, 0], codes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def run_cases(cases, folder, rank, pattern=""):
    """On one of those ranks: keeps the result or the error of each (name, case) that matches `pattern`."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=25), world_size=2, rank=rank)
    found = {}
    for name, case in cases:
        if re.search(pattern, name):
            try:
                found[name] = case(folder / name)
            except Exception:  # noqa: BLE001
                found[name] = RuntimeError(traceback.format_exc())
            (folder / f"rank-{rank}.pickle").write_bytes(pickle.dumps(found))
    dist.barrier()  # lets the last collective wind up before the process exits
    dist.destroy_process_group()


def outcomes_in(folder):
    """What `run_cases` kept, as a function: a case's name -> its result on each rank."""
    ranks = [pickle.loads((folder / f"rank-{rank}.pickle").read_bytes()) for rank in "01"]

    def results_of(name):
        for rank in ranks:
            if isinstance(rank[name], Exception):
                raise rank[name]
        return [rank[name] for rank in ranks]

    return results_of
