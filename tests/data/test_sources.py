import functools
import hashlib
import http.server
import lzma
import os
import pickle
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from support import blobs, load_federation, save_client, set_up, write_idx

import aclmpi
from aclmpi import InputError
from aclmpi.config import load_config
from aclmpi.data.sources import catalogue
from aclmpi.distributed.world import World


def federation(**data):
    return load_federation(load_config({"data": data}).data, 0, World())


def pairs(x, y):
    return {(image.tobytes(), int(label)) for image, label in zip(x, y, strict=True)}


@pytest.mark.parametrize(("folder", "suffix"), [("d", ".gz"), ("d/MNIST/raw", "")])
def test_idx_files(folder, suffix):
    x, y = write_idx(folder, suffix=suffix)
    train = federation(source="mnist", path="d", clients=3, samples=300).train
    assert pairs(train.x, train.y) == pairs(x, y)


def test_real_mnist_matches_torchvision(shared_data):
    import gzip

    Path("MNIST/raw").mkdir(parents=True)
    for path in (shared_data / "MNIST" / "raw").iterdir():
        Path("MNIST/raw", path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    reference = torchvision.datasets.MNIST(".")
    train = federation(source="mnist", path=shared_data, samples=500).train
    assert pairs(train.x, train.y) <= pairs(reference.data.numpy(), reference.targets)


def write_cifar(source, layout):
    names = [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]
    names, classes = (names, 10) if source == "cifar10" else (["train", "test"], 100)
    folder = Path("d", catalogue.CATALOGUE[source].subfolders[layout == "pickle"])
    folder.mkdir(parents=True)
    rng, batches = np.random.default_rng(0), []
    for name in names:
        x, y = rng.integers(256, size=(100, 3072), dtype=np.uint8), np.arange(100) % classes
        batches.append((x.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), y))
        if layout == "pickle":
            labels = {"labels": y, "fine_labels": y, "coarse_labels": y // 5}
            batch = {"data": x} | {key: value.tolist() for key, value in labels.items()}
            (folder / name).write_bytes(pickle.dumps(batch, protocol=2))
            continue
        columns = [y] if source == "cifar10" else [y // 5, y]
        data = np.column_stack([*columns, x]).astype(np.uint8).tobytes()
        if layout == "xz":
            (folder / f"{name}.bin.xz").write_bytes(lzma.compress(data, preset=0))
        else:
            (folder / f"{name}.bin").write_bytes(data)
    return folder, *map(np.concatenate, zip(*batches[:-1], strict=True))


@pytest.mark.parametrize("layout", ["binary", "xz", "pickle"])
@pytest.mark.parametrize("source", ["cifar10", "cifar100"])
def test_cifar_layouts(source, layout):
    folder, x, y = write_cifar(source, layout)
    train = federation(source=source, path="d", clients=1, samples=len(y)).train
    assert pairs(train.x, train.y) == pairs(x, y)
    if source == "cifar100":
        train = federation(source=source, path=folder, clients=1, samples=100, coarse=True).train
        assert pairs(train.x, train.y) == pairs(x, y // 5)


def test_a_pickle_cannot_run_code():
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    folder, _, _ = write_cifar("cifar100", "pickle")
    (folder / "train").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(InputError, match="mkdir"):
        federation(source="cifar100", path="d")
    assert not Path("ran").exists()


@pytest.mark.parametrize("kind", [".gz", "", "binary", "xz", "pickle"])
def test_every_truncated_or_missing_file_is_named(kind):
    if kind in (".gz", ""):
        source, folder = "mnist", Path("d")
        write_idx(folder, suffix=kind)
    else:
        source, (folder, _, _) = "cifar100", write_cifar("cifar100", kind)
    for path in folder.iterdir():
        whole = path.read_bytes()
        for length in (0, 5, len(whole) - 3):
            path.write_bytes(whole[:length])
            with pytest.raises(InputError, match=f"{path.name} is truncated"):
                federation(source=source, path="d", clients=1, samples=10)
        path.unlink()
        with pytest.raises(InputError, match=f"{path.name.split('.')[0]}.* is missing"):
            federation(source=source, path="d")
        path.write_bytes(whole)


def test_a_path_that_does_not_exist():
    with pytest.raises(InputError, match="nowhere does not exist"):
        federation(source="mnist", path="nowhere")


def test_memory_follows_the_examples_kept_not_the_file():
    write_idx("d", train=60_000, suffix="")
    tracemalloc.start()
    federation(source="mnist", path="d", clients=2, samples=200)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60_000 * 784 / 4


@pytest.fixture
def mirror(monkeypatch, tmp_path):
    """A server on loopback that torchvision takes for MNIST's home. Yields its requests."""
    write_idx("mirror")
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    handler = functools.partial(Handler, directory=tmp_path / "mirror")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        files = [
            (p.name, hashlib.md5(p.read_bytes()).hexdigest()) for p in Path("mirror").iterdir()
        ]
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(
            torchvision.datasets.MNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"]
        )
        monkeypatch.setattr(torchvision.datasets.MNIST, "resources", files)
        yield requests
        server.shutdown()


def test_of_several_that_need_a_download_one_fetches(mirror):
    config = load_config({"data": "mnist"}).data
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(catalogue.locate, [config] * 3))
    assert [len(each.train[0].read_labels()) for each in found] == [300] * 3
    together = len(mirror)
    catalogue.download("mnist", Path("elsewhere"))
    assert len(mirror) == 2 * together > 0


def test_a_partial_download_is_never_taken_for_whole(mirror):
    path = Path("mirror/train-images-idx3-ubyte.gz")
    whole = path.read_bytes()
    path.write_bytes(whole[:1000])
    with pytest.raises(InputError, match="Could not download mnist"):
        federation(source="mnist")
    assert not list(Path("data-home").rglob("*ubyte*"))
    path.write_bytes(whole)
    assert federation(source="mnist", samples=200).sizes.sum() == 200


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((5,), (5,)), ((6, 7), (1, 6, 7)), ((3, 6, 7), (3, 6, 7)), ((6, 7, 3), (3, 6, 7))],
)
def test_array_shapes(shape, expected):
    x, y = np.random.default_rng(0).random((10, *shape)), np.arange(10) % 2
    save_client("d", "a", (x, y), (x, y))
    with set_up({"data": {"source": "arrays", "path": "d"}}) as setup:
        batch = setup.data.federation.encoding.prepare(
            torch.from_numpy(setup.data.federation.train.x)
        )
    assert batch.shape[1:] == expected
    assert abs(batch.mean()) < 1e-5 and batch.std(correction=0) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("labels", [[1, 5, 9], ["cat", "dog", "eel"], [-1.0, 0.0, 10.0]])
