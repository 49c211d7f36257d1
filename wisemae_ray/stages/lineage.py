"""Encoders that differ in their slides alone, so that a grown cohort never starts a pretraining unasked."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

import pandas as pd
from upath import UPath

from wisemae_ray.console import log, some
from wisemae_ray.errors import InputError
from wisemae_ray.pretraining.job import is_finished
from wisemae_ray.stages.leakage import pretraining_slides
from wisemae_ray.stages.pretrain import EncoderPlan
from wisemae_ray.workspace.files import read_json, read_table, write_json, write_table


class Lineages:
    """A workspace's encoders, read once."""

    def __init__(self, out: UPath) -> None:
        records = [(read_json(path), path.parent) for path in (out / "encoders").glob("*/lineage.json")]
        self._begun = {folder.name for _, folder in records}
        self._newest_first: dict[str, list[UPath]] = defaultdict(list)
        for record, folder in sorted(records, key=lambda pair: pair[0]["generation"], reverse=True):
            self._newest_first[record["lineage"]].append(folder)

    def newest_finished(self, lineage: str) -> UPath | None:
        return next(filter(is_finished, self._newest_first[lineage]), None)

    def settle(self, plan: EncoderPlan, wanted: Collection[str]) -> EncoderPlan:
        """Return the plan to follow: this one, or an unfinished forerunner's. `wanted` are this command's keys."""
        rows = plan.material.rows
        if rows.empty:
            raise InputError(
                "There are no tiles to pretrain on: every slide is empty, has failed, or is a test patient's. "
                + next(iter(plan.study.failed.values()), "Add slides, or look at their previews in the workspace.")
            )
        if plan.result.key in self._begun or plan.study.config.pretrain.again:
            return plan
        now = set(zip(rows.slide_id, rows.fingerprint, strict=True))
        for folder in self._newest_first[plan.lineage]:
            earlier = read_table(folder / "slides.csv").dropna(subset="fingerprint")
            is_same_cohort = earlier.slide_id.isin(rows.slide_id).any() or earlier.content.isin(rows.content).any()
            if folder.name in wanted or not is_same_cohort:
                continue
            before = set(zip(earlier.slide_id, earlier.fingerprint, strict=True))
            changed = sorted({slide_id for slide_id, _ in now ^ before})
            if is_finished(folder):
                keep = f"--encoder {folder} or " if len(plan.study.folds) == 1 else ""
                raise InputError(
                    f"{len(changed)} of the slides to pretrain on are new, changed or gone ({some(changed)}), and all "
                    f"else is as it was for {folder}. Either keep what was trained, with {keep}--pretrain.keep true, "
                    "or pretrain anew, with --pretrain.again true."
                )
            if not before <= now or not plan.study.sources:
                raise InputError(
                    f"The pretraining in {folder} is unfinished, and its slides have changed ({some(changed)}). "
                    "Restore them to go on with it, or start anew with --pretrain.again true."
                )
            log.warning("Going on with the pretraining in %s, which began without %s", folder, some(changed))
            return replace(plan, material=replace(plan.material, rows=rows[rows.slide_id.isin(earlier.slide_id)]))
        return plan

    def freeze(self, plan: EncoderPlan) -> None:
        """Record what the encoder is trained on, before it is."""
        result, init = plan.result, plan.study.config.pretrain.init
        if result.key in self._begun:
            return
        plan.study.keep_splits()
        result.begin()
        seen = plan.material.rows[["slide_id", "patient", "content", "fingerprint"]]
        inherited = pretraining_slides(plan.study, init) if init else None
        if inherited is not None:  # A continued encoder has also seen its forerunner's patients.
            others = inherited[~inherited.content.isin(seen.content)].assign(fingerprint=None)
            seen = pd.concat([seen, others], ignore_index=True)
        write_table(result.folder / "slides.csv", seen)
        forerunners = self._newest_first[plan.lineage]
        write_json(result.folder / "lineage.json", {"lineage": plan.lineage, "generation": len(forerunners)})
        forerunners.insert(0, result.folder)
        self._begun.add(result.key)
