"""With fairseq's weights, the model must give fairseq's features and loss."""

import re
from dataclasses import fields

import pytest
import torch
from safetensors.torch import load_file

from taskdata.config.typed import checked_object, component_node
from taskdata.models.data2vec import Data2VecMultiModel
from taskdata.models.data2vec_config import Data2VecMultiConfig
from taskdata.models.decoder import DecoderConfig
from taskdata.registry import ENCODERS, MODELS

RENAMES = [
    (r"^(\d)", r"blocks.\1"),
    (r"\.(attn|mlp)\.", "."),
    (r"local_encoder\.conv_layers\.(\d)\.0", r"frontend.convs.\1"),
    (r"local_encoder\.conv_layers\.(\d)\.2\.1", r"frontend.norms.\1"),
    (r"project_features\.1|local_encoder\.layernorm_embedding", "frontend.norm"),
    (r"project_features\.2|local_encoder\.proj", "frontend.proj"),
    (r"local_encoder\.embed_tokens", "frontend.tokens"),
    (r"local_encoder\.embed_positions\.weight", "frontend.positions"),
    (r"relative_positional_encoder\.(\d)\.0", lambda m: f"context.positions.{int(m[1]) - 1}.conv"),
    (r"context_encoder\.blocks", "context.prenet"),
    (r"context_encoder", "context"),
    (r"(alibi_scale|extra_tokens)", r"context.\1"),
    (r"decoder\.blocks\.(\d)\.0", r"decoder.layers.\1.conv"),
    (r"decoder\.proj\.(weight|bias)", r"decoder.proj.0.\1"),
    (r"modality_encoders\.(\w+)", lambda m: f"encoders.{m[1].lower()}"),
]


def renamed(tensors):
    for name, tensor in tensors.items():
        if "fixed_positional_encoder" in name:
            continue  # We compute that table.
        for pattern, replacement in RENAMES:
            name = re.sub(pattern, replacement, name)
        yield name, tensor[2:] if name.endswith("frontend.positions") else tensor


def our_model(checkpoint, mode):
    def own_keys(cls, values):
        return {field.name: values[field.name] for field in fields(cls) if field.name in values}

    theirs, weights = checkpoint["cfg"]["model"], checkpoint["model"]
    teacher = weights.pop("_ema")
    weights = dict(renamed(weights))
    encoder = {**theirs, **theirs["modalities"][mode], "_name": mode}
    encoder["decoder"] = own_keys(DecoderConfig, encoder["decoder"])
    encoder["vocab_size"] = len(weights.get("encoders.text.frontend.tokens.weight", "unused"))
    given = {
        **own_keys(Data2VecMultiConfig, theirs),
        "average_top_k_layers": None,
        "modalities": {mode: own_keys(ENCODERS.get(mode).config_class, encoder)},
        "supported_modalities": [mode],
    }
    model = Data2VecMultiModel(checked_object(component_node(MODELS, given, "model", None)))
    for name, tensor in renamed(teacher):
        weights["teacher." + re.sub(r"encoders\.(\w+)\.(\w+)", r"\2s.\1", name)] = tensor
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    model.load_state_dict({name: tensor.reshape(shapes[name]) for name, tensor in weights.items()})
    return model


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("mode", ["audio", "image", "text"])
def test_features_and_loss_are_fairseqs(test_data, mode, training):
    folder = test_data / "reference/data2vec2"
    model = our_model(torch.load(folder / f"{mode}.pt", weights_only=True), mode).train(training)
    expected = load_file(folder / f"{mode}.expected.safetensors")
    features = model.extract_features(expected["source"], mode=mode)["x"]
    torch.testing.assert_close(features, expected["features"], rtol=0, atol=1e-4)
    loss = model(expected["source"], mode=mode, precomputed_mask=expected["precomputed_mask"])
    assert loss.count == expected["loss_count"]
    assert loss.total.item() == pytest.approx(expected["loss_total"].item(), rel=1e-5)
