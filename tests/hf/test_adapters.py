"""PEFT LoRA, before or after `install`."""

import copy
import gc
import warnings

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import qkfuse
from qkfuse import Anneal, Fuses
from qkfuse.errors import InputError
from tests.hf.models import (
    assert_same,
    batch,
    fused,
    gains,
    logits,
    loss_and_gradients,
    randomize_gains,
    tiny,
    train,
)

FUSES = Fuses(qk_norm=True, output_cap=15.0, z_loss_weight=0.01)
ANNEALED = Fuses(qk_norm=True, scale_factor=Anneal(0.5, 1))
either_order = pytest.mark.parametrize("peft_first", [True, False])


def adapt(model, recipe, peft_first, targets=("q_proj", "k_proj"), **options):
    if not peft_first:
        qkfuse.install(model, recipe, from_scratch=True)
    torch.manual_seed(3)
    config = peft.LoraConfig(r=2, target_modules=list(targets), init_lora_weights=False, **options)
    model = peft.get_peft_model(model, config)
    if peft_first:
        qkfuse.install(model, recipe, from_scratch=True)
    return randomize_gains(model)


@pytest.fixture(scope="module")
def base_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    tiny().save_pretrained(folder)
    return folder


def base(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@either_order
@pytest.mark.parametrize(
    ("family", "targets", "options"),
    [
        ("llama", ("q_proj", "k_proj", "lm_head"), {"task_type": "CAUSAL_LM"}),
        ("llama", ("q_proj",), {"use_dora": True, "modules_to_save": ["lm_head", "k_proj"]}),
        ("gpt2", ("c_attn",), {"fan_in_fan_out": True}),
        ("gpt_neox", ("query_key_value",), {}),
    ],
)
def test_the_norm_and_the_loss_cover_the_lora_term(family, targets, options, peft_first):
    model = adapt(tiny(family, tie_word_embeddings=False), FUSES, peft_first, targets, **options)
    loss, gradients = loss_and_gradients(model, batch())
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    assert set(gains(model)) <= set(trained)
    assert all(gradients[name].any() for name in trained)
    before = logits(model)

    merged = model.merge_and_unload()
    oracle = fused(FUSES, family, tie_word_embeddings=False)
    oracle.load_state_dict(merged.state_dict())
    for each in (merged, oracle):
        assert_same(logits(each), before)
        assert_same(each(**batch()).loss, loss)


@either_order
def test_gains_and_the_anneal_are_saved_with_the_adapter(base_folder, tmp_path, peft_first):
    model = train(adapt(base(base_folder), ANNEALED, peft_first), 2, 5)
    model.save_pretrained(tmp_path / "adapter")
    expected = logits(model)
    assert torch.equal(logits(qkfuse.load(tmp_path / "adapter")), expected)

    installed = base(base_folder)
    qkfuse.install(installed, ANNEALED, from_scratch=True)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(installed, tmp_path / "adapter")), expected)

    for index, source in enumerate((model, tmp_path / "adapter")):
        qkfuse.export(source, tmp_path / str(index))
        assert_same(logits(base(tmp_path / str(index))), expected)
    assert torch.equal(logits(model), expected)


def test_an_adapter_loads_in_the_dtype_that_it_was_trained_in(tmp_path):
    tiny().bfloat16().save_pretrained(tmp_path / "base")
    widened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.float32)
    model = adapt(widened, "qk-norm", False)
    model.save_pretrained(tmp_path / "adapter")
    assert torch.equal(logits(qkfuse.load(tmp_path / "adapter")), logits(model))


@pytest.mark.parametrize("base_recipe", ["z-loss", "qk-norm"])
def test_an_adapter_keeps_its_own_fuses_on_a_base_that_was_saved_with_some(base_recipe, tmp_path):
    fused(base_recipe).save_pretrained(tmp_path / "base")
    model = adapt((base if base_recipe == "z-loss" else qkfuse.load)(tmp_path / "base"), "qk-norm", True)
    train(model, 1, 5).save_pretrained(tmp_path / "adapter")
    assert torch.equal(logits(qkfuse.load(tmp_path / "adapter")), logits(model))


def test_an_adapter_that_needs_its_fuses_does_not_load_without_them(base_folder, tmp_path):
    adapt(base(base_folder), "softcap", False).save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="size mismatch"):
        peft.PeftModel.from_pretrained(base(base_folder), tmp_path)
    with pytest.raises((OSError, ValueError), match=r"qkfuse\.load"):
        base(tmp_path)


def test_an_adapter_that_was_never_clipped_is_a_stock_one(base_folder, tmp_path):
    model = train(adapt(base(base_folder), Fuses(qk_clip=1e3), False), 2, 5)
    model.save_pretrained(tmp_path)
    assert all("lora_" in name for name in load_file(tmp_path / "adapter_model.safetensors"))
    assert_same(logits(peft.PeftModel.from_pretrained(base(base_folder), tmp_path)), logits(model))


