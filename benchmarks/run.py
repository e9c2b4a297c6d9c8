"""Every benchmark: python benchmarks/run.py. It takes about two hours on two cores."""

import os
import subprocess
import sys
from pathlib import Path

import torch

# newton-sos takes its threads from Rayon, so that comparison gives each side one.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"}
SCRIPTS = {
    "releases": {},
    "peers": {},
    "regression": {},
    "interfaces": {},
    "training": {},
    "gradients": {},
    "ksos_field": ONE_THREAD,
    "sums_of_squares": ONE_THREAD,
    "transport": {},
    "networks": {},
    "networks tables": {},
    "intervals": {},
    "accuracy": {},
    "table_scaling": {},
    "stress": {},
}

if __name__ == "__main__":
    for command, variables in (
        SCRIPTS | ({"gpu": {}} if torch.cuda.is_available() else {})
    ).items():
        name, *arguments = command.split()
        script = Path(__file__).with_name(f"{name}.py")
        subprocess.run([sys.executable, script, *arguments], env=os.environ | variables, check=True)
