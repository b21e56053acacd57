"""Backbones with ways of their own, against what their libraries compute."""

from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from support import save_client
from tiny_backbones import SIZES, remove_weights, save_bert, save_image_model, save_timm, save_vit

import aclmpi
from aclmpi.config import DataConfig
from aclmpi.data.features.backbone import load_backbone, reload_backbone
from aclmpi.data.images.pixels import read_images
from aclmpi.distributed.world import World
from aclmpi.models.backbones import repository
from aclmpi.storage.migration.documents import migrate_document

TEXTS = ["dog", "the old dog bites a man", "man bites"]


def load(name, source="digits"):
    return load_backbone(name, DataConfig(source=source), World(), torch.device("cpu"))


def oblong():
    coarse = np.random.default_rng(0).integers(256, size=(3, 6, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((240, 120), Image.Resampling.BICUBIC)


def unit(features):
    return torch.nn.functional.normalize(features.detach(), dim=-1).numpy()


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_timms_framing(tmp_path, crop_mode):
    settings = {"crop_mode": crop_mode, "crop_pct": 0.8, "input_size": (3, 64, 64)}
    backbone = load(save_timm(tmp_path, "test_resnet", **settings))
    network = timm.create_model(f"local-dir:{tmp_path}", True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    expected = transform(oblong())

    oblong().save("a.png")
    (from_file,) = read_images([Path("a.png")], 64, framing=backbone.framing)
    for pixels in (np.array(oblong()), from_file):
        x = torch.tensor(pixels).permute(2, 0, 1)[None] / 255
        assert (backbone.network.preprocessing(x)[0] - expected).abs().mean() < 0.03
    found = backbone.encode([np.array(oblong())])
    np.testing.assert_allclose(found, unit(network(expected[None])), atol=2e-3)


def mobilevit():
    config = transformers.MobileViTConfig(
        hidden_sizes=[8] * 3,
        neck_hidden_sizes=[8] * 7,
        num_attention_heads=2,
        initializer_range=0.3,
    )
    processor = transformers.MobileViTImageProcessor(size=72, crop_size=64)
    return transformers.MobileViTModel(config), processor


def convnext():
    config = transformers.ConvNextConfig(num_stages=2, hidden_sizes=[8, 8], depths=[1, 1])
    return transformers.ConvNextModel(config), transformers.ConvNextImageProcessor(size=384)


@pytest.mark.parametrize("make", [mobilevit, convnext])
def test_a_processors_colours_and_framing_and_the_models_own_pooling(tmp_path, make):
    torch.manual_seed(0)
    model, processor = make()
    backbone = load(save_image_model(tmp_path, model, processor))
    expected = unit(model.eval()(**processor(oblong(), return_tensors="pt")).pooler_output)
    np.testing.assert_allclose(backbone.encode([np.array(oblong())]), expected, atol=0.01)

    # A run that was stored without this setting keeps the features that it was trained on.
    earlier = {key: backbone.stored[key] for key in ("name", "revision", "takes", "size")}
    migrate_document({"format": 4, "encoding": {"reader": {"backbone": earlier}}}, "run.json", None)
    side = backbone.framing.side
    square = np.array(oblong().resize((side, side)))
    x = torch.tensor(square).permute(2, 0, 1)[None] / 255
    maps = model(2 * x - 1 if processor.do_normalize else x).last_hidden_state
    found = reload_backbone(earlier).encode([square])
    np.testing.assert_allclose(found, unit(maps.mean((2, 3))), atol=1e-5)


def test_a_run_goes_on_with_the_features_that_it_began_with(tmp_path, monkeypatch):
    torch.manual_seed(0)
    images = np.random.default_rng(0).integers(256, size=(8, 20, 24, 3), dtype=np.uint8)
    save_client("images", "a", (images, np.arange(8) % 2), (images, np.arange(8) % 2))
    config = {
        "data": {"source": "arrays", "path": "images"},
        "model": {"backbone": save_vit(tmp_path / "vit")},
        "train": {"steps": 3},
    }
    with monkeypatch.context() as earlier:
        earlier.setattr("aclmpi.app.running.loading.backbone_follows_library", lambda _: False)
        aclmpi.run(config | {"methods": "local"}, "begun")
    aclmpi.run(config | {"methods": "local"}, "today")
    before = aclmpi.predict("begun", "images/a.npz", "a").probabilities
    assert not np.allclose(aclmpi.predict("today", "images/a.npz", "a").probabilities, before)

    aclmpi.run(config | {"methods": "centralized"}, "begun", add=True)
    after = aclmpi.predict("begun", "images/a.npz", "a", "local").probabilities
    np.testing.assert_array_equal(after, before)


def test_a_masked_autoencoder_sees_the_whole_image(tmp_path):
    config = transformers.ViTMAEConfig(image_size=32, patch_size=8, initializer_range=0.3, **SIZES)
    model, processor = transformers.ViTMAEModel(config), transformers.ViTImageProcessor(size=32)
    backbone = load(save_image_model(tmp_path, model, processor))
    config.mask_ratio = 0.0
    image = oblong().resize((32, 32))
    hidden = model.eval()(**processor(image, return_tensors="pt")).last_hidden_state
    np.testing.assert_allclose(backbone.encode([np.array(image)]), unit(hidden[:, 0]), atol=1e-5)


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({}, lambda hidden: hidden.mean(0)),
        ({"pooling_mode": "cls"}, lambda hidden: hidden[0]),
        ({"pooling_mode_lasttoken": True}, lambda hidden: hidden[-1]),
        ({"pooling_mode": ["max", "cls"]}, lambda hidden: torch.cat([hidden.amax(0), hidden[0]])),
    ],
)
def test_texts_are_pooled_as_the_model_says_whatever_their_padding(tmp_path, pooling, pool):
    backbone = load(save_bert(tmp_path, padding_side="left", **pooling), "sent140")
    model = transformers.AutoModel.from_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    alone = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0] for text in TEXTS]
    expected = unit(torch.stack([pool(hidden) for hidden in alone]))
    np.testing.assert_allclose(backbone.encode(TEXTS), expected, atol=1e-5)


def test_missing_weights_are_refused_if_the_features_depend_on_them(tmp_path):
    bert = save_bert(tmp_path / "text")
    remove_weights(tmp_path / "text", "pooler")
    assert load(bert, "sent140").length == 16
    for name, source, part in (
        (bert, "sent140", "intermediate"),
        (save_vit(tmp_path / "image"), "digits", "cls_token"),
        (save_timm(tmp_path / "timm", "test_resnet"), "digits", "layer2.0.conv1"),
    ):
        remove_weights(Path(name.partition(":")[2]), part)
        with pytest.raises(aclmpi.InputError, match=f"(lack|Missing).*{part}"):
            load(name, source)


def test_timm_says_where_its_weights_are():
    locations = {name: timm.get_pretrained_cfg(name).hf_hub_id for name in timm.list_pretrained()}
    elsewhere = next(name for name, at in locations.items() if at and at != f"timm/{name}")
    assert repository(f"timm:{elsewhere}") == locations[elsewhere]
