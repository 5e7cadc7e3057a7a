"""`qkfuse run`, in processes of its own. Each start-up costs seconds, so a script covers several cases."""

import json
import math
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from qkfuse.runlog import read_run
from tests.script.checks import assert_recorded, assert_same_state
from tests.script.loops import STEPS, WIDTH, Decoder, Trained, loss_of

HERE = Path(__file__).parent
TRAIN = """
import os, signal, sys, torch
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.Adam(model.parameters())
if os.path.exists("saved.pt"):
    for each, state in zip([model, optimizer], torch.load("saved.pt")):
        each.load_state_dict(state)
for step in range(25):
    optimizer.zero_grad()
    model(torch.ones(2)).square().sum().add(1).backward()
    optimizer.step()
torch.save([model.state_dict(), optimizer.state_dict()], "saved.pt")
"""


@pytest.fixture
def python(tmp_path):
    def python(*arguments, **environment):
        paths = [str(tmp_path / "site"), *map(os.path.abspath, filter(None, sys.path))]
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(paths),
            "OMP_NUM_THREADS": "1",
            **environment,
        }
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300
        )

    return python


@pytest.fixture
def run(python):
    return lambda *arguments, **environment: python("-m", "qkfuse", "run", *arguments, **environment)


def losses_in(folder):
    return read_run(folder).series["loss"].values.tolist()


