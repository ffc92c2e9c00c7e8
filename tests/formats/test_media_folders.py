"""Folders of sound and video files, and what `inspect` says of them."""

import PIL.Image
import pytest

from batchwire import DataError, Dataset, Loader
from tests.cli.commands import json_of, output_of
from tests.support.folders import fill, numbers_in
from tests.support.media import noise, sound_file, video_file
from tests.support.reading import read_table

MANY = " ".join(f"{n:02}.wav" for n in range(12))


def names_in(data, server, folder):
    return " ".join(row["path"].removeprefix(f"{folder}/") for row in read_table(data, 100, server=server))


@pytest.mark.parametrize(
    ("rows", "others"),
    [
        ("a.WAV b.flac c.mp3 d.m4a e.opus", "README.md LICENSE a.trans.txt"),
        ("a.mp4 b.mkv c.ts", "dataset_info.json"),
        ("a.mp3 b.mp3", "cover.jpg"),
        (MANY, MANY.replace("wav", "json") + " labels.jsonl"),
    ],
)
def test_each_recording_is_a_row(server, tmp_path, rows, others):
    assert names_in(fill(tmp_path, f"{rows} {others}"), server, tmp_path) == rows


def test_class_folders_globs_and_single_files(server, tmp_path):
    fill(tmp_path, "no/1.wav no/2.wav yes/1.wav README.md")
    with Loader(tmp_path, 3, server=server) as loader:
        assert (loader.classes, next(iter(loader))["label"].tolist()) == (["no", "yes"], [0, 0, 1])
    assert names_in(f"{tmp_path}/no/*.wav", server, tmp_path) == "no/1.wav no/2.wav"
    assert names_in(tmp_path / "yes/1.wav", server, tmp_path) == "yes/1.wav"


@pytest.mark.parametrize("first", ["a.parquet", "a.jsonl", "a.json:jsonl"])
def test_other_data_comes_first(server, tmp_path, first):
    assert numbers_in(fill(tmp_path, f"{first} a.wav b.mp4"), server) == [0]


def test_recordings_beside_images_are_refused_unless_they_illustrate(server, tmp_path):
    assert numbers_in(fill(tmp_path, "a.jpg assets/demo.mp4"), server) == [0]
    with pytest.raises(DataError, match=r"two kinds of data.*\*\.m4v.*skipped_files"):
        read_table(fill(tmp_path, "a.m4v"), server=server)
    assert numbers_in(Dataset(tmp_path, accept=["skipped_files"]), server) == [0]


@pytest.mark.parametrize(("row", "other"), [("a.mp3", "b.caf"), ("a.mp4", "b.MXF"), ("a.jpg", "b.amr")])
def test_recordings_of_a_kind_that_is_not_detected_are_not_skipped_unasked(server, tmp_path, row, other):
    with pytest.raises(DataError, match=rf"{other}' would be skipped.*skipped_files"):
        read_table(fill(tmp_path, f"{row} {other}"), server=server)
    assert names_in(Dataset(tmp_path, accept=["skipped_files"]), server, tmp_path) == row
    assert names_in(Dataset(f"{tmp_path}/**/*", format="files"), server, tmp_path) == f"{row} {other}"


def test_metadata_is_joined_to_recordings(server, tmp_path):
    fill(tmp_path, "a.wav b.mp4")
    (tmp_path / "metadata.csv").write_text("file_name,n\nb.mp4,1\na.wav,2\n")
    assert names_in(tmp_path, server, tmp_path) == "b.mp4 a.wav"


def test_a_given_format_reads_every_file_and_two_kinds_of_data_are_refused(server, tmp_path):
    data = Dataset(fill(tmp_path, "a.wav b.txt c.wav"), format="files")
    assert names_in(data, server, tmp_path) == "a.wav b.txt c.wav"
    with pytest.raises(DataError, match="two kinds of data"):
        read_table(fill(tmp_path, f"a.parquet {MANY}"), server=server)


@pytest.mark.slow
def test_inspect_suggests_the_op_and_draws_a_video(tmp_path):
    (sound := tmp_path / "a.flac").write_bytes(sound_file(noise(99), 8000, "FLAC"))
    (film := tmp_path / "a.mp4").write_bytes(video_file(frames=8))
    text = output_of("inspect", sound)
    assert "bytes of FLAC" in text and "ops.Audio('data', rate=16000)" in text
    (op,) = json_of("inspect", film, "--preview", tmp_path / "a.png")["suggested_ops"]
    report = json_of("inspect", film, "--op", op, "--verify")
    assert (report["columns"][0]["type"], report["suggested_ops"]) == ("uint8[8, 224, 224, 3]", [])
    assert PIL.Image.open(tmp_path / "a.png").getcolors(100) is None
