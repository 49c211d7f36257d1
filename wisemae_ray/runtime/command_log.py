"""Each command's log, in OUT/logs: versions, devices, messages and tracebacks, those of its workers too."""

import logging
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from importlib.metadata import distributions

import psutil
from joblib import cpu_count

from wisemae_ray.config.root import Config
from wisemae_ray.console import log, log_once, screen, warnings_shown_once
from wisemae_ray.errors import LOG_NOTE, InputError
from wisemae_ray.workspace.files import as_path, delete_file, write_bytes

MOST_LOGS = 100
MOST_BYTES = 2 << 20
_OUR_LOG = re.compile(r"\d{8}T[\d.]+Z-\w+\.log")
_PACKAGES = (
    "wisemae_ray ray torch triton timm cupy-cuda13x cucim-cu13 nvidia-nccl-cu13 numpy pandas pyarrow "
    "tifffile imagecodecs openslide-bin s3fs gcsfs"
)
_SECRET_NAME = r"token|secret|passw|credential|signature|(?:access|api).?key|authorization"
_SECRET = re.compile(
    rf"""(://)[^/\s@]+(?=@)|((?:{_SECRET_NAME})(?:.?(?:id|key))?["']?(?:=|: )["']?(?:Bearer |Basic )?)[^\s&"']+""",
    re.IGNORECASE,
)


@contextmanager
def command_log(command: str, config: Config) -> Iterator[None]:
    """Keep the log of what runs inside. An exception that leaves gets a note that names the file."""
    file = _LogFile(command, config.out)
    log_once.cache_clear()
    screen.setLevel(logging.DEBUG if config.debug else logging.INFO)
    log.addHandler(file)
    try:
        log.debug("%s, with %s\n%s", command, config, describe_machine())
        with warnings_shown_once():
            yield
    except BaseException as error:
        log.debug("The command stopped.", exc_info=True)
        if path := file.finish(needed=isinstance(error, Exception) and not isinstance(error, InputError)):
            error.add_note(LOG_NOTE + path)
        raise
    else:
        if (path := file.finish(needed=file.has_errors)) and file.has_errors:
            log.info("%s%s", LOG_NOTE, path)
    finally:
        screen.setLevel(logging.INFO)


def describe_machine() -> str:
    """Imports no torch, which a rerun with nothing to do must be spared."""
    versions = {found.name: found.version for name in _PACKAGES.split() for found in distributions(name=name)}
    gpus = "none"
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=index,name,memory.total,driver_version", "--format=csv,noheader"]
        try:
            gpus = subprocess.check_output(query, stderr=subprocess.STDOUT, text=True, timeout=20).strip()
        except (OSError, subprocess.SubprocessError) as error:
            gpus = str(error)
    return (
        f"Python {platform.python_version()} on {platform.node()}, {platform.platform()}, with {versions}\n"
        f"{cpu_count()} cores, {psutil.virtual_memory().total / 1e9:.0f} GB, "
        f"CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES')}, GPUs: {gpus}"
    )


def _without_secrets(text: str) -> str:
    for name, value in list(os.environ.items()):
        if len(value) >= 12 and re.search(_SECRET_NAME, name, re.IGNORECASE) and not os.path.exists(value):
            text = text.replace(value, "***")
    return _SECRET.sub(r"\1\2***", text)


class _LogFile(logging.Handler):
    """Held in memory and written whole now and then, since an object store cannot append."""

    def __init__(self, command: str, out: str) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self.has_errors = False
        self._out = None if command == "inspect" else out
        self._file_name = f"{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}-{command}.log"
        self._text, self._saved = bytearray(), b""
        self._ended = threading.Event()
        self._saving = threading.Thread(target=self._keep_saving, daemon=True)
        self._saving.start()

    def emit(self, record: logging.LogRecord) -> None:
        self.has_errors |= record.levelno >= logging.ERROR
        self._text += _without_secrets(self.format(record)).encode(errors="backslashreplace") + b"\n"
        if len(self._text) > MOST_BYTES:
            self._text[MOST_BYTES // 4 : -MOST_BYTES // 2] = b"\n[The middle of this log is left out.]\n"

    def finish(self, needed: bool) -> str | None:
        """Return where the log is. One that is `needed` goes to the temporary folder if the workspace takes none."""
        if needed and "ray" in sys.modules:
            time.sleep(1)  # The workers' last words are still on their way.
        log.removeHandler(self)
        self._ended.set()
        self._saving.join()
        if path := self._save():
            return path
        if needed:
            with suppress(OSError), tempfile.NamedTemporaryFile(prefix="wisemae-", suffix=".log", delete=False) as file:
                file.write(self._text)
                file.flush()
                return file.name
        return None

    def _keep_saving(self) -> None:
        started = time.monotonic()
        while not self._ended.wait(min(2 + (time.monotonic() - started) / 50, 120)):
            self._save()

    def _save(self) -> str | None:
        # A read-only, full or failing workspace must not end a command for its log's sake.
        with suppress(Exception):
            # A log alone creates no workspace: a mistyped --out leaves nothing behind.
            if self._out and as_path(self._out).exists():
                folder = as_path(self._out) / "logs"
                if (text := bytes(self._text)) != self._saved:
                    write_bytes(folder / self._file_name, text)
                    is_first, self._saved = not self._saved, text
                    names = sorted(path.name for path in folder.iterdir()) if is_first else []
                    for name in list(filter(_OUR_LOG.fullmatch, names))[:-MOST_LOGS]:
                        delete_file(folder / name)
                return str(folder / self._file_name)
        return None
