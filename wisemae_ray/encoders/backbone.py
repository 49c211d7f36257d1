"""A model with its own input size, normalisation and pooling: pixels in, one vector a tile out."""

import difflib
import json
import pickle
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn
from upath import UPath

from wisemae_ray.encoders.cards import CARDS, NEED_A_FUNCTION
from wisemae_ray.encoders.sources import (
    CONFIG_FILE,
    USE_A_FUNCTION,
    WEIGHTS_FILE,
    EncoderFiles,
    fetch_weights,
    folder_files,
    hub_files,
    parse_spec,
)
from wisemae_ray.encoders.transformers_format import as_timm
from wisemae_ray.encoders.user_function import call_function
from wisemae_ray.errors import InputError
from wisemae_ray.workspace.files import local_copy, write_json
from wisemae_ray.workspace.tensors import read_tensors, write_tensors

MAX_TILE_PX = 2048


class Backbone(nn.Module):
    """Maps (tiles, tile_px, tile_px, 3) RGB values on 0–255 to (tiles, dim) features."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: Any, config: dict[str, Any]) -> None:
        super().__init__()
        self.model: Any = model
        self.config = config
        data = self.model.pretrained_cfg
        channels, height, width = data["input_size"]
        if channels != 3 or height != width or height > MAX_TILE_PX:
            raise ValueError(
                f"it takes {channels} x {height} x {width} images, not square RGB tiles of up to {MAX_TILE_PX} px"
            )
        self.tile_px: int = height
        self.register_buffer("mean", 255 * torch.tensor(data["mean"]), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(data["std"]), persistent=False)
        with torch.no_grad():
            self.dim: int = self.eval()(torch.zeros(1, height, width, 3)).shape[1]

    def forward(self, tiles: Tensor) -> Tensor:
        pixels = (tiles - self.mean).div_(self.std).permute(0, 3, 1, 2)
        tokens = self.model.forward_features(pixels)
        features: Tensor = self.model.forward_head(tokens, pre_logits=not self.config.get("projects"))
        if features.ndim == 3:
            # A ViT that does not pool, as Virchow, is used by its class token and its mean patch token.
            return torch.cat([features[:, 0], features[:, self.model.num_prefix_tokens :].mean(1)], dim=1)
        if features.ndim != 2:
            raise ValueError("it gives a feature map, not one vector a tile")
        return features


def load_backbone(spec: str, seed: int) -> Backbone:
    """Build an encoder in float32 on the CPU. `seed` decides the weights of random:NAME."""
    kind, name = parse_spec(spec)
    if kind == "function":
        with _seeded(seed):
            model = call_function(name)
            return Backbone(model, {"architecture": name.rpartition(":")[2]})
    files = _locate(spec)
    config, weights = files.config, None
    if files.weights and (kind != "random" or "architecture" not in config):
        weights = _read_weights(files.weights)
    try:
        if "architecture" not in config:
            config, weights = as_timm(config, weights or {})
        if kind == "random":
            config, weights = config | ({} if config.get("projects") else {"num_classes": 0}), None
        return build_backbone(config, weights, seed)
    except (RuntimeError, TypeError, ValueError, LookupError, AttributeError, AssertionError) as error:
        cause = " ".join(str(error).split())[:400]
        raise InputError(
            f"The encoder {spec} cannot be built: {cause}. Its {CONFIG_FILE} must describe its weights, "
            'with any arguments that timm.create_model needs under "model_args".'
        ) from error


def build_backbone(config: dict[str, Any], weights: dict[str, Tensor] | None, seed: int) -> Backbone:
    """Build what a timm config describes. timm resamples the positions of weights that had another input size."""
    with _seeded(seed):
        return Backbone(_create_model(config, weights), config)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def save_backbone(backbone: Backbone, folder: UPath) -> None:
    """Write a timm folder that `load_backbone` reads on any machine."""
    # Copies, since safetensors refuses weights that are tied.
    write_tensors(folder / WEIGHTS_FILE, {name: value.clone() for name, value in backbone.model.state_dict().items()})
    write_json(folder / CONFIG_FILE, backbone.config)


def _locate(spec: str, trained: bool = True) -> EncoderFiles:
    kind, name = parse_spec(spec)
    if kind == "random":
        return _locate(name, trained=False)
    if kind == "folder":
        return folder_files(name)
    if kind == "hub":
        return hub_files(name)
    defaults = _registered_defaults(name)
    described = defaults.to_dict(remove_source=True)
    config = {"architecture": name.partition(".")[0], "num_classes": defaults.num_classes, "pretrained_cfg": described}
    if not trained:
        return EncoderFiles(spec=spec, config=config, weights=None)
    if not defaults.hf_hub_id:
        raise InputError(
            f"timm has no weights for the encoder {name} on Hugging Face. "
            f"Give a folder with its weights, or random:{name} for an untrained one."
        )
    return EncoderFiles(spec=spec, config=config, weights=fetch_weights(defaults.hf_hub_id, defaults.hf_hub_filename))


def _registered_defaults(name: str) -> Any:
    if name.lower() in NEED_A_FUNCTION:
        size, mpp = NEED_A_FUNCTION[name.lower()]
        raise InputError(
            f"The encoder {name} needs its makers' code. {USE_A_FUNCTION} "
            f"It is used with --tiles.size {size} --tiles.mpp {mpp:g}."
        )
    tagged = timm.list_pretrained()
    if not timm.is_model(name) or ("." in name and name not in tagged):
        close = difflib.get_close_matches(name, [*(card.name for card in CARDS), *timm.list_models(), *tagged], n=3)
        hint = f" Did you mean {' or '.join(close)}?" if close else ""
        raise InputError(
            f"The encoder {name} is neither a known name nor a folder with a {CONFIG_FILE}.{hint} An encoder is a name "
            "that `wisemae encoders` lists, a timm name, hf-hub:OWNER/NAME, a folder, FILE.py:FUNCTION or random:NAME."
        )
    return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()


def _read_weights(path: UPath) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return read_tensors(path)
        with local_copy(path) as file:
            # Only hub repositories get here: several foundation models are published in no other form.
            weights: dict[str, Tensor] = torch.load(file, map_location="cpu", weights_only=True)
            return weights
    except (ValueError, pickle.UnpicklingError, RuntimeError) as error:
        raise InputError(
            f"{path} is damaged, or holds more than tensors ({str(error).splitlines()[0][:200]}). Fetch it again. "
            "If a workspace trained it, delete its folder model/ and run again: the last checkpoint restores it."
        ) from error


class _SkipDraws(torch.overrides.TorchFunctionMode):
    """Draws no start values for parameters that are about to be loaded: that is most of the time that loading takes."""

    _DRAWS = ("uniform_", "normal_", "erfinv_", "kaiming_uniform_")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        if isinstance(target, nn.Parameter) and getattr(func, "__name__", None) in self._DRAWS:
            return target.detach().zero_()
        return func(*args, **kwargs)


def _create_model(config: dict[str, Any], weights: dict[str, Tensor] | None) -> nn.Module:
    """Create the model with the head that its weights have: with any other, timm ignores weights that do not fit."""
    if layer := config.get("model_args", {}).get("mlp_layer"):
        layer = getattr(timm.layers, layer)
        made = layer.func if isinstance(layer, partial) else layer
        if not (isinstance(made, type) and issubclass(made, nn.Module)):
            raise ValueError("its mlp_layer is no layer")
    if weights is not None:
        unused = tuple(config.get("unused_weights", ()))
        if not (weights := {name: value for name, value in weights.items() if not name.startswith(unused)}):
            raise ValueError("it has no weights")  # timm would look for some wherever the config points.
    with tempfile.TemporaryDirectory(prefix="wisemae-") as folder, _SkipDraws() if weights else nullcontext():
        Path(folder, CONFIG_FILE).write_text(json.dumps(config))
        model: Any = timm.create_model(
            f"local-dir:{folder}",
            pretrained=weights is not None,
            pretrained_cfg_overlay={"source": None, "file": None, "state_dict": weights},
            num_classes=config.get("num_classes"),
            mlp_layer=layer,
        )
    model.pretrained_cfg.pop("state_dict", None)
    for module in model.modules():
        if isinstance(module, nn.LayerNorm):
            module.eps = config.get("layer_norm_eps", module.eps)
    return model
