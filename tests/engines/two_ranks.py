"""What each of two gloo processes runs. They start once, since that takes longer than most cases."""

import sys
from functools import partial
from itertools import product
from pathlib import Path
from unittest import mock

import torch.nn.functional as F

from tests.engines import in_lightning, in_trainer, other_loops, own_loop, scripts
from tests.processes import run_cases

LOOP_CASES = [
    *((engine, "faults") for engine in (*own_loop.ZERO, *own_loop.FSDP1)),
    *product(("ZeRO-2", "ZeRO-3", "FSDP1, flat"), ["clip"]),
    ("ZeRO-2", "rescue"),
    *product(("ZeRO-1", "ZeRO-3, offloaded", "FSDP1"), ["limit"]),
    *product(("Accelerate, ZeRO-2", "Accelerate, FSDP1"), ["clip"]),
    *product(("Accelerate, ZeRO-3", "Accelerate, FSDP1"), ["rescue"]),
]
TRAINER_CASES = [
    *((engine, "anneals") for engine in in_trainer.ENGINES if engine not in ("ZeRO-1", "ZeRO-3")),
    *product(("ZeRO-1", "ZeRO-3", "FSDP1", "FSDP2", "tensor parallel"), ["clip"]),
    *product(("ZeRO-3", "FSDP1"), ["clip and LoRA"]),
    *product(("ZeRO-3", "FSDP1", "distributed_config"), ["rescue"]),
    ("FSDP1", "rollback and LoRA"),
]


def with_resume(train, engine, scenario, folder):
    found = train(engine, scenario, folder)
    in_loop = train is own_loop.train
    if (in_loop and scenario in own_loop.SAVED_AT) or not (in_loop or engine in in_trainer.NOT_RESUMED):
        found["resumed"] = train(engine, scenario, folder, resume=True)
    return found


def cases():
    yield "refusals", other_loops.check_refusals
    yield "float16", partial(other_loops.overflows, 2)
    yield "context parallel", lambda _: other_loops.spike_under_context_parallel()
    for way in other_loops.WAYS:
        yield f"other/{way}", partial(other_loops.train, way)
    for engine, scenario in LOOP_CASES:
        yield f"loop/{engine}/{scenario}", partial(with_resume, own_loop.train, engine, scenario)
    for engine, scenario in TRAINER_CASES:
        yield f"trainer/{engine}/{scenario}", partial(with_resume, in_trainer.train, engine, scenario)
    for strategy in in_lightning.STRATEGIES:
        yield f"lightning/{strategy}", partial(in_lightning.train_and_resume, strategy)
    for name, script in scripts.SCRIPTS.items():
        yield f"script/{name}/alone", partial(script, scripts.STEPS)
    for name, script in scripts.SCRIPTS.items():  # last, since `qkfuse run` stays in the process
        yield f"script/{name}/run", partial(scripts.under_run, script)


def _with_stock_linear(case, folder):
    with mock.patch.object(F, "linear", F.linear):  # ZeRO-3 leaves one that rounds differently
        return case(folder)


def main(folder, rank, pattern=""):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it compiles a faster all-reduce
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # torch has it on any CPU, if slowly
    run_cases(((name, partial(_with_stock_linear, case)) for name, case in cases()), folder, rank, pattern)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
