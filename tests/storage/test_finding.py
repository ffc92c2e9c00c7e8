"""Which files a source means, and in what order. The disk and every store must agree."""

import fnmatch
import io
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchwire import DataError, Dataset, LimitExceeded, Loader, NotFound
from tests.support.internals import Access, Glob, Progress, Storage, braces, natural_order
from tests.support.reading import read_all
from tests.support.stores import KINDS, LISTABLE

NAMES = [
    "[ab]/1.npy",
    "a/1.npy",
    "a/2.npy",
    "a/010.npy",
    "a/10.npy",
    "a/deep/er/3.npy",
    "a-b/1.npy",
    "a2/1.npy",
    "b 1/café & thé+%20#.npy",
    "part*.npy",
    "part9.npy",
    "part10.npy",
    "what?.npy",
]
HIDDEN = ["_temporary/0.npy", ".hidden.npy", "a/_1.npy", "a/.ipynb_checkpoints/1.npy"]


def npy(number):
    buffer = io.BytesIO()
    np.save(buffer, np.array([number]))
    return buffer.getvalue()


@pytest.fixture(scope="module", params=["disk", *LISTABLE])
def root(request, tmp_path_factory, stores):
    """Each file holds its own place in NAMES + HIDDEN."""
    folder = tmp_path_factory.mktemp("finding") / "data"
    for number, name in enumerate(NAMES + HIDDEN):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(npy(number))
    (folder / "a/README.md").write_text("Not a shard.")
    if request.param == "disk":
        return str(folder)
    prefix = stores.prefix(request.param)
    markers = ["data/", "data/a/", "data/a/deep/", "data/empty/"] if request.param in ("s3", "gs") else []
    for marker in *markers, "data/a_$folder$":
        prefix.write(marker, b"")
    prefix.write("data2/1.npy", npy(-1))
    return prefix.put(folder)


def names_read(source, server):
    data = Dataset(source, accept=["skipped_files"])
    return [(NAMES + HIDDEN)[number] for number in read_all(data, server=server)["data"]]


@pytest.mark.parametrize(
    ("tail", "expected"),
    [
        ("", NAMES),
        ("/", NAMES),
        ("/**", NAMES),
        ("/*", NAMES),
        ("/**/*.npy", NAMES),
        ("/*/", NAMES[:9]),
        ("/a", NAMES[1:6]),
        ("/a*", NAMES[1:8]),
        ("/*.npy", NAMES[9:]),
        ("/a/?.npy", ["a/1.npy", "a/2.npy"]),
        ("/a/[!1]*.npy", ["a/2.npy", "a/010.npy"]),
        ("/*/1.npy", ["[ab]/1.npy", "a/1.npy", "a-b/1.npy", "a2/1.npy"]),
        ("/a/**/3.npy", ["a/deep/er/3.npy"]),
        ("/b 1/café & thé+%20#.npy", ["b 1/café & thé+%20#.npy"]),
        ("/part*.npy", ["part*.npy"]),
        ("/part[*9].npy", ["part*.npy", "part9.npy"]),
        ("/what?.npy", ["what?.npy"]),
        ("/[ab]", ["[ab]/1.npy"]),
        ("/[ab]/*.npy", ["[ab]/1.npy"]),
        ("/_temporary", ["_temporary/0.npy"]),
        ("/a/_*.npy", ["a/_1.npy"]),
        ("/part{10..9}.npy", ["part10.npy", "part9.npy"]),
        ("/{a2,a/deep}/**/*.npy", ["a2/1.npy", "a/deep/er/3.npy"]),
    ],
)
def test_a_source_means_these_files_in_natural_order(root, server, tail, expected):
    assert names_read(root + tail, server) == expected


@pytest.mark.parametrize("tail", ["/nothing", "/nothing.npy", "/*.nothing", "/empty", "/par", "/a/1.npy/*"])
def test_a_source_with_no_files_is_not_found(root, server, tail):
    with pytest.raises(NotFound, match=re.escape(tail)):
        read_all(root + tail, server=server)


