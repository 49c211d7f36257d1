"""From what a user calls an encoder to its two files: timm's config.json and the weights.

Planning uses this module, so it imports neither torch nor timm.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from upath import UPath

from wisemae_ray.console import log
from wisemae_ray.encoders.foundation_models import complete_config, repository_of
from wisemae_ray.errors import InputError
from wisemae_ray.workspace.files import as_path, read_json

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
PICKLED_WEIGHTS_FILE = "pytorch_model.bin"

Kind = Literal["timm", "hub", "folder", "random"]
_PREFIXES: dict[str, Kind] = {"random:": "random", "hf-hub:": "hub", "hf_hub:": "hub", "local-dir:": "folder"}


@dataclass(frozen=True, kw_only=True)
class EncoderFiles:
    spec: str  # Finds these same files from any node and any working directory.
    config: dict[str, Any]
    weights: UPath | None  # None for an untrained encoder.


def parse_spec(spec: str) -> tuple[Kind, str]:
    """Return where an encoder comes from, and its name or path there."""
    for prefix, kind in _PREFIXES.items():
        if spec.startswith(prefix):
            return kind, spec.removeprefix(prefix)
    is_name = re.fullmatch(r"\w[\w.-]*", spec) and not any(
        Path(spec, at, CONFIG_FILE).exists() for at in (".", "model")
    )
    return "timm" if is_name else "folder", spec


def folder_files(location: str) -> EncoderFiles:
    """Find the files in a timm folder, or in the result of `pretrain` that holds one."""
    folder = as_path(location)
    if (folder / "model" / CONFIG_FILE).exists():
        folder /= "model"
    if not (folder / CONFIG_FILE).exists():
        raise InputError(f"The encoder {location} {_why_no_config(folder, location)}")
    if not (folder / WEIGHTS_FILE).exists():
        raise InputError(
            f"{folder} has no {WEIGHTS_FILE}. Pickled weights (.bin, .pt, .pth) can run code, and are not opened. "
            "Convert a file that you trust with safetensors.torch.save_file(torch.load(FILE), 'model.safetensors')."
        )
    config = _read_config(folder / CONFIG_FILE)
    if "wisemae" not in config:
        config = complete_config(repository_of(folder.parts), config)
    return EncoderFiles(spec=str(folder), config=config, weights=folder / WEIGHTS_FILE)


def _why_no_config(folder: UPath, location: str) -> str:
    if (folder / "settings.json").exists():
        return "is no finished result of pretrain. Finish that run, and give the folder that it prints."
    if folder.exists():
        return f"must be a folder that holds timm's {CONFIG_FILE} and {WEIGHTS_FILE}."
    hint = (
        f" For a model on Hugging Face, write hf-hub:{location}."
        if re.fullmatch(r"\w[\w.-]*/[\w.-]+", location)
        else ""
    )
    return f"is no folder that exists. Check the path.{hint}"


def hub_files(name: str) -> EncoderFiles:
    """Fetch OWNER/REPOSITORY[@REVISION]. The returned spec names the commit, so that all workers get the same."""
    repository = name.partition("@")[0]
    config_path = fetch(name, (CONFIG_FILE,))
    config = complete_config(repository, _read_config(config_path))
    pinned = f"{repository}@{config_path.parent.name}"
    return EncoderFiles(spec=f"hf-hub:{pinned}", config=config, weights=fetch_weights(pinned))


def fetch_weights(name: str, filename: str | None = None) -> UPath:
    """Fetch a repository's weights, as safetensors if it has them."""
    usual = (WEIGHTS_FILE, PICKLED_WEIGHTS_FILE)
    return fetch(name, (re.sub(r"(pytorch_)?model\.bin$", WEIGHTS_FILE, filename), filename) if filename else usual)


def fetch(name: str, filenames: tuple[str, ...]) -> UPath:
    """Return the first of these files that a hub repository has. The cache is asked first, so reruns work offline."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    repository, _, revision = name.partition("@")
    try:
        for filename in filenames:
            if isinstance(cached := try_to_load_from_cache(repository, filename, revision=revision or None), str):
                return UPath(cached)
        for filename in filenames:
            try:
                log.info("Fetching %s of %s from Hugging Face", filename, repository)
                return UPath(hf_hub_download(repository, filename, revision=revision or None))
            except errors.RemoteEntryNotFoundError:
                continue
    except (OSError, errors.HFValidationError) as error:
        raise InputError(
            f"The encoder {name} cannot be fetched from Hugging Face ({str(error).strip().splitlines()[0]}). Check its "
            "name and the network. For a gated model, accept its terms and set HF_TOKEN. Or give it as a folder."
        ) from error
    raise InputError(f"The repository {name} has no {' or '.join(filenames)}. Give a model that timm can load.")


def _read_config(path: UPath) -> dict[str, Any]:
    config = read_json(path)
    if not isinstance(config, dict) or not isinstance(config.get("architecture"), str):
        raise InputError(
            f'{path} names no timm "architecture". Models in the format of transformers cannot be loaded: '
            "give the model's timm version."
        )
    return config
