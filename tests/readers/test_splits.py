"""`read` with `name=` and `split=`."""

import pytest

import shardpipe as sp
from hubserver import REPOSITORY, serving_hub

CARD = """---
license: mit
configs:
- config_name: en
  default: true
  data_files:
  - split: train
    path: [en/a-*, en/b.txt]
  - split: hard
    path: en/c.txt
- config_name: fr
  data_files: fr/*.txt
- config_name: 2020
  data_dir: old
---
# Café
"""
NAMES = "en/a-1 en/a-2 en/b en/c fr/d old/train old/test"


def texts(pipe):
    return " ".join(row["text"] for row in pipe)


def write(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.txt").write_text(name)
    return folder


@pytest.fixture(params=["local", "hub"])
def read(request, tmp_path):
    card = "\ufeff" + CARD.replace("\n", "\r\n")
    if request.param == "local":
        (write(tmp_path, NAMES) / "README.md").write_bytes(card.encode())
        yield lambda **options: sp.read(tmp_path, **options)
        return
    with serving_hub(tmp_path) as hub:
        hub.push({"README.md": card.encode()} | {f"{n}.txt": n.encode() for n in NAMES.split()})
        yield lambda **options: sp.read(REPOSITORY, storage_options=hub.options, **options)


def test_a_card_says_which_files_make_a_split(read):
    assert texts(read(split="train")) == "en/a-1 en/a-2 en/b"
    assert texts(read(name="en", split="hard", index=False)) == "en/c"
    assert texts(read(name="fr")) == "fr/d"
    assert texts(read(name="2020", split="test")) == "old/test"


def test_a_choice_that_is_missing_or_unknown_gets_the_list(read):
    with pytest.raises(ValueError, match=r"split= to be one of \['train', 'hard'\]$"):
        read(name="en")
    with pytest.raises(ValueError, match=r"name= to be one of \['en', 'fr', '2020'\], got 'de'"):
        read(name="de")


@pytest.mark.parametrize(
    ("names", "split", "wanted"),
    [
        ("train/0 train/1 test/0", "train", "train/0 train/1"),
        ("a_training a_dev latest", "validation", "a_dev"),
        ("a_training a_validation", "val", "a_validation"),
        (
            "d/train_sft-00000-of-00001 d/train_gen-00000-of-00001",
            "train_gen",
            "d/train_gen-00000-of-00001",
        ),
        ("a b", "train", "a b"),
    ],
)
def test_without_a_card_the_names_decide(tmp_path, monkeypatch, names, split, wanted):
    write(tmp_path / "test", names)
    monkeypatch.chdir(tmp_path)
    assert texts(sp.read("test", split=split)) == wanted
    with pytest.raises(ValueError, match="got 'other'"):
        sp.read("test", split="other")
