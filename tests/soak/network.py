"""A network so small that a night is spent in the pipeline. A file beside it makes it hang."""

import time
from pathlib import Path

import ray
import torch
from torch import nn


class Tiny(nn.Sequential):
    def forward(self, images):
        folder = Path(self.folder)
        if ray.is_initialized() and ray.get_runtime_context().get_task_id():
            has_begun = any(folder.glob("store/_work/*/*-anew/shard-*"))
            hangs = has_begun and (folder / "hang on workers").exists()
        else:
            hangs = (folder / "hang on trial").exists()
        time.sleep(86400 * hangs)
        return super().forward(images)


def tiny():
    torch.manual_seed(0)
    model = Tiny(nn.Conv2d(3, 4, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(36, 3))
    model.folder = str(Path(__file__).parent)
    return model
