"""Checkpoints from real transformers, in a folder that `pip install --target` filled: see docs/grad.md."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.checkpoints import read_tensors, write_tensors
from support.command import BIN, needs, rankproof

from rankproof import audit, diff

pytestmark = pytest.mark.slow
WRITERS = Path(__file__).with_name("writers")
ARCHITECTURES = """
LlamaForCausalLM MistralForCausalLM MixtralForCausalLM Qwen2ForCausalLM Qwen3ForCausalLM Qwen3MoeForCausalLM
Qwen2MoeForCausalLM GemmaForCausalLM Gemma2ForCausalLM Gemma3ForCausalLM PhiForCausalLM Phi3ForCausalLM
GPT2LMHeadModel GPTNeoXForCausalLM GPTBigCodeForCausalLM OPTForCausalLM BloomForCausalLM FalconForCausalLM
MambaForCausalLM OlmoeForCausalLM GptOssForCausalLM Starcoder2ForCausalLM BertForMaskedLM RobertaModel AlbertModel
DistilBertModel DebertaV2Model ElectraModel T5ForConditionalGeneration BartForConditionalGeneration MarianMTModel
WhisperForConditionalGeneration SwitchTransformersModel ViTModel CLIPModel LlavaForConditionalGeneration
""".split()
PUBLIC_MODELS = """
sentence-transformers/all-MiniLM-L6-v2 distilbert/distilgpt2 google-t5/t5-small openai/whisper-tiny
facebook/dinov2-small
""".split()
DOWNLOAD = """
import sys
from huggingface_hub import snapshot_download

print(snapshot_download(sys.argv[1], allow_patterns=["*.json", "*.safetensors"]))
"""
SMALL = dict.fromkeys("hidden_size d_model n_embd dim".split(), 32)
SMALL |= dict.fromkeys(
    "intermediate_size moe_intermediate_size ffn_dim d_ff encoder_ffn_dim decoder_ffn_dim".split(), 48
)
SMALL |= dict.fromkeys("num_hidden_layers n_layer n_layers num_layers decoder_layers num_decoder_layers".split(), 4)
SMALL |= dict.fromkeys("num_attention_heads n_head n_heads num_heads num_key_value_heads".split(), 4)
SMALL |= dict.fromkeys("encoder_attention_heads decoder_attention_heads num_local_experts num_experts".split(), 4)
SMALL |= {"encoder_layers": 3, "head_dim": 8, "d_kv": 8, "num_experts_per_tok": 2}


@pytest.fixture(autouse=True)
def with_transformers(monkeypatch):
    needs(folder := os.environ.get("RANKPROOF_NEW_TRANSFORMERS"), "RANKPROOF_NEW_TRANSFORMERS")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", folder, prepend=os.pathsep)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def shrink(config):
    for key, value in vars(config).items():
        if type(value) is int and key in SMALL:
            setattr(config, key, SMALL[key])
        elif key.endswith("layer_types") and value:
            setattr(config, key, value[:4])
        elif hasattr(value, "model_type"):
            shrink(value)
    return config


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_tiny_model_passes_strictly_and_fails_without_a_layer(name, tmp_path):
    import transformers

    kind = getattr(transformers, name)
    kind(shrink(kind.config_class())).save_pretrained(tmp_path)
    report = audit(tmp_path, strict=True)
    assert report.verdict == "pass", report.findings
    tensors = read_tensors(tmp_path / "model.safetensors")
    kept = {key: tensor for key, tensor in tensors.items() if key.partition(".1.")[0].count(".0.") or ".1." not in key}
    write_tensors(tmp_path / "model.safetensors", kept)
    lost = {(found.kind, found.tensor[-2:]) for found in audit(tmp_path).findings}
    assert lost == (set() if name == "AlbertModel" else {("missing", ".1")})  # Its layers share one's weights.


@pytest.mark.parametrize("name", PUBLIC_MODELS)
def test_a_public_model_passes_strictly(name, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE")  # The hub's client reads it on import, so the download needs a new process.
    folder = subprocess.check_output([sys.executable, "-c", DOWNLOAD, name], text=True, timeout=400).strip()
    result = rankproof("audit", folder, "--strict")
    assert (result.status, result.report["warnings"]) == (0, []), result


@pytest.mark.parametrize(
    "file", ["config.json", "training_args.bin", "optimizer.pt", "rng_state.pth", "trainer_state.json"]
)
def test_a_trainer_that_is_killed_while_saving_resumes_from_the_latest_good_step(file, tmp_path):
    train = [sys.executable, WRITERS / "write_trainer.py"]
    killed = subprocess.run([*train, tmp_path / "run", "--die-at", f"checkpoint-12/{file}"], timeout=400)
    assert killed.returncode == -signal.SIGKILL and (tmp_path / "run" / "checkpoint-12").is_dir()
    result = rankproof("audit", tmp_path / "run", "--latest-good", "--strict")
    assert (result.status, result.stdout) == (0, f"{tmp_path}/run/checkpoint-8\n")
    subprocess.run([*train, tmp_path / "run", "--resume-from", result.stdout.strip()], check=True, timeout=400)
    subprocess.run([*train, tmp_path / "unbroken"], check=True, timeout=400)
    assert audit(tmp_path / "run", strict=True).verdict == "pass"
    assert diff(tmp_path / "run" / "checkpoint-16", tmp_path / "unbroken" / "checkpoint-16").verdict == "pass"


@pytest.mark.parametrize("weights", ["untied", "tied"])
def test_an_fsdp2_save_exports_loads_and_gives_the_same_logits(weights, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    writer = WRITERS / "write_fsdp2_llama.py"
    launch = [BIN / "torchrun", "--nproc-per-node", "3", "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    subprocess.run([*launch, "--local-addr", "127.0.0.1", writer, tmp_path, weights], check=True, timeout=400)
    expected = torch.load(tmp_path / "logits.pt")
    flags = ["--select", "app.model.", "--config", tmp_path / "base", "--max-shard-size", "20KB"]
    for name, more in [("whole", []), ("half", ["--dtype", "bfloat16"])]:
        result = rankproof("export", tmp_path / "step-2", tmp_path / name, *flags, *more)
        assert (result.status, result.report["warnings"]) == (0, []), result

    model, loading = AutoModelForCausalLM.from_pretrained(tmp_path / "whole", output_loading_info=True)
    assert not any(loading.values())
    assert torch.equal(model(expected["tokens"]).logits, expected["logits"])
    assert AutoTokenizer.from_pretrained(tmp_path / "whole")("w7 w9").input_ids == [7, 9]
    half = AutoModelForCausalLM.from_pretrained(tmp_path / "half")
    assert half.dtype == torch.bfloat16
    assert all(torch.equal(half.state_dict()[name], full.bfloat16()) for name, full in model.state_dict().items())

    assert diff(tmp_path / "step-2", tmp_path / "whole", select="app.model.").verdict == "pass"
    assert diff(tmp_path / "step-2", tmp_path / "half", select="app.model.", allow_cast=True).verdict == "pass"
    mixed = shutil.copytree(tmp_path / "step-2", tmp_path / "mixed")
    shutil.copy(tmp_path / "step-1" / "__1_0.distcp", mixed)
    report = diff(tmp_path / "whole", mixed, select="app.model.", earlier=tmp_path / "step-1")
    assert {(found.kind, found.files) for found in report.findings if found.kind != "damaged"} == {
        ("stale", ("__1_0.distcp",))
    }
