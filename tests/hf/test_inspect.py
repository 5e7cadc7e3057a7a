import json
import math
import sys

import peft
import pytest
import torch

import qkfuse
from qkfuse.cli import main
from qkfuse.errors import InputError
from tests.hf.architectures import build
from tests.hf.models import fused, tiny, tokens
from tests.hf.trainers import as_words, word_tokenizer
from tests.made_up_runs import run_of, spiking_loss

WORDS = as_words(tokens(1, 40)[0])
IDS = torch.tensor([word_tokenizer().encode(WORDS)])


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(WORDS)
    return tmp_path / "text.txt"


def saved(model, folder):
    model.save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    return folder


def loss_of(model):
    return model.eval()(IDS, labels=IDS).loss.item()


def scaled(factor, head=2):
    """The logits of one head of the last layer are multiplied by `factor`."""
    model = tiny()
    model.model.layers[1].self_attn.q_proj.weight.data[16 * head : 16 * head + 16] *= factor
    return model


def trials(inspection):
    return {trial.recipe: trial for trial in inspection.trials}


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "granite", "qwen3"])
def test_the_figures_are_those_of_the_stock_model(tmp_path, text, family):
    model = tiny(family).eval()
    inspection = qkfuse.hf.inspect(saved(model, tmp_path), text)
    output, (found,) = model(IDS, labels=IDS, output_attentions=True), inspection.checkpoints
    assert (inspection.verdict, inspection.tokens) == ("sound", 40)
    expected = (output.loss, output.logits.logsumexp(-1).mean(), output.logits.abs().max())
    assert (found.loss, found.log_z, found.max_output_logit) == pytest.approx(
        [x.item() for x in expected], 1e-5
    )
    for layer, weights in enumerate(output.attentions):
        entropy = torch.special.entr(weights[0]).sum(-1).mean(-1)
        logs = weights[0].log().where(weights[0] > 0, torch.nan)
        spread = (weights[0].amax(-1).log() - logs.nanmean(-1)).amax(-1)
        assert found.heads[str(layer)]["entropy"] == pytest.approx(entropy.tolist(), 1e-4)
        assert found.heads[str(layer)]["spread"] == pytest.approx(spread.tolist(), 1e-4)


def test_each_fuses_loss_is_that_of_a_model_which_has_it(tmp_path, text):
    found = trials(qkfuse.hf.inspect(saved(scaled(40), tmp_path), text))
    stock = loss_of(scaled(40))
    for recipe in ("qk-norm", "softcap", "output-cap", "anneal", "ramp"):
        model = scaled(40)
        qkfuse.install(model, recipe, from_scratch=True)
        assert found[recipe].change == pytest.approx(loss_of(model) - stock, abs=1e-5)
    z_loss = 1e-4 * scaled(40)(IDS).logits[:, :-1].logsumexp(-1).square().mean().item()
    assert found["z-loss"].change == pytest.approx(z_loss, abs=1e-5)
    peak = qkfuse.hf.inspect(tmp_path, text).checkpoints[0].heads["1"]["max_logit"][2]
    assert peak > 100
    assert found["qk-clip"].loss == pytest.approx(loss_of(scaled(40 * 100 / peak)), abs=1e-5)


def test_a_fused_checkpoint_keeps_its_fuses_in_each_trial(tmp_path, text):
    inspection = qkfuse.hf.inspect(saved(fused("qk-norm"), tmp_path), text)
    found = trials(inspection)
    assert inspection.checkpoints[0].loss == pytest.approx(loss_of(fused("qk-norm")))
    assert found["output-cap"].loss == pytest.approx(loss_of(fused("qk-norm+output-cap")))
    assert (found["qk-norm"].loss, found["qk-norm"].note) == (None, "The model has it already.")
    assert "cancels" in found["qk-clip"].note


def test_an_adapter_is_inspected_with_its_base(tmp_path, text):
    base = qkfuse.load(saved(tiny(), tmp_path / "base"))
    qkfuse.install(base, "qk-norm", from_scratch=True)
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    inspection = qkfuse.hf.inspect(tmp_path / "adapter", text)
    assert inspection.checkpoints[0].loss == pytest.approx(loss_of(model), 1e-5)


