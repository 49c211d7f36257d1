"""What planning needs to know of an encoder. Unless there is work to check, this imports no torch."""

import functools
import hashlib
import os
import re
from dataclasses import dataclass, field, replace
from importlib import metadata

from upath import UPath

from wisemae_ray.encoders.cards import BFLOAT16, named_card
from wisemae_ray.encoders.sources import EncoderFiles, folder_files, hub_files, parse_spec
from wisemae_ray.encoders.tile_look import TileLook
from wisemae_ray.errors import InputError
from wisemae_ray.workspace.files import is_local
from wisemae_ray.workspace.keys import digest


@dataclass(frozen=True, kw_only=True)
class EncoderIdentity:
    spec: str  # What workers pass to `load_encoder`: a path is absolute, a hub revision is pinned.
    name: str  # For the readable part of keys. It never depends on a path.
    digest: str
    tiles: TileLook = field(default_factory=TileLook)


def identify(spec: str, seed: int) -> EncoderIdentity:
    """Identify an encoder by its weights, so that a moved folder is the same and a changed one is not."""
    kind, name = parse_spec(spec)
    if kind == "function":
        return _of_function(name, seed)
    if kind == "random":
        like = identify(name, seed)
        # How weights are drawn from a seed can change between releases.
        drawn = digest([like.digest, seed, _release("timm"), _release("torch")])
        return replace(like, spec=f"random:{like.spec}", name=f"random-{like.name}", digest=drawn)
    if kind == "timm":
        # A tag names fixed weights. Which tag a bare name stands for is up to timm's release.
        return EncoderIdentity(spec=spec, name=name, digest=digest([name, "." in name or _release("timm")]))
    if kind == "hub":
        files = hub_files(name)
        # A short name and its repository's name share their features.
        repository = card.repository if (card := named_card(name)) else name.partition("@")[0]
        return _of_files(files, repository.rpartition("/")[2])
    files = folder_files(name)
    return _of_files(files, files.config.get("architecture") or files.config["model_type"])


def tile_flops(spec: str) -> float:
    """Count the floating-point operations that embedding one tile takes. Raise InputError if it cannot be loaded."""
    identity = identify(spec, seed=0)
    return count_flops(identity.spec, identity.digest)


@functools.cache
def count_flops(spec: str, _digest: str) -> float:
    """Loading takes seconds, so each version of an encoder is checked and counted once."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    from wisemae_ray.encoders.backbone import load_backbone

    kind, name = parse_spec(spec)
    if kind in ("hub", "folder") and (weights := (hub_files if kind == "hub" else folder_files)(name).weights):
        _check_download(weights)
    backbone = load_backbone(spec, seed=0).requires_grad_(False)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        backbone(torch.zeros(1, backbone.tile_px, backbone.tile_px, 3))
    return float(counter.get_total_flops())


def _of_files(files: EncoderFiles, name: str) -> EncoderIdentity:
    assert files.weights is not None
    ours = files.config.get("wisemae", {})
    config = {part: value for part, value in files.config.items() if part != BFLOAT16}
    return EncoderIdentity(
        spec=files.spec,
        name="wisemae" if ours else name,
        digest=digest([config, _published_hash(files.weights) or hash_file(files.weights)]),
        tiles=TileLook.from_config(files.config),
    )


def _of_function(name: str, seed: int) -> EncoderIdentity:
    """Only running it shows its weights."""
    from wisemae_ray.encoders.backbone import load_backbone

    model = load_backbone(name, seed).model
    return EncoderIdentity(spec=model.spec, name=name.rpartition(":")[2], digest=model.digest())


def _published_hash(weights: UPath) -> str | None:
    """Hugging Face's cache links to files that are named by their SHA-256. That spares a rerun gigabytes of reading."""
    # Only the first link counts: it may lead on to a store that names files by another hash.
    target = os.readlink(str(weights)) if is_local(weights) and weights.is_symlink() else ""
    match = re.search(r"\.\./blobs/([0-9a-f]{64})$", target)
    return match[1] if match else None


def _check_download(weights: UPath) -> None:
    if (published := _published_hash(weights)) and published != hash_file(weights):
        raise InputError(f"{weights.resolve()} is damaged (it does not match its checksum). Delete it and run again.")


def hash_file(path: UPath) -> str:
    """Hash a file once for each version of it: a sweep identifies the same encoder many times."""
    return _hash_version(path, path.fs.ukey(path.path))


@functools.cache
def _hash_version(path: UPath, _version: str) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


def _release(package: str) -> str:
    return metadata.version(package).partition("+")[0]
