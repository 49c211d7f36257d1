"""The commands, as the command line and the Python API both run them. Each is a target, as in make."""

import glob
import shlex
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

from upath import UPath

from wisemae_ray.commands.predict import prediction_study
from wisemae_ray.commands.summary import log_slides, record_latest
from wisemae_ray.commands.sweep import run_sweep
from wisemae_ray.config.root import Config
from wisemae_ray.console import log
from wisemae_ray.errors import InputError
from wisemae_ray.evaluation.metrics import log_metrics
from wisemae_ray.runtime import cluster
from wisemae_ray.stages.plan import Progress, make_plan, run_plan
from wisemae_ray.stages.study import Study, open_studies
from wisemae_ray.workspace.files import as_path, unless_read_only
from wisemae_ray.workspace.locks import exclusive


@dataclass(frozen=True)
class Outcome:
    path: UPath
    failed_slides: Mapping[str, str] = field(default_factory=dict)
    failed_variants: int = 0


def execute(command: str, config: Config) -> Outcome:
    _check_workspace(config)
    cluster.check_device(config)
    try:
        return _COMMANDS[command](config)
    except KeyboardInterrupt:
        cluster.disconnect()  # Workers would go on otherwise, in a notebook as well.
        raise


def _check_workspace(config: Config) -> None:
    if cluster.in_job() and "://" not in config.out and not config.out.startswith(("/", "~")):
        raise InputError(
            f"out is {config.out!r}, a relative path, which would vanish with this job's working directory. "
            "Give a bucket (s3://, gs://) or an absolute path that all nodes share."
        )
    if "://" in config.out and glob.has_magic(config.out):
        raise InputError(f"out is {config.out}, and a store reads *, ? and [ as patterns. Give a prefix without them.")
    if as_path(config.out).is_file():
        raise InputError(f"out is {config.out}, which is a file. Give a folder.")


def _reach(study: Study) -> tuple[Progress, dict[str, str]]:
    """Plan a study and run it. Return what it gave, and the slides that failed."""
    (reached,) = run_plan(make_plan([study]))
    failed = log_slides([reached])
    if reached.error:
        raise reached.error
    return reached, failed


def _study_command(goal: str, config: Config, then: Callable[[Progress], UPath] | None = None) -> Outcome:
    if config.sweep.grid or config.sweep.variants:
        log.warning("The sweep settings are not used by this command. `wisemae sweep` runs them.")
    reached, failed = _reach(*open_studies([config], [goal]))
    path = (then or _last_result)(reached)
    record_latest([reached])
    return Outcome(path, failed)


def _last_result(reached: Progress) -> UPath:
    """Return the folder of the last stage, which for several folds is the last fold's."""
    last = [step for step in reached.steps if type(step) is type(reached.steps[-1])]
    folders = [step.result.folder for step in last] or [
        found.result for found in reached.made.encoders.values() if found.result
    ]
    if len(set(folders)) > 1:
        for fold, folder in enumerate(folders):
            log.info("fold %s: %s", fold, folder)
    if (folders[-1] / "metrics.csv").exists():
        log_metrics(folders[-1])
    return folders[-1]


def _run(config: Config) -> Outcome:
    outcome = _study_command("mil", config)
    log.info("Report: %s", _report(config).path)
    if config.slides:
        log.info("To browse the slides and their heatmaps: wisemae view --out %s", shlex.quote(config.out))
    return outcome


def _demo(config: Config) -> Outcome:
    from wisemae_ray.commands.demo import with_drawn_cohort

    return _run(with_drawn_cohort(config))


def _sweep(config: Config) -> Outcome:
    folder, reached = run_sweep(config)
    return Outcome(folder, log_slides(reached), sum(progress.error is not None for progress in reached))


def _report(config: Config) -> Outcome:
    from wisemae_ray.commands.report import write_report

    return Outcome(write_report(as_path(config.out)))


def _predict(config: Config) -> Outcome:
    study = prediction_study(config)
    # Two commands may give different slides the same ID, and one's features must not replace the other's.
    with ExitStack() as turn:
        if study.encoders:
            with unless_read_only():
                turn.enter_context(exclusive(study.out / "predictions"))
        reached, failed = _reach(study)
    return Outcome(_last_result(reached), failed)


def _export(config: Config) -> Outcome:
    from wisemae_ray.commands.export import export_study, export_workspace

    if config.to is None:
        raise InputError("Say which tool to export for: --to stamp, --to clam or --to qupath.")
    if config.slides or config.features or config.tile_folder:
        return _study_command("tiles" if config.to == "qupath" else "export", config, export_study)
    return Outcome(export_workspace(config))


_COMMANDS: dict[str, Callable[[Config], Outcome]] = {
    **{
        goal: partial(_study_command, goal) for goal in ("qc", "tiles", "pretrain", "embed", "mil", "probe", "finetune")
    },
    "demo": _demo,
    "sweep": _sweep,
    "run": _run,
    "report": _report,
    "predict": _predict,
    "export": _export,
}
