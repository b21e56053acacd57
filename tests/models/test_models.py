import numpy as np
import pytest
import torch
import torchvision
from safetensors.torch import save_file
from support import save_client
from torch.nn.functional import conv2d

import aclmpi
from aclmpi.config import ModelConfig
from aclmpi.data.features.encoding import Encoding
from aclmpi.models import build_model
from aclmpi.models.fourier import fourier_conv2d
from aclmpi.models.state import parameter_count


@pytest.mark.parametrize(
    ("name", "shape", "classes", "count"),
    [
        ("mnist-cnn", (1, 28, 28), 10, 1_663_370),
        ("cifar-cnn", (3, 24, 24), 10, 1_068_298),
        ("femnist-cnn", (1, 28, 28), 62, 6_603_710),
        ("lenet", (3, 32, 32), 10, 62_006),
        ("resnet18", (3, 32, 32), 100, 11_220_132),
    ],
)
def test_published_parameter_counts(name, shape, classes, count):
    model = build_model(ModelConfig(name=name), shape, classes)
    assert parameter_count(model) == count and not list(model.buffers())
    x = torch.randn(12, *shape)
    torch.testing.assert_close(model.train()(x), model.eval()(x), atol=1e-5, rtol=0)


@pytest.mark.parametrize("side", [8, 9, 12, 14, 15])
@pytest.mark.parametrize("padding", [0, 2])
def test_the_fourier_convolution_is_conv2d(side, padding):
    shapes = [(3, 4, side, side), (6, 4, 5, 5), (6,)]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    ours, theirs = fourier_conv2d(*inputs, padding), conv2d(*inputs, padding=padding)
    torch.testing.assert_close(ours, theirs)
    slope = torch.randn_like(theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, slope) for y in (ours, theirs)))


def test_crops_are_windows_of_the_image():
    encoding = Encoding(source="arrays", labels=[0, 1], shape=[6, 6, 1], mean=[0], std=[1], crop=4)
    x = torch.arange(72).view(2, 6, 6, 1)
    assert torch.equal(encoding.prepare(x)[:, 0], x[:, 1:5, 1:5, 0].float())
    moved = encoding.prepare(x, torch.tensor([[0.0, 0.99], [0.7, 0.4]]))[:, 0]
    assert torch.equal(moved, torch.stack([x[0, :4, 2:, 0], x[1, 2:, 1:5, 0]]).float())


@pytest.mark.parametrize(
    ("model", "shape", "message"),
    [
        ({"name": "mnist-cn"}, (1, 28, 28), "Did you mean 'mnist-cnn'"),
        ({"name": "lenet"}, (8,), "needs images"),
        ({"name": "lenet"}, (1, 8, 8), "too small"),
        ({"name": "lenet", "pretrained": True}, (1, 28, 28), "no pretrained weights"),
        ({"name": "alexnet"}, (3, 8, 8), "cannot take inputs"),
        ({"name": "nowhere.models:net"}, (8,), "cannot import nowhere.models"),
        ({"name": "own_models:plane"}, (8,), "Did you mean 'plain'"),
        ({"name": "own_models:wrong_width"}, (8,), r"returns \(2, 4\)"),
        ({"name": "own_models:plain", "pretrained": "no.safetensors"}, (8,), "Cannot read"),
    ],
)
def test_unusable_models_are_refused(model, shape, message):
    with pytest.raises(aclmpi.InputError, match=message):
        build_model(ModelConfig(**model), shape, 3)


@pytest.mark.parametrize("source", ["file", "torchvision"])
def test_pretrained_weights_fill_all_but_a_new_head(source, monkeypatch):
    published = torchvision.models.squeezenet1_1().state_dict()
    save_file(published, "w.safetensors")
    monkeypatch.setattr(
        torchvision.models._api, "load_state_dict_from_url", lambda *_, **__: published
    )
    pretrained = "w.safetensors" if source == "file" else True
    model = build_model(ModelConfig(name="squeezenet1_1", pretrained=pretrained), (3, 32, 32), 4)
    assert torch.equal(model.features[0].weight, published["features.0.weight"])
    assert len(model.classifier[1].weight) == 4
    with pytest.raises(aclmpi.InputError, match="do not fit"):
        build_model(ModelConfig(name="shufflenet_v2_x0_5", pretrained=pretrained), (3, 32, 32), 4)


@pytest.mark.parametrize("name", ["own_models:Viewing", "torchvision:resnet18", "mnist-cnn"])
def test_outside_models_train_on_images(name):
    y = np.arange(40) % 2
    x = np.random.default_rng(0).random((40, 16, 16, 3)) + y[:, None, None, None]
    save_client("d", "a", (x, y), (x, y))
    config = {"data": {"source": "arrays", "path": "d"}, "model": name, "methods": "local"}
    results = aclmpi.run(config | {"train": {"steps": 25, "batch": 16, "lr": 0.005}})
    assert results["methods"]["local"]["accuracy"] > 0.9


def test_frozen_parameters_stay_as_they_are(arrays):
    aclmpi.run(
        arrays | {"model": "own_models:frozen", "train": {"steps": 9, "weight_decay": 0.1}}, "r"
    )
    first = build_model(ModelConfig(name="own_models:frozen"), (8,), 3).state_dict()
    last = aclmpi.load_model("r", "c0").network.state_dict()
    assert torch.equal(first["0.weight"], last["0.weight"])
    assert not torch.equal(first["2.weight"], last["2.weight"])
