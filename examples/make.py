"""Draws harbour.png and plays chime.flac."""

from pathlib import Path

import numpy as np
import soundfile
from PIL import Image, ImageDraw

HERE = Path(__file__).parent

picture = Image.new("RGB", (640, 320), "skyblue")
draw = ImageDraw.Draw(picture)
draw.ellipse((500, 30, 580, 110), "gold")
draw.rectangle((0, 220, 640, 320), "steelblue")
draw.polygon([(170, 215), (370, 215), (335, 260), (205, 260)], "firebrick")
draw.line((270, 60, 270, 215), "saddlebrown", 5)
draw.polygon([(276, 62), (276, 205), (360, 205)], "white")
draw.polygon([(264, 90), (264, 205), (195, 205)], "ivory")
picture.save(HERE / "harbour.png")

time = np.arange(2 * 16_000) / 16_000
notes = (
    (time > start) * np.exp(4 * (start - time)) * np.sin(2 * np.pi * pitch * time)
    for start, pitch in [(0, 523), (0.4, 659), (0.8, 784)]
)
soundfile.write(HERE / "chime.flac", 0.4 * sum(notes), 16_000)