def test_each_wildcard_keeps_the_text_that_it_matched(root, hub):
    found = Storage().find(root + "/a/**/[0-3]*.np?", Access(), Progress())
    assert [(entry.name, entry.wildcards) for entry in found] == [
        ("1.npy", ("", "1", "", "y")),
        ("2.npy", ("", "2", "", "y")),
        ("010.npy", ("", "0", "10", "y")),
        ("10.npy", ("", "1", "0", "y")),
        ("deep/er/3.npy", ("deep/er", "3", "", "y")),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["s3", "gs"])
def test_a_listing_goes_past_a_thousand_keys(stores, server, kind):
    bucket = stores.prefix(kind)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: bucket.write(f"{number % 10}/{number}.txt", b""), range(1001)))
    bucket.write("9/last.npy", npy(7))
    assert read_all(bucket.uri, server=server)["data"].tolist() == [7]
    expected = [f"{number % 10}/{number}.txt" for number in sorted(range(1001), key=lambda n: n % 10)]
    found = Storage().find(bucket.uri + "/*/*.txt", Access(), Progress())
    assert [entry.name for entry in found] == expected


@pytest.mark.parametrize(
    "uri",
    [
        *("s3://", "s3://no-such-bucket/a", "s3://not a bucket/a", "ftp://bucket/a", "a\0"),
        *("gs://", "gs://public//a", "gs://not a bucket/a", "az://", "abfss://data@test.dfs.localhost/a"),
        *("hf://", "hf://team/model/a", "hf://datasets/team", "hf://datasets/team/../a"),
        *("http://", "http://[/a"),
    ],
)
def test_a_senseless_source_is_not_found(bucket, hub, uri):
    with pytest.raises(NotFound):
        Storage().find(uri, Access(), Progress())


@pytest.mark.parametrize("kind", ["disk", *KINDS])
def test_braces_name_files_that_must_all_exist(tmp_path, stores, server, kind):
    for number in range(8, 12):
        (tmp_path / f"x-{number:03}.npy").write_bytes(npy(number))
        (tmp_path / f"y-{number}.npy").write_bytes(npy(-number))
    (tmp_path / "x-{008,009}.npy").write_bytes(npy(0))
    root = tmp_path if kind == "disk" else stores.prefix(kind).put(tmp_path)
    found = read_all({"x": f"{root}/x-{{008..011}}.npy", "y": f"{root}/y-{{8..11}}.npy"}, server=server)
    assert found["x"].tolist() == (-found["y"]).tolist() == [8, 9, 10, 11]
    with pytest.raises(NotFound, match=r"x-012\.npy"):
        read_all(f"{root}/x-{{008..012}}.npy", server=server)
    literal = read_all(f"{root}/x-{{008,009}}.npy", server=server)["data"].tolist()
    assert literal == ([8, 9] if kind == "http" else [0])


def test_only_some_of_a_globs_extensions_need_occur(tmp_path, server):
    (tmp_path / "a.npy").write_bytes(npy(1))
    assert read_all(f"{tmp_path}/*.{{NPY,npy}}", server=server)["data"].tolist() == [1]
    (tmp_path / "b.NPY").symlink_to("gone")
    for tail in "*.{NPY,npy}", "*.{jpg,png}", "{a,c}*.npy":
        with pytest.raises(NotFound):
            read_all(f"{tmp_path}/{tail}", server=server)


def test_braces_mean_what_they_do_to_bash():
    sources = ["a{b,c}d{1..3}", "{a,{b,c}x,}y", "{08..11}", "{0..010..5}", "{3..1}", "{a..e..2}", "{7..7}"]
    sources += ["{a}", "x{}", "{a,b", "a,b}", "{{a,b}}", "{a{1,2}", "{1..}", "{1..2,5}", "a{/b,/c}/{0,00}"]
    script = "".join(f"echo {source}\n" for source in sources)
    printed = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True).stdout
    assert [braces.expand(source) for source in sources] == [line.split() for line in printed.splitlines()]


@pytest.mark.parametrize("tail", ["{0..99999999999}", "{0..9999}{0..9999}", "{a," * 500 + "}" * 500])
def test_endless_braces_are_past_a_limit(tmp_path, monkeypatch, tail):
    monkeypatch.setattr(braces, "MOST_NAMES", 20_000)
    with pytest.raises(LimitExceeded, match="braces"):
        Storage().resolve([f"{tmp_path}/{tail}"], Access(), Progress())


def test_an_endless_path_is_past_a_limit(server):
    with pytest.raises(LimitExceeded):
        read_all("/*" * 5000, server=server)


def test_links_are_followed_but_not_in_circles(tmp_path, server):
    for name in "data", "more":
        (tmp_path / name).mkdir()
    np.save(tmp_path / "data/1.npy", [1])
    np.save(tmp_path / "more/2.npy", [2])
    (tmp_path / "blob").write_bytes(npy(3))
    links = {"data/more": "../more", "data/z.npy": "../blob", "data/up": "..", "more/back": "../data"}
    for link, target in links.items():
        (tmp_path / link).symlink_to(target)
    assert read_all(tmp_path / "data", server=server)["data"].tolist() == [1, 2, 3]


@pytest.mark.parametrize("target", ["gone.npy", "2.npy"])
@pytest.mark.parametrize("tail", ["", "/*.npy", "/2.npy"])
def test_a_link_to_nothing_is_reported_unless_it_is_hidden(tmp_path, server, tail, target):
    np.save(tmp_path / "1.npy", [1])
    (tmp_path / ".#lock").symlink_to("nothing")
    assert read_all(tmp_path, server=server)["data"].tolist() == [1]
    (tmp_path / "2.npy").symlink_to(target)
    with pytest.raises(NotFound, match=r"2\.npy' is a link"):
        read_all(f"{tmp_path}{tail}", server=server)


def test_a_volumes_lost_and_found_is_not_entered(tmp_path, server):
    np.save(tmp_path / "1.npy", [1])
    (tmp_path / "lost+found").mkdir()
    (tmp_path / "lost+found/#1234").write_bytes(npy(2))
    assert read_all(tmp_path, server=server)["data"].tolist() == [1]


def test_a_pipe_is_never_waited_on(tmp_path, server):
    np.save(tmp_path / "1.npy", [1])
    os.mkfifo(tmp_path / "2.npy")
    assert read_all(tmp_path, server=server)["data"].tolist() == [1]
    with pytest.raises(DataError, match="pipe"):
        read_all(tmp_path / "2.npy", server=server)


def test_a_name_that_is_not_utf8_is_read(tmp_path, server):
    (tmp_path / os.fsdecode(b"caf\xe9.npy")).write_bytes(npy(5))
    assert read_all(tmp_path, server=server)["data"].tolist() == [5]


def test_home_relative_paths_and_file_uris_work_on_the_embedded_server(tmp_path, monkeypatch):
    np.save(tmp_path / "a b.npy", [4])
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    sources = ["~/a b.npy", "*.npy", (tmp_path / "a b.npy").as_uri(), f"file://localhost{tmp_path}"]
    with Loader(sources, 4) as loader:
        assert next(iter(loader))["data"].tolist() == [4]  # they are one file, so it is read once
    for source in sources:
        assert Storage().find(source, Access(), Progress())[0].name == "a b.npy"


@given(st.text("ab-*?[]!^\\", min_size=1, max_size=7), st.text("ab-[]!^\\", min_size=1, max_size=4))
def test_wildcards_mean_what_they_do_to_fnmatch(pattern, name):
    glob = Glob([pattern])
    assert (glob.matched(glob.step(glob.start, name)) is not None) == fnmatch.fnmatchcase(name, pattern)


def test_a_pattern_of_many_stars_does_not_backtrack_for_ever():
    glob = Glob(["*a" * 40 + "*b"])
    assert not glob.step(glob.start, "a" * 250)


@given(st.lists(st.text("a-./019", min_size=1, max_size=6), unique=True), st.randoms())
def test_the_order_does_not_depend_on_the_order_of_the_listing(names, random):
    shuffled = random.sample(names, len(names))
    assert [names[at] for at in natural_order(names)] == [shuffled[at] for at in natural_order(shuffled)]


@given(st.lists(st.tuples(st.integers(0, 10**30), st.integers(0, 99)), unique=True))
def test_numbers_sort_by_value(pairs):
    order = natural_order([f"run{first}/part-{second}.npy" for first, second in pairs])
    assert [pairs[at] for at in order] == sorted(pairs)
