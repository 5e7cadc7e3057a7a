"""Programs as a user of the first release wrote them. Each stores files, and later goes on from them.

They work in the current folder, and share no code with other tests, whose models are free to change.
"""

import json
from pathlib import Path

import lightning
import peft
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

import qkfuse
from qkfuse import Anneal, Fuses
from qkfuse.cli import app
from qkfuse.lightning import Supervise
from qkfuse.nn import Attention, HeadLoss
from qkfuse.runlog import read_run

ANNEALED = Fuses(qk_norm=True, norm_strength=Anneal(1, 0), scale_factor=Anneal(0.5, 2), z_loss_weight=0.01)
CLIPPED = Fuses(qk_clip=0.05, qk_clip_growth=1.05, z_loss_weight=0.01, center_output=True)
SAVED_AT, STEPS = 4, 8
EPSILON = 1e-3  # Adam's. A smaller one would magnify the rounding that differs between CPUs.


def tokens(seed):
    return torch.randint(16, (4, 9), generator=torch.Generator().manual_seed(seed))


def trained_weights(model):
    return {name: weight.detach() for name, weight in model.named_parameters() if weight.requires_grad}


def recorded(folder):
    steps, losses = read_run(folder).series["loss"]
    return {"recorded steps": torch.tensor(steps).long(), "recorded losses": torch.tensor(losses).float()}


class Model(nn.Module):
    def __init__(self, fuses, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.dropout = nn.Embedding(16, 8), nn.Dropout(dropout)
        self.qkv, self.head = nn.Linear(8, 24, bias=False), nn.Linear(8, 16, bias=False)
        self.attention, self.loss = Attention(fuses, 2, 4, projections=self.qkv), HeadLoss(fuses)

    def forward(self, ids):
        x = self.dropout(self.embedding(ids[:, :-1]))
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return self.loss(x + self.attention(q, k, v).transpose(1, 2).flatten(2), self.head, ids[:, 1:])


def adamw(model):
    return torch.optim.AdamW(qkfuse.param_groups(model, 0.1), lr=1e-2, eps=EPSILON)


def supervised(model, total_steps=STEPS, **options):
    optimizer = adamw(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    supervisor = qkfuse.Supervisor(model, optimizer, scheduler=scheduler, total_steps=total_steps, **options)
    return supervisor, [model, optimizer, scheduler, supervisor]


def train(model, supervisor, until):
    while supervisor.steps < until:
        supervisor.backward(model(tokens(supervisor.steps)))
        supervisor.step()


def checkpoint(fuses, resume, dropout=0.1):
    model = Model(fuses, dropout)
    supervisor, _ = supervised(model, run_dir="run")
    if not resume:
        train(model, supervisor, SAVED_AT)
        supervisor.save({"place": 7})
        return train(model, supervisor, SAVED_AT + 1)
    assert supervisor.resume() == {"place": 7}
    train(model, supervisor, STEPS)
    return trained_weights(model) | recorded("run")


def own_state(fuses, resume):
    model = Model(fuses)
    supervisor, parts = supervised(model)
    if not resume:
        train(model, supervisor, SAVED_AT)
        return torch.save([part.state_dict() for part in parts], "own.pt")
    for part, state in zip(parts, torch.load("own.pt", weights_only=True), strict=True):
        part.load_state_dict(state)
    train(model, supervisor, STEPS)
    return trained_weights(model)


def eventful_record(fuses, resume):
    """A spike at step 15 that is rolled back, then a resume from step 16 after step 18."""
    model = Model(fuses)
    options = {"run_dir": "run", "on_spike": "rollback", "snapshot_every": 4, "sample_every": 5}
    supervisor, _ = supervised(model, 24, **options)
    if not resume:
        train(model, supervisor, 14)
        while supervisor.steps >= 14:
            supervisor.backward(model(tokens(99)) * 30)
            supervisor.step()
        train(model, supervisor, 16)
        supervisor.save()
        train(model, supervisor, 18)
        supervisor.resume()
        train(model, supervisor, 20)
        return supervisor.record(val_loss=2.5)
    supervisor.resume()
    train(model, supervisor, 24)
    return trained_weights(model) | recorded("run")


class Module(lightning.LightningModule):
    def __init__(self, fuses):
        super().__init__()
        self.model = Model(fuses)

    def training_step(self, seed):
        return self.model(tokens(seed))

    def configure_optimizers(self):
        return adamw(self.model)


def lightning_checkpoint(fuses, resume):
    module, loader = Module(fuses), DataLoader(range(SAVED_AT), batch_size=None)
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    callbacks = [Supervise(total_steps=STEPS, run_dir="run")]
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1 + resume, callbacks=callbacks, **quiet)
    safely = {} if lightning.__version__.startswith("2.5.") else {"weights_only": True}
    trainer.fit(module, loader, ckpt_path="saved.ckpt" if resume else None, **safely)
    return trained_weights(module) | recorded("run") if resume else trainer.save_checkpoint("saved.ckpt")


def llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, initializer_range=0.3)
    return transformers.LlamaForCausalLM(config)


