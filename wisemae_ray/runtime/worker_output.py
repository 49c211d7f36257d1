"""Bring what workers say to the command: their warnings to the screen, and all their output to the log."""

import json
import logging
import os
import re
from functools import cache
from typing import Any

from wisemae_ray.console import log, log_once
from wisemae_ray.runtime.collector import collect_less_often
from wisemae_ray.runtime.command_log import describe_machine

_MARK = "wisemae warning: "
# The autoscaler prints its whole state every five seconds, which would crowd all else out of a long command's log.
_AUTOSCALER_EVENT = re.compile(r"^\{|:event_summary:|\b(WARNING|ERROR)\b")


class _ToDriver(logging.Handler):
    """Ray passes a worker's stderr on, and so also what a crash or a native library prints."""

    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        lines = [_MARK + json.dumps(record.getMessage())] if is_warning else []
        lines += [self.format(record)] if record.exc_info or not is_warning else []
        os.write(2, "\n".join([*lines, ""]).encode(errors="backslashreplace"))


@cache
def report_to_driver() -> None:
    """Each worker calls this before its work."""
    collect_less_often()
    log.handlers[:] = [_ToDriver()]
    if os.environ.get("CUDA_VISIBLE_DEVICES"):
        log.debug("%s", describe_machine())


def log_worker_output(batch: dict[str, Any]) -> None:
    others = []
    for line in batch["lines"]:
        try:
            log_once(json.JSONDecoder().raw_decode(line.partition(_MARK)[2])[0])  # Ray may add a count of repeats.
        except ValueError:  # It is no warning of ours.
            if batch.get("pid") != "autoscaler" or _AUTOSCALER_EVENT.search(line):
                others.append(line)
    if others:
        log.debug("From %s on %s:\n%s", batch.get("pid"), batch.get("ip", "the cluster"), "\n".join(others))
