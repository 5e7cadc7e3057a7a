"""Lets Accelerate and FSDP1 run on two CPU ranks."""

import os
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import AcceleratorState, DistributedType, GradientState, PartialState
from torch.distributed.fsdp import _optim_utils
from torch.distributed.fsdp._flat_param import FlatParamHandle
from transformers.integrations.deepspeed import unset_hf_deepspeed_config


@contextmanager
def accelerate_on_cpus(tensor_parallel=False):
    """With no accelerator, Accelerate would ignore the other rank and FSDP. It keeps state in the process."""
    start, unflatten = AcceleratorState.__init__, _optim_utils._unflatten_orig_param_states
    backend = ("gloo", DistributedType.MULTI_CPU) if dist.is_initialized() else (None, DistributedType.NO)

    def start_sharded(self, mixed_precision=None, *args, fsdp_plugin=None, **kwargs):
        start(self, mixed_precision, *args, **kwargs)
        if fsdp_plugin is not None:
            self.fsdp_plugin = fsdp_plugin
            if self.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(self.mixed_precision)
        if vars(self).get("fsdp_plugin") is not None:
            self.distributed_type = DistributedType.FSDP

    try:
        with (
            mock.patch.object(AcceleratorState, "__init__", start_sharded),
            mock.patch.object(PartialState, "_prepare_backend", return_value=backend),
            mock.patch.object(Accelerator, "multi_device", True) if tensor_parallel else nullcontext(),
            # FSDP1 frees or reuses a tensor once it has moved it to the CPU, which from there makes no copy.
            mock.patch.object(
                _optim_utils, "_unflatten_orig_param_states", lambda *a: unflatten(*a[:-1], False)
            ),
            mock.patch.object(FlatParamHandle, "to_cpu", return_value=nullcontext()),
            mock.patch.dict(os.environ, ACCELERATE_TORCH_DEVICE="cpu"),
        ):
            yield
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        unset_hf_deepspeed_config()
