"""Small image sets, in each form that they ship in."""

import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image


def picture(seed):
    content = io.BytesIO()
    pixels = np.random.default_rng(seed).integers(0, 256, (12, 16, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(content, "PNG")
    return content.getvalue()


def samples(count, labels=("ant", "bee")):
    return [(labels[n % len(labels)], picture(n)) for n in range(count)]


def write_folders(root, pairs):
    for number, (label, content) in enumerate(pairs):
        (root / label).mkdir(parents=True, exist_ok=True)
        (root / label / f"{number:03d}.png").write_bytes(content)
    return root


def write_tar(file, pairs):
    file.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(file, "w") as tar:
        for number, (label, content) in enumerate(pairs):
            for suffix, data in (("png", content), ("cls", label.encode())):
                member = tarfile.TarInfo(f"{number:03d}.{suffix}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
    return file


def write_parquet(file, pairs):
    """As Hugging Face's `datasets` does: numbers for labels, and their names in the metadata."""
    names = sorted({label for label, _ in pairs}, reverse=True)
    features = {"image": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
    table = pa.table(
        {
            "image": [{"bytes": content, "path": "x.png"} for _, content in pairs],
            "label": [names.index(label) for label, _ in pairs],
        },
        metadata={"huggingface": json.dumps({"info": {"features": features}})},
    )
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, file, row_group_size=3)
    return file
