"""A Trainer fine-tune that goes wrong: diagnosed, fused, resumed, exported, and loaded by stock transformers.

python examples/rescue_a_fine_tune.py [RECIPE]
"""

from pathlib import Path

import transformers
from tiny_llama import arguments, byte_tokenizer, new_model, passages, settings, token_rows

import qkfuse

SAVE_EVERY = 20


def pretrain(folder, tokenizer):
    """Stands in for a model from the Hub."""
    args = transformers.TrainingArguments(**settings(folder, 200, 5e-3), save_strategy="no")
    trainer = transformers.Trainer(
        new_model(), args, train_dataset=token_rows(tokenizer), processing_class=tokenizer
    )
    trainer.train()
    trainer.save_model()


def fine_tuner(model, tokenizer, folder, steps):
    """Learns a few passages by heart, at a learning rate that climbs too high."""
    args = transformers.TrainingArguments(
        **settings(folder, steps, 0.1) | {"logging_steps": 1},
        warmup_steps=0.85,
        per_device_train_batch_size=16,
        save_steps=SAVE_EVERY,
    )
    rows = token_rows(tokenizer)[:16]
    trainer = transformers.Trainer(model, args, train_dataset=rows, processing_class=tokenizer)
    trainer.remove_callback(transformers.ProgressCallback)  # it would print each step
    return trainer


def main():
    args = arguments(__doc__, steps=160, recipe="ramp")
    out, tokenizer = Path(args.out), byte_tokenizer()
    pretrain(out / "base", tokenizer)

    # 1. A run with no qkfuse in it.
    model = transformers.AutoModelForCausalLM.from_pretrained(out / "base")
    fine_tuner(model, tokenizer, out / "stock", args.steps).train()

    # 2. The Trainer's log says when it went wrong, and its checkpoints say why.
    print(qkfuse.diagnose(out / "stock"), qkfuse.hf.inspect(out / "stock"), sep="\n\n")

    # 3. Go back to a checkpoint from before the logits grew, with a fuse. Nothing else changes.
    model = transformers.AutoModelForCausalLM.from_pretrained(out / "base")
    print(qkfuse.install(model, args.recipe))
    trainer = fine_tuner(model, tokenizer, out / "fused", args.steps)
    qkfuse.hf.supervise(trainer)
    trainer.train(resume_from_checkpoint=out / "stock" / f"checkpoint-{SAVE_EVERY}")
    print(qkfuse.diagnose(out / "fused"))

    # 4. From here on, nothing needs qkfuse.
    print(qkfuse.export(out / "fused" / f"checkpoint-{args.steps}", out / "exported"))
    generate = transformers.pipeline("text-generation", str(out / "exported"))
    print(generate(passages()[0][:24], max_new_tokens=40, do_sample=False)[0]["generated_text"])


if __name__ == "__main__":
    main()
