"""Any encoding of stdout, and any file name."""

import io
import sys

import pytest
import typer
from packaging.version import Version

from qkfuse.cli import main
from tests.made_up_runs import spiking_loss, write_record

NAME = "run\x1b]0;title\x07\x9b2J-\u03b2\u635f"
needs_escaping_typer = pytest.mark.skipif(
    Version(typer.__version__) < Version("0.28"), reason="an older typer echoes an extra argument as it is"
)


@pytest.mark.parametrize("encoding", ["ascii", "cp1252", "utf-8"])
@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["diagnose", NAME], 1),
        (["diagnose", NAME, "other"], 1),
        (["report", NAME, "-o", f"{NAME}.html"], 0),
        (["diagnose", f"{NAME}.log"], 2),
        (["diagnose", NAME, f"--{NAME}"], 2),
        (["export", f"{NAME}.gone", "out"], 2),
        pytest.param(["export", "a", "b", NAME], 2, marks=needs_escaping_typer),
        (["inspect", "model", "--text", NAME], 2),
        (["train", "--config", f"{NAME}.toml"], 2),
        (["compare", "--lr", NAME], 2),
        ([NAME], 2),
    ],
)
def test_a_name_is_printed_as_text_in_any_encoding(tmp_path, monkeypatch, encoding, arguments, code):
    write_record(tmp_path / NAME, spiking_loss()[380:420])
    write_record(tmp_path / "other", spiking_loss()[:30])
    stream = io.TextIOWrapper(io.BytesIO(), encoding=encoding, write_through=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["qkfuse", *arguments])
    monkeypatch.setattr(sys, "stdout", stream)
    monkeypatch.setattr(sys, "stderr", stream)
    with pytest.raises(SystemExit) as stopped:
        main()
    printed = stream.buffer.getvalue().decode(encoding)
    assert stopped.value.code == code
    assert "title" in printed
    assert not {"\x1b", "\x07", "\x9b"} & set(printed)
