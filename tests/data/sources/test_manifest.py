import pytest

from crl_lightning.data.sources.listing import Declared
from crl_lightning.data.sources.manifest import read_manifest
from crl_lightning.errors import UserError

CLEAN = """path,label,group,split
x/a.png,NA,007,train
x/b.png,größe 1,7,test
x/a.png,,"8, left",
x/c.png,,,
"""
SAVED = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n").replace("/", "\\"),
    "semicolons": CLEAN.replace(",", ";").replace("8; left", "8, left"),
    "tabs": CLEAN.replace(",", "\t").replace("8\t left", "8, left"),
    "spaces and case": CLEAN.replace("path,label", "Path, LABEL ").replace(",test", ", Test"),
    "title and blank rows": "Clips, March\n\n" + CLEAN.replace("test\n", "test\n,,,\n\n"),
    "decomposed accents": CLEAN.replace("ö", "o\u0308"),
    "no-break spaces": CLEAN.replace(" ", "\N{NO-BREAK SPACE}"),
    "short rows": CLEAN.replace(",,,", ""),
    "other columns": "".join(f"{n},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
}


FILES = {name: text.encode() for name, text in SAVED.items()}
FILES |= {name: SAVED["tabs"].encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be")}
FILES["Excel's hint"] = ("sep=;\n" + SAVED["semicolons"]).encode()


@pytest.mark.parametrize("form", FILES)
def test_files_as_people_save_them_give_the_clean_result(tmp_path, form):
    (tmp_path / "m.csv").write_bytes(FILES[form])
    listing = read_manifest(tmp_path / "m.csv")
    paths = [listing.items.path(index) for index in range(len(listing.items))]
    assert paths == [str(tmp_path / "x" / f"{name}.png") for name in "abc"]
    assert (listing.labels.ids.tolist(), listing.labels.names) == ([0, 1, -1], ["NA", "größe 1"])
    assert listing.splits.tolist() == [Declared.TRAIN, Declared.TEST, Declared.TRAIN]
    rows, ids, names = listing.groups
    assert (rows.tolist(), [names[i] for i in ids]) == ([0, 1, 0], ["007", "7", "8, left"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"file,group\na.png,1\n", "no `path` column"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (b"path,group,group\n", "two group columns"),
        (b"path,split\na.png,holdout\n", "line 2: the split is 'holdout'"),
        (b"path,label\na.png,cat\n./a.png,dog\n", "line 3: a.png is labelled both"),
        (b"path,group\na,b.png,1\n", "line 2 has more cells"),
        (b"path,group\n,1\n", "line 2 has no path"),
        (b'path,group\n"a.png,1\nb.png,2\n', "quotes"),
    ],
)
def test_an_ambiguous_file_is_refused_with_its_cause(tmp_path, content, message):
    (tmp_path / "m.csv").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_manifest(tmp_path / "m.csv")


@pytest.mark.parametrize(("listed", "stored"), [("\xe9", "e\u0301"), ("e\u0301", "\xe9")])
def test_a_path_is_found_however_its_accents_are_composed(tmp_path, listed, stored):
    (tmp_path / f"{stored}.png").write_bytes(b"content")
    (tmp_path / "m.csv").write_text(f"path\n{listed}.png\n", encoding="utf-8")
    assert read_manifest(tmp_path / "m.csv").items.read(0) == b"content"
