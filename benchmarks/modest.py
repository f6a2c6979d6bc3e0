"""Rows of `encoding` on this CPU, held back to what lesser ones have. Each limit needs a process of its own."""

import os
import subprocess
import sys

AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
LIMITS = {
    "With AVX2 alone": AVX2 | {"MMPROJ_INSTRUCTIONS": "avx2"},
    "With AVX-VNNI": AVX2 | {"MMPROJ_INSTRUCTIONS": "avx_vnni"},
}
ROWS = "one tile|whisper-base|12B-it web|E2B-it 28|llava|Qwen3-VL.*video|ASR.*28"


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
    for title, limits in LIMITS.items():
        print(f"\n{title}:", end=" ", flush=True)
        subprocess.run(command, env=os.environ | limits, check=True)
