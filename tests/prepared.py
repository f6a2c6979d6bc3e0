"""What tests need of transformers, written to a folder, so that they can run where it is not installed.

python -m tests.prepared FOLDER writes it, and MMPROJ_PREPARED=FOLDER makes the tests use it.
"""

import sys
from pathlib import Path

import soundfile
import soxr
import torch
from PIL import Image
from safetensors.torch import save_file

from tests.tiny import TINY

EXAMPLES = Path(__file__).parents[1] / "examples"
SMOLVLM, WHISPER = "HuggingFaceTB/SmolVLM-256M-Instruct", "openai/whisper-tiny"
QUESTION = [
    {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is in this picture, café?"}]}
]


def write_stock_results(folder):
    import transformers

    from mmproj.tools.reference import Reference

    picture, (samples, rate) = (
        Image.open(EXAMPLES / "harbour.png"),
        soundfile.read(EXAMPLES / "chime.flac", always_2d=True),
    )
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)
    text = processor.apply_chat_template(QUESTION, add_generation_prompt=True)
    results = {
        "harbour.png": Reference(SMOLVLM, do_image_splitting=False).encode("image", picture)[0],
        "chime.flac": Reference(WHISPER).encode("audio", soxr.resample(samples.mean(1), rate, 16_000))[0],
        "ids": torch.tensor(processor(text=text, images=[picture]).input_ids[0]),
    }
    save_file(results, folder / "stock.safetensors")
    return folder


if __name__ == "__main__":
    for name, tiny in TINY.items():
        tiny.write(Path(sys.argv[1], name))
    write_stock_results(Path(sys.argv[1]))
