"""Tables, JSON, event files and folders."""

import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto

from qkfuse.errors import InputError
from qkfuse.runlog import Columns, find_logs, read_run
from qkfuse.runlog.read import LARGEST_LOG

seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)


def read(folder, content, name="log.txt", **columns):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_run(folder / name, Columns(**columns))


def points(run, name="loss"):
    return dict(zip(run.series[name].steps.tolist(), run.series[name].values.tolist(), strict=True))


@st.composite
def saved_logs(draw):
    """Losses, and a file that holds them as someone might have saved it."""
    number = st.floats(1e-7, 1e5).map(lambda x: float(f"{x:.7g}")) | st.sampled_from([math.nan, math.inf])
    losses = draw(st.lists(number, min_size=3, max_size=12))
    case = draw(st.sampled_from([str.lower, str.upper, str.title]))
    step, loss = case(draw(st.sampled_from(["step", "iter", "global_step"]))), case("train/loss")
    kind = draw(st.sampled_from([",", ";", "\t", "decimal comma", "json", "console"]))
    if kind == "json":
        lines = [json.dumps({step: i, loss: x, "note": "a, b"}) for i, x in enumerate(losses)]
    elif kind == "console":
        lines = [f"\x1b[32m{step} {i}\x1b[0m | {loss}: {case(repr(x))} | 12ms" for i, x in enumerate(losses)]
    else:
        rows = [[step, loss, "note"], *([str(i), case(repr(x)), ""] for i, x in enumerate(losses))]
        order = draw(st.permutations(range(3)))
        quote = draw(st.sampled_from(["{}", '"{}"']))
        separator = ";" if kind == "decimal comma" else kind
        lines = [separator.join(quote.format(row[i]) for i in order) for row in rows]
        lines = [line.replace(".", ",") for line in lines] if kind == "decimal comma" else lines
        lines = draw(st.sampled_from([[], ["Training loss", ""], [f"Rows{separator}12"]])) + lines
    lines.insert(draw(st.integers(1, len(lines))), draw(st.sampled_from(["", "  "])))
    newline = draw(st.sampled_from(["\n", "\r\n", "\r"]))
    return losses, draw(st.sampled_from(["", "\ufeff"])) + newline.join(lines) + newline


@seeded
@given(saved_logs())
def test_a_log_reads_the_same_however_it_was_saved(tmp_path_factory, saved):
    losses, content = saved
    loss = read(tmp_path_factory.getbasetemp(), content).series["loss"]
    assert loss.steps.tolist() == list(range(len(losses)))
    np.testing.assert_array_equal(loss.values, losses)


@seeded
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(5, 20)), min_size=1, max_size=4))
def test_after_restarts_each_step_holds_what_was_logged_last(tmp_path_factory, legs):
    lines, kept = ["step,loss"], []
    for leg, (back, length) in enumerate(legs):
        del kept[max(len(kept) - back, 0) :]
        for _ in range(length):
            kept.append(leg + 0.5)
            lines.append(f"{len(kept)},{kept[-1]}")
    assert points(read(tmp_path_factory.getbasetemp(), "\n".join(lines))) == dict(enumerate(kept, 1))


PIECES = [
    *'{}[]":,;\n\n\t ',
    "step",
    "loss",
    "epoch",
    "value",
    "nan",
    "1",
    "2.5",
    "1e999",
    "-",
    '"loss":',
    '"step":',
]


@settings(seeded, max_examples=300)
@given(
    st.sampled_from(["", "step,loss\n1,2\n", '{"step":1,"loss":2}\n']),
    st.lists(st.sampled_from(PIECES), max_size=25),
)
def test_any_text_gives_a_run_or_a_clear_error(tmp_path_factory, start, pieces):
    try:
        loss = read(tmp_path_factory.getbasetemp(), start + "".join(pieces)).series["loss"]
    except InputError:
        return
    assert len(loss.steps)
    assert (np.diff(loss.steps) > 0).all()


