"""Lightning under each of its sharding strategies. With none it is one process, which gets both batches."""

import warnings

import lightning
import torch
import torch.distributed as dist
from lightning.pytorch import strategies
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch.distributed.fsdp import fully_shard

from qkfuse.lightning import Supervise
from tests.engines.on_cpus import accelerate_on_cpus
from tests.engines.own_loop import JUMPS, SMALL_BUCKETS, Faulty, micro_batches, scheduled, whole_weights
from tests.supervisor.tiny import EVERY_FUSE, Layer

STEPS, SAVED_AT = 11, 8


class OnCpus:
    """The ranks are started and joined already, and no GPU is asked for."""

    def __init__(self, **options):
        super().__init__(**options)
        self.cluster_environment = TorchElasticEnvironment()

    def teardown(self):
        pass


class Fsdp1(OnCpus, strategies.FSDPStrategy):
    def _setup_model(self, model):
        policy, cpu = self.kwargs["auto_wrap_policy"], torch.device("cpu")
        return torch.distributed.fsdp.FullyShardedDataParallel(
            model, None, None, None, policy, device_id=cpu, use_orig_params=True
        )


class DeepSpeed(OnCpus, strategies.DeepSpeedStrategy):
    root_device = torch.device("cpu", 0)

    def setup_environment(self):
        strategies.DDPStrategy.setup_environment(self)

    def backward(self, loss, optimizer):
        """Lightning has divided the loss by the batches already, and would let DeepSpeed do so again."""
        return super().backward(loss, optimizer, scale_wrt_gas=False)

    def setup_distributed(self):
        self.set_world_ranks()

    def _init_config_if_needed(self):
        import deepspeed

        deepspeed.init_distributed("gloo")
        super()._init_config_if_needed()


class ModelParallel(OnCpus, strategies.ModelParallelStrategy):
    pass


class Ddp(OnCpus, strategies.DDPStrategy):
    pass


def zero(stage):
    return DeepSpeed(
        config={"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage, **SMALL_BUCKETS}}
    )


STRATEGIES = {
    "DDP": Ddp,
    "FSDP1": lambda: Fsdp1(auto_wrap_policy={Layer}),
    "FSDP2": lambda: ModelParallel(data_parallel_size=2, tensor_parallel_size=1),
    "ZeRO-2": lambda: zero(2),
    "ZeRO-3": lambda: zero(3),
}


class Module(lightning.LightningModule):
    """Steps 2 and 5 are NaN on the second rank, and the learning rate jumps at steps 7 and 10."""

    def __init__(self):
        super().__init__()
        self.model = Faulty(EVERY_FUSE)

    def configure_model(self):
        if self.device_mesh is not None:
            for module in (*self.model.layers, self.model):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def training_step(self, inputs):
        return self.model(*inputs)

    def configure_optimizers(self):
        optimizer, scheduler = scheduled(self, "Lightning", JUMPS)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Follower(lightning.Callback):
    def __init__(self, supervise, checkpoint):
        self.supervise, self.checkpoint, self.results = supervise, checkpoint, {}

    def on_train_batch_end(self, trainer, *_):
        if self.supervise is not None and self.supervise.result is not None:
            self.results[self.supervise.result.step] = self.supervise.result

    def on_train_epoch_end(self, trainer, _):
        if trainer.current_epoch + 1 == SAVED_AT and self.checkpoint is not None:
            trainer.save_checkpoint(self.checkpoint)

    def on_train_end(self, trainer, module):
        self.weights = whole_weights(module if isinstance(trainer.strategy, Ddp) else trainer.strategy.model)


class Epochs:
    """Each is one step."""

    def __init__(self, trainer):
        self.trainer = trainer

    def __len__(self):
        return 2 if dist.is_initialized() else 4

    def __iter__(self):
        yield from micro_batches("NaN", self.trainer.current_epoch + 1)


def train(strategy, folder, resume=False):
    supervise = Supervise(folder / "run", on_spike="rescue", snapshot_every=3)
    follower = Follower(supervise, None if resume else folder / "saved")
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    with warnings.catch_warnings(action="ignore"), accelerate_on_cpus():
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=1 if strategy is None else 2,
            strategy="auto" if strategy is None else STRATEGIES[strategy](),
            max_epochs=STEPS,
            accumulate_grad_batches=4 if strategy is None else 2,
            callbacks=[supervise, follower],
            **quiet,
        )
        trainer.fit(Module(), Epochs(trainer), ckpt_path=folder / "saved" if resume else None)
    return {"weights": follower.weights, "results": list(follower.results.values())}


def train_and_resume(strategy, folder):
    return train(strategy, folder) | {"resumed": train(strategy, folder, resume=True)}