@pytest.mark.parametrize("start", [["folder/show.py"], ["-m", "folder.show"]])
def test_the_script_sees_what_python_would_show_it(start, python, run, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("OWN = True")
    (tmp_path / "folder/show.py").write_text(
        "import json, sys, __main__, sitecustomize\n"
        "heavy = [name for name in ('torch', 'numpy', 'typer') if name in sys.modules]\n"
        "exec('rate = 3')\n"
        "print(json.dumps([sys.argv, sys.path, __file__, __main__.rate, sitecustomize.OWN, heavy]))\n"
        "raise ValueError('its own')\n"
    )
    arguments = [*start, "--out", "x", "--", "--help", "a b"]
    expected, actual = python(*arguments), run(*arguments)
    assert json.loads(actual.stdout)[-3:] == [3, True, []]
    assert (actual.stdout, actual.returncode) == (expected.stdout, expected.returncode)
    assert actual.stderr.startswith(expected.stderr + "qkfuse: found nothing to watch")
    assert "ended by ValueError before its first step" in actual.stderr
    assert not (tmp_path / "qkfuse-runs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["missing.py"], "no script 'missing.py'"),
        (["python", "a.py"], "Leave out `python`"),
        (["--recipe", "qk-norm", "a.py"], "would make the script's checkpoints another model"),
        (["--recipe=qk-clp", "a.py"], "Did you mean 'qk-clip'"),
        (["--on-spike", "panic", "a.py"], "invalid choice"),
        (["--out", "a.py", "a.py"], "is a file"),
        (["--total-steps", "0", "a.py"], "--total-steps must be"),
    ],
)
def test_bad_options_are_refused_before_the_script_starts(arguments, message, run, tmp_path):
    (tmp_path / "a.py").write_text("print('started')")
    result = run(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


def test_deepspeeds_flag_reaches_the_script_first(python, tmp_path):
    (tmp_path / "show.py").write_text("import sys; print(sys.argv[1:])")
    shown = python("-m", "qkfuse", "--local_rank=1", "run", "show.py", "fit").stdout
    assert shown == "['--local_rank=1', 'fit']\n"


def test_the_help_names_run(python):
    assert "Run a training script" in python("-m", "qkfuse", "--help").stdout


def test_each_model_of_a_script_is_found_with_torch_alone(run, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    absent = ["typer", "click", "rich", "polars", "pydantic", "plotly", "transformers"]
    (tmp_path / "site/sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({absent}))"
    )
    result = run("--out", "out", HERE / "many_runs.py", "runs.pt")
    assert (result.returncode, result.stdout) == (0, ""), result.stderr

    monkeypatch.syspath_prepend(HERE)
    from many_runs import NAMES, train_all

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    expected = train_all(nan=None)
    torch.set_num_threads(threads)
    actual = [Trained(*each) for each in torch.load(tmp_path / "runs.pt")]
    assert_same_state([each.state for each in actual], [each.state for each in expected])
    folders = [tmp_path / f"out/model-{number}" for number in range(2, len(expected) + 1)]
    for folder, trained in zip(folders, expected[: len(NAMES)], strict=False):
        assert_recorded(folder, trained)
    for folder, trained in zip(folders, actual, strict=False):
        assert losses_in(folder) == pytest.approx(trained.losses, rel=1e-5, nan_ok=True)
    heads = read_run(folders[0]).heads
    assert [heads[path]["max_logit"].steps[0] for path in ("blocks.0", "blocks.1")] == [1, 1]
    assert f"model-{len(expected)}: diverged" in result.stderr
    assert "not watched: The optimizer steps inside the backward pass" in result.stderr


def test_a_verdict_follows_any_end_and_the_record_goes_on(run, tmp_path):
    endings = {
        "raise KeyboardInterrupt": (-signal.SIGINT, "KeyboardInterrupt"),
        "os.kill(os.getpid(), signal.SIGTERM)": (-signal.SIGTERM, "SIGTERM"),
        "os._exit(7)": (7, "a signal or a hard exit"),
    }
    for count, (ending, (code, cause)) in enumerate(endings.items(), 1):
        (tmp_path / "train.py").write_text(TRAIN + ending)
        result = run("train.py")
        assert (result.returncode, result.stdout) == (code, "")
        assert result.stderr.count("train: healthy") == 1
        assert f"ended by {cause}" in result.stderr
        assert len(losses_in(tmp_path / "qkfuse-runs/train")) == 25 * count


def test_ranks_that_the_script_starts_skip_together(run, tmp_path):
    result = run("--out", "out", HERE / "ranks.py", tmp_path)
    assert result.returncode == 0, result.stderr
    for rank in range(2):
        runs = torch.load(tmp_path / f"rank-{rank}.pt")
        for folder, (logged, unchanged) in zip(["out", "out/model-2", "out/model-3"], runs, strict=True):
            series = read_run(tmp_path / folder).series
            recorded = torch.tensor([series[name].values.tolist() for name in ("loss", "grad_norm")]).T
            torch.testing.assert_close(recorded[:-1], torch.tensor(logged[:-1]))
            assert math.isnan(recorded[-1, 0])
            assert unchanged
    assert "not watched: A later model is neither in DDP nor sharded" in result.stderr


def test_the_trainer_and_lightning_are_watched_with_the_losses_that_they_log(run, tmp_path):
    result = run("--out", "out", HERE / "libraries.py", "losses.pt")
    assert result.returncode == 0, result.stderr
    for folder, losses in zip(["out", "out/model-2"], torch.load(tmp_path / "losses.pt"), strict=True):
        assert len(losses) == 3
        assert losses_in(tmp_path / folder) == pytest.approx(losses, rel=1e-5)


def test_a_script_that_uses_qkfuse_keeps_its_own_set_up_and_one_that_stops_at_nan_is_heard(run, tmp_path):
    (tmp_path / "train.py").write_text(
        textwrap.dedent("""
        import sys, torch, qkfuse
        from tests.script import loops
        from tests.supervisor import tiny

        model = tiny.Tiny("qk-clip")
        tiny.train(model, tiny.supervised(model, run_dir="supervised"), range(3))
        loops.plain(lambda *given: qkfuse.watch(*given, run_dir="watched"), steps=4)

        def stop(step, loss):
            loss = loss * (torch.nan if step == 5 else 1)
            assert loss.isfinite()
            return loss

        loops.plain(lambda *given: None, stop)
        """)
    )
    result = run("--out", "out", "train.py")
    assert result.returncode == 1
    assert [len(losses_in(tmp_path / folder)) for folder in ("supervised", "watched", "out")] == [3, 4, 5]
    assert math.isnan(losses_in(tmp_path / "out")[-1])
    assert result.stderr.count("qkfuse: the record is in") == 3


def test_a_recipe_takes_effect_on_a_resumed_run_and_leaves_it_stock_or_is_refused(run, tmp_path):
    (tmp_path / "train.py").write_text(
        textwrap.dedent("""
        import torch
        from tests.script import loops

        def sharpen(model, optimizer):
            optimizer.load_state_dict(torch.load("optimizer.pt"))
            model.blocks[0].qkv.weight.data.mul_(20)

        torch.save(loops.plain(sharpen).state[0], "weights.pt")
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(2)).sum().backward()
        print("trained with no attention to clip")
        """)
    )
    model = Decoder()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    loss_of(model, 0).backward()
    optimizer.step()
    optimizer.param_groups[0]["initial_lr"] = 0.1
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    result = run("--recipe", "qk-clip+limit", "--out", "out", "train.py")
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    assert "the recipe qk-clip+limit was refused" in result.stderr
    assert "the update limit holds" in result.stderr
    assert read_run(tmp_path / "out").series["clipped_heads"].values[0] == 2
    model.load_state_dict(torch.load(tmp_path / "weights.pt"))
    assert (
        model.blocks[0].qkv.weight[:WIDTH].norm() < 0.8 * 20 * Decoder().blocks[0].qkv.weight[:WIDTH].norm()
    )


def test_an_anneal_that_the_script_installs_runs_to_its_end_or_the_script_stops(run, tmp_path):
    (tmp_path / "train.py").write_text(
        textwrap.dedent("""
        import qkfuse
        from tests.script import loops

        def release(model, optimizer):
            models.append(model)
            qkfuse.install(model, "release", from_scratch=True, sample=loops.batch(0)[0])

        models = []
        loops.plain(release)
        loops.Decoder().load_state_dict(qkfuse.stock_state_dict(models[0]))
        """)
    )
    result = run("train.py")
    assert result.returncode == 2
    assert "qkfuse run --total-steps N" in result.stderr
    result = run("--total-steps", STEPS, "train.py")
    assert result.returncode == 0, result.stderr
