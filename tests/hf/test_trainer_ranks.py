import pickle

import accelerate
import pytest
from packaging.version import Version

from qkfuse.runlog import read_run
from tests.hf import trainer_ranks
from tests.hf.models import assert_same
from tests.hf.trainers import assert_identical, fresh_accelerate  # noqa: F401
from tests.processes import as_torchrun_sets, run_two_ranks


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_two_ranks(trainer_ranks.__name__, folder, as_torchrun_sets)
    return folder, *(pickle.loads((folder / f"rank-{rank}.pickle").read_bytes()) for rank in "01")


@pytest.mark.skipif(
    Version(accelerate.__version__) < Version("1.16"),
    reason="with Accelerate 1.10, a stock LoRA model does not resume exactly under FSDP2 either",
)
@pytest.mark.parametrize("layout", trainer_ranks.FSDP_LAYOUTS)
def test_lora_and_qk_clip_resume_exactly_under_fsdp2(two_ranks, layout):
    for found in two_ranks[1:]:
        assert min(x.min() for name, x in found[layout].items() if name.endswith("clip_scale")) < 0.9
        assert_identical(found[layout, "resumed"], found[layout])


def test_two_ranks_equal_one_process_skip_together_and_resume_exactly(two_ranks, tmp_path):
    folder, first, second = two_ranks
    for scenario in trainer_ranks.SCENARIOS:
        alone = trainer_ranks.train(scenario, tmp_path / "alone")
        assert_identical(first[scenario], second[scenario])
        assert_identical(first[scenario, "resumed"], first[scenario])
        assert_same(first[scenario]["weights"], alone["weights"])
        assert first[scenario]["scalars"] == pytest.approx(alone["scalars"], rel=1e-4)
        run = read_run(folder / scenario / "qkfuse")
        assert run.series["skipped"].values.tolist() == [0, 0, 1, 0, 0, 0]
        assert any(event.message.startswith("the loss is nan (rank 1); skipped") for event in run.events)
