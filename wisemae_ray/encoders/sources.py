"""From what a user calls an encoder to its two files: a config.json, of timm or transformers, and the weights.

Planning uses this module, so it imports neither torch nor timm.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from upath import UPath

from wisemae_ray.console import log
from wisemae_ray.encoders.cards import named_card, overlay, repository_card
from wisemae_ray.encoders.cloned_folders import complete_config
from wisemae_ray.errors import InputError
from wisemae_ray.workspace.files import as_path, read_json

CONFIG_FILE = "config.json"
PROCESSOR_FILE = "preprocessor_config.json"
WEIGHTS_FILE = "model.safetensors"
PICKLED_WEIGHTS_FILE = "pytorch_model.bin"
AS_PUBLISHED = "as-published:"  # A repository, without what its model card adds.
TRANSFORMERS_TYPES = ("vit", "dinov2", "dinov2_with_registers", "clip", "clip_vision_model")
USE_A_FUNCTION = "Load it in a function of your own, and give --encoder FILE.py:FUNCTION (see docs/encoders.md)."

Kind = Literal["timm", "hub", "folder", "random", "function"]
_PREFIXES: dict[str, Kind] = {"random:": "random", "hf-hub:": "hub", "hf_hub:": "hub", "local-dir:": "folder"}
_FUNCTION = re.compile(r"(?:[\w.]+|(?!.*://).+\.py):[^\W\d]\w*", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class EncoderFiles:
    spec: str  # Finds these same files from any node and any working directory.
    config: dict[str, Any]
    weights: UPath | None  # None for an untrained encoder.


def parse_spec(spec: str) -> tuple[Kind, str]:
    """Return where an encoder comes from, and its name or path there."""
    for prefix, kind in _PREFIXES.items():
        if spec.startswith(prefix):
            if kind == "random" and may_run_code(spec.removeprefix(prefix)):
                raise InputError(f"{spec} names a function. Leave out random:, and have it return an untrained model.")
            return kind, spec.removeprefix(prefix)
    if spec.startswith(AS_PUBLISHED):
        return "hub", spec
    named: Kind
    if _FUNCTION.fullmatch(spec):
        named = "function"
    elif named_card(spec):
        named = "hub"
    elif re.fullmatch(r"\w[\w.-]*", spec):
        named = "timm"
    else:
        return "folder", spec
    is_folder = any(Path(spec, at, CONFIG_FILE).exists() for at in (".", "model"))
    return "folder" if is_folder else named, spec


def may_run_code(spec: str) -> bool:
    """Go by the spelling alone: what is a folder here may be none on a worker."""
    return not spec.startswith((*_PREFIXES, AS_PUBLISHED)) and bool(_FUNCTION.fullmatch(spec))


def without_path(spec: str) -> str:
    """Name a function for other people's eyes."""
    return Path(spec).name if may_run_code(spec) else spec


def folder_files(location: str) -> EncoderFiles:
    """Find the files in a model's folder, or in the result of `pretrain` that holds one."""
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
    config = _with_processor(_read_config(folder / CONFIG_FILE), lambda: folder / PROCESSOR_FILE)
    if "wisemae" not in config:
        config = complete_config(folder, config, folder / WEIGHTS_FILE)
    _require_buildable(location, config)
    return EncoderFiles(spec=str(folder), config=config, weights=folder / WEIGHTS_FILE)


def _why_no_config(folder: UPath, location: str) -> str:
    if tuned := sorted(folder.glob("runs/*/model")):
        return f"is a result of finetune, which has an encoder for each run. Give one, such as {tuned[0].parent}."
    if (folder / "settings.json").exists():
        return "is no finished result of pretrain. Finish that run, and give the folder that it prints."
    if folder.exists():
        return f"must be a folder that holds {CONFIG_FILE} and {WEIGHTS_FILE}."
    hint = (
        f" For a model on Hugging Face, write hf-hub:{location}."
        if re.fullmatch(r"\w[\w.-]*/[\w.-]+", location)
        else ""
    )
    return f"is no folder that exists. Check the path.{hint}"


