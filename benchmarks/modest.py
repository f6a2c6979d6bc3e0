"""Rows of `encoding` on this CPU, held back to what most laptops have. That needs a process of its own."""

import os
import subprocess
import sys

AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
ROWS = "one tile|whisper-base|Qwen3-VL.*video|ASR.*28"


def run(args):
    command = [sys.executable, "-m", "benchmarks", "encoding", "--device", "cpu", "--scratch", args.scratch]
    command += [
        "--only",
        args.only or ROWS,
        "--dtypes",
        "float32",
        "--peers",
        "mmproj",
        "mmproj-int8",
        *["--offline"] * args.offline,
    ]
    print("With AVX2 alone:", end=" ", flush=True)
    subprocess.run(command, env=os.environ | AVX2 | {"MMPROJ_INSTRUCTIONS": "avx2"}, check=True)
