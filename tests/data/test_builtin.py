import dataclasses
import functools
import gzip
import hashlib
import http.server
import struct
import threading

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fedplat import InputError
from fedplat.data import downloads
from fedplat.data.builtin import Digits, FashionMnist, Mnist, Synthetic
from fedplat.data.readers import idx
from tests.helpers import write_idx_folder


def everything(samples):
    return samples.take(torch.arange(len(samples)))


def test_digits_are_images_in_the_unit_range():
    data = Digits().load(0)
    inputs, labels = everything(data.test)
    assert (data.sizes.sum(), inputs.shape) == (1437, (360, 1, 8, 8))
    assert (inputs.min(), inputs.max(), len(labels.unique())) == (0, 1, 10)


def test_more_clients_than_samples():
    with pytest.raises(InputError, match=r"data\.clients: found 2,000.*at most 1,437"):
        Digits(clients=2000).load(0)


@pytest.mark.parametrize("gzipped", [True, False])
def test_a_local_copy(tmp_path, gzipped):
    pixels, labels, test_pixels, _ = write_idx_folder(tmp_path / "copy", gzipped=gzipped)
    data = Mnist(path=str(tmp_path / "copy"), clients=4).load(0)
    assert torch.equal(everything(data.pool)[0], torch.tensor(pixels[:, None]) / 255)
    assert torch.equal(everything(data.test)[0], torch.tensor(test_pixels[:, None]) / 255)
    assert data.pool.labels.tolist() == labels.tolist()


@pytest.mark.parametrize("gzipped", [True, False])
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(idx.FILES), st.floats(0, 0.999))
def test_a_file_cut_anywhere_is_refused_by_name(tmp_path, gzipped, name, share):
    write_idx_folder(tmp_path, gzipped=gzipped)
    path = idx.find(tmp_path, name)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(InputError, match=name):
        idx.read_folder(tmp_path, 10)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"<html>Not found</html>", "does not begin as an IDX file"),
        (b"\0\0\x08\x01" + struct.pack(">I", 2**32 - 1), "announces the shape"),
        (b"\0\0\x08\x01" + struct.pack(">I", 39) + bytes(39), "40 images.*39 labels"),
        (b"\0\0\x08\x01" + struct.pack(">I", 40) + bytes(41), "holds more"),
        (b"\0\0\x08\x01" + struct.pack(">I", 40) + bytes([12] * 40), "label 12"),
    ],
)
def test_a_wrong_file(tmp_path, content, cause):
    write_idx_folder(tmp_path)
    (tmp_path / f"{idx.FILES[1]}.gz").write_bytes(gzip.compress(content))
    with pytest.raises(InputError, match=cause):
        idx.read_folder(tmp_path, 10)


@pytest.fixture
def served(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDPLAT_CACHE", str(tmp_path / "cache"))
    """Fashion-MNIST's origin, moved to a server on loopback."""
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    folder = tmp_path / "remote"
    write_idx_folder(folder)
    server = http.server.HTTPServer(
        ("127.0.0.1", 0), functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    )
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    checksums = tuple(
        f"sha256:{hashlib.sha256((folder / f'{name}.gz').read_bytes()).hexdigest()}" for name in idx.FILES
    )
    url = f"http://127.0.0.1:{server.server_port}/"
    origin = dataclasses.replace(
        downloads.FASHION_MNIST, url=url, checksums=checksums, system_folder=tmp_path / "system"
    )
    monkeypatch.setattr(FashionMnist, "origin", origin)

    def stop():
        server.shutdown()
        server.server_close()

    yield stop
    stop()


def test_a_download_is_cached(served):
    first = FashionMnist(clients=4).load(0)
    served()
    assert FashionMnist(clients=4).load(0).fingerprint() == first.fingerprint()


def test_a_damaged_cache_is_fetched_again(served, tmp_path):
    first = FashionMnist(clients=4).load(0)
    (tmp_path / "cache" / "fashion-mnist" / f"{idx.FILES[0]}.gz").write_bytes(b"cut")
    assert FashionMnist(clients=4).load(0).fingerprint() == first.fingerprint()


def test_a_download_is_checked(served, tmp_path):
    write_idx_folder(tmp_path / "remote", train=41)
    with pytest.raises(InputError, match="checksum"):
        FashionMnist(clients=4).load(0)
    assert not list((tmp_path / "cache").rglob("*.gz"))


def test_offline_the_error_says_how_to_get_it(served):
    served()
    with pytest.raises(InputError, match=r"could not download.*set data\.path.*apt install dataset-fashion-mnist"):
        FashionMnist().load(0)


def test_the_systems_copy_comes_before_a_download(served, tmp_path):
    write_idx_folder(tmp_path / "system", train=24)
    assert FashionMnist(clients=4).load(0).sizes.tolist() == [6] * 4


def test_synthetic_follows_its_definition():
    data = Synthetic(clients=4000).load(0)
    assert (data.sizes.min(), data.sizes.max(), len(data.test)) == (50, 1000, 10_000)
    assert np.median(data.sizes) == pytest.approx(50 + np.exp(4), rel=0.05)
    largest = np.flatnonzero(data.sizes == 1000)[:40].tolist()
    pool, shards = data.shards(largest)
    inputs = np.stack([pool.inputs[rows] for rows in shards])
    assert inputs.var(1).mean(0) == pytest.approx(np.arange(1, 61) ** -1.2, rel=0.05)
    assert inputs.mean(1).var(1).mean() == pytest.approx(1, rel=0.15)
    assert inputs.mean((1, 2)).std() == pytest.approx(1, rel=0.3)


def test_a_synthetic_client_is_the_same_in_any_cohort_and_population():
    (small, [rows]), (large, shards) = (
        Synthetic(clients=5).load(1).shards([3]),
        Synthetic(clients=50).load(1).shards([9, 3]),
    )
    assert torch.equal(small.inputs[rows], large.inputs[shards[1]])
    assert torch.equal(small.labels[rows], large.labels[shards[1]])


def test_synthetic_labels_can_be_learnt_from_the_test_sets_clients(simulate):
    run = simulate({"data": {"kind": "synthetic", "clients": 5}, "rounds": 30, "train.lr": 0.02})
    assert run.summary["accuracy"] > 0.7
