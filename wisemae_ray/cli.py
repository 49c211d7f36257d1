"""The `wisemae` command. It imports little until the settings are read, so that help and mistakes are quick."""

import argparse
import inspect
import io
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

from wisemae_ray import __version__, api
from wisemae_ray.commands.usage import command_help, overview
from wisemae_ray.config.loading import ConfigSource, settings_tree, unknown_setting
from wisemae_ray.errors import LOG_NOTE, InputError
from wisemae_ray.runtime.collector import collect_less_often

DONE, FAILED, BAD_INPUT, SLIDES_FAILED, INTERRUPTED = 0, 1, 2, 3, 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `wisemae --help`.")


def _summary(command: str) -> str:
    return inspect.cleandoc(getattr(api, command).__doc__).splitlines()[0]


def _help(command: str | None) -> str:
    return command_help(command, _summary(command)) if command else overview({c: _summary(c) for c in api.COMMANDS})


def parse_arguments(arguments: Sequence[str]) -> tuple[str, list[str], dict[str, Any]]:
    parser = _Parser(prog="wisemae", add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    wants_help = not arguments or bool({"-h", "--help"} & set(arguments))
    parser.add_argument("command", choices=api.COMMANDS, nargs="?" if wants_help else None, default=None)
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("--config", action="append", default=[])
    for name, setting in settings_tree().items():
        options: dict[str, Any] = {}
        if setting.takes_many:
            options = {"nargs": "+", "action": "extend" if setting.accepts(str) else "store"}
        elif setting.accepts(bool):
            options = {"nargs": "?", "const": "true"}
        parser.add_argument(*dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]), dest=name, **options)
    parsed, unknown = parser.parse_known_args([word for word in arguments if word not in ("-h", "--help")])
    if wants_help:
        print(_help(parsed.command), end="")
        parser.exit()
    if unknown:
        if unknown[0].startswith("--"):
            raise unknown_setting(unknown[0][2:].partition("=")[0])
        parser.error(f"{unknown[0]} follows no setting")
    flags = vars(parsed)
    command, files = flags.pop("command"), flags.pop("config")
    return command, files, {name: _one_or_many(value) for name, value in flags.items()}


def _one_or_many(value: str | list[str]) -> str | list[str]:
    """Leave a lone value as text, which may itself spell a list."""
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _run(arguments: Sequence[str]) -> int:
    command, files, flags = parse_arguments(arguments)
    if command in api.PRINTING_COMMANDS:
        print(getattr(api, command)(*files, flags))
        return DONE
    if command == "view":
        _serve(*files, flags)
        return DONE
    outcome = api.execute(command, *files, flags)
    print(outcome.path, flush=True)
    if command == "demo" and sys.stdin and sys.stdin.isatty() and sys.stdout.isatty() and not os.environ.get("CI"):
        api.shutdown()
        _serve(*files, flags, {"out": str(outcome.path.parents[1])})
    return FAILED if outcome.failed_variants else SLIDES_FAILED if outcome.failed_slides else DONE


def _serve(*config: ConfigSource) -> None:
    with api.view(*config) as viewer, suppress(KeyboardInterrupt):
        print(viewer.url, flush=True)
        print("Open this address in a browser. Ctrl-C stops the viewer.", file=sys.stderr)
        viewer.wait()


def main(arguments: Sequence[str] | None = None) -> int:
    collect_less_often()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # An ASCII locale has no µ or ×, and a path must keep its bytes.
            stream.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        status = _status(sys.argv[1:] if arguments is None else arguments)
    finally:
        if cluster := sys.modules.get("wisemae_ray.runtime.cluster"):
            # A second Ctrl-C must not leave Ray half stopped.
            handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
            cluster.disconnect()
            signal.signal(signal.SIGINT, handler)
    if (watchdog := sys.modules.get("wisemae_ray.runtime.watchdog")) and watchdog.is_stuck():
        os._exit(status)
    return status


def _status(arguments: Sequence[str]) -> int:
    try:
        return _run(arguments)
    except KeyboardInterrupt:
        print("Stopped. Finished work is kept, and the same command goes on from there.", file=sys.stderr)
        return INTERRUPTED
    except Exception as error:
        logs = [note for note in getattr(error, "__notes__", []) if note.startswith(LOG_NOTE)]
        if not logs and not _is_worded(error):
            traceback.print_exc()
        message = str(error) if _is_worded(error) else f"{type(error).__name__}: {error}"
        if isinstance(error, MemoryError):
            message = f"Memory ran out ({error}). Use fewer --workers, or smaller batches."
        print(f"error: {message}", *logs, sep="\n", file=sys.stderr)
        return BAD_INPUT if isinstance(error, InputError) else FAILED


def _is_worded(error: Exception) -> bool:
    """Tell whether the message was written for users."""
    return type(error).__module__.startswith("wisemae_ray")
