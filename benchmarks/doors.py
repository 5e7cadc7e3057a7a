"""Each feature beside stock, on models of several kinds: `python -m benchmarks.doors [STEPS]`.

Under `torchrun --nproc-per-node 2 -m benchmarks.doors` the models are wrapped in DDP. trainscope, a monitor
with the same purpose, joins where it is installed.
"""

import gc
import logging
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import cycle

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import qkfuse
from benchmarks.timing import print_table, take_turns
from examples.plain_script import GPT, batch
from qkfuse.integrations.script import calls
from qkfuse.integrations.script.session import Session

WARMUPS = 2


@dataclass(frozen=True)
class Subject:
    name: str
    build: Callable[[], nn.Module]
    rows: int
    context: int
    compiled: bool = False

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return self.build()


def mixture_of_experts() -> nn.Module:
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4, "vocab_size": 256}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **heads, use_cache=False))


def encoder_decoder() -> nn.Module:
    sizes = {"d_model": 128, "d_kv": 32, "d_ff": 512, "num_layers": 3, "num_heads": 4, "vocab_size": 256}
    config = transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0, use_cache=False)
    return transformers.T5ForConditionalGeneration(config)


SUBJECTS = [
    Subject("GPT, short step", partial(GPT, 128, 2, 4, 64), 4, 64),
    Subject("GPT, short step, compiled", partial(GPT, 128, 2, 4, 64), 4, 64, compiled=True),
    Subject("GPT, 100 tensors", partial(GPT, 64, 2, 8, 32), 4, 32),
    Subject("GPT, 1,000 tensors", partial(GPT, 64, 2, 83, 32), 4, 32),
    Subject("Mixtral", mixture_of_experts, 8, 128),
    Subject("T5", encoder_decoder, 8, 96),
]


def loss_of(model: nn.Module, tokens: Tensor, labels: Tensor, takes_labels: bool) -> Tensor:
    if takes_labels:
        return model(tokens, labels=tokens.contiguous()).loss
    return F.cross_entropy(model(tokens).flatten(0, 1), labels.flatten())


def stepper(
    subject: Subject, plain: nn.Module, door: str, root: str, **options: object
) -> Callable[[], None]:
    """One step of a loop that clips its gradients, with the monitor that `door` names."""
    model = nn.parallel.DistributedDataParallel(plain) if dist.is_initialized() else plain
    model = torch.compile(model) if subject.compiled else model
    optimizer, folder = torch.optim.AdamW(plain.parameters(), lr=1e-4, fused=True), tempfile.mkdtemp(dir=root)
    batches = cycle([batch(subject.rows, subject.context) for _ in range(200)])

    def loss() -> Tensor:
        return loss_of(model, *next(batches), isinstance(plain, transformers.PreTrainedModel))

    # In one session, each entrant would pay for the others' hooks on the backward pass, and stock too.
    calls.session = session = Session()

    def step() -> None:
        calls.session = session
        (value := loss()).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        if door == "trainscope":
            scope.step(value.item())
        optimizer.step()
        optimizer.zero_grad()

    def supervised_step() -> None:
        calls.session = session
        supervisor.backward(loss())
        supervisor.step()

    if door == "Supervisor":
        supervisor = qkfuse.Supervisor(model, optimizer, run_dir=folder, max_grad_norm=1.0, **options)
        return supervised_step
    if door == "watch":
        qkfuse.watch(model, optimizer, run_dir=folder, **options)
    if door == "trainscope":
        from trainscope import TrainScope, TrainScopeConfig

        scope = TrainScope(plain, optimizer, TrainScopeConfig(run_dir=folder)).attach()
    return step


def costs_of_a_step(subject: Subject, steps: int, root: str) -> list[object]:
    """Means, so that the sampled steps and the snapshots count."""
    doors = {
        "stock": ("stock", {}),
        "watch": ("watch", {}),
        "Supervisor": ("Supervisor", {}),
        "limit": ("watch", {"recipe": "limit"}),
        "rescue": ("watch", {"on_spike": "rescue"}),
    }
    entrants = {
        name: stepper(subject, subject.model(), door, root, **options)
        for name, (door, options) in doors.items()
    }
    gc.collect()  # or the garbage of the set-up is charged to one entrant
    times = take_turns(entrants, rounds=steps, warmups=WARMUPS)
    added = [100 * (sum(times[name]) / sum(times["stock"]) - 1) for name in list(doors)[1:]]
    peer: object = "-"
    if find_spec("trainscope") and not subject.compiled:  # its hooks break the graph at each layer
        pair = {"stock": entrants["stock"], "peer": stepper(subject, subject.model(), "trainscope", root)}
        paired = take_turns(pair, rounds=max(steps // 10, 10), warmups=WARMUPS)
        peer = 100 * (sum(paired["peer"]) / sum(paired["stock"]) - 1)
    return [subject.name, statistics.mean(times["stock"]), *added, peer]


def milliseconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - start)


def costs_paid_once(subject: Subject, root: str) -> list[object]:
    model = subject.model()
    step = stepper(subject, model, "watch", root)
    ordinary = statistics.median(milliseconds(step) for _ in range(8))
    last = [module for module in model.modules() if isinstance(module, nn.Linear)][-2]
    last.register_forward_hook(lambda _module, _inputs, output: output * torch.inf)
    postmortem = milliseconds(step) - ordinary

    model, tokens = subject.model(), batch(2, subject.context)[0]
    inputs = {} if isinstance(model, transformers.PreTrainedModel) else {"sample": tokens}
    install = milliseconds(lambda: qkfuse.install(model, "qk-clip", **inputs))
    fold = milliseconds(lambda: qkfuse.stock_state_dict(model))
    return [subject.name, ordinary, *(ms / ordinary for ms in (postmortem, install, fold))]


def tables(steps: int, root: str) -> Iterator[tuple[str, list[str], Iterator[list[object]]]]:
    header = ["model", "stock ms", "watch", "Supervisor", "watch, limit", "watch, rescue", "trainscope"]
    yield f"Added to {steps} steps, in percent", header, (costs_of_a_step(s, steps, root) for s in SUBJECTS)
    eager = [subject for subject in SUBJECTS if not subject.compiled]
    for subject in (eager[0], eager[-1]):  # these pay for the imports
        costs_paid_once(subject, root)
    header = ["model", "ms a step", "post-mortem", "install", "stock_state_dict"]
    yield "Paid once, in steps", header, (costs_paid_once(subject, root) for subject in eager)


def main(steps: int = 500) -> None:
    logging.getLogger("qkfuse").setLevel(logging.ERROR)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as root:
        for title, header, rows in tables(steps, root):
            if int(os.environ.get("RANK", 0)):
                list(rows)
            else:
                print_table(title, header, rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
