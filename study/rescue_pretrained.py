"""`on_spike="rescue"` on a published model, fine-tuned at 30 times a safe learning rate with no warm-up.

python -m study.rescue_pretrained EleutherAI/pythia-14m 80 4    # the steps, and the rows of 64 tokens in each
"""

import logging
import sys

import torch
import transformers

import qkfuse
from qkfuse.lab.sources import packaged_text

SAFE_LR, CONTEXT, HELD_OUT = 1e-4, 64, 32


def token_rows(name):
    text = packaged_text()
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(text[300_000:700_000]).input_ids)
    rows = ids[: len(ids) // CONTEXT * CONTEXT].view(-1, CONTEXT)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def held_out_loss(name, batches, held_out, lr, on_spike):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr, fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / len(batches))
    supervisor = qkfuse.Supervisor(
        model, optimizer, scheduler=scheduler, max_grad_norm=1.0, on_spike=on_spike
    )
    for batch in batches:
        supervisor.backward(model(input_ids=batch, labels=batch).loss)
        supervisor.step()
    with torch.no_grad():
        loss = model.eval()(input_ids=held_out, labels=held_out).loss.item()
    print(f"learning rate {lr:g}, {on_spike}: {loss:.3f}", flush=True)
    return loss


def main(name, steps, rows):
    logging.basicConfig(format="  %(message)s")
    data = token_rows(name)
    held_out, batches = data[:HELD_OUT], data[HELD_OUT:].split(rows)[:steps]
    arms = ((SAFE_LR, "record"), (30 * SAFE_LR, "record"), (30 * SAFE_LR, "rescue"))
    safe, unguarded, rescued = (held_out_loss(name, batches, held_out, *arm) for arm in arms)
    print(f"The rescue recovers {(unguarded - rescued) / (unguarded - safe):.0%} of the gap.")


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
