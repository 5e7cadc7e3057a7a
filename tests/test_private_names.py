"""Each private name of another library that qkfuse uses still does what qkfuse needs of it."""

import copy

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from accelerate import cpu_offload
from peft.utils.other import AuxiliaryTrainingWrapper
from safetensors.torch import load_file
from torch import nn
from transformers.masking_utils import create_sliding_window_causal_mask

from qkfuse import torch_private
from qkfuse.integrations import peft_private
from qkfuse.integrations.transformers import private
from qkfuse.integrations.transformers.masks import KNOWN_ARGUMENTS
from qkfuse.ops.products import onednn_mm
from tests.hf.models import tiny, tokens


def test_torch_asserts_on_the_device():
    torch_private.assert_on_device(torch.tensor(True), "fine")
    with pytest.raises(RuntimeError, match="our words"):
        torch_private.assert_on_device(torch.tensor(False), "our words")


def test_sdpa_is_torchs_own_outside_context_parallel():
    """tests/hf/test_sharding.py covers the inside, which needs ranks."""
    assert F.scaled_dot_product_attention is torch._C._nn.scaled_dot_product_attention
    assert not torch_private.in_context_parallel()


def test_a_modules_hooks_can_be_listed_and_reordered():
    module, order = nn.Identity(), []
    first, second = (lambda *args: order.append(1)), (lambda *args: order.append(2))
    module.register_forward_hook(first)
    module.register_forward_hook(second)
    torch_private.run_last(module, lambda hook: hook is first)
    module(0)
    assert order == [2, 1]
    module.register_forward_pre_hook(print)
    module.register_full_backward_hook(repr)
    module.register_full_backward_pre_hook(len)
    assert torch_private.forward_hooks(module) == [second, first]
    assert set(torch_private.all_hooks(module)) == {first, second, print, repr, len}


def test_a_modules_forward_hooks_can_be_removed():
    module = nn.Identity()
    module.register_forward_pre_hook(print)
    module.register_forward_hook(print)
    module.register_forward_hook(repr)
    torch_private.remove_forward_hooks(module, lambda hook: hook is print)
    assert torch_private.all_hooks(module) == [repr]


def test_each_way_to_compile_a_module_shows():
    plain, in_place, method = (nn.Identity() for _ in range(3))
    in_place.compile()
    method.forward = torch.compile(method.forward)
    assert all(map(torch_private.is_compiled, (torch.compile(nn.Identity()), in_place, method)))
    assert not torch_private.is_compiled(plain)


def test_a_state_view_follows_its_module():
    module = nn.Module()
    view = torch_private.state_view(module)
    module.child = nn.Identity()
    module.register_buffer("buffer", torch.ones(1))
    assert view.child is module.child
    assert view.buffer is module.buffer


def test_a_module_hears_of_casts_saves_and_loads_through_its_parent():
    events, outside = [], nn.Linear(1, 1)

    class Listener(torch_private.StateEvents):
        def around_conversion(self, convert):
            events.append("convert")

        def converted_too(self):
            return [outside]

        def before_save(self):
            events.append("save")

        def before_load(self, state, prefix):
            events.append(prefix)

        def after_load(self):
            events.append("loaded")

    parent = nn.Sequential(Listener()).double()
    parent.load_state_dict(parent.state_dict())
    assert events == ["convert", "save", "0.", "loaded"]
    assert outside.weight.dtype == torch.float64


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="This torch has no oneDNN.")
def test_onednn_multiplies_and_takes_the_tanh():
    a, b = torch.randn(2, 4, 4, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(onednn_mm(a, b, tanh=True), (a @ b).tanh())


def test_the_config_names_the_attention_function():
    model = tiny()
    model.set_attn_implementation("sdpa")
    assert private.attention_implementation(model.config) == "sdpa"
    private.set_attention_implementation(model.config, "unheard_of")
    with pytest.raises(KeyError, match="unheard_of"):
        model(tokens())


def test_we_know_every_argument_of_a_request_for_a_causal_mask():
    transformers.AttentionMaskInterface.register("echo", lambda **request: set(request))
    config = tiny("mistral").config
    private.set_attention_implementation(config, "echo")
    assert create_sliding_window_causal_mask(config, torch.zeros(1, 2, 3), None, None) == KNOWN_ARGUMENTS


def test_a_loss_function_of_the_users_can_be_seen_and_removed():
    model = tiny()
    stock = model.loss_function
    assert private.own_loss_function(model) is None
    model.loss_function = print
    assert private.own_loss_function(model) is print
    private.remove_own_loss_function(model)
    assert model.loss_function is stock


def test_a_key_can_be_left_out_of_a_checkpoint(tmp_path):
    model = tiny()
    with private.not_saving(model, {"model.norm.weight"}):
        model.save_pretrained(tmp_path / "without")
    model.save_pretrained(tmp_path / "whole")
    whole, without = (set(load_file(tmp_path / name / "model.safetensors")) for name in ("whole", "without"))
    assert whole - without == {"model.norm.weight"}


def test_an_auto_class_tells_its_choice():
    for kind in (transformers.AutoModelForCausalLM, transformers.LlamaForCausalLM):
        assert private.class_for_config(kind, transformers.LlamaConfig) is transformers.LlamaForCausalLM


def test_a_configs_infinities_are_read_back(tmp_path):
    transformers.LlamaConfig(limit=torch.inf).save_pretrained(tmp_path)
    assert private.read_config(transformers.LlamaConfig, tmp_path / "config.json")["limit"] == torch.inf


def test_loaded_weights_are_marked(tmp_path):
    tiny().save_pretrained(tmp_path)
    assert private.was_loaded(transformers.AutoModel.from_pretrained(tmp_path).norm.weight)
    assert not private.was_loaded(nn.Linear(1, 1).weight)


def test_accelerate_keeps_the_device_and_the_forward_of_an_offloaded_module():
    class Constant(nn.Linear):
        def forward(self, x):
            return 7

    module = nn.Linear(1, 1)
    assert (private.is_dispatched(module), private.execution_device(module)) == (False, None)
    cpu_offload(module, torch.device("cpu"))
    assert private.is_dispatched(module)
    module.__class__ = Constant
    private.rebind_dispatched_forward(module)
    assert module(torch.ones(1)) == 7
    parent = cpu_offload(nn.Sequential(nn.Linear(1, 1)), torch.device("cpu"))
    assert private.execution_device(parent[0]) == torch.device("cpu")


def test_pefts_wrapper_has_every_member_that_we_replace():
    class Bare(AuxiliaryTrainingWrapper):
        def init_modules(self, adapter_name):
            pass

    replaced = {name for name in vars(peft_private.SavedWithAdapter) if not name.startswith("__")}
    replaced |= {"check_set_adapter", "adapter_state_dict", "unload_and_optionally_merge_module"}
    if peft.__version__.startswith("0.21."):
        replaced.remove("set_training")  # it came later
    assert replaced <= set(dir(Bare(nn.Identity(), "default")))


def test_an_adapted_layer_tells_which_adapter_is_on_and_its_keys_have_the_prefix():
    model = peft.get_peft_model(tiny(), peft.LoraConfig(target_modules=["q_proj"]), "mine")
    layer = peft_private.first_adapted_layer(model)
    assert isinstance(layer, peft_private.WRAPPERS)
    assert (layer.active_adapters, layer.disable_adapters) == (["mine"], False)
    with model.disable_adapter():
        assert layer.disable_adapters
    keys = peft.get_peft_model_state_dict(model, adapter_name="mine")
    assert {key.partition("model.layers")[0] for key in keys} == {peft_private.WEIGHT_PREFIX}


def test_a_prompt_adapter_shows_among_the_callers():
    model, seen = tiny(), []
    model.register_forward_pre_hook(lambda *args: seen.append(peft_private.called_by_peft_model()))
    model(tokens())
    peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))(tokens())
    assert seen == [False, True]


