import pytest

from pipeline.config.data import Source
from pipeline.data.sources.listing import list_files
from pipeline.errors import UserError


@pytest.fixture
def folder(tmp_path):
    names = [
        "b.txt",
        "a/z.MD",
        "a/y.jsonl.gz",
        "a/.hidden.txt",
        ".git/x.txt",
        "results/r.txt",
        "pic.png",
        "drafts/d.txt",
    ]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("text")
    (tmp_path / "empty.txt").touch()
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    return tmp_path


def test_a_folder_is_read_in_sorted_order_and_every_skip_is_counted(folder):
    listing = list_files(Source(path=str(folder), exclude="drafts/*"), "data.text")
    assert list(listing.files) == ["a/y.jsonl.gz", "a/z.MD", "b.txt"]
    assert listing.skipped.counts == {
        "hidden": 2,
        "results folder": 1,
        "unsupported .png": 1,
        "empty": 1,
        "excluded": 1,
        "linked twice": 1,
    }


def test_a_recursive_glob_skips_the_same_files(folder):
    assert list(list_files(Source(path=f"{folder}/**/*.txt"), "data.text").files) == ["b.txt", "drafts/d.txt"]


@pytest.mark.parametrize("name", ["a[1].txt", 'it\'s {x} "q" $HOME.txt', "st*r.txt"])
def test_a_path_that_exists_is_no_glob(tmp_path, name):
    (tmp_path / "dir[1]").mkdir()
    for file in (name, "a1.txt", "star.txt"):
        (tmp_path / "dir[1]" / file).write_text("text")
    assert list(list_files(Source(path=str(tmp_path / "dir[1]" / name)), "data.text").files) == [name]
    assert len(list_files(Source(path=str(tmp_path / "dir[1]" / "*.txt")), "data.text").files) == 3


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gone.txt", "does not exist"),
        ("empty.txt", "is empty"),
        ("pic.png", "'format'"),
        ("*.png", r"skipped: 1 unsupported .png \(pic.png\)"),
    ],
)
def test_a_source_without_files_is_an_error(folder, name, message):
    with pytest.raises(UserError, match=f"data.text: .*{message}"):
        list_files(Source(path=str(folder / name)), "data.text")
