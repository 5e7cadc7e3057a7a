"""One rule reads every tool's console log. The lines here imitate theirs."""

import numpy as np
import pytest

from qkfuse.errors import InputError
from qkfuse.runlog import Columns, read_run
from qkfuse.runlog.readers import text

MEGATRON = (
    " [2025-01-02 03:04:05] iteration {step:8d}/    5000 | consumed samples: {step}00 | elapsed time per "
    "iteration (ms): 142.8 | learning rate: 3.000E-04 | global batch size:    "
    "64 |{field} loss scale: {scale} | "
    "grad norm: {norm} | num zeros: 0.0 | params norm: 860.6 | number of skipped iterations:   {skipped} | "
    "number of nan iterations:   0 |\n"
)


def megatron(step, loss=None, norm=0.5, scale=1.0, skipped=0):
    field = "" if loss is None else f" lm loss: {loss:.6E} | load_balancing_loss: 1.000203E+00 |"
    return MEGATRON.format(step=step, field=field, norm=norm, scale=scale, skipped=skipped)


# A training line, and what the tool prints when it evaluates. The validation loss is always 7.5.
TOOLS = {
    "nanoGPT": (
        "iter {step}: loss {loss:.4f}, time 1099.34ms, mfu 15.34%",
        "step {step}: train loss 6.0390, val loss 7.5000\nsaving checkpoint to out",
    ),
    "llm.c": (
        "step {step:4d}/5000 | loss {loss:.6f} (+nanz)| norm 0.5000 (-0.31z)| "
        "lr 3.00e-04 | 349.48 ms | 11720 tok/s",
        "val loss 7.500000",
    ),
    "modded-nanogpt": (
        "step:{step}/5000 train_loss:{loss:.4f} train_time:{step}0ms step_avg:nanms",
        "step:{step}/5000 val_loss:7.5000 train_time:1ms step_avg:140.25ms",
    ),
    "Megatron": (
        None,
        " validation loss at iteration {step} | lm loss value: 7.500000E+00 | lm loss PPL: 1.8E+03 |",
    ),
    "fairseq": (
        "2024-05-06 11:33:32 | INFO | train_inner | epoch 001:    "
        "{in_epoch} / 487 loss={loss:.3f}, nll_loss=1.1, "
        "ppl=4.1, wps=18515, num_updates={step}, lr=0.0003, gnorm=0.5, loss_scale=8, train_wall=3, wall=40",
        "2024-05-06 11:33:44 | INFO | valid | epoch 001 | valid on 'valid' subset | "
        "loss 7.5 | nll_loss 6.1 | "
        "num_updates {step} | best_loss 7.1\n"
        "2024-05-06 11:33:45 | INFO | train | epoch 001 | loss 6.663 | "
        "num_updates {step} | lr 0.0003 | gnorm 0.5",
    ),
    "fairseq JSON": (
        '2024-05-06 11:33:32 | INFO | train_inner | {{"epoch": 1, "update": 0.2, "loss": "{loss:.3f}", '
        '"num_updates": "{step}", "lr": "0.0003", "gnorm": "0.5"}}',
        '2024-05-06 11:33:44 | INFO | valid | {{"epoch": 1, "valid_loss": "7.5", '
        '"valid_num_updates": "{step}"}}',
    ),
    "torchtitan": (
        "[rank0]:[titan] 2025-06-04 08:51:58,557 - root - INFO - \x1b[31mstep: {step:2}  "
        "\x1b[32mloss: {loss:7.4f}  "
        "\x1b[38;2;180;60;0mgrad_norm:  0.5000  \x1b[33mmemory: 30.99GiB(32.62%)  tps: 7,034\x1b[39m",
        "[rank0]:[titan] 2025-06-04 08:52:10,224 - root - INFO - validate step: {step}  loss:  7.5000",
    ),
    "Trainer": (
        "{{'loss': '{loss:.4g}', 'grad_norm': '0.5', 'learning_rate': '0.0003', 'epoch': '0.03'}}\n"
        "\r 4%|▍   | {step}/5000 [00:05<01:10,  4.1it/s]\r     \r",
        "\r 50%|█   | 10/20 [00:00<00:00]\x1b[A\r"
        "{{'eval_loss': 7.5, 'eval_runtime': 0.2, 'eval_steps_per_second': 4.0, 'epoch': 0.03}}\n"
        "\r 4%|▍   | {step}/5000 [00:05<01:10,  4.1it/s]\n\r100%|██| 20/20 [00:00<00:00]\x1b[A",
    ),
    "Lightning": (
        "\rEpoch {epoch}:  2%|▎  | {in_epoch}/100 [00:01<00:09, 21.7it/s, v_num=0, train_loss={loss:.3f}]",
        "\rValidation DataLoader 0: 100%|██| 4/4 [00:00<00:00]"
        "\rEpoch {epoch}: 100%|██| 100/100 [00:10<00:00, v_num=0, train_loss={loss:.3f}, val_loss=7.5]"
        "\rEpoch {epoch}:   0%|  | 0/100 [00:00<?, ?it/s, v_num=0, train_loss={loss:.3f}]",
    ),
    "timm": (
        "Train: {epoch} [{in_epoch:4}/100 (  5%)]  Loss: {loss:.3f} (3.11)  Time: 0.3s  LR: 3.000e-04",
        "Test: [   0/48]  Time: 1.1 (1.1)  Loss: 7.500 (7.500)\nTest: [  48/48]  Loss: 7.500 (7.500)",
    ),
    "Composer": (
        "[epoch={epoch}][batch={in_epoch}/100]:\n\t Train time/batch: {step}\n"
        "\t Train loss/train/total: {loss:.4f}\n\t Train l2_norm/grad/global: 0.5000",
        "[Eval batch=20/20] Eval on eval data:\n\t Eval metrics/eval/LanguageCrossEntropy: 7.5000",
    ),
    "OLMo": (
        "2026-08-08 12:01:00 INFO [console_logger:68] [step={step}/2000,epoch=1,eta=5h11m]\n"
        "    optim/total grad norm=0.5000\n    train/CE loss={loss:.3f}\n    train/Z loss=0.0012",
        "2026-08-08 12:01:00 INFO [eval=lm,step=5/20]\n    c4_en-validation/CE loss=7.500",
    ),
    "a bar with no epoch": (
        "\r  5%|▌   | {in_epoch}/100 [00:10<03:10,  2.01it/s, loss={loss:.3g}]",
        "\rValidating: 100%|██| 250/250 [00:01<00:00, 9.1it/s]\nval loss 7.5",
    ),
    "a bar with no total": ("\r{step}it [00:10,  2.01it/s, loss={loss:.3g}]", "val loss 7.5"),
    "hand-written": (
        "Epoch [{epoch}/9], Step [{in_epoch}/100], Loss: tensor({loss:.4f}, device='cuda:0')",
        "Epoch [{epoch}/9] Test: accuracy 0.5, loss: 7.5",
    ),
}
STEPS = np.arange(10, 310, 10)
LOSSES = np.linspace(4, 1.1, 30)