def test_a_call_can_be_entered_elsewhere_and_the_entry_is_in_no_copy():
    module = nn.Identity()
    torch_private.set_call_entry(module, lambda x: 2 * torch_private.plain_call(module)(x))
    assert (module(3), copy.deepcopy(module)(3)) == (6, 3)
    module.compile()
    assert hasattr(torch_private.call_entry(module), "get_compiler_config")
    assert torch_private.compiled_inner(torch.compile(module)) is module


def test_an_autograd_node_shows_what_it_saved_unless_a_hook_holds_it():
    x = torch.ones(2, requires_grad=True)
    assert torch_private.saved_by((x * 3).grad_fn, "other") == 3
    with torch.autograd.graph.save_on_cpu():
        assert torch_private.saved_by(x.sin().grad_fn, "self") is None


def test_writes_operations_and_unsaved_buffers_can_be_seen():
    module, seen = nn.BatchNorm1d(1), []
    module.register_buffer("cache", torch.ones(1), persistent=False)
    assert [torch_private.is_saved_buffer(module, name) for name in ("running_var", "cache")] == [True, False]
    with torch_private.OperationWatcher(lambda name, *_: seen.append(name)):
        module.cache.mul_(2)
    assert (seen, torch_private.version(module.cache)) == (["mul_"], 1)


def test_a_function_mode_can_leave_from_under_another():
    seen = []

    class Noting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(self)
            return func(*args, **(kwargs or {}))

    lower = Noting().__enter__()
    with Noting() as upper:
        torch_private.remove_function_mode(lower)
        torch.ones(1)
    assert seen == [upper]


def test_operations_can_be_hidden_from_a_dispatch_mode():
    seen, x = [], torch.ones(1)
    with torch_private.OperationWatcher(lambda name, *_: seen.append(name)):
        with torch_private.without_dispatch_modes():
            x.sin()
        x.cos()
    assert seen == ["cos"]


def test_compiled_code_is_announced_and_known_from_inside():
    events = []
    ask = torch.compiler.disable(lambda: events.append(torch_private.is_inside_compiled_call()))
    with torch_private.on_entering_compiled_code(lambda: events.append("entering")):
        ask()
        torch.compile(lambda: ask(), backend="eager")()
    assert events == [False, "entering", True]


def test_flex_attentions_functions_run_on_chosen_indices():
    indices = [torch.tensor(each) for each in ([0], [0], [1, 5], [0, 3])]
    scores = torch_private.flex_scores(
        torch.zeros(1, 1, 2, 2), lambda x, b, h, i, j: x + i - j, lambda b, h, i, j: i >= j, indices
    )
    assert scores[0, 0].tolist() == [[1, -torch.inf], [5, 2]]


def test_the_packer_of_saved_tensors_can_be_seen():
    assert torch_private.saved_tensor_packer() is None
    with torch.autograd.graph.saved_tensors_hooks(repr, print):
        assert torch_private.saved_tensor_packer() is repr


def test_a_subclass_of_tensor_can_be_treated_as_plain():
    class Marked(torch.Tensor):
        pass

    x = torch.ones(1).as_subclass(Marked)
    with torch_private.as_plain_tensors():
        assert type(x + 1) is torch.Tensor
