"""Every command's wall time and peak memory, through the command line and through Python.

python benchmarks/commands.py FOLDER [FOLDER ...] --steps 100

The command line's time includes the imports. Python's is that of the call, in a process that has
imported the function. Each way starts with an empty cache of its own.
"""

import argparse
import json
import tempfile
from pathlib import Path

from common import ENVIRONMENT, print_table, run, summary

CALL = """
import json, sys, time
import crl_lightning as crl
function, (runs, settings) = getattr(crl, sys.argv[1]), json.loads(sys.argv[2])
started = time.perf_counter()
function(*[runs] if sys.argv[1] == "report" else runs, **settings)
print(time.perf_counter() - started)
"""


def commands(data: Path, folder: Path, steps: int) -> dict[str, tuple[list[str], dict]]:
    """Each one's runs and settings. Later ones use what earlier ones wrote."""
    given, length = {"data": str(data)}, {"max_steps": steps}
    own = {
        "inspect": ([], given, "inspect.html"),
        "pretrain": ([], given | length, "pretrain"),
        "probe": (["pretrain"], {}, "probe"),
        "finetune": (["pretrain"], length, "finetune"),
        "embed": (["pretrain"], given, "embed.npz"),
        "predict": (["probe"], given, "predict.csv"),
        "export": (["pretrain"], {}, "export.safetensors"),
        "diagnose": (["pretrain"], {}, "diagnose"),
        "report": (["pretrain", "probe"], {}, "report.html"),
    }
    return {
        name: ([str(folder / each) for each in runs], settings | {"out": str(folder / out)})
        for name, (runs, settings, out) in own.items()
    }


def by_command_line(name: str, runs: list[str], settings: dict) -> tuple[float, float]:
    flags = [word for key, value in settings.items() for word in (f"--{key}", value)]
    finished = run("-m", "crl_lightning", name, *runs, *flags)
    return finished.seconds, finished.peak_gb


def by_python(name: str, runs: list[str], settings: dict) -> float:
    return float(run("-c", CALL, name, json.dumps([runs, settings])).output.split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+", help="labelled images")
    parser.add_argument("--steps", type=int, default=100, help="of pretraining and fine-tuning")
    arguments = parser.parse_args()
    quickest = [
        min(run(*command).seconds for _ in range(5))
        for command in (["-m", "crl_lightning", "--help"], ["-c", "import torch"])
    ]
    doctor = by_command_line("doctor", [], {})[0], by_python("doctor", [], {})
    print_table(
        ["crl --help", "import torch", "crl doctor", "crl.doctor()"],
        [[f"{seconds:.2f} s" for seconds in (*quickest, *doctor)]],
    )
    for data in arguments.folders:
        with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
            rows = []
            calls = commands(data, Path(second), arguments.steps)
            for name, command in commands(data, Path(first), arguments.steps).items():
                ENVIRONMENT["CRL_CACHE_DIR"] = f"{first}/cache"
                seconds, peak = by_command_line(name, *command)
                ENVIRONMENT["CRL_CACHE_DIR"] = f"{second}/cache"
                python = by_python(name, *calls[name])
                rows.append([name, f"{seconds:.1f} s", f"{python:.1f} s", f"{peak:.1f} GB"])
            print_table([data.name, "command line", "Python", "peak"], rows)
            spent = {
                k: v for k, v in summary(Path(first, "pretrain")).items() if k.startswith("time/")
            }
            del spent["time/advice"]
            print_table(list(spent), [[f"{seconds:.1f}" for seconds in spent.values()]])


if __name__ == "__main__":
    main()