SAME_RUN = {
    "Lightning": "epoch,step,train_loss_epoch,train_loss_step,val_loss\n0,1,,3,\n"
    "0,2,,2,\n0,2,,,7\n0,2,9,,\n1,3,,1,\n",
    "W&B history": "_step,train/global_step,train/loss,eval/loss\n0,1,3,\n1,2,2,\n2,2,,7\n3,3,1,\n",
    "W&B chart": '"Step","test-2 - loss","test-2 - loss__MIN","test-2 - eval/loss"\n'
    "1,3,0,\n2,2,0,7\n3,1,0,\n",
    "long": "step,tag,value\n1,loss,3\n2,loss,2\n2,val_loss,7\n2,accuracy,9\n3,loss,1\n",
    "split column": "step,split,loss\n1,train,3\n2,train,2\n2,val,7\n3,train,1\n",
    "newest first": "step,loss,val_loss\n3,1,\n2,2,7\n1,3,\n",
    "header repeated": "step,loss,val_loss\n1,3,n/a\n2,8,-\nstep,loss,val_loss\n2,2,7\n3,1,\n",
    "aligned": "  step  loss  val_loss\n     1     3\n     2     2   7\n     3     1\n",
    "nested": '{"step":1,"train":{"loss":3}}\n{"step":2,"train":{"loss":2},'
    '"val":{"loss":7}}\n{"step":3,"train":{"loss":1}}\n{"st',
    "mode key": '{"iter":1,"loss":3}\n{"iter":2,"loss":2}\n{"mode":"val","iter":2,'
    '"loss":7}\n{"iter":3,"loss":"1"}\n',
    "array": '[{"step":1,"loss":3},{"step":2,"loss":2,"eval_loss":7},{"step":3,"loss":1}]',
    "lists": '{"step":[1,2,3],"loss":[3,2,1],"val_loss":[null,7,null]}',
    "two arrays": '{"train":[{"step":1,"loss":3},{"step":2,"loss":2},{"step":3,'
    '"loss":1}],"val":[{"step":2,"loss":7}]}',
    "Trainer cut short": '{"log_history":[{"step":1,"loss":3},{"step":2,"loss":2},{"step":2,"eval_loss":7},'
    '{"step":3,"loss":1},{"step":3,"train_loss":9},{"step":4,"lo',
}


@pytest.mark.parametrize("shape", SAME_RUN)
def test_every_shape_of_table_and_json(tmp_path, shape):
    run = read(tmp_path, SAME_RUN[shape])
    assert (points(run), points(run, "val_loss")) == ({1: 3, 2: 2, 3: 1}, {2: 7})


def test_nan_as_a_filler_is_no_divergence_but_a_real_nan_stays(tmp_path):
    rows = [f"{i},NaN,NaN,7" if i % 3 == 0 else f"{i},2.5,0.1,NaN" for i in range(1, 13)]
    run = read(tmp_path, "\n".join(["step,loss,lr,val_loss", *rows, "13,NaN,0.1,NaN\n"]))
    assert [step for step, loss in points(run).items() if loss != 2.5] == [13]
    assert points(run, "val_loss") == {3: 7, 6: 7, 9: 7, 12: 7}


@pytest.mark.parametrize("rows", ["999;2,5\n1.000;1.234,5\n1.001;2", '999;2.5\n"1,000";1,234.5\n"1,001";2.0'])
def test_thousands_are_grouped_either_way(tmp_path, rows):
    assert points(read(tmp_path, f"step;loss\n{rows}\n")) == {999: 2.5, 1000: 1234.5, 1001: 2}


@pytest.mark.parametrize(("fall", "kept"), [(0.1, False), (0, True)])
def test_a_column_of_nothing_but_nan_is_empty_if_the_loss_falls(tmp_path, fall, kept):
    run = read(tmp_path, "step,loss,grad_norm\n" + "".join(f"{i},{9 - fall * i},nan\n" for i in range(40)))
    assert ("grad_norm" in run.series) == kept


def test_a_step_cut_short_is_no_restart(tmp_path):
    assert list(points(read(tmp_path, "loss,step\n2.5,1000\n2.5,1001\n2.5,1002\n2.5,10"))) == [
        1000,
        1001,
        1002,
    ]


def test_megatron_nan_is_a_gap_unless_only_the_loss_ends_in_it(tmp_path):
    def curves(loss, time):
        values = {"lm loss": loss, "iteration-time": time}
        return json.dumps({k: {"start_step": 1, "values": dict(enumerate(v, 1))} for k, v in values.items()})

    assert points(read(tmp_path, curves([3, "nan", 2, "nan"], [1, 1, 1, "nan"]))) == {1: 3, 3: 2}
    assert math.isnan(points(read(tmp_path, curves([3, "nan", 2, "nan"], [1, 1, 1, 1])))[4])


