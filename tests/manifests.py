"""Reading the manifests in weights/."""

import json
import re
from pathlib import Path

MANIFESTS = {
    path.stem: json.loads(path.read_bytes()) for path in sorted(Path(__file__).parents[1].glob("weights/*.json"))
}
_FILES = {
    "image": "preprocessor_config.json",
    "audio": "preprocessor_config.json",
    "video": "video_preprocessor_config.json",
}


def shapes(manifest):
    """Each tensor that the front end uses, with ranges such as {0..11} written out."""
    found = {}
    for name, shape in manifest["tensors"].items():
        blocks = re.search(r"\{(\d+)\.\.(\d+)\}", name)
        for number in range(int(blocks[1]), int(blocks[2]) + 1) if blocks else [0]:
            found[name.replace(blocks[0], str(number)) if blocks else name] = tuple(shape)
    return found


def write_configs(manifest, folder):
    files = {"config.json": manifest["config"]} | {
        _FILES[kind]: values for kind, values in manifest["preprocessing"].items()
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder
