"""What the model cards of pathology foundation models add to their config.json.

Their users pass these arguments to timm by hand. Without them the weights do not fit, or the
pixels are normalised wrongly.
"""

from collections.abc import Sequence
from typing import Any

_LAYER_SCALE = {"init_values": 1e-5}
_SWIGLU = {"mlp_layer": "SwiGLUPacked", "act_layer": "silu"}
_H_OPTIMUS = {
    "model_args": {**_LAYER_SCALE, "img_size": 224},
    "pretrained_cfg": {
        "input_size": [3, 224, 224],
        "mean": [0.707223, 0.578729, 0.703617],
        "std": [0.211883, 0.230117, 0.177517],
    },
}
_UNI2_SHAPE = {"img_size": 224, "patch_size": 14, "depth": 24, "num_heads": 24, "embed_dim": 1536, "reg_tokens": 8}

_ADDITIONS: dict[str, dict[str, Any]] = {
    "mahmoodlab/uni": {"model_args": _LAYER_SCALE},
    "mahmoodlab/uni2-h": {
        "model_args": {**_UNI2_SHAPE, **_LAYER_SCALE, **_SWIGLU, "mlp_ratio": 5.33334, "no_embed_class": True}
    },
    "paige-ai/virchow": {"model_args": _SWIGLU},
    "paige-ai/virchow2": {"model_args": _SWIGLU},
    "bioptimus/h-optimus-0": _H_OPTIMUS,
    "bioptimus/h-optimus-1": _H_OPTIMUS,
    "bioptimus/h0-mini": {"model_args": {**_SWIGLU, "global_pool": "token"}},
}


def repository_of(parts: Sequence[str]) -> str:
    """Return the known repository that a folder is a copy of, by the names that git and Hugging Face's cache give."""
    for repository in _ADDITIONS:
        owner, name = repository.split("/")
        if parts[-1].lower() == name or f"models--{owner}--{name}" in map(str.lower, parts):
            return repository
    return ""


def complete_config(repository: str, config: dict[str, Any]) -> dict[str, Any]:
    additions = _ADDITIONS.get(repository.lower(), {})
    return config | {section: config.get(section, {}) | values for section, values in additions.items()}