def test_a_masked_model_is_scored_on_hidden_tokens_and_a_bare_one_has_no_loss(tmp_path, text):
    masked = qkfuse.hf.inspect(saved(tiny("bert"), tmp_path / "bert"), text)
    hidden = torch.arange(40) % 7 == 3
    expected = tiny("bert").eval()(IDS.masked_fill(hidden, 2), labels=IDS.where(hidden, -100)).loss
    assert masked.checkpoints[0].loss == pytest.approx(expected.item(), 1e-5)
    bare = qkfuse.hf.inspect(saved(tiny().model, tmp_path / "bare"), text)
    assert (bare.to_dict()["loss"], bare.trials) == (None, [])
    assert "layer 1" in str(bare)


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_an_encoder_decoder_has_each_of_its_attentions_measured(tmp_path, text, kind):
    model = build(kind).eval()
    for part in (model, model.get_encoder(), model.get_decoder()):  # in 5.17, T5 does not pass it down
        part.set_attn_implementation("eager")
    inspection = qkfuse.hf.inspect(saved(model, tmp_path), text)
    output, (found,) = model(IDS, labels=IDS, output_attentions=True), inspection.checkpoints
    expected = (output.loss.item(), output.logits.logsumexp(-1).mean().item())
    assert (found.loss, found.log_z) == pytest.approx(expected, 1e-5)
    weights = (*output.encoder_attentions, *output.decoder_attentions, *output.cross_attentions)
    entropies = torch.cat([torch.special.entr(each[0]).sum(-1).mean(-1) for each in weights])
    measured = [x for layer in found.heads.values() for x in layer["entropy"]]
    assert sorted(measured) == pytest.approx(sorted(entropies.tolist()), 1e-4)
    qkfuse.install(model, "qk-norm", from_scratch=True)
    assert trials(inspection)["qk-norm"].loss == pytest.approx(loss_of(model), 1e-5)


def test_logits_past_the_range_of_fp16_and_a_large_log_z_are_named(tmp_path, text):
    model = tiny("phi")
    model.model.layers[1].self_attn.q_proj.weight.data[16:24] *= 1e5
    model.lm_head.bias.data += 1100
    inspection = qkfuse.hf.inspect(saved(model, tmp_path), text)
    messages = {finding.kind: finding.message for finding in inspection.findings}
    assert "layer 1 head 2: past fp16's range" in messages["precision_limit"]
    assert "bf16 rounds them in steps of 8 nats" in messages["log_z"]
    assert "Layer 1 head 2" in messages["large_logits"]
    assert not any(harmful in " ".join(messages.values()) for harmful in ("QK-clip", "output cap"))
    assert inspection.headroom["fp16"]["attention"].times < 1 < inspection.headroom["fp16"]["output"].times
    assert not trials(inspection)["z-loss"].harmless
    assert trials(inspection)["z-loss, centred"].harmless


def test_an_activation_past_the_range_of_fp16_is_named(tmp_path, text):
    model = tiny().eval()
    model.model.layers[0].mlp.down_proj.weight.data *= 1e7
    inspection = qkfuse.hf.inspect(saved(model, tmp_path), text)
    largest = model(IDS, output_hidden_states=True).hidden_states[1].abs().max().item()
    assert inspection.to_dict()["max_activation"] == pytest.approx(largest, 1e-3)
    assert [finding.kind for finding in inspection.findings] == ["large_activations"]


def test_the_doctors_line_cannot_damage_a_model_that_it_took_for_untrained():
    model = tiny()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight.data *= 40
    for _ in range(8):
        optimizer.zero_grad()
        model(IDS, labels=IDS).loss.backward()
        optimizer.step()
    before, code = loss_of(model), qkfuse.diagnose(run_of(spiking_loss())).next_step
    (line,) = [line for line in code.splitlines() if "install(" in line]
    with pytest.raises(InputError, match="would raise the loss"):
        eval(line, {"qkfuse": qkfuse, "model": model, "batch": {"input_ids": IDS}})
    assert loss_of(model) == before


def test_a_dead_checkpoint_is_not_sound(tmp_path, text):
    inspection = qkfuse.hf.inspect(saved(scaled(math.nan), tmp_path), text)
    assert [finding.kind for finding in inspection.findings] == ["non_finite"]
    assert json.loads(json.dumps(inspection.to_dict(), allow_nan=False))["loss"] == "nan"
    assert "at risk" in str(inspection)


