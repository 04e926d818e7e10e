"""Near copies stay on one side of every split, and look-alikes stay apart."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms
from scipy.ndimage import gaussian_filter

import crl_lightning as crl
from crl_lightning.data import load_corpus
from crl_lightning.data.indexing import scan
from crl_lightning.data.indexing.data_index import Rules, open_index
from crl_lightning.data.near import pictures, search
from crl_lightning.data.near.joining import joinable
from crl_lightning.data.splitting.record import Role, SplitRecord
from crl_lightning.data.splitting.units import link
from crl_lightning.data.text import documents
from tests.support import QUICK, noise, write_csv

JOB = QUICK | {"encoder": "tests.support.TinyNet", "image_size": 16, "max_steps": 1}


def scene(seed, side=72):
    return Image.fromarray(noise(7, 7, 3, seed=seed)).resize((side, side), Image.Resampling.BICUBIC)


FORMS = {
    "whole": lambda image: image,
    "half": lambda image: image.resize((36, 36)),
    "double": lambda image: image.resize((144, 144)),
    "shifted": lambda image: image.crop((2, 1, 72, 72)),
}


def write_scenes(root, seeds, forms=FORMS):
    """Each scene in each form, in one of two classes that say nothing of it."""
    for seed, (place, form) in itertools.product(seeds, enumerate(forms)):
        (folder := root / "ab"[seed % 2]).mkdir(parents=True, exist_ok=True)
        FORMS[form](scene(seed)).save(folder / f"{seed:03}-{form}.jpg", quality=95 - 11 * place)
    return root


def units_of(source):
    corpus = load_corpus(source)
    return corpus.units(np.arange(len(corpus.labeled)))


@pytest.mark.parametrize("decoded_files", [0, 1000])
def test_resized_recompressed_and_shifted_copies_share_a_side(tmp_path, monkeypatch, decoded_files):
    monkeypatch.setattr(scan, "DECODED_FILES", decoded_files)
    corpus = load_corpus(write_scenes(tmp_path, range(30)))
    units = corpus.units(np.arange(120)).reshape(30, 4)
    assert (units == units[:, :1]).all()
    assert len(np.unique(units)) == 30
    assert (len(corpus.rows(Role.TEST)), corpus.test_examples_seen()) == (24, 0)


def test_the_datas_copies_of_test_images_are_not_trained_on(tmp_path):
    data = write_scenes(tmp_path / "data", range(40), ["half"])
    corpus = load_corpus(data, write_scenes(tmp_path / "labeled", range(30), ["whole"]))
    trained = {corpus.data.images.name(row)[:5] for row in corpus.pretrain_rows}
    tested = {corpus.labeled.images.name(row)[:5] for row in corpus.rows(Role.TEST)}
    assert (len(trained), len(tested), trained & tested) == (34, 6, set())


def test_two_bursts_of_one_scene_are_one_unit():
    frames = np.asarray(scene(0, 64)).astype(int)
    bursts = [np.roll(frames, 1, axis=1), frames]
    jitter = np.random.default_rng(0).integers(-2, 3, (2, 20, *frames.shape))
    images = (np.array(bursts)[:, None] + jitter).clip(0, 255).astype(np.uint8)
    assert len(set(units_of(images.reshape(40, 64, 64, 3)))) == 1


def test_aligned_scans_and_flat_tiles_stay_apart():
    rng, (y, x) = np.random.default_rng(0), np.indices((64, 64)) - 32
    body = gaussian_filter(150.0 * (np.hypot(y, 1.3 * x) < 26), 1.5)
    detail = gaussian_filter(rng.normal(0, 60, (300, 64, 64)), (0, 2, 2))
    scans = (body * (1 + detail / 150)).astype(np.uint8)
    assert np.corrcoef(scans.reshape(300, -1)).min() > 0.98
    tiles = rng.normal(np.arange(100, 110).repeat(10)[:, None, None], 0.7, (100, 64, 64))
    assert len(set(units_of(np.concatenate([scans, tiles.astype(np.uint8)])))) == 400


def test_a_long_pan_is_cut_up_and_earns_no_certificate(tmp_path, brisk):
    strip = np.asarray(Image.fromarray(noise(7, 40, 3)).resize((400, 64), Image.Resampling.BICUBIC))
    frames = np.array([strip[:, left : left + 64] for left in range(300)])
    np.savez(tmp_path / "pan.npz", images=frames, labels=np.arange(300) % 2)
    sizes = np.unique(units_of(tmp_path / "pan.npz"), return_counts=True)[1]
    assert 20 < sizes.max() <= 50
    summary = crl.pretrain(data=tmp_path / "pan.npz", out=tmp_path / "a", **JOB).summary
    assert "near copies" in summary["certificate/withheld"]


@given(st.integers(0, 999))
def test_chains_are_joined_as_by_trying_each_pair_in_turn(seed):
    rng = np.random.default_rng(seed)
    pairs, members = rng.integers(200, size=(2, 170)), rng.random((200, 2)) < [0.9, 0.5]
    expected = np.zeros(170, bool)
    for place in range(170):
        expected[place] = True
        chains = link(200, pairs[:, expected])
        expected[place] = (members[chains == chains[pairs[0, place]]].sum(axis=0) <= 50).all()
    np.testing.assert_array_equal(joinable(pairs, members), expected)


def test_nearly_identical_documents_share_a_unit(tmp_path):
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("aeioulmnrst"), 5)) for _ in range(60)]
    rows = []
    for text in rng.choice(words, (40, 200)).tolist():
        edited = ["Updated:", *text[:90], "corrected", *text[91:]]
        rows += [[" ".join(text)], [" ".join(edited)], [" ".join(text[:60] + text[:60:-1])]]
    units = units_of(write_csv(tmp_path / "t.csv", ["text"], rows)).reshape(40, 3)
    assert (units[:, 0] == units[:, 1]).all()
    assert len(np.unique(units)) == 80
    read = open_index(tmp_path / "t.csv").documents
    np.testing.assert_array_equal(read.signatures, read.sign(np.arange(120)))


@pytest.mark.parametrize("decoded_files", [0, 1000])
def test_the_scans_signatures_are_those_of_a_second_reading(tmp_path, monkeypatch, decoded_files):
    monkeypatch.setattr(scan, "DECODED_FILES", decoded_files)
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"gXYZ", b"rXYZ").replace(b"?XYZ", b"gXYZ")
    forms = itertools.product([32, 72, 203, 208], [None, swapped], ["jpg", "png", "tif"])
    for seed, (side, profile, suffix) in enumerate(forms):
        scene(seed, side).save(tmp_path / f"{seed}.{suffix}", icc_profile=profile)
    unsigned = open_index(tmp_path, rules=Rules(sign=False))
    assert not unsigned.inputs.signatures.any()
    expected = search.find_near_copies([unsigned], SplitRecord.empty())
    monkeypatch.delattr(search, "_mapped")
    found = search.find_near_copies([open_index(tmp_path)], SplitRecord.empty())
    np.testing.assert_allclose(found.signatures, expected.signatures, atol=2)


def test_a_second_start_reads_no_image_and_searches_for_nothing(tmp_path, monkeypatch, cache_dir):
    monkeypatch.setattr(search, "REMEMBERED_FILES", 0)
    data_index = open_index(write_scenes(tmp_path, range(10)))
    first = search.find_near_copies([data_index], SplitRecord.empty())
    for name in ("thumbnails", "pairs"):
        monkeypatch.delattr(pictures, name)
    second = search.find_near_copies([data_index], SplitRecord.empty())
    assert first.pairs.shape[1] >= 30
    np.testing.assert_equal(first, second)


def test_a_second_start_signs_no_document(tmp_path, monkeypatch, cache_dir):
    monkeypatch.setattr(search, "REMEMBERED_FILES", 0)
    table = write_csv(tmp_path / "t.csv", ["text"], [[f"Note number {n} is this."] for n in "abc"])
    first = search.find_near_copies([open_index(table)], SplitRecord.empty())
    monkeypatch.delattr(documents, "signature")
    np.testing.assert_equal(
        search.find_near_copies([open_index(table)], SplitRecord.empty()), first
    )


def test_a_run_knows_copies_of_data_that_is_gone_and_resumes_without_a_search(
    tmp_path, monkeypatch, brisk
):
    data = write_scenes(tmp_path / "data", range(20), ["whole", "half"])
    run = crl.pretrain(data=data, out=tmp_path / "a", **JOB)
    (run.path / "summary.json").unlink()
    with monkeypatch.context() as patch:
        patch.delattr(search, "_Entries")
        assert crl.pretrain(out=run.path, **QUICK).summary["data/reported_seen"] == 0
    data.rename(tmp_path / "moved")
    write_scenes(tmp_path / "new" / "train", range(100, 120), ["whole"])
    write_scenes(tmp_path / "new" / "test", range(20), ["double"])
    summary = crl.probe(run, data=tmp_path / "new", out=tmp_path / "b", **QUICK).summary
    assert (summary["data/reported"], summary["data/reported_seen"]) == (20, 16)


def test_inspect_lists_near_copies(tmp_path):
    write_scenes(tmp_path / "set" / "train", range(10), ["whole"])
    write_scenes(tmp_path / "set" / "test", [0, 11], ["half"])
    (copies,) = crl.inspect(data=tmp_path / "set", out=tmp_path).duplicates.across_splits
    assert [copy.name for copy in copies] == ["test/a/000-half.jpg", "train/a/000-whole.jpg"]


@pytest.mark.slow
def test_cifar10s_own_near_copies_are_found_and_none_crosses_a_class(real_data):
    corpus = load_corpus(real_data("cifar10"))
    label_of = dict(zip(corpus.labeled.hashes, corpus.labeled.labels, strict=True))
    first, second = np.vectorize(label_of.get)(corpus.split.hashes[corpus.split.near])
    assert len(first) > 300
    assert (first == second).all()


@pytest.mark.slow
def test_under_a_hundredth_of_eurosats_tiles_are_joined(real_data):
    assert len(np.unique(load_corpus(real_data("eurosat")).split.near)) < 80
