"""Users' files other than tables."""

import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import fedplat
from fedplat import InputError
from fedplat.data.builtin import Cifar10, Cifar100
from fedplat.data.federated import label_counts
from fedplat.data.readers import npz
from fedplat.data.readers.images import Images
from fedplat.data.readers.leaf import Leaf
from fedplat.data.readers.npz import Npz
from fedplat.data.readers.text import Text

RNG = np.random.default_rng(0)


def own(data, client):
    pool, (rows,) = data.shards([client])
    return pool.take(torch.from_numpy(rows))


@pytest.mark.parametrize("memory_mb", [None, 0])
def test_npz_by_a_natural_key_and_larger_than_memory(memory_mb, monkeypatch, simulate):
    monkeypatch.setattr(npz, "_BLOCK_BYTES", 500)
    pixels, labels = RNG.integers(256, size=(30, 6, 6, 3), dtype=np.uint8), np.array(["dog", "cat", "cat"] * 10)
    np.savez_compressed("d.npz", X=pixels, y=labels, who=[10, 9] * 15, x_test=pixels[:4], y_test=labels[:4])
    data = Npz(path="d.npz", client_array="who", memory_mb=memory_mb).load(0)
    assert (data.names, data.class_names, len(data.test)) == (["9", "10"], ["cat", "dog"], 4)
    assert data.pool.is_mapped == (memory_mb == 0)
    assert own(data, 0)[0].equal(torch.tensor(pixels[1::2]).permute(0, 3, 1, 2) / 255)
    run = simulate({"data": {"kind": "npz", "path": "d.npz", "client_array": "who", "memory_mb": memory_mb}})
    assert (run.setup["clients"], run.experiment["evaluate"]["holdout"]) == (2, 0)
    for new in ("d.npz", (pixels[:4].astype(int), labels[:4])):
        assert fedplat.evaluate(run, new)["loss"] == pytest.approx(run.summary["loss"])
    with pytest.raises(InputError, match="Divide them by 255"):
        fedplat.predict(run, pixels.astype(float))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"inputs": np.array([{}, {}]), "labels": [0, 1]}, "Python objects"),
        ({"inputs": np.ones((3, 2)), "labels": [0, 1]}, "one entry for each input"),
        ({"inputs": np.ones((2, 2)), "labels": [0, 1.5]}, "task.kind = 'regression'"),
        ({"inputs": [[1], [np.nan]], "labels": [0, 1]}, "sample 1 has a value that is not finite"),
        ({"inputs": np.ones((2, 2))}, "has no labels"),
        ({"a": [1]}, r"has the arrays \['a'\]"),
    ],
)
def test_a_bad_npz(content, message):
    np.savez("d.npz", **content)
    with pytest.raises(InputError, match=message):
        Npz(path="d.npz", clients=1).load(0)


def paint(path, value, size=(8, 8), mode="RGB"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, value).save(path)


def test_image_folders(simulate):
    for number in range(3):
        paint(f"pics/anna/red/{number}.png", (255, 0, 0))
        paint(f"pics/anna/white/{number}.PNG", 65535, mode="I;16")
        paint(f"pics/bo/white/{number}.bmp", 255, mode="L")
    Path("pics/bo/white/.DS_Store").touch()
    data = Images(path="pics").load(0)
    assert (data.names, label_counts(data, [0, 1])) == (["anna", "bo"], [[3, 3], [0, 3]])
    assert own(data, 0)[0].mean((2, 3)).unique(dim=0).tolist() == [[1, 0, 0], [1, 1, 1]]
    assert Images(path="pics/anna", clients=2).load(0).sizes.tolist() == [3, 3]
    paint("new/large.jpg", (250, 10, 10), (30, 20))
    run = simulate({"data": {"kind": "images", "path": "pics"}, "rounds": 20, "train.lr": 0.02})
    assert fedplat.predict(run, "new").iloc[0, :2].tolist() == ["large.jpg", "red"]
    paint("pics/bo/white/odd.png", 0, (9, 8))
    with pytest.raises(InputError, match=r"odd.png is 8 high and 9 wide.*data\.size"):
        Images(path="pics").load(0)


def test_leaf():
    def write(path, users):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(json.dumps({"users": list(users), "user_data": users}))

    write("leaf/train/a.json", {"u": {"x": [[0, 1, 2, 3]], "y": [2]}, "v": {"x": [], "y": []}})
    write("leaf/train/b.json", {"w": {"x": [[1] * 4] * 2, "y": [0, 1]}})
    write("leaf/test/a.json", {"u": {"x": [[5] * 4], "y": [1]}})
    data = Leaf(path="leaf", shape=[1, 2, 2]).load(0)
    assert (data.names, data.sizes.tolist(), data.test.inputs.shape) == (["u", "v", "w"], [1, 0, 2], (1, 1, 2, 2))
    write("plays.json", {"u": {"x": ["to b", "o be"], "y": ["e", " "]}})
    inputs, labels = own(Leaf(path="plays.json").load(0), 0)
    assert (bytes(inputs[1].tolist()), bytes(labels.tolist())) == (b"o be", b"e ")
    Path("deep.json").write_text("[" * 100_000)
    with pytest.raises(InputError, match="nested too deeply"):
        Leaf(path="deep.json").load(0)


def spoken(data, client):
    labels = own(data, client)[1].flatten()
    return bytes(labels[labels >= 0].tolist()).decode()


def test_text_in_each_form_loses_no_letter():
    Path("play.txt").write_bytes(
        "B:\r\nHear this:\r\nnow.\r\n\r\nA:\r\nÇa va?\r\n\r\nB:\r\nYes.\r\n".encode("utf-8-sig")
    )
    Path("chat.csv").write_text('user,text\nB,"Hear this:\nnow."\nA,Ça va?\nB,Yes.\n', encoding="utf-8")
    Path("texts").mkdir()
    for name, text in (texts := {"A": "Ça va?", "B": "Hear this:\nnow.\nYes."}).items():
        Path(f"texts/{name}.txt").write_text(text, encoding="utf-8")
    forms = {"path": "play.txt", "speakers": True}, {"path": "texts"}
    for form in (*forms, {"path": "chat.csv", "text_column": "text", "client_column": "user"}):
        data = Text(length=4, **form).load(0)
        assert {name: spoken(data, client) for client, name in enumerate(data.names)} == texts
    inputs, labels = own(data, 1)
    assert inputs.flatten()[1:].equal(labels.flatten()[:-1])


@pytest.mark.parametrize("kind", [Cifar10, Cifar100])
def test_cifar_from_its_archive(kind):
    contents = kind.contents
    record = bytes([7] * (contents.label_bytes - 1) + [1]) + bytes([255] * 1024 + [0] * 2048)
    with tarfile.open(kind.origin.files[0], "w:gz") as archive:
        for name, content in {
            **dict.fromkeys((*contents.train, contents.test), 2 * record),
            contents.names: b"a\nb\n",
        }.items():
            member = tarfile.TarInfo(f"cifar-bin/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    data = kind(path=".", clients=1).load(0)
    inputs, labels = own(data, 0)
    assert (inputs.mean((0, 2, 3)).tolist(), labels.tolist()) == ([1, 0, 0], [1] * 2 * len(contents.train))
    assert data.class_names == ["a", "b"]