def console_log(tool):
    training, evaluation = TOOLS[tool]
    lines = ["learning_rate = 0.0003\nmax_iters = 5000\nloss_scale: 8\neval_steps: 100\n"]
    for step, loss in zip(STEPS, LOSSES, strict=True):
        values = {
            "step": step,
            "loss": loss,
            "epoch": (step - 1) // 100 + 1,
            "in_epoch": (step - 1) % 100 + 1,
        }
        lines.append(training.format(**values) + "\n" if training else megatron(step, loss))
        if step % 100 == 0:
            lines.append(evaluation.format(**values) + "\n")
    return "".join(lines)


def read(tmp_path, content, **columns):
    (tmp_path / "train.log").write_text(content)
    return read_run(tmp_path / "train.log", Columns(**columns))


@pytest.mark.parametrize("block", [1 << 22, 700])
@pytest.mark.parametrize("tool", TOOLS)
def test_training_and_validation_loss_are_read_apart(tmp_path, monkeypatch, tool, block):
    monkeypatch.setattr(text, "_BLOCK", block)
    content = console_log(tool)
    series = read(tmp_path, content).series
    assert series["loss"].steps.tolist() == STEPS.tolist()
    np.testing.assert_allclose(series["loss"].values, LOSSES)
    assert series["val_loss"].steps.tolist() == [100, 200, 300]
    assert set(series["val_loss"].values) == {7.5}
    if "norm" in content:
        assert set(series["grad_norm"].values) == {0.5}