def train_llama(model, steps):
    supervisor, _ = supervised(model.train())
    for seed in range(steps):
        supervisor.backward(model(tokens(seed), labels=tokens(seed)).loss)
        supervisor.step()


def logits(model):
    return model.eval()(tokens(100)).logits.detach()


def saved_model(fuses, resume, adapter=False):
    if resume:
        model = qkfuse.load("saved")
        outputs = {"logits": logits(model)}
        return outputs | ({"merged": logits(model.merge_and_unload())} if adapter else trained_weights(model))
    model = llama()
    if adapter:
        model.save_pretrained("base")
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
        model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("base"), config)
    qkfuse.install(model, fuses, from_scratch=True)
    train_llama(model, SAVED_AT)
    return model.save_pretrained("saved")


def trainer_checkpoint(fuses, resume):
    model = llama()
    qkfuse.install(model, fuses, from_scratch=True)
    arguments = transformers.TrainingArguments(
        "run",
        max_steps=STEPS,
        save_steps=SAVED_AT + 1,
        learning_rate=1e-2,
        adam_epsilon=EPSILON,
        per_device_train_batch_size=4,
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    rows = [{"input_ids": row, "labels": row} for seed in range(STEPS) for row in tokens(seed)]
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    qkfuse.hf.supervise(trainer)
    if resume:  # only the checkpoint can make these right again
        nn.init.zeros_(model.lm_head.weight)
    trainer.train(resume_from_checkpoint=f"run/checkpoint-{SAVED_AT + 1}" if resume else None)
    return {"logits": logits(model)} | trained_weights(model) | recorded("run/qkfuse")


LAB = {"width": 8, "layers": 1, "heads": 2, "steps": STEPS, "batch": 4, "context": 8, "eval_tokens": 64}


def lab(command, resume):
    Path("lab.toml").write_text("".join(f"{name} = {value}\n" for name, value in LAB.items()))
    app([*command.split(), "--config", "lab.toml", "--device", "cpu", "--out", "run"], standalone_mode=False)
    runs = json.loads(Path("run/results.json").read_text())["runs"]
    return {
        f"{run['recipe']} {name}": torch.tensor(run[name]) for run in runs for name in ("val_loss", "steps")
    }


COMPARE = "compare none finetune --jobs 1 --no-report"
PROGRAMS = {
    "record": (eventful_record, ANNEALED, {}),
    "checkpoint": (checkpoint, CLIPPED, {}),
    "checkpoint-finetune": (checkpoint, "finetune", {}),
    "checkpoint-sharded": (checkpoint, ANNEALED, {"dropout": 0.0}),
    "state-dict": (own_state, ANNEALED, {}),
    "state-dict-finetune": (own_state, "finetune", {}),
    "lightning": (lightning_checkpoint, ANNEALED, {}),
    "lightning-finetune": (lightning_checkpoint, "finetune", {}),
    "model": (saved_model, ANNEALED, {}),
    "model-finetune": (saved_model, "finetune", {}),
    "adapter": (saved_model, Fuses(qk_clip=0.5), {"adapter": True}),
    "adapter-finetune": (saved_model, "finetune", {"adapter": True}),
    "trainer": (trainer_checkpoint, CLIPPED, {}),
    "trainer-finetune": (trainer_checkpoint, "finetune", {}),
    "lab-finished": (lab, COMPARE, {}),
    "lab-half-done": (lab, COMPARE, {}),
    "lab-train-half-done": (lab, "train release", {}),
    "checkpoint-pretrain": (checkpoint, "pretrain", {}),
    "model-pretrain": (saved_model, "pretrain", {}),
    "trainer-pretrain": (trainer_checkpoint, "pretrain", {}),
}


def run(name, resume):
    program, setting, options = PROGRAMS[name]
    return program(setting, resume, **options)
