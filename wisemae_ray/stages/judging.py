"""The last layer: judge studies by classifiers, a probe or fine-tuning."""

from collections.abc import Sequence

from upath import UPath

from wisemae_ray.errors import explained
from wisemae_ray.stages.mil import MilJob, classify
from wisemae_ray.stages.pipeline import prepare_features
from wisemae_ray.stages.study import Study, each


def judge(studies: Sequence[Study], how: str) -> dict[Study, UPath]:
    """Return the result of each study that did not fail. The others keep their error."""
    if how == "mil":
        prepare_features(studies, for_classifiers=True)
        each(studies, Study.check_enough_is_left)
        ready = [study for study in studies if not study.error]
        outcomes = classify([mil_job(study) for study in ready])
    else:
        from wisemae_ray.stages.finetune import finetune_all
        from wisemae_ray.stages.probe import probe_all

        ready = [study for study in studies if not study.error]
        outcomes = (probe_all if how == "probe" else finetune_all)(ready)
    results = {}
    for study, outcome in zip(ready, outcomes, strict=True):
        if isinstance(outcome, Exception):
            study.error = explained(outcome)
        else:
            results[study] = outcome
    each(results, lambda study: study.keep_splits())
    return results


def mil_job(study: Study) -> MilJob:
    return MilJob(config=study.config, splits=study.labelled_splits(), features=study.features, remarks=study.remarks())