def test_a_dropped_loss_field_is_nan_unless_the_scaler_backed_off(tmp_path):
    lines = [megatron(1, scale=65536.0, skipped=1), *(megatron(step, 2.5) for step in range(2, 30))]
    loss = read(tmp_path, "".join([*lines, megatron(30, norm="nan"), megatron(31)])).series["loss"]
    assert loss.steps.tolist() == list(range(2, 32))
    assert np.isnan(loss.values).tolist() == [False] * 28 + [True] * 2


def test_a_line_cut_anywhere_adds_no_false_point(tmp_path):
    whole, last = "".join(megatron(step, 12.5) for step in range(1, 9)), megatron(9, 12.5)
    for size in range(0, len(last), 3):
        assert set(read(tmp_path, whole + last[:size]).series["loss"].values) == {12.5}


def test_printed_dicts_with_no_step_are_counted_and_a_restart_is_seen_in_the_epoch(tmp_path):
    epochs = [0.1, 0.2, 0.3, 0.4, 0.3, 0.4]
    run = read(
        tmp_path, "".join(f"{{'loss': {9 - i}, 'epoch': {epoch}}}\n" for i, epoch in enumerate(epochs))
    )
    assert run.series["loss"].steps.tolist() == [1, 2, 3, 4]
    assert run.series["loss"].values.tolist() == [9, 8, 5, 4]


def test_bars_whose_loss_begins_again_are_trials_and_not_epochs(tmp_path):
    bar = "".join(f"\r 5%|▌ | {n}/30 [00:10<03:10, loss={x:.3g}]" for n, x in enumerate(LOSSES, 1))
    assert read(tmp_path, f"{bar}\n{bar}\n").name.endswith("stage 2")


def test_a_number_keeps_its_thousands_and_millions(tmp_path):
    norms = {"0.5": 0.5, "1.4K": 1400, "2M": 2e6}
    lines = (f"iteration: {n} / 9 | grad_norm: {text} | lm_loss: 9.2\n" for n, text in enumerate(norms, 1))
    assert read(tmp_path, "".join(lines)).series["grad_norm"].values.tolist() == list(norms.values())


def test_a_metric_file_of_mlflow_is_known_by_its_name(tmp_path):
    (folder := tmp_path / "metrics").mkdir()
    for name in ("train_loss", "accuracy"):
        (folder / name).write_text("".join(f"170000000{n}000 {5 - n}.5 {10 * n}\n" for n in range(1, 4)))
    steps, values = read_run(folder / "train_loss").series["loss"]
    assert (steps.tolist(), values.tolist()) == ([10, 20, 30], [4.5, 3.5, 2.5])
    with pytest.raises(InputError, match="no training loss"):
        read_run(folder / "accuracy")


def test_options_name_the_columns(tmp_path):
    run = read(
        tmp_path, "".join(f"n={n} objective={5 - n}.5 loss=1\n" for n in range(4)), step="n", loss="objective"
    )
    assert run.columns == {"step": "n", "loss": "objective"}
    assert run.series["loss"].values.tolist() == [5.5, 4.5, 3.5, 2.5]