def test_labels_are_numbered_alike_for_all_clients(labels):
    x, labels = np.zeros((2, 3)), np.array(labels)
    save_client("d", "site10", (x, labels[1:]), (x, labels[1:]))
    save_client("d", "site2", (x, labels[::2]), (x, labels[::2]))
    found = federation(source="arrays", path="d")
    assert found.names == ["site2", "site10"] and found.encoding.labels == labels.tolist()
    assert found.train.y.tolist() == [0, 2, 1, 2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x_train": np.full((4, 8), np.nan)}, r"c1\.npz: x_train has NaN"),
        ({"x_train": np.full((4, 8), 1e300)}, r"c1\.npz: x_train has NaN or infinity"),
        ({"x_train": np.zeros((0, 8))}, "is empty"),
        ({"x_train": np.zeros((4, 9)), "x_test": np.zeros((4, 9))}, "'c1' has \\(9,\\)"),
        ({"x_test": np.zeros((4, 9))}, "one shape"),
        ({"y_train": np.zeros(3)}, "for 4 examples"),
        ({"y_train": np.full(4, 0.5)}, "fractions"),
        ({"y_train": np.array(list("abab"))}, "text and others' numbers"),
        ({"y_train": np.array([None] * 4)}, "Python objects"),
        ({"y_test": None}, "lacks y_test"),
    ],
)
def test_bad_arrays_are_named(arrays, change, message):
    x, y = np.zeros((4, 8)), np.zeros(4)
    stored = {"x_train": x, "y_train": y, "x_test": x, "y_test": y} | change
    np.savez("clients/c1.npz", **{k: v for k, v in stored.items() if v is not None})
    with pytest.raises(InputError, match=message):
        federation(**arrays["data"], task="classification")


def test_a_truncated_array_file(arrays):
    Path("clients/c1.npz").write_bytes(Path("clients/c1.npz").read_bytes()[:500])
    with pytest.raises(InputError, match=r"c1\.npz is truncated"):
        federation(**arrays["data"])


def test_tiny_one_class_and_untested_clients_train(arrays):
    x, y = blobs(np.random.default_rng(1), 30)
    save_client("clients", "single", (x[y == 0][:1], y[y == 0][:1]), (x[y == 0], y[y == 0]))
    save_client("clients", "untested", (x, y), (x[:0], y[:0]))
    results = aclmpi.run(arrays | {"methods": ["local", "aclmm", "aclc", "auto"]})
    local = results["methods"]["local"]
    assert local["per_client"][-2:] == [1.0, None]
    assert local["accuracy"] == pytest.approx(np.mean(local["per_client"][:-1]))
    assert "untested" in results["notes"][0]