def test_a_tensorboard_export_is_named_by_its_file(tmp_path):
    table = "Wall time,Step,Value\n1.7e9,1,3\n1.7e9,2,2\n"
    assert points(read(tmp_path, table, "run-a-tag-train_loss.csv")) == {1: 3, 2: 2}
    assert points(read(tmp_path, "[[1.7e9, 1, 3], [1.7e9, 2, 2]]", "a.json")) == {1: 3, 2: 2}
    for name in ("run-a-tag-eval_loss.csv", "run-a-tag-accuracy.csv", "run-validation-tag-epoch_loss.csv"):
        with pytest.raises(InputError, match="--loss Value"):
            read(tmp_path, table, name)
    assert points(read(tmp_path, table, "run-a-tag-accuracy.csv", loss="Value")) == {1: 3, 2: 2}


def write_events(path, values, tensor=False):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        writer = RecordWriter(file)
        for step, x in values.items():
            payload = {"tensor": make_tensor_proto(x)} if tensor else {"simple_value": x}
            summary = Summary(value=[Summary.Value(tag="loss", **payload)])
            writer.write(Event(step=step, summary=summary).SerializeToString())


def test_every_tensorboard_scalar_is_read_not_a_sample(tmp_path):
    first = {step: 9.0 if step == 7777 else 2.5 for step in range(12_000)}
    write_events(tmp_path / "train/events.out.tfevents.100.host", first)
    resumed = tmp_path / "train/events.out.tfevents.200.host"
    write_events(resumed, {11_000: 2.0, 11_001: 0.0, 11_002: 1.0})
    resumed.write_bytes(resumed.read_bytes()[:-5])
    write_events(tmp_path / "validation/events.out.tfevents.150.host", {500: 7.0}, tensor=True)
    run = read_run(tmp_path)
    assert points(run) == {**dict(list(first.items())[:11_000]), 11_000: 2.0, 11_001: 0.0}
    assert points(run, "val_loss") == {500: 7}


def test_a_trainer_folder_gives_its_last_checkpoint_and_a_folder_of_runs_gives_each(tmp_path):
    for run, step in [("a", 90), ("a", 100), ("b", 5)]:
        (folder := tmp_path / run / f"checkpoint-{step}").mkdir(parents=True)
        (folder / "trainer_state.json").write_text(json.dumps({"log_history": [{"step": step, "loss": 2}]}))
    run = read_run(tmp_path / "a")
    assert (run.name, points(run)) == ("a", {100: 2})
    assert len(find_logs(tmp_path)) == 2
    with pytest.raises(InputError, match="2 logs"):
        read_run(tmp_path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("Dear all,\nthe meeting is at 10.\n", "no training loss"),
        ("The net loss 12 was a surprise.\n", "no training loss"),
        ("city,people\nOslo,700000\n", "no training loss"),
        ("step,loss\n", "no training loss"),
        ('{"hidden_size": 768}', "no training loss"),
        ('{\n"a": [1,\n', "not valid JSON"),
        (bytes(range(128, 256)) * 4, "not text"),
        ("step,val_loss\n1,2\n2,3\n", "validation loss"),
        ("step,gen_loss,disc_loss\n1,2,3\n2,3,4\n", "several losses"),
        ("Step,a - loss,b - loss\n1,2,3\n2,3,\n", "several losses"),
        ("step,loss,loss\n1,2,3\n", "two columns"),
        ("step,loss\n1,2.5\n2,about 3\n3,2.5\n", "'about 3'"),
        ("step,loss\n1,2,5\n2,2,4\n", "decimal commas"),
        ("run,step,loss\n" + "".join(f"{run},{i},2\n" for run in "ab" for i in range(9)), "several runs"),
    ],
)
def test_what_cannot_be_read_gets_its_cause(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, content)


def test_a_missing_path_a_misspelt_column_and_a_huge_file_are_refused(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        read_run(tmp_path / "gone")
    with pytest.raises(InputError, match="holds no log"):
        read_run(tmp_path)
    with pytest.raises(InputError, match="'step', 'loss'"):
        read(tmp_path, "step,loss\n1,2\n", loss="los")
    with (tmp_path / "huge.log").open("wb") as file:
        file.truncate(LARGEST_LOG + 1)
    with pytest.raises(InputError, match="limit of 4 GB"):
        read_run(tmp_path / "huge.log")


@pytest.mark.parametrize("between", ["\t", ", ", "    "])
def test_a_columns_name_may_hold_spaces(tmp_path, between):
    rows = [("Step", "Training Loss", "Validation Loss"), *((f"{n}", f"{9 - n}.5", "7.5") for n in (1, 2, 3))]
    (tmp_path / "log").write_text("".join(between.join(row) + "\n" for row in rows))
    series = read_run(tmp_path / "log").series
    assert (series["loss"].values.tolist(), set(series["val_loss"].values)) == ([8.5, 7.5, 6.5], {7.5})
