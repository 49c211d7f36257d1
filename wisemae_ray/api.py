"""The commands as Python functions.

Each takes any number of YAML files, mappings and Configs, then keywords, and the last word wins:

    wisemae_ray.run("cpu", slides="slides", labels="labels.csv", mil={"seeds": 5})

Bad input raises InputError. Slides that fail are logged, and listed in the result's manifest.csv.
Each call leaves a log in OUT/logs, and an exception has a note that names it.
Ray stays up between calls, until the process ends or `shutdown` is called.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wisemae_ray.config.loading import ConfigSource, load_config
from wisemae_ray.config.root import Config
from wisemae_ray.errors import storage_errors

if TYPE_CHECKING:
    from upath import UPath

    from wisemae_ray.commands.dispatch import Outcome
    from wisemae_ray.viewer.atlas import Atlas
    from wisemae_ray.viewer.server import Viewer

COMMANDS = (
    *("demo", "inspect", "qc", "tiles", "pretrain", "embed", "mil", "probe", "finetune"),
    *("sweep", "run", "report", "view", "predict", "export", "clean", "encoders"),
)
PRINTING_COMMANDS = ("inspect", "clean", "encoders")


@contextmanager
def _command(name: str, config: Config) -> Iterator[None]:
    from wisemae_ray.runtime.cluster import forget_device
    from wisemae_ray.runtime.command_log import command_log

    forget_device()
    with command_log(name, config), storage_errors():
        yield


def execute(command: str, *config: ConfigSource, **settings: Any) -> Outcome:
    """Run a command by name, and return its result's path together with the slides that failed."""
    presets = [Path(__file__).parent / "config" / "demo.yaml"] if command == "demo" else []
    loaded = load_config(*presets, *config, **settings)
    with _command(command, loaded):
        from wisemae_ray.commands import dispatch

        return dispatch.execute(command, loaded)


def demo(*config: ConfigSource, **settings: Any) -> UPath:
    """Draw a small synthetic cohort, and run the whole job on it."""
    return execute("demo", *config, **settings).path


def inspect(*config: ConfigSource, **settings: Any) -> str:
    """Check slides and labels, and show the plan. It writes nothing."""
    loaded = load_config(*config, **settings)
    with _command("inspect", loaded):
        from wisemae_ray.commands.inspection import describe_plan

        return describe_plan(loaded)


def qc(*config: ConfigSource, **settings: Any) -> UPath:
    """Flag the slides that are blurred, marked, folded, faded or unlike the rest."""
    return execute("qc", *config, **settings).path


def tiles(*config: ConfigSource, **settings: Any) -> UPath:
    """Rank tissue by wavelet energy, and cut the best regions into tiles."""
    return execute("tiles", *config, **settings).path


def pretrain(*config: ConfigSource, **settings: Any) -> UPath:
    """Pretrain a masked autoencoder on the tiles of all but the test patients."""
    return execute("pretrain", *config, **settings).path


def embed(*config: ConfigSource, **settings: Any) -> UPath:
    """Turn each slide into a bag of features, one vector for each tile."""
    return execute("embed", *config, **settings).path


def mil(*config: ConfigSource, **settings: Any) -> UPath:
    """Train and test slide models of classes, grades, numbers or survival."""
    return execute("mil", *config, **settings).path


def probe(*config: ConfigSource, **settings: Any) -> UPath:
    """Evaluate an encoder by a linear probe, on slides or on a folder of tiles."""
    return execute("probe", *config, **settings).path


def finetune(*config: ConfigSource, **settings: Any) -> UPath:
    """Evaluate an encoder by fine-tuning it, on slides or on a folder of tiles."""
    return execute("finetune", *config, **settings).path


def sweep(*config: ConfigSource, **settings: Any) -> UPath:
    """Vary any settings, and rank the variants on validation."""
    return execute("sweep", *config, **settings).path


def run(*config: ConfigSource, **settings: Any) -> UPath:
    """Go from slides or features to tested models, and write the report."""
    return execute("run", *config, **settings).path


def report(*config: ConfigSource, **settings: Any) -> UPath:
    """Write one HTML page of what the workspace holds."""
    return execute("report", *config, **settings).path


def view(*config: ConfigSource, **settings: Any) -> Viewer:
    """Serve the slides, heatmaps and predictions to a browser on this machine.

    The viewer runs in the background at its `url`, until it is closed.
    """
    loaded = load_config(*config, **settings)
    from wisemae_ray.commands.view import open_viewer

    with storage_errors():
        return open_viewer(loaded)


def tile_atlas(features: str | Path | UPath) -> Atlas:
    """Read a folder of features, to find similar tiles, cluster them and map the slides."""
    from wisemae_ray.cohort.discovery import find_feature_files
    from wisemae_ray.viewer.atlas import Atlas

    with storage_errors():
        return Atlas(find_feature_files(str(features)))


def predict(*config: ConfigSource, **settings: Any) -> UPath:
    """Give predictions and heatmaps for new slides, from a model folder."""
    return execute("predict", *config, **settings).path


def export(*config: ConfigSource, **settings: Any) -> UPath:
    """Write files for CLAM, STAMP or QuPath."""
    return execute("export", *config, **settings).path


def clean(*config: ConfigSource, **settings: Any) -> str:
    """Show what each result takes on disk, and delete those named by --delete."""
    loaded = load_config(*config, **settings)
    with _command("clean", loaded):
        from wisemae_ray.commands.clean import clean_workspace

        return clean_workspace(loaded)


def encoders(*config: ConfigSource, **settings: Any) -> str:
    """List the encoders that are known by name."""
    load_config(*config, **settings)
    from wisemae_ray.commands.encoders import list_encoders

    return list_encoders()


def shutdown() -> None:
    """Stop the Ray that these functions started."""
    from wisemae_ray.runtime.cluster import disconnect

    disconnect()