@either_order
def test_qk_clip_spares_the_frozen_weights_and_is_not_lost(base_folder, tmp_path, peft_first):
    model = adapt(base(base_folder), Fuses(qk_clip=1.0), peft_first)
    unclipped, frozen = logits(model), tiny().model.layers[0].self_attn.q_proj.weight
    expected = logits(train(model, 1, 5, lr=0.0))
    assert (expected - unclipped).abs().max() > 0.1
    assert torch.equal(model.base_model.model.model.layers[0].self_attn.q_proj.base_layer.weight, frozen)

    model.save_pretrained(tmp_path / "adapter")
    assert_same(logits(qkfuse.load(tmp_path / "adapter")), expected)
    qkfuse.export(model, tmp_path / "exported")
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    for folder in ("exported", "merged"):
        assert_same(logits(base(tmp_path / folder)), expected)


def test_loading_an_earlier_adapter_undoes_later_clips(base_folder, tmp_path):
    model = adapt(base(base_folder), Fuses(qk_clip=1.0), False)
    model.save_pretrained(tmp_path)
    expected = logits(model)
    clipped = logits(train(model, 1, 5))
    model.load_state_dict(model.state_dict())
    assert_same(logits(model), clipped)
    model.load_adapter(tmp_path, "default")
    assert_same(logits(model), expected)


def test_a_second_adapter_leaves_the_gains_trainable_and_saves_them_too(base_folder, tmp_path):
    model = adapt(base(base_folder), "qk-norm", False)
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["k_proj"], init_lora_weights=False))
    model.set_adapter("other")
    with model.disable_adapter():
        assert_same(logits(model), logits(fused(Fuses(qk_norm=True, qk_gain=False))))
    assert all(gain.requires_grad for gain in gains(model).values())
    model.save_pretrained(tmp_path)
    assert_same(logits(qkfuse.load(tmp_path / "other")), logits(model))


def test_a_peft_that_would_freeze_the_gains_is_refused_a_second_adapter(monkeypatch):
    monkeypatch.setattr("qkfuse.integrations.peft.layer.FREEZES_ON_ADDING", True)
    model = adapt(tiny(), "qk-norm", False)
    with pytest.raises(InputError, match=r"peft>=0\.21"):
        model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["k_proj"]))


def test_transformers_own_adapter_methods_keep_the_gains(base_folder, tmp_path):
    model = base(base_folder)
    qkfuse.install(model, "qk-norm", from_scratch=True)
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    assert all(gain.requires_grad for gain in gains(randomize_gains(model)).values())
    model.save_pretrained(tmp_path)
    assert_same(logits(qkfuse.load(tmp_path)), logits(model))


def test_a_lora_model_compiles():
    torch.compiler.reset()
    model = adapt(tiny(num_hidden_layers=1), FUSES, False)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_same(compiled(**batch()).loss, model(**batch()).loss)


@pytest.mark.parametrize("change", ["a classifier's head", "added tokens"])
def test_an_adapter_loads_onto_a_base_that_was_reshaped_for_it(change, base_folder, tmp_path):
    if change == "added tokens":
        model, options = base(base_folder), {"modules_to_save": ["embed_tokens", "lm_head"]}
        model.resize_token_embeddings(100, mean_resizing=False)
    else:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(base_folder, num_labels=3)
        options = {"task_type": "SEQ_CLS"}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="peft")  # of tied and resized embeddings
        model = adapt(model, "qk-norm", False, **options).eval()
        model.save_pretrained(tmp_path)
        assert_same(logits(qkfuse.load(tmp_path)), logits(model))


def test_a_random_weight_that_neither_the_base_nor_the_adapter_holds_is_an_error(tmp_path):
    tiny("bert").save_pretrained(tmp_path / "base")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base")
    adapt(model, "ramp", False, ["query"], task_type="SEQ_CLS").save_pretrained(tmp_path / "adapter")
    with pytest.raises(qkfuse.QkfuseError, match=r"lacks the weight bert\.pooler"):
        qkfuse.load(tmp_path / "adapter")


@either_order
@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_a_prompt_adapter_cannot_train_with_fuses_that_it_would_not_save(kind, peft_first, monkeypatch):
    monkeypatch.setattr(gc, "get_referrers", lambda *objects: [])  # as after gc.freeze()

    def loss(recipe):
        model = tiny() if peft_first else fused(recipe)
        model = peft.get_peft_model(model, kind(task_type="CAUSAL_LM", num_virtual_tokens=2))
        qkfuse.install(model, recipe, from_scratch=True)
        return model(**batch()).loss

    assert loss("z-loss").requires_grad
    for recipe in ("softcap", "qk-clip"):
        with pytest.raises(qkfuse.QkfuseError, match="would load as another model"):
            loss(recipe)


