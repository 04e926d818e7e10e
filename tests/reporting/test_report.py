"""The report, in a real browser."""

import os
import shutil

import numpy as np
import pytest
import pytorch_lightning as pl

import crl_lightning as crl
from crl_lightning.cli import main
from crl_lightning.methods import SimCLR
from tests.support import HOSTILE, QUICK, wandb_folders, write_classes, write_csv

SMALL = {
    **QUICK,
    "encoder": "small_cnn",
    "batch_size": 16,
    "max_steps": 8,
    "monitor.every_n_steps": 3,
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = write_classes(tmp_path_factory.mktemp("data"), dict.fromkeys(HOSTILE, 20))
    for path in list(root.rglob("*.png")):
        path.rename(path.with_name(os.fsdecode(b'"><b>\xff') + path.name))
    return root


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    return crl.pretrain(data=data, out=tmp_path_factory.mktemp("runs") / "<b>first", **SMALL)


@pytest.mark.parametrize("width", [1200, 400])
def test_a_runs_report_has_its_parts_in_order_and_the_summarys_numbers(run, visit, width):
    page, summary = visit(run.path / "report.html", width), run.summary
    assert page.locator("section > *").first.inner_text() == summary["verdict/text"]
    assert page.locator("h2").all_inner_texts()[:7] == [
        "Scores",
        "Mistakes",
        "The ladder of bounds",
        "Spectrum and health",
        "Map",
        "Nearest neighbours",
        "Sample views",
    ]
    assert page.locator("h2 + .guide").count() == page.locator("h2").count()

    def cells(text):
        return page.locator("tr", has_text=text).first.locator("td").all_inner_texts()[1:]

    interval = "-".join(f"{100 * summary[f'fewshot/1_{end}']:.1f}" for end in ("low", "high"))
    now, before = (f"{summary[n]:.1%}" for n in ("fewshot/1", "untrained/fewshot/1"))
    assert cells("1-shot")[:3] == [now, interval, before]
    assert cells("classifier's top-1")[1] == f"{summary['certificate/top1_error']:.1%}"
    assert cells("lemma_bound")[1].startswith(f"{summary['bound/best/lemma_bound']:.3f}")
    assert cells("Arora")[0].startswith("vacuous")
    assert page.locator(".bounds img").count() == 3
    assert page.locator(".views img").count() == 24


def test_class_file_and_run_names_stay_text(run, visit):
    page = visit(run.path / "report.html")
    assert page.title() == page.locator("h1").inner_text() == "<b>first"
    assert page.locator(".map li").all_inner_texts() == sorted(HOSTILE)
    assert set(page.locator(".label").all_inner_texts()) == set(HOSTILE)
    assert all(name.startswith('"><b>?0') for name in page.locator(".name").all_inner_texts())
    assert page.locator("b, script, img[src=x]").count() == 0


class ReportsItself(SimCLR):
    """Asks for the report of its own run in the middle of it."""

    def configure_callbacks(self):
        def report(trainer, *_):
            if trainer.global_step == 5:
                folder = trainer.loggers[0].path.parent
                assert main(["report", str(folder), "--out", str(folder.parent / "live.html")]) == 0
                raise RuntimeError("pre-empted")

        return pl.callbacks.LambdaCallback(on_train_batch_end=report)


@pytest.mark.slow
def test_a_run_in_progress_has_a_report_and_can_be_compared(run, data, visit, tmp_path):
    live = tmp_path / "<b>first"
    with pytest.raises(RuntimeError, match="pre-empted"):
        crl.pretrain(data=data, out=live, method=f"{__name__}.ReportsItself", seed=1, **SMALL)
    page = visit(tmp_path / "live.html")
    assert "Not finished" in page.locator(".status").inner_text()
    assert "validation accuracy" in page.locator(".verdict").inner_text()
    assert page.locator("h2").count() == 7

    page = visit(crl.report([run, live], tmp_path / "new" / "both.html"))
    names = page.locator("body > .findings b").all_inner_texts()
    assert len(set(names)) == 2
    assert page.locator(".comparison .settings td:first-child").all_inner_texts() == [
        "method.name",
        "seed",
    ]
    assert "not comparable" in page.locator(".comparison").inner_text()
    assert page.locator(".comparison img").count() == 6


@pytest.mark.parametrize("classes", [3, 25])
def test_the_confusion_matrix_and_the_worst_mistakes(visit, tmp_path, classes):
    labels = np.arange(20 * classes) % classes
    values = np.eye(classes)[labels] + np.random.default_rng(0).normal(
        0, 0.01, (len(labels), classes)
    )
    names, test = (
        np.array([f"<b>{n:02}" for n in range(classes)]),
        np.arange(len(labels)) < 4 * classes,
    )
    labels[[classes - 1, 2 * classes - 1]] = 0  # two of the last class, filed under the first
    arrays = {"labels": names[labels], "split": np.where(test, "test", "train")}
    np.savez(
        tmp_path / "e.npz", embeddings=values, paths=np.arange(len(labels)).astype(str), **arrays
    )
    run = crl.probe(embeddings=tmp_path / "e.npz", out=tmp_path / "a", **QUICK)
    page, shown = visit(run.path / "report.html", 400), min(classes, 20)
    first = page.locator(".confusion tr").nth(1).locator("td").all_inner_texts()
    assert first[:2] == ["1 <b>00", "66.7%"]
    assert first[3:] == ["4", *[""] * (shown - 2), "2", *[""] * (classes > shown)]
    assert page.locator(".confusion .label").last.inner_text() == names[-1]
    assert set(page.locator(".worst .name").all_inner_texts()) == {
        f"{n * classes - 1}" for n in (1, 2)
    }
    assert page.locator("b").count() == 0
    assert page.get_by_alt_text("number of labels").count() == 1


@pytest.mark.slow
def test_the_report_of_a_file_names_its_rows_and_draws_the_ladder(visit, tmp_path):
    rng, labels = np.random.default_rng(0), np.array(HOSTILE * 20)
    paths = np.array([f"/nowhere/<i>{row}" for row in range(60)])
    np.savez(tmp_path / "e.npz", embeddings=rng.normal(size=(60, 1)), labels=labels, paths=paths)
    page = visit(
        crl.diagnose(embeddings=tmp_path / "e.npz", out=tmp_path / "a").path / "report.html"
    )
    assert page.locator(".name").first.inner_text().startswith("<i>")
    assert page.locator(".bounds img").count() == 2
    assert "descriptive" in page.locator(".bounds").inner_text()
    assert "--certificate.unseen" in page.locator(".withheld").inner_text()


class Deleting(SimCLR):
    """Deletes its data once that is in memory."""

    def on_train_start(self):
        shutil.rmtree(self.trainer.datamodule.corpus.data.name)


def test_a_thumbnail_that_cannot_be_read_does_not_end_the_run(tmp_path):
    data = write_classes(tmp_path / "data", {".": 8}, size=(200, 300))
    settings = SMALL | {"batch_size": 4, "image_size": 8, "method": f"{__name__}.Deleting"}
    run = crl.pretrain(data=data, out=tmp_path / "run", **settings)
    assert "000.png" in (run.path / "report.html").read_text("utf-8")


def test_report_replaces_only_a_report(run, tmp_path):
    mine = tmp_path / "report.html"
    mine.write_text("<p>mine</p>")
    damaged = shutil.copytree(run.path, tmp_path / "damaged")
    (damaged / "summary.json").write_text("{")
    for runs, out, message in [
        (run, mine, "is not a report"),
        (run, run.path / "summary.json", "ends in .html"),
        ([run, damaged], None, "with --out"),
        (tmp_path / "absent", tmp_path / "a.html", "has no config.yaml"),
        (damaged, None, "edited or damaged"),
    ]:
        with pytest.raises(crl.UserError, match=message):
            crl.report(runs, out)
    with pytest.raises(crl.UserError, match=r"already has a report\.html"):
        crl.pretrain(out=tmp_path, **SMALL)
    assert mine.read_text() == "<p>mine</p>"
    before = (run.path / "report.html").read_bytes()
    assert crl.report(run).read_bytes() == before


@pytest.mark.slow
@pytest.mark.parametrize("asked", [False, True])
def test_reconstructions_are_in_the_report_and_in_wandb_on_request(
    data, tmp_path, visit, brisk, asked
):
    settings = SMALL | {"max_steps": 3, "wandb": {"mode": "offline", "images": asked}}
    crl.pretrain(data=data, out=tmp_path, method="autoencoder", **settings)
    assert len(list(wandb_folders(tmp_path)[0].glob("files/media/**/*.png"))) == 2 * asked
    page = visit(tmp_path / "report.html", 400)
    assert page.locator(".reconstructions img").count() == 3 * 8
    text = page.locator("body").inner_text()
    assert "The ladder of bounds" in text and "has no contrastive loss" in text
    for absent in ("Sample views", "more negatives", "as in training", "positives found"):
        assert absent not in text


def test_an_unmet_threshold_leads_the_report(run, data, tmp_path, visit):
    settings = {"unlabeled": data, "regularization.threshold": 0.01, "max_steps": 2, **QUICK}
    page = visit(crl.finetune(run, out=tmp_path, **settings).path / "report.html")
    assert page.locator(".verdict.bad").inner_text().startswith("Threshold unmet: the held-out")
    assert "the threshold is unmet" in page.locator(".regularization").inner_text()
    assert page.locator(".regularization img").count() == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "asked"), [("masked", False), ("masked", True), ("quick_thoughts", False)]
)
def test_text_stays_text_in_the_report_and_out_of_wandb_unless_asked(
    tmp_path, visit, brisk, method, asked
):
    rows = [(f"{HOSTILE[0]} sentinel {n}. " * 4 + HOSTILE[1], HOSTILE[n % 2]) for n in range(60)]
    table = write_csv(tmp_path / "a.csv", ["text", "label"], rows)
    settings = {**QUICK, "max_steps": 2, "wandb": {"mode": "offline", "texts": asked}}
    run = crl.pretrain(data=table, out=tmp_path / "a", method=method, **settings)
    page = visit(run.path / "report.html", 400)
    section = page.locator(".filled" if method == "masked" else ".sentences")
    assert "<" in section.inner_text() and "sentinel" in section.inner_text()
    assert page.locator(".excerpt").first.inner_text().startswith(HOSTILE[0])
    assert not page.locator("[onerror]").count()
    assert (page.locator("mark").count() > 0) is (method == "masked")
    (folder,) = wandb_folders(run.path)
    files = [*folder.glob("*.wandb"), *folder.glob("files/**/*.json")]
    assert (b"sentinel" in b"".join(path.read_bytes() for path in files)) is asked
