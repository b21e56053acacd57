"""Split folders, and pixels deeper than a byte."""

from pathlib import Path
from types import SimpleNamespace

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image
from support import load_federation

import aclmpi
from aclmpi.config import load_config
from aclmpi.distributed.world import World

DATA = {"source": "images", "path": "scans", "image_size": 8}
PIXELS = np.random.default_rng(0).random((8, 8, 8))


def loaded():
    return load_federation(load_config({"data": DATA}).data, 0, World())


def fill(layout, parts, classes=("cat", "dog")):
    for site in ("a", "b"):
        for part, count in parts.items():
            for name in classes:
                folder = Path("scans", layout.format(site=site, part=part, name=name))
                folder.mkdir(parents=True)
                for i in range(count):
                    Image.new("L", (8, 8), count).save(folder / f"{i}.png")


@pytest.mark.parametrize(
    "layout", ["{site}/{part}/{name}", "{part}/{site}/{name}", "{site}/{name}/{part}"]
)
@pytest.mark.parametrize(
    ("parts", "trained"),
    [
        ({"train": 5, "test": 3}, 10),
        ({"Training": 5, "val": 3}, 10),
        ({"train": 5, "valid": 1, "test": 3}, 12),
    ],
)
def test_folders_named_train_and_test_are_the_split(layout, parts, trained):
    fill(layout, parts)
    found = loaded()
    assert (found.names, found.encoding.labels) == (["a", "b"], ["cat", "dog"])
    assert found.sizes.tolist() == [trained] * 2 and found.test_sizes.tolist() == [6, 6]
    assert (found.test.x == 3).all()


def test_a_train_may_be_a_class():
    fill("{site}/{name}", {"": 4}, ("bus", "train"))
    assert loaded().encoding.labels == ["bus", "train"]


@pytest.mark.parametrize(
    ("layout", "parts", "message"),
    [
        ("{site}/{part}/{name}", {"train": 2, "test": 2, "old": 2}, "and also old"),
        ("{site}/{part}/{name}", {"test": 2}, "no train folder"),
        ("{part}/{site}{name}", {"train": 2, "test": 2}, "in no class folder"),
    ],
)
def test_an_unclear_split_is_refused(layout, parts, message):
    fill(layout, parts)
    with pytest.raises(aclmpi.InputError, match=message):
        loaded()


def as_png(path, values):
    Path(f"{path}.png").write_bytes(imagecodecs.png_encode(values))


def as_tiff(path, values):
    tifffile.imwrite(f"{path}.tif", values, photometric="rgb" if values.ndim == 3 else None)


@pytest.mark.parametrize(
    ("write", "kind", "low", "high", "colour"),
    [
        (as_tiff, "float32", 300, 1200, False),
        (as_tiff, "float32", -1, 1, False),
        (as_tiff, "float64", 0, 1e-3, False),
        (as_tiff, "float32", 0, 50, True),
        (as_tiff, "int16", -1000, 400, False),
        (as_tiff, "int32", 0, 10**8, False),
        (as_tiff, "uint16", 0, 1023, True),
        (as_png, "uint16", 0, 255, False),
        (as_png, "uint16", 0, 4095, True),
        (as_png, "uint16", 0, 65535, False),
    ],
)
def test_any_depth_keeps_its_contrast_within_and_between_images(write, kind, low, high, colour):
    dimmed = PIXELS * np.array([1, 1, 1, 1, 0.8, 0.8, 0.01, 0.01])[:, None, None]
    for i, image in enumerate(dimmed):
        folder = Path("scans/a", "test" if i % 2 else "train", "pq"[i // 4])
        folder.mkdir(parents=True, exist_ok=True)
        values = (low + (high - low) * image).astype(kind)
        write(folder / str(i), np.dstack([values] * 3) if colour else values)
    assert np.corrcoef(loaded().train.x[..., 0].ravel(), dimmed[::2].ravel())[0, 1] > 0.9999


def test_more_pixels_than_memory_and_disk_are_refused_before_any_is_read(monkeypatch):
    fill("{site}/{name}", {"": 4})
    monkeypatch.setattr("aclmpi.data.budget.free_bytes", lambda: 2**26)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=2**25))
    with pytest.raises(
        aclmpi.InputError, match=r"16 images .* 48 MiB.* 32 MiB free.*data\.image_size.*TMPDIR"
    ):
        aclmpi.run({"data": DATA | {"image_size": 1024}})
