"""read_tar, on archives that `tarfile` writes."""

import io
import pickle
import tarfile

import pytest

import shardpipe as sp
from reference import assert_resumes


def write(path, *members, **options):
    """A name stands for a file that holds that name."""
    with tarfile.open(path, "w:gz" if path.suffix.endswith("gz") else "w", **options) as tar:
        for member in members:
            if isinstance(member, str):
                data = member.encode()
                tar.addfile(info(member, size=len(data)), io.BytesIO(data))
            else:
                tar.addfile(member, io.BytesIO(bytes(member.size)))
    return path


def info(name, **fields):
    member = tarfile.TarInfo(name)
    for field, value in fields.items():
        setattr(member, field, value)
    return member


def sample(key, *fields):
    return {"__key__": key, **{field.lower(): f"{key}.{field}".encode() for field in fields}}


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "a.tgz"])
@pytest.mark.parametrize("dialect", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_names_become_keys_and_fields(tmp_path, name, dialect):
    long = "d" * 120 + "/" + "é" * 40
    junk = "._a.jpg", ".DS_Store", "README", "__meta__/x.json", "__MACOSX/b.jpg"
    folder = info("v1.0", type=tarfile.DIRTYPE)
    members = "a.jpg", "a.txt", folder, "v1.0/a.seg.png", f"{long}.JPG", "b__c.cls"
    write(tmp_path / name, *junk, *members, format=dialect)
    assert list(sp.read_tar(tmp_path)) == [
        sample("a", "jpg", "txt"),
        sample("v1.0/a", "seg.png"),
        sample(long, "JPG"),
        sample("b__c", "cls"),
    ]


@pytest.mark.parametrize("suffix", ["tar", "tar.gz"])
def test_a_sample_is_whole_wherever_its_members_lie_but_ends_with_its_shard(tmp_path, suffix):
    write(tmp_path / f"1.{suffix}", "0.jpg", "1.jpg", "1.txt", "0.txt")
    write(tmp_path / f"2.{suffix}")
    write(tmp_path / f"3.{suffix}", "0.txt", "0.jpg")
    pipe = sp.read_tar(tmp_path)
    expected = [sample(key, "jpg", "txt") for key in "010"]
    assert list(pipe) == [pipe[i] for i in range(3)] == expected
    assert list(pickle.loads(pickle.dumps(pipe))) == expected
    assert pipe.batch(3).collate()[0] == {k: [row[k] for row in expected] for k in expected[0]}
    assert_resumes(lambda: sp.read_tar(tmp_path).shuffle())


def test_a_name_too_long_for_a_header_is_whole(tmp_path):
    for dialect in tarfile.GNU_FORMAT, tarfile.PAX_FORMAT:
        path = write(tmp_path / f"{dialect}.tar", f"{'n' * 196}.jpg", format=dialect)
        assert list(sp.read_tar(path)) == [sample("n" * 196, "jpg")]


def test_columns_are_chosen_and_checked(tmp_path):
    path = write(tmp_path / "a.tar", "0.jpg", "0.cls", "1.jpg", "2.txt")
    pipe = sp.read_tar(path, columns=["cls", "jpg"])
    expected = [(b"0.cls", b"0.jpg"), (None, b"1.jpg"), (None, None)]
    for rows in list(pipe), pipe.batch(3)[0], [pipe[i] for i in range(3)]:
        assert [list(row.items()) for row in rows] == [
            [("cls", c), ("jpg", j)] for c, j in expected
        ]
    with pytest.raises(ValueError, match=r"no column 'png'.*'jpg', 'cls', 'txt'"):
        sp.read_tar(path, columns=["png"])


@pytest.mark.parametrize("suffix", ["tar", "tgz"])
def test_a_hard_link_has_its_targets_bytes_and_other_links_are_refused(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    write(path, "0.txt", "1.txt", info("2.txt", type=tarfile.LNKTYPE, linkname="0.txt"))
    assert [row["txt"] for row in sp.read_tar(path)] == [b"0.txt", b"1.txt", b"0.txt"]
    write(path, info("2.txt", type=tarfile.SYMTYPE, linkname="/elsewhere"))
    with pytest.raises(ValueError, match=r"2\.txt as a link.*--dereference"):
        sp.read_tar(path)


@pytest.mark.parametrize("size", [2048, 10240], ids=["bare", "padded"])
def test_archives_joined_end_to_end_are_read_whole(tmp_path, size):
    parts = [write(tmp_path / "a.tar", f"{key}.txt").read_bytes() for key in "012"]
    parts[0] = parts[0][:size]
    (tmp_path / "a.tar").write_bytes(b"".join(parts))
    assert list(sp.read_tar(tmp_path)) == [sample(key, "txt") for key in "012"]


def test_a_repeated_member_is_an_error(tmp_path):
    with pytest.raises(ValueError, match=r"a\.tar has two members for 1\.jpg"):
        sp.read_tar(write(tmp_path / "a.tar", "0.jpg", "1.jpg", "2.jpg", "1.JPG"))


@pytest.mark.parametrize("size", [0, 100, 512, 514, 1024, 1100, 2048])
def test_a_cut_is_noticed_even_between_members(tmp_path, size):
    path = write(tmp_path / "a.tar", "0.txt", "1.txt")
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(ValueError, match=r"a\.tar is cut short .* at byte"):
        sp.read_tar(path)


@pytest.mark.parametrize(
    ("at", "damage"), [(0, b"9"), (124, b"7"), (124, b"x"), (124, b"-"), (0, bytes(512))]
)
def test_a_damaged_header_is_named(tmp_path, at, damage):
    path = write(tmp_path / "a.tar", "0.txt", "1.txt", "2.txt")
    with path.open("r+b") as handle:
        handle.seek(1024 + at)
        handle.write(damage)
    with pytest.raises(ValueError, match=r"a\.tar .*damaged at byte (1024|1536)"):
        sp.read_tar(path)


@pytest.mark.parametrize("dialect", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_long_name_that_is_blanked_is_noticed(tmp_path, dialect):
    path = write(tmp_path / "a.tar", "0" * 150 + ".txt", "1.txt", format=dialect)
    whole = path.read_bytes()
    end = whole.index(b".txt") + 5
    for start, stop in (512, end), (600, 610), (end - 5, end), (1024, len(whole)):
        path.write_bytes(whole[:start] + bytes(stop - start) + whole[stop:])
        with pytest.raises(ValueError, match=r"a\.tar .*damaged .*at byte (512|1024)"):
            sp.read_tar(path)


def test_a_long_name_must_start_as_the_header_has_it(tmp_path):
    path = write(tmp_path / "a.tar", "0" * 150 + ".txt", format=tarfile.GNU_FORMAT)
    path.write_bytes(path.read_bytes().replace(b"0" * 50, b"1" + b"0" * 49, 1))
    with pytest.raises(ValueError, match="damaged long name for the member at byte 1024"):
        sp.read_tar(path)


def test_zeros_in_place_of_whole_members_are_noticed(tmp_path):
    path = write(tmp_path / "a.tar", *(f"{key}.txt" for key in range(32)))
    whole = path.read_bytes()
    # A lost sector, and a download that stopped in a file of its final size.
    for rest in bytes(4096) + whole[8192:], bytes(len(whole) - 4096), bytes(2**23):
        path.write_bytes(whole[:4096] + rest)
        with pytest.raises(ValueError, match=r"zeros in place of a header.* at byte 4096"):
            sp.read_tar(path)


@pytest.mark.parametrize("record", [512, 10240, 2**16, 2**20])
def test_the_padding_of_a_last_record_is_no_damage(tmp_path, record):
    for count in range(1, 12):
        path = write(tmp_path / f"{count}.tar", *(f"{key}.txt" for key in range(count)))
        bare = path.read_bytes()[: 1024 * (count + 1)]
        path.write_bytes(bare + bytes(-len(bare) % record))
        assert len(sp.read_tar(path)) == count
        path.write_bytes(bare + bytes(-len(bare) % 10240 + 10240))  # as `tar -A` can leave it
        assert len(sp.read_tar(path)) == count


def test_a_shard_that_gives_nothing_says_why(tmp_path):
    assert list(sp.read_tar(write(tmp_path / "empty.tar"))) == []
    with pytest.raises(ValueError, match=r"a\.tar has members such as 'one' but no sample"):
        sp.read_tar(write(tmp_path / "a.tar", "one", "two"))
    (tmp_path / "zeros.tar").write_bytes(bytes(2**20))
    with pytest.raises(ValueError, match="zeros in place of a header"):
        sp.read_tar(tmp_path / "zeros.tar")


def test_a_huge_extended_header_is_refused(tmp_path):
    path = write(tmp_path / "a.tar", info("0.txt", pax_headers={"comment": "x" * 2**21}))
    with pytest.raises(ValueError, match="header of over 1 MiB at byte 0"):
        sp.read_tar(path)


def test_sizes_in_binary_and_in_extended_headers(tmp_path):
    size = 2**33 + 5  # more than a header's digits hold
    for dialect in tarfile.GNU_FORMAT, tarfile.PAX_FORMAT:
        with (path := tmp_path / f"{dialect}.tar").open("wb") as handle:
            handle.write(info("0.mp4", size=size).tobuf(dialect))
            handle.seek(2**33 + 512, io.SEEK_CUR)  # a hole, which takes no room
            handle.write(write(tmp_path / "rest", "1.txt").read_bytes())
        assert sp.read_tar(path)[1] == sample("1", "txt")
        path.unlink()
