"""Tiny models with draft heads. They favour a few tokens, so that even a random head is often right."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from bulkhead.model.checkpoint import decoder_names
from bulkhead.model.heads.eagle import EagleConfig, eagle_class
from support import SMOL
from support.models import tiny_config, tiny_model

FAVOURED = [300, 1000, 2000]


def save_model(family, folder, favoured=FAVOURED, **changes):
    model = tiny_model(family, **{"num_hidden_layers": 4, "tie_word_embeddings": False} | changes)
    model.lm_head.weight.data[favoured] *= 30
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    return model


def add_mtp_layer(folder, layout="after the layers"):
    """It is like the checkpoint's last layer, or in ERNIE's layout its first, with other random weights."""
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    layers, width = (config.get("text_config", config)[key] for key in ("num_hidden_layers", "hidden_size"))
    decoder = decoder_names(tensors)
    after, last = f"model.layers.{layers}.", f"model.layers.{0 if layout == 'by part' else layers - 1}."
    block, *names = {
        "after the layers": [after, *(after + each for each in ("enorm", "hnorm", "shared_head.norm", "eh_proj"))],
        "mtp": ["mtp.layers.0.", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm", "mtp.fc"],
        "by part": [f"model.mtp_{part}" for part in ("block.0.", "emb_norm.0", "hidden_norm.0", "", "linear_proj.0")],
    }[layout]
    shapes = {key.replace(last, block): tensor.shape for key, tensor in decoder.items() if key.startswith(last)}
    shapes |= {f"{name}.weight": (width,) for name in names[:3] if name != "model.mtp_"}
    shapes[f"{names[3]}.weight"] = width, 2 * width
    torch.manual_seed(1)
    dtype = decoder["model.norm.weight"].dtype
    tensors |= {key: torch.normal(float("norm" in key), 0.15, shape).to(dtype) for key, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1, "num_mtp_layers": 1}))


def eagle_layers(config, family="llama", **changes):
    sizes = {"hidden_size": config.hidden_size, "vocab_size": config.vocab_size, "num_hidden_layers": 1}
    return tiny_config(family, **sizes | changes).to_diff_dict()


def save_eagle_head(config, folder):
    """For a model of that config. It can guess 32 tokens, and leaves the embedding to the model."""
    options = EagleConfig(
        transformer_layer_config=eagle_layers(config), draft_vocab_size=32, eagle_aux_hidden_state_layer_ids=[0, 2, 4]
    )
    torch.manual_seed(1)
    weights = eagle_class(options)(options.layer_config()).state_dict()
    tensors = {key.removeprefix("model."): each.normal_(float("norm" in key), 0.15) for key, each in weights.items()}
    del tensors["embed_tokens.weight"]
    tensors["lm_head.weight"][: len(FAVOURED)] *= 30
    tensors["d2t"] = torch.tensor([*FAVOURED, *range(3000, 3032 - len(FAVOURED))]) - torch.arange(32)
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(options.model_dump() | {"speculators_model_type": "eagle3"}))
    return str(folder)
