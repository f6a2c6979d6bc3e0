"""Rows of `encoding` on this CPU, held back to what lesser ones have. Each limit needs a process of its own."""

import os
import subprocess
import sys

AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
ROWS = "one tile|whisper-base|12B-it (web|12 MP photo|5 min)|E2B-it 28|llava|Qwen2.5.*video|Qwen3-VL.*photo|ASR"


def run(args):
    command = [sys.executable, "-m", "benchmarks", "encoding", "--device", "cpu", "--scratch", args.scratch]
    command += ["--only", args.only or ROWS, "--dtypes", "float32", "--peers", "mmproj", *["--offline"] * args.offline]
    for title, flags, limits in (("With AVX2 alone", [], AVX2), ("Without oneDNN", ["--no-onednn"], {})):
        print(f"\n{title}:", end=" ", flush=True)
        subprocess.run(command + flags, env=os.environ | limits, check=True)
