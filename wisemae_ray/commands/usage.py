"""What `--help` says: the list of commands, and each command's example and settings."""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import filter as matching

from wisemae_ray.config.help import describe
from wisemae_ray.config.loading import settings_tree

_WIDTH, _INDENT = 100, 30
_OPTIONS = "[--config FILE.yaml]... [--SETTING VALUE]..."


@dataclass(frozen=True)
class Usage:
    example: str
    settings: str = ""
    """The names or patterns of the settings that this command's help explains."""
    see: str = ""
    """The commands whose help explains the other settings that it takes."""


USAGES = {
    "demo": Usage("--out runs/demo", "device workers"),
    "inspect": Usage(
        "--slides slides --labels labels.csv",
        "slides features labels label_column slide_column patient_column label_pattern default_mpp split.* out",
        see="run sweep",
    ),
    "qc": Usage(
        "--slides slides --out runs",
        "slides labels default_mpp out tiles.exclude_ink tiles.reader tiles.stall_timeout_s workers debug",
    ),
    "tiles": Usage(
        "--slides slides --tiles.keep 0.1", "slides exclude_slides default_mpp out tiles.* seed device workers"
    ),
    "pretrain": Usage(
        "--config cpu --slides slides --labels labels.csv",
        "slides labels tile_folder out pretrain.* seed device workers",
        see="inspect tiles",
    ),
    "embed": Usage(
        "--slides slides --encoder uni_v2", "slides encoder out embed.* device workers", see="tiles pretrain"
    ),
    "mil": Usage(
        "--features features --labels labels.csv --mil.models wise clam_sb",
        "features labels label_kind targets allow_seen_patients out mil.* seed",
        see="run inspect embed",
    ),
    "probe": Usage(
        "--tile_folder images --encoder resnet50.a1_in1k",
        "slides features tile_folder test_folder labels encoder out",
        see="inspect embed",
    ),
    "finetune": Usage(
        "--tile_folder images --encoder resnet50.a1_in1k --finetune.epochs 20",
        "slides tile_folder test_folder labels encoder out finetune.* device",
        see="inspect tiles pretrain",
    ),
    "sweep": Usage(
        '--slides slides --labels labels.csv --sweep.grid "{encoder: [uni_v2, virchow2]}"',
        "sweep.* out",
        see="run probe finetune",
    ),
    "run": Usage(
        "--slides slides --labels labels.csv --label_column msi --encoder uni_v2 --split.folds 5",
        "slides encoder features labels label_column time_column event_column censored_column covariates subgroups "
        "split.folds split.by external.* out device",
        see="inspect tiles pretrain embed mil",
    ),
    "report": Usage("--out runs", "out"),
    "view": Usage("--out runs --port 8765", "out port slides features"),
    "predict": Usage(
        "--model runs/mil/KEY --slides new.svs",
        "model slides features labels default_mpp tiles.include_areas tiles.exclude_areas allow_seen_patients out",
    ),
    "export": Usage("--to clam --out runs", "to out", see="run"),
    "clean": Usage("--out runs --delete tiles/KEY", "out delete"),
    "encoders": Usage(""),
}


def overview(summaries: Mapping[str, str]) -> str:
    commands = "\n".join(_entry(name, summary, indent=12) for name, summary in summaries.items())
    return (
        f"usage: wisemae COMMAND {_OPTIONS}\n\n"
        f"Commands (each first does any earlier step that is missing):\n{commands}\n\n"
        "`wisemae COMMAND --help` shows a command's settings and an example.\n"
        "Flags override files of settings. Three are built in, and combine: `--config cpu` for a machine without a\n"
        "GPU, `--config robust` to pretrain against changes of stain, and `--config adapt` to adapt an encoder.\n"
        "Exit status: 0 done; 2 bad settings or inputs; 3 done, but some slides failed; 1 anything else.\n"
    )


def command_help(command: str, summary: str) -> str:
    usage = USAGES[command]
    parts = [
        f"usage: wisemae {command} {_OPTIONS}",
        textwrap.fill(summary, _WIDTH),
        f"Example:\n  wisemae {command} {usage.example}".rstrip(),
    ]
    if names := [name for pattern in usage.settings.split() for name in matching(settings_tree(), pattern)]:
        parts.append("\n".join(["Settings:", *map(_setting, names)]))
    if usage.see:
        others = (f"  wisemae {other} --help" for other in usage.see.split())
        parts.append("\n".join(["It also takes the settings that these show:", *others]))
    return "\n\n".join(parts) + "\n"


def _setting(name: str) -> str:
    setting = describe(name)
    choices = f" One of {', '.join(setting.choices)}." if setting.choices else ""
    default = f" Default: {setting.default}." if setting.default else ""
    return _entry(f"--{name}", f"{setting.meaning}{choices}{default}", _INDENT)


def _entry(term: str, text: str, indent: int) -> str:
    first = f"  {term}  ".ljust(indent)
    return textwrap.fill(text, _WIDTH, initial_indent=first, subsequent_indent=" " * indent, break_on_hyphens=False)
