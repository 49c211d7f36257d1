"""Run all GPU tests and benchmarks on data made here, and write the figures to a file. It needs no Ray."""

import subprocess
import sys
import time
from pathlib import Path

import torch

from benchmarks.everything import measure_each
from benchmarks.figures import Figure, as_markdown, options

GPU_BENCHMARKS = ("pretrain", "embed", "tiles", "energy", "mil")


def main() -> int:
    parser = options(__doc__)
    parser.set_defaults(device="cuda")
    parser.add_argument("file", type=Path, help="where the figures go, as Markdown")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU. To try the script itself, add --device cpu --quick")
    started = time.monotonic()
    machine = torch.cuda.get_device_name() if arguments.device == "cuda" else "CPU"
    figures: list[Figure] = []
    endings: list[str] = []

    def save() -> None:
        heading = f"{machine}, torch {torch.__version__}, {time.monotonic() - started:.0f} s"
        arguments.file.write_text("\n\n".join([heading, as_markdown(figures), "\n".join(endings)]) + "\n")

    for measured, ending in measure_each(GPU_BENCHMARKS, arguments.device, arguments.quick):
        figures += measured
        endings.append(ending)
        save()  # After each, so that a run that is cut short keeps what it has.

    # Only files with GPU tests are collected, since others import packages that this machine may lack.
    files = [
        str(path) for path in Path(__file__).parents[1].glob("tests/**/test_*.py") if "mark.gpu" in path.read_text()
    ]
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "-q", "-rsfE", "--tb=short", *sorted(files)]
    tests = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    endings.append(tests.stdout)
    save()
    print(arguments.file.read_text())
    return int(tests.returncode != 0 or any("FAILED" in ending for ending in endings))


if __name__ == "__main__":
    sys.exit(main())