def test_the_command_shows_the_trend_across_a_runs_checkpoints(tmp_path, text, monkeypatch, capsys):
    run = tmp_path / "[red]run\x1b[2J"
    word_tokenizer().save_pretrained(run)
    for step, factor in {5: 1, 10: 2, 100: 80}.items():
        scaled(factor).save_pretrained(run / f"checkpoint-{step}")

    def command(*options):
        monkeypatch.setattr(sys, "argv", ["qkfuse", "inspect", str(run), "--text", str(text), *options])
        with pytest.raises(SystemExit, match="0"):
            main()
        return capsys.readouterr().out

    result = json.loads(command("--json"))
    peaks = [each["heads"]["1"]["max_logit"][2] for each in result["trend"]]
    assert peaks == pytest.approx([peaks[0] * factor for factor in (1, 2, 80)], 1e-4)
    assert result["max_logit"] == peaks[-1]
    (finding,) = result["findings"]
    assert finding["kind"] == "silent_divergence"
    assert "checkpoint-100, layer 1 head 2" in finding["message"]
    shown = command()
    assert "[red]run\\x1b[2J" in shown
    assert shown.index("checkpoint-5 ") < shown.index("checkpoint-10 ") < shown.index("checkpoint-100 ")


def test_text_as_people_save_it_gives_the_same_result(tmp_path, text):
    folder = saved(tiny(), tmp_path / "model")
    expected = qkfuse.hf.inspect(folder, text).to_dict()
    text.write_bytes(b"\xef\xbb\xbf" + WORDS.replace(" ", "\r\n").encode() + b"\r\n")
    assert qkfuse.hf.inspect(folder, text).to_dict() == expected
    text.write_text(f"{WORDS} " * 10_000)
    assert qkfuse.hf.inspect(folder, text).tokens == 64  # the model's context
    for content, cause in {
        b" \n": "empty",
        WORDS.encode("utf-16"): "UTF-8",
        b"w5 w6": "gives 2 tokens",
    }.items():
        text.write_bytes(content)
        with pytest.raises(InputError, match=cause):
            qkfuse.hf.inspect(folder, text)


@pytest.mark.parametrize("route", ["alone", "config", "index", "adapter"])
def test_a_pickle_is_never_opened(tmp_path, text, route, monkeypatch):
    monkeypatch.setattr(torch, "load", None)
    folder = saved(tiny(), tmp_path / "model")
    (folder / "model.safetensors").unlink()
    for name in ("pytorch_model.bin", "adapter_model.bin"):
        torch.save(tiny().state_dict(), folder / name)
    config = json.loads((folder / "config.json").read_text())
    extra = {
        "config": ("config.json", config | {"transformers_weights": "adapter_model.bin"}),
        "index": ("model.safetensors.index.json", {"weight_map": {"lm_head.weight": "pytorch_model.bin"}}),
        "adapter": (
            "adapter_config.json",
            {"base_model_name_or_path": str(saved(tiny(), tmp_path / "base"))},
        ),
    }
    if route in extra:
        (folder / extra[route][0]).write_text(json.dumps(extra[route][1]))
    with pytest.raises(InputError, match="never unpickles"):
        qkfuse.hf.inspect(folder, text)


def test_a_checkpoints_own_code_is_never_run(tmp_path, text):
    folder = saved(tiny(), tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (folder / "config.json").write_text(json.dumps(config))
    assert qkfuse.hf.inspect(folder, text).verdict == "sound"
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "own"}))
    with pytest.raises(InputError, match="transformers does not know"):
        qkfuse.hf.inspect(folder, text)
    assert not (tmp_path / "ran").exists()


def test_what_cannot_be_inspected_is_refused_with_the_cause(tmp_path, text):
    tiny().save_pretrained(tmp_path / "bare")
    tiny("vit").save_pretrained(tmp_path / "vit")
    deep = saved(tiny(num_hidden_layers=3), tmp_path / "deep")
    for models, options, cause in [
        (tmp_path / "missing", {}, "does not exist"),
        (text, {}, "not a folder"),
        (tmp_path, {}, "no config.json"),
        (tmp_path / "bare", {}, "--tokenizer"),
        (tmp_path / "vit", {}, "on text"),
        ([tmp_path / "bare", deep], {"tokenizer": deep}, "differ in layers"),
        (deep, {"device": "abacus"}, "abacus"),
        (deep, {"dtype": "fp32"}, "float32"),
    ]:
        with pytest.raises(InputError, match=cause):
            qkfuse.hf.inspect(models, text, **options)
