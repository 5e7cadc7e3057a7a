"""The manual's code runs, its links lead somewhere, and its lists agree with the code."""

import re
import shlex
import subprocess
from dataclasses import fields
from importlib import import_module
from pathlib import Path

import pytest
import torch
import transformers
from typer.main import get_command
from typer.testing import CliRunner

import qkfuse
from qkfuse.cli.commands import app
from qkfuse.fuses import RECIPES
from qkfuse.supervisor import Options
from tests.hf.models import batch, tiny
from tests.hf.trainers import fresh_accelerate  # noqa: F401
from tests.pages import MANUAL, ROOT, anchors, blocks, links, missing_lines, text_of

PAGES = [*ROOT.glob("*.md"), *(x for y in ("docs", "benchmarks", "study") for x in (ROOT / y).rglob("*.md"))]
COMMANDS = get_command(app).commands


def each(pages):
    return pytest.mark.parametrize("page", sorted(pages), ids=lambda page: str(page.relative_to(ROOT)))


@pytest.fixture
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def given(page):
    """The names that a page's code takes for granted."""
    model, batches = tiny(), [batch(), batch()]
    optimizer = torch.optim.AdamW(model.parameters())
    names = {"qkfuse": qkfuse, "torch": torch, "transformers": transformers}
    names |= {"model": model, "optimizer": optimizer, "loader": batches, "micro_batches": batches}
    if page in ("checkpoints", "run-record"):
        names["supervisor"] = supervisor = qkfuse.Supervisor(model, optimizer, run_dir="runs/a")
    if page == "run-record":
        supervisor.backward(model(**batch()).loss)
        supervisor.step()
    if page == "trainer":
        names["args"] = transformers.TrainingArguments("out", max_steps=2, use_cpu=True)
        names["data"] = [{"input_ids": row, "labels": row} for row in batch()["input_ids"]]
    if page in ("ops", "integration"):
        q, k, v = torch.randn(3, 2, 4, 6, 8, requires_grad=True)
        angles, head = torch.rand(6, 4), torch.nn.Linear(32, 20)
        names |= {"q": q, "k": k, "v": v, "q_gain": torch.rand(8), "k_gain": torch.rand(8)}
        names |= {"cos": angles.cos(), "sin": angles.sin(), "heads": 4, "head_dim": 8}
        names |= {"qkv": torch.nn.Linear(32, 96), "head": head, "weight": head.weight}
        names |= {"hidden": torch.randn(2, 6, 32), "labels": torch.randint(20, (2, 6))}
    if page == "integration":
        names |= {"lightning": import_module("lightning"), "batch": batch()}
    return names


@pytest.mark.usefixtures("in_a_new_folder")
@pytest.mark.filterwarnings("ignore:::lightning")
@each(page for page in MANUAL if blocks(page, "python") and page.stem not in ("README", "walkthrough"))
def test_the_code_runs(page):
    names = given(page.stem)
    for _, code in blocks(page, "python"):
        exec(code, names)


@pytest.mark.usefixtures("in_a_new_folder")
def test_the_walk_through_goes_from_a_spike_to_a_stock_model(capsys):
    names, printed = {}, ""
    for language, code in blocks("docs/walkthrough.md", "python", "sh", "text"):
        if language == "python":
            exec(code, names)
            printed = capsys.readouterr().out
        elif language == "sh":
            printed = CliRunner().invoke(app, shlex.split(code)[1:], catch_exceptions=False).output
        else:
            assert missing_lines(code, printed) == []
    assert Path("report.html").exists()
    assert qkfuse.diagnose("runs/fused").verdict == "healthy"


@each(PAGES)
def test_the_commands_and_their_options_exist(page):
    """Most need a model or a log of the reader's, or take minutes."""
    for line in (line for _, code in blocks(page, "sh") for line in code.splitlines()):
        words = shlex.split(line, comments=True)
        if words[:1] == ["make"]:
            subprocess.run(["make", "-n", "-C", ROOT, *words[1:]], check=True, capture_output=True)
        elif "qkfuse" in words:
            name, *arguments = words[words.index("qkfuse") + 1 :]
            COMMANDS[name].make_context(name, arguments)


@each(PAGES)
def test_links_lead_to_files_and_headings(page):
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_leads_to_every_page():
    assert {ROOT / link for link in links("README.md")} >= set(MANUAL[1:])


def test_every_public_name_command_recipe_and_option_is_listed():
    modules = ["doctor", "hf", "nn", "ops", "report", "runlog", "signals", "supervisor"]
    public = [name for module in modules for name in import_module(f"qkfuse.{module}").__all__]
    expected = {
        "api": [*qkfuse.__all__, *public, *(f"qkfuse {name}" for name in COMMANDS)],
        "fuses": [*RECIPES, *(field.name for field in fields(qkfuse.Fuses))],
        "supervising": [field.name for field in fields(Options)],
        "architecture": [x.stem for x in (ROOT / "src/qkfuse").glob("[a-z]*") if x.name != "py.typed"],
    }
    for page, names in expected.items():
        text = text_of(f"docs/{page}.md")
        assert [name for name in names if not re.search(f"`{name}[` ]", text)] == [], page


SIGN_IN_A_TEST = {
    "`run`": '"run"',
    "`watch`": r"\bwatch\(",
    "`Supervisor`": r"Supervisor\(|supervised\(|\btrain\(",
    "Trainer": r"hf\.supervise\(",
    "Lightning": r"Supervise\(",
    "Accelerate": r"Accelerator\(",
    "DDP": "DistributedDataParallel|ddp_backend|DDPStrategy",
    "FSDP2": "fully_shard|FSDP2",
    "tensor parallel": "parallelize_module|tp_size",
    "context parallel": r"context_parallel\(",
    "pipeline": "PipelineStage|Schedule1F1B",
}


def test_each_loop_and_engine_in_the_table_is_in_the_tests_that_its_row_names():
    rows = [line.split(" | ") for line in text_of("docs/support.md").splitlines() if line.endswith(") |")]
    assert rows
    for _, _, loops, engines, _, tests in rows:
        source = "".join(text_of(path) for path in re.findall(r"\(\.\./(.*?)\)", tests))
        for claim in {*loops.split(", "), *engines.split(", ")} - {"one process"}:
            assert re.search(SIGN_IN_A_TEST.get(claim, re.escape(claim)), source), (claim, tests)
