"""The tensors against `config.json`: each rule fails when it should, and lets each unusual layout pass."""

import pytest

from rankproof.checkpoints.checks.config.judge import check_config
from rankproof.checkpoints.checks.weights import nested_prefix

CONFIG = {
    "model_type": "any",
    "architectures": ["AnyForCausalLM"],
    "hidden_size": 16,
    "vocab_size": 50,
    "num_hidden_layers": 4,
    "tie_word_embeddings": False,
}


def layers(prefix, count, width=16):
    parts = {"attn.weight": (width, width), "mlp.weight": (40, width), "norm.weight": (width,)}
    return {f"{prefix}.{layer}.{name}": shape for layer in range(count) for name, shape in parts.items()}


def without(shapes, start):
    return {name: shape for name, shape in shapes.items() if not name.startswith(start)}


MODEL = {"model.embed_tokens.weight": (50, 16), "lm_head.weight": (50, 16)} | layers("model.layers", 4)
EXPERTS = {f"model.layers.{at}.experts.{one}.up.weight": (8, 16) for at in range(1, 4) for one in range(3)}
WHOLE = {"model_type": "any", "architectures": ["AnyForConditionalGeneration"]}
SEQ2SEQ = WHOLE | {"d_model": 16, "encoder_layers": 3, "decoder_layers": 3}
MULTIMODAL = WHOLE | {"text_config": CONFIG, "vision_config": {"hidden_size": 8, "depth": 2}}
TOWER = layers("visual.blocks", 2, 8)
SPARSE = tuple(f"model.layers.{at}.mlp" for at in range(1, 4))
PACKED = {
    name: (shape[0] * shape[1] // 2, 1) if "layers" in name and shape[1:] else shape for name, shape in MODEL.items()
}


@pytest.mark.parametrize(
    ("config", "shapes"),
    [
        pytest.param(CONFIG, MODEL, id="plain"),
        pytest.param(CONFIG | {"tie_word_embeddings": True}, without(MODEL, "lm_head"), id="tied"),
        pytest.param(CONFIG | {"quantization_config": {"bits": 4}}, PACKED, id="quantized"),
        pytest.param(
            CONFIG | {"num_local_experts": 3}, without(MODEL, SPARSE) | EXPERTS, id="experts after a dense layer"
        ),
        pytest.param(CONFIG | {"num_nextn_predict_layers": 1}, MODEL | layers("model.layers", 5), id="next tokens"),
        pytest.param(MULTIMODAL, MODEL | TOWER, id="multimodal"),
        pytest.param(
            SEQ2SEQ | {"architectures": ["AnyEncoderModel"]}, layers("encoder.layers", 3), id="an encoder alone"
        ),
        pytest.param(
            {"model_type": "any", "d_model": 16, "encoder_layers": 3, "decoder_layers": 2},
            layers("encoder.layers", 3) | layers("decoder.layers", 2),
            id="encoder and decoder",
        ),
        pytest.param(
            CONFIG | {"num_codebooks": 2, "codebook_vocab_size": 9},
            MODEL | {"model.embed_tokens.weight": (69, 16), "lm_head.weight": (69, 16)},
            id="rows for sound",
        ),
        pytest.param(CONFIG | {"intermediate_size": 80}, MODEL, id="both halves of a gate"),
        pytest.param(CONFIG | {"intermediate_size": 7, "num_experts": 3}, MODEL, id="no dense layer"),
        pytest.param(
            {"_class_name": "AnyTransformer2DModel", "num_layers": 4},
            without(layers("blocks", 4), "blocks.3.mlp"),
            id="a diffusion transformer's last block",
        ),
        pytest.param({"num_hidden_layers": 9, "hidden_size": 7}, MODEL, id="another program's config"),
    ],
)
def test_a_sound_model_raises_no_alarm(config, shapes):
    result = check_config(config, shapes)
    assert (result.findings, result.warnings) == ([], [])


@pytest.mark.parametrize(
    ("config", "shapes", "kind", "words"),
    [
        (CONFIG, without(MODEL, "model.layers.0."), "missing", "model.layers.0"),
        (CONFIG, without(MODEL, "model.layers.3."), "config", "has 3 layers"),
        (CONFIG, MODEL | layers("model.layers", 5), "config", "has 5 layers"),
        (MULTIMODAL, without(MODEL, ("model.layers.2.", "model.layers.3.")) | TOWER, "config", "has 2 layers"),
        (CONFIG | {"num_local_experts": 8, "num_experts_per_tok": 3}, MODEL | EXPERTS, "config", "has 3 experts"),
        (CONFIG, without(MODEL, "model.layers"), "missing", "no tensor of the model's layers"),
        (SEQ2SEQ, layers("encoder.layers", 3), "missing", "no tensor of the decoder's layers"),
        (WHOLE | {"num_layers": 3, "num_decoder_layers": 3}, layers("encoder.block", 3), "missing", "the decoder's"),
        (MULTIMODAL, without(MODEL, "lm_head") | TOWER, "missing", "unties"),
        ({}, {"q.lora_A.weight": (2, 16)}, "missing", "q.lora_B.weight"),
        (CONFIG | {"vocab_size": 60}, MODEL, "config", "vocab_size = 60"),
        (CONFIG | {"hidden_size": 24}, MODEL, "config", "hidden_size = 24"),
        (CONFIG, without(MODEL, "lm_head"), "missing", "unties"),
        (CONFIG, MODEL | {"model.layers.2.mlp.weight": (640,)}, "flattened", "model.layers.2.mlp.weight"),
        (CONFIG, MODEL | {"model.layers.2.mlp.weight": (0,)}, "empty", "model.layers.2.mlp.weight"),
        (
            CONFIG | {"num_local_experts": 3},
            MODEL | without(EXPERTS, "model.layers.2.experts.1"),
            "missing",
            "experts.1",
        ),
    ],
)
def test_a_contradiction_fails_with_its_cause(config, shapes, kind, words):
    found, *_ = check_config(config, shapes).findings
    assert found.kind == kind and words in found.summary


@pytest.mark.parametrize(
    ("shapes", "kind"),
    [
        ({f"_orig_mod.{name}": shape for name, shape in MODEL.items()}, "prefix"),
        ({f"module.{name}": shape for name, shape in MODEL.items()}, "prefix"),
        (without(MODEL, "model.layers.1.mlp"), "missing"),
        (without(MODEL, "model.layers.3.mlp"), "missing"),
        ({name.replace("attn.", "attn.base_layer."): shape for name, shape in MODEL.items()}, "prefix"),
        ({name.replace("model.layers", "blk"): shape for name, shape in MODEL.items()}, "prefix"),
    ],
)
def test_what_may_be_meant_only_warns(shapes, kind):
    result = check_config(CONFIG, shapes)
    assert (result.findings, [found.kind for found in result.warnings]) == ([], [kind])


def test_a_tower_that_is_gone_only_warns():
    result = check_config(MULTIMODAL, MODEL)
    assert (result.findings, [found.kind for found in result.warnings]) == ([], ["missing"])


@pytest.mark.parametrize(
    ("change", "shapes", "words"),
    [
        ({"hidden_size": 40}, MODEL, "embed_tokens.weight is [50, 16]"),
        ({"intermediate_size": 64}, MODEL, "intermediate_size = 64"),
        ({"intermediate_size": 80}, MODEL | {name: (8, 16) for name in MODEL if "attn" in name}, "size = 80"),
    ],
)
def test_a_width_that_the_config_does_not_explain_warns(change, shapes, words):
    result = check_config(CONFIG | change, shapes)
    assert not result.findings and [words in found.summary for found in result.warnings] == [True]
    assert "hidden_size" not in result.notes[0]


@pytest.mark.parametrize(
    ("key", "found"), [("net.", "net."), ("module.", "module."), ("language_model.", ""), ("", "")]
)
def test_a_key_of_any_name_before_a_whole_model_is_found(key, found):
    assert nested_prefix([key + name for name in MODEL], "any") == found