def test_uninstall_says_to_remove_a_trained_adapter_first():
    model = train(adapt(tiny(), "softcap", peft_first=False), 1, 10)
    with pytest.raises(qkfuse.QkfuseError, match="unload"):
        qkfuse.uninstall(model)
    base = model.unload()
    qkfuse.uninstall(base)
    assert_same(logits(base), logits(tiny()))


@pytest.mark.parametrize("trained", [False, True])
def test_a_second_adapter_comes_off_with_the_fuses_unless_it_was_trained(trained):
    model = adapt(tiny(), "softcap", peft_first=False)
    model.add_adapter("second", peft.LoraConfig(r=2, target_modules=["v_proj"]))
    model.set_adapter("second")
    if trained:
        train(model, 1, 10).set_adapter("default")
        with pytest.raises(qkfuse.QkfuseError, match="unload"):
            qkfuse.uninstall(model)
    else:
        qkfuse.uninstall(model)
        assert_same(logits(model), logits(tiny()))


def test_a_frozen_model_learns_through_its_inputs_when_no_prompt_adapter_wraps_it():
    model = fused("softcap").requires_grad_(False)
    embedded = model.model.embed_tokens(batch()["input_ids"]).requires_grad_()
    model(inputs_embeds=embedded, labels=batch()["labels"]).loss.backward()
    assert embedded.grad.any()


def decoded(model):
    """The logits of one token, which takes a path of its own."""
    with torch.no_grad():
        return model(batch()["input_ids"][:, :1]).logits, logits(model)


@either_order
@pytest.mark.parametrize("recipe", ["ramp", Fuses(qk_clip=1.0), Fuses(scale_factor=Anneal(1, 3))])
def test_with_the_adapter_off_the_model_is_its_base(recipe, peft_first):
    model = train(adapt(tiny(), recipe, peft_first), 3, 4)
    trained = logits(model)
    with model.disable_adapter():
        assert_same(decoded(model), decoded(tiny()))
        assert_same(logits(copy.deepcopy(model).double()).float(), logits(tiny()))
    assert torch.equal(logits(model), trained)
    assert_same(logits(model.unload()), logits(tiny()))


def test_base_rows_in_a_mixed_batch_never_get_the_adapters_gains():
    rows = {"input_ids": batch()["input_ids"], "adapter_names": ["__base__", "default"]}
    assert_same(adapt(tiny(), "z-loss", False).eval()(**rows).logits[0], tiny()(rows["input_ids"]).logits[0])
    with pytest.raises(qkfuse.QkfuseError, match="disable_adapter"):
        adapt(tiny(), "ramp", False).eval()(**rows)


def test_a_base_with_gains_of_its_own_gets_them_back_under_transformers_own_switch():
    model = fused("qk-norm")
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]))
    train(model, 2, 4).disable_adapters()
    assert_same(logits(model), logits(fused("qk-norm")))


def test_trls_reference_adapter_stays_as_it_was_when_it_was_added():
    model = adapt(tiny(), "ramp", False)
    model.add_adapter("ref", peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    model.set_adapter("ref")
    expected = logits(model)
    model.set_adapter("default")
    train(model, 3, 4).set_adapter("ref")
    assert_same(logits(model), expected)


def test_a_merged_model_keeps_the_clips_factors_beside_packed_weights():
    model = adapt(tiny(), Fuses(qk_clip=1.0), False, targets=["v_proj"])
    for layer in model.base_model.model.model.layers:
        layer.self_attn.q_proj = PackedLinear(layer.self_attn.q_proj)
    expected = logits(train(model, 1, 5))
    assert_same(logits(model.merge_and_unload()), expected)


def test_a_model_with_quantised_weights_merges_if_nothing_was_clipped():
    model = adapt(tiny(), Fuses(qk_clip=1e3), False, targets=["v_proj"])
    for layer in model.base_model.model.model.layers:
        layer.self_attn.q_proj = PackedLinear(layer.self_attn.q_proj, torch.uint8)
    expected = logits(train(model, 1, 5))
    merged = model.merge_and_unload()
    assert_same(logits(merged), expected)
    assert not any("clip_scale" in name for name in merged.state_dict())


class PackedLinear(torch.nn.Linear):
    """Stores its weight's bytes as one column in another dtype, as bitsandbytes does."""

    def __init__(self, layer, storage=torch.bfloat16):
        super().__init__(layer.in_features, layer.out_features, bias=False)
        self.weight = torch.nn.Parameter(layer.weight.data.view(storage).reshape(-1, 1), requires_grad=False)

    def forward(self, x):
        return x @ self.weight.flatten().view(torch.float32).view(self.out_features, -1).T
