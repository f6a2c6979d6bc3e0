"""python -m benchmarks [SECTION...]: prints Markdown tables."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import torch
import transformers

from benchmarks import encoding, fidelity, interfaces, modest, scale, service, streaming, training
from benchmarks.peers import PEERS

SECTIONS = {
    "encoding": encoding.run,
    "towers": encoding.towers,
    "modest-cpus": modest.run,
    "preprocessing": interfaces.preprocessing,
    "startup": interfaces.startup,
    "ways-in": interfaces.ways_in,
    "bulk": interfaces.bulk,
    "scale": scale.run,
    "service": service.run,
    "streaming": streaming.run,
    "training": training.run,
    "fidelity": fidelity.run,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)}; by default all")
parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"], choices=["float32", "bfloat16"])
parser.add_argument("--peers", nargs="+", choices=PEERS, help="for every row of encoding")
parser.add_argument("--only", default="", metavar="REGEX", help="some rows of a section, by model and input")
parser.add_argument("--rounds", type=int, default=1, help="at least so many for each row of encoding")
parser.add_argument("--offline", action="store_true", help="random weights for every model")
parser.add_argument("--quick", action="store_true", help="the main sections alone, in bfloat16, offline")
parser.add_argument("--minutes", type=int, default=2, help="how long the conformer streams")
parser.add_argument("--speech", nargs="+", metavar="FILE", help="recordings of speech, for fidelity")
parser.add_argument("--instructions", choices=fidelity.SETS, help="for fidelity; one that this CPU lacks is emulated")
parser.add_argument("--scratch", type=Path, default=Path(tempfile.gettempdir(), "mmproj-benchmark"), help="needs 10 GB")
args = parser.parse_args(namespace=argparse.Namespace(started=time.monotonic()))
if args.quick:
    args.dtypes, args.offline = ["bfloat16"], True
    args.sections = args.sections or ["bulk", *["towers"] * (args.device == "cuda"), "encoding"]

if len(args.sections) != 1 and not args.quick:
    # A process each, so that no section inherits another's heap, or forks beside its runtimes' threads.
    flags = [arg for arg in sys.argv[1:] if arg not in SECTIONS]
    command = [sys.executable, "-X", "faulthandler", "-m", "benchmarks"]
    sys.exit(max(abs(subprocess.call([*command, section, *flags])) for section in args.sections or SECTIONS))

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
hardware = torch.cuda.get_device_name() if args.device == "cuda" else f"{len(os.sched_getaffinity(0))} CPU cores"
print(f"{hardware}, torch {torch.__version__}, transformers {transformers.__version__}")
for section in args.sections:
    SECTIONS[section](args)
