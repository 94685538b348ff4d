"""`dump --step N -o sheet.png` shows what the model saw."""

from pathlib import Path

import numpy as np
from PIL import Image

from shell import run

PLAN = """
import torch, shardpipe as sp
from shardpipe.vision import Normalize, RandomCrop

images = torch.arange(12 * 9 * 9 * 3).remainder(97).add(60).byte().view(12, 9, 9, 3)
crops = sp.from_arrays(x=images).shuffle().apply(RandomCrop(8), input_col="x")
pipe = crops.apply(Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.1]), input_col="x").batch(4).collate()
"""


def test_a_sheet_has_one_steps_crops_in_their_own_colours():
    Path("seen.py").write_text(PLAN)
    assert run("dump seen.py:pipe --step 1 -o sheet.png --write-option size=8").code == 0
    exec(PLAN, plan := {})
    sheet = np.array(Image.open("sheet.png"))
    tiles = [sheet[top : top + 8, left : left + 8] for top in (0, 10) for left in (0, 10)]
    assert sheet.shape == (18, 18, 3)
    assert np.array_equal(tiles, [row["x"].numpy() for row in plan["crops"][4:8]])
