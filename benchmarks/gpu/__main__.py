"""python -m benchmarks.gpu"""

import importlib.metadata
import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu.processes import run
from benchmarks.race import Failed

ROOT = Path(__file__).parents[2]
NEEDED = ("taskdata", "torch", "pytest", "pytest-xdist", "hypothesis")
REHEARSAL = (
    "REHEARSAL: torch sees no GPU, so the steps run on the CPU at a tiny size. "
    "No CUDA path is tried, and the figures say nothing of a GPU."
)


def cuda_tests(workload, seconds):
    # Other files import libraries that a cluster's image need not have.
    files = [path for path in ROOT.glob("tests/**/test_*.py") if "mark.cuda" in path.read_text()]
    workers = min(workload.cores // 2, 4) if workload.on_gpu else 0
    run(["pytest", "--quiet", f"-n{workers}", "-m", "cuda or not slow", *files], seconds)


def loading(workload, seconds):
    run(["benchmarks.gpu.loading", workload.folder], seconds)


def main():
    started = time.monotonic()
    for name in NEEDED:
        try:
            importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            sys.exit(
                f"{sys.executable} lacks {name}. Run `pip install . {' '.join(NEEDED[2:])}` for "
                "it, or name another with `make gpu PYTHON=...`."
            )
    import torch

    from benchmarks.gpu.training import training
    from benchmarks.gpu.workload import Workload

    sys.stdout.reconfigure(line_buffering=True)
    failures = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TASKDATA_CACHE"] = f"{folder}/cache"
        workload = Workload(Path(folder))
        device = torch.cuda.get_device_name() if workload.on_gpu else REHEARSAL
        print(f"{device}\ntorch {torch.__version__}, {workload.cores} cores")
        workload.write()
        # With the start, these limits come to under ten minutes. A rehearsal's only end a hang.
        for title, step, seconds in (
            ("Tests", cuda_tests, 240),
            ("Training", training, 210),
            ("Loading", loading, 110),
        ):
            print(f"\n## {title}\n")
            try:
                step(workload, seconds if workload.on_gpu else 900)
            except Failed as error:  # The other steps still tell something.
                failures.append(f"{title} failed: {error}")
    print(f"\nTook {time.monotonic() - started:.0f} seconds.")
    print("\n".join(failures) or "Every step passed.")
    if not workload.on_gpu:
        print(REHEARSAL)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
