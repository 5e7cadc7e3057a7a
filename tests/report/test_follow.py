import pytest

from qkfuse.errors import InputError
from qkfuse.report.follow import follow
from qkfuse.runlog import Header, RecordWriter
from tests.made_up_runs import falling_loss
from tests.runlog.test_readers import write_events


def test_the_page_waits_for_a_run_and_follows_it_until_it_is_stopped(tmp_path):
    writer, page = RecordWriter(tmp_path / "run", Header()), tmp_path / "page.html"
    batches = iter([falling_loss()[:100], [], [float("nan")] * 30])
    steps, stamps = iter(range(1, 1000)), []

    def train(seconds):
        stamps.extend(path.read_text() for path in tmp_path.glob("page.live.js"))
        for loss in next(batches):
            writer.step(next(steps), {"loss": loss})

    lines = follow(page, [tmp_path / "run"], {}, pause=train)
    assert next(lines).startswith("Waiting")
    assert [next(lines), next(lines)] == [f"{page}: healthy", f"{page}: diverged"]
    assert stamps[0] == stamps[1] != (latest := (tmp_path / "page.live.js").read_text())
    assert latest.split('"')[1] in page.read_text()
    lines.close()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["page.html", "run"]


def test_the_page_follows_tensorboard_events_in_a_subfolder(tmp_path):
    events, losses = tmp_path / "run/train/events.out.tfevents.1.host", dict(enumerate(falling_loss()))
    write_events(events, losses)
    pauses = iter([{**losses, 5000: float("nan")}])
    lines = follow(
        tmp_path / "page.html", [tmp_path / "run"], {}, pause=lambda _: write_events(events, next(pauses))
    )
    assert [next(lines).split()[-1] for _ in range(2)] == ["healthy", "diverged"]


def test_a_pipe_cannot_be_followed(tmp_path):
    with pytest.raises(InputError, match="a file or a folder"):
        next(follow(tmp_path / "page.html", [type(tmp_path)("-")], {}))