def hub_files(name: str) -> EncoderFiles:
    """Fetch a short name or OWNER/REPOSITORY, with any @REVISION. The returned spec pins the commit for workers."""
    called, at, revision = name.removeprefix(AS_PUBLISHED).partition("@")
    if name.startswith(AS_PUBLISHED):
        card, repository, spelt = None, called, f"{AS_PUBLISHED}{called}"
    elif card := named_card(called):
        repository, spelt = card.repository, card.name
    else:
        card, repository, spelt = repository_card(called), called, f"hf-hub:{called}"
    if card and card.weights_file:
        weights = fetch(f"{repository}{at}{revision}", (card.weights_file,))
        return EncoderFiles(spec=f"{spelt}@{weights.parent.name}", config=card.additions, weights=weights)
    config_path = fetch(f"{repository}{at}{revision}", (CONFIG_FILE,))
    commit = config_path.parent.name
    config = overlay(_read_config(config_path), card.additions if card else {})
    config = _with_processor(config, lambda: fetch(f"{repository}@{commit}", (PROCESSOR_FILE,)))
    _require_buildable(name, config)
    return EncoderFiles(spec=f"{spelt}@{commit}", config=config, weights=fetch_weights(f"{repository}@{commit}"))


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
    raise InputError(f"The repository {name} has no {' or '.join(filenames)}. {USE_A_FUNCTION}")


def _read_config(path: UPath) -> dict[str, Any]:
    config = read_json(path)
    if not isinstance(config, dict) or not isinstance(config.get("architecture", config.get("model_type")), str):
        raise InputError(
            f'{path} names no "architecture", as timm does, and no "model_type", as the format of transformers does. '
            + USE_A_FUNCTION
        )
    return config


def _with_processor(config: dict[str, Any], find: Callable[[], UPath]) -> dict[str, Any]:
    """transformers keeps the input size and pixel statistics in a file of their own. Say them as timm does."""
    if "architecture" in config or "pretrained_cfg" in config or config["model_type"] not in TRANSFORMERS_TYPES:
        return config
    if not (path := find()).exists():
        return config
    try:
        stated = {"do_center_crop": True, "do_normalize": True, "do_rescale": True} | read_json(path)
        size = (stated["do_center_crop"] and stated.get("crop_size")) or stated["size"]
        sides = (
            [size] * 2
            if isinstance(size, int)
            else [size.get(side) or size["shortest_edge"] for side in ("height", "width")]
        )
        scale = 255 * stated.get("rescale_factor", 1 / 255) if stated["do_rescale"] else 255
        mean, std = (stated["image_mean"], stated["image_std"]) if stated["do_normalize"] else ([0] * 3, [1] * 3)
        statistics = {"mean": [value / scale for value in mean], "std": [value / scale for value in std]}
    except (KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"{path} must state size, image_mean and image_std ({error!r}). Correct it.") from error
    return config | {"pretrained_cfg": {"input_size": [3, *sides], **statistics}}


def _require_buildable(name: str, config: dict[str, Any]) -> None:
    if "architecture" in config:
        return
    if config.get("auto_map"):
        raise InputError(
            f"The encoder {name} has code of its own, which is never run unasked. If you trust it: {USE_A_FUNCTION}"
        )
    if config["model_type"] not in TRANSFORMERS_TYPES:
        raise InputError(
            f"The encoder {name} is of the type {config['model_type']}, and of transformers' types only "
            f"{', '.join(TRANSFORMERS_TYPES)} are built in. {USE_A_FUNCTION}"
        )
    if "pretrained_cfg" not in config:
        raise InputError(
            f"The encoder {name} has no {PROCESSOR_FILE}, so its pixel statistics are unknown. Add that file, "
            "with the size, image_mean and image_std of its model card."
        )
