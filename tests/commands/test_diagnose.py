import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import crl_lightning as crl
from crl_lightning.cli import main
from crl_lightning.data.splitting.record import Role
from crl_lightning.theory import all_bounds, best_temperature, view_bounds
from tests.support import QUICK, write_classes, write_csv
from tests.theory.reference import sample

CPU = {"trainer": {"accelerator": "cpu", "precision": "32-true", "progress": False}}
SMALL = {**QUICK, **CPU, "encoder": "small_cnn", "image_size": 8, "batch_size": 12, "max_steps": 4}
EMBEDDINGS, LABELS = (part.numpy() for part in sample([30, 25, 20], seed=0))


def diagnose_file(folder, settings=None, **arrays):
    folder.mkdir(exist_ok=True)
    np.savez(folder / "e.npz", **{"embeddings": EMBEDDINGS, "labels": LABELS} | arrays)
    return crl.diagnose(
        embeddings=folder / "e.npz", out=folder / "out", **{"k": 2} | (settings or {})
    ).summary


def under(prefix, summary, names):
    return {name: summary[prefix + name] for name in names}


@pytest.fixture(scope="module")
def run(photos, tmp_path_factory):
    return crl.pretrain(data=photos, out=tmp_path_factory.mktemp("run"), **SMALL)


def test_a_file_gets_the_librarys_values_on_every_row(tmp_path):
    positives = EMBEDDINGS + 0.1
    summary = diagnose_file(tmp_path, {"temperature": 0.5}, positives=positives)
    tensors = torch.tensor(EMBEDDINGS), torch.tensor(LABELS)
    best = best_temperature(*tensors)
    for prefix, temperature in (("bound/", 0.5), ("bound/best/", best)):
        expected = all_bounds(*tensors, temperature, k=2)
        expected |= view_bounds(tensors[0], torch.tensor(positives), tensors[1], temperature, k=2)
        assert under(prefix, summary, expected) == pytest.approx(expected, abs=1e-12)
    assert (summary["bound/examples"], summary["bound/best/descriptive"]) == (75, 1)
    assert summary["verdict"].startswith("no collapse seen")
    assert {path.name for path in (tmp_path / "out").iterdir()} >= {"summary.json", "report.html"}


def test_flags_choose_the_model(tmp_path):
    np.savez(tmp_path / "e.npz", embeddings=EMBEDDINGS, labels=LABELS)
    flags = f"diagnose --normalize --embeddings {tmp_path}/e.npz --out {tmp_path}/out --k 3"
    flags += ' --loss hinge --mode plugin --rho {"-3":1,"7":2,"17":5} --certificate.unseen'
    assert main(flags.split()) == 0
    summary = crl.Run(tmp_path / "out").summary
    options = {"k": 3, "loss": "hinge", "mode": "plugin", "rho": [1, 2, 5]}
    expected = all_bounds(F.normalize(torch.tensor(EMBEDDINGS)), torch.tensor(LABELS), **options)
    exact = ("L_mu", "tau", "err_binary", "V", "s", "CE")
    assert under("bound/", summary, exact) == pytest.approx(under("", expected, exact))
    assert summary["certificate/norm_limit"] == 1


NAMES = np.array(["größe 1", "NA", "007"])[(LABELS + 3) // 10]


@pytest.mark.slow
@pytest.mark.parametrize(
    "arrays",
    [
        {"labels": NAMES},
        {"labels": np.char.encode(NAMES)},
        {"labels": LABELS[:, None] * 10**15},
        {"labels": LABELS.astype(np.float32)},
        {"labels": (LABELS + 3) // 10 - 1},  # with no classes, -1 is a class like any other
        {"labels": (LABELS + 3) // 10 + 1, "classes": np.array(["unused", "c", "b", "a"])},
        {"embeddings": np.asfortranarray(EMBEDDINGS).astype(">f8")[..., None, None]},
        {"unread": np.array([{"pickled": 1}])},
    ],
)
def test_files_as_people_save_them_give_the_same_bounds(tmp_path, arrays):
    expected = all_bounds(torch.tensor(EMBEDDINGS), torch.tensor(LABELS), tuples=10)
    names = ("L_mu", "tau", "CE", "err_top1", "V")
    assert under("bound/", diagnose_file(tmp_path, **arrays), names) == pytest.approx(
        under("", expected, names)
    )


def test_classes_of_one_are_left_out_and_counted(tmp_path):
    labels = np.concatenate([[100, 101], LABELS[2:]])
    summary = diagnose_file(tmp_path, labels=labels)
    expected = all_bounds(torch.tensor(EMBEDDINGS[2:]), torch.tensor(LABELS[2:]), tuples=10)
    assert (summary["bound/classes_left_out"], summary["bound/examples"]) == (2, 73)
    assert summary["bound/L_mu"] == pytest.approx(expected["L_mu"])
    summary = diagnose_file(tmp_path / "all", labels=np.arange(75))
    assert summary["bound/classes_left_out"] == 75
    assert "bound/L_mu" not in summary


def test_constant_embeddings_have_collapsed_and_every_bound_is_vacuous(tmp_path):
    summary = diagnose_file(
        tmp_path, {"certificate.unseen": True}, embeddings=np.ones((75, 4), np.int8)
    )
    assert summary["verdict"] == "collapsed"
    flags = [value for name, value in summary.items() if name.endswith("_vacuous")]
    assert len(flags) > 20
    assert all(flags)
    json.dumps(summary, allow_nan=False)


def poisoned(value):
    embeddings = EMBEDDINGS.copy()
    embeddings[[4, 9], 1] = value
    return embeddings


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"embeddings": poisoned(np.nan)}, r"2 row\(s\) of embeddings hold NaN.*\[4, 9\]"),
        ({"embeddings": poisoned(-np.inf)}, "infinity"),
        ({"embeddings": EMBEDDINGS[:, 0]}, r"shape \[N, D\]"),
        ({"embeddings": EMBEDDINGS[:0], "labels": LABELS[:0]}, "two rows"),
        ({"embeddings": EMBEDDINGS.astype(str)}, "real numbers"),
        ({"embeddings": np.zeros((75, 8193), np.float16)}, "8,192 or fewer"),
        ({"labels": LABELS[1:]}, r"75 embeddings, and labels of shape \[74\]"),
        ({"labels": np.eye(3)[LABELS % 3]}, "one value for each row"),
        ({"labels": np.zeros(75, int)}, "only one class"),
        ({"labels": LABELS / 7}, "whole numbers or text"),
        ({"labels": NAMES.astype(object)}, "labels is a pickled array"),
        ({"embeddings": EMBEDDINGS.astype(object)}, "embeddings is a pickled array"),
        ({"classes": np.array(["a", "b"])}, "indices into classes"),
        ({"positives": EMBEDDINGS[1:]}, "one second view"),
        ({"split": np.full(75, "fold2")}, "use train, val or test"),
    ],
)
def test_a_bad_file_is_refused_and_nothing_is_written(tmp_path, arrays, message):
    with pytest.raises(crl.UserError, match=message):
        diagnose_file(tmp_path, **arrays)
    assert not (tmp_path / "out").exists()


def test_other_files_and_wrong_flags_are_refused(tmp_path, run):
    np.savez(tmp_path / "good.npz", embeddings=EMBEDDINGS, labels=LABELS)
    np.savez(tmp_path / "other.npz", features=EMBEDDINGS)
    np.savez(tmp_path / "misnamed.npz", embeddings=EMBEDDINGS, y=LABELS)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "good.npz").read_bytes()[:900])
    torch.save({"embeddings": EMBEDDINGS}, tmp_path / "torch.npz")
    good = {"embeddings": tmp_path / "good.npz"}
    for settings, message in [
        ({"embeddings": tmp_path / "other.npz"}, "only .'features'."),
        ({"embeddings": tmp_path / "misnamed.npz"}, "no labels array"),
        ({"embeddings": tmp_path / "cut.npz"}, "damaged"),
        ({"embeddings": tmp_path / "torch.npz"}, "no embeddings array"),
        ({"embeddings": tmp_path / "absent.npz"}, "not a file"),
        ({}, "either a run"),
        ({"run": run, **good}, "either a run"),
        ({"run": run, "normalize": True}, "go with --embeddings"),
        ({"run": run, "out": run.path}, "holds a different run"),
        ({**good, "temperature": 0}, "positive number"),
        ({**good, "rho": {"7": 1}}, "differ in the classes"),
        ({**good, "certificate.delta": 5}, "between 0 and 1"),
    ]:
        with pytest.raises(crl.UserError, match=message):
            crl.diagnose(**{"out": tmp_path / "out"} | settings)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_file_is_certified_only_if_declared_unseen_and_by_its_groups(tmp_path):
    summary = diagnose_file(tmp_path)
    assert [name for name in summary if "certificate" in name] == ["certificate/withheld"]

    declared, split = {"certificate.unseen": True}, np.array(["train", "test", "test"] * 25)
    summary = diagnose_file(tmp_path, declared, split=split)
    assert summary["certificate/top1_error_n_eff"] == pytest.approx(50)
    assert summary["certificate/top1_error_observed"] < summary["certificate/top1_error"] < 1
    assert "certificate/L_mu" not in summary
    assert "you declared this data unseen" in (tmp_path / "out/report.html").read_text("utf-8")

    groups = np.where(split == "test", np.arange(75) // 15, 100 + np.arange(75))
    summary = diagnose_file(
        tmp_path / "b", declared | {"norm_limit": 9}, split=split, groups=groups
    )
    assert summary["certificate/top1_error_n_eff"] == pytest.approx(5)
    assert summary["certificate/L_mu"] > summary["certificate/L_mu_observed"]


def spoiled_rows(count=3000):
    """Six separable classes, but for a tenth of the rows, which are all zero."""
    rng = np.random.default_rng(0)
    labels, spoiled = np.arange(count) % 6, rng.random(count) < 0.1
    embeddings = (np.eye(6)[labels] + rng.normal(0, 0.01, (count, 6))) * ~spoiled[:, None]
    return {"embeddings": embeddings, "labels": labels}, spoiled


@pytest.mark.slow
@pytest.mark.parametrize("grouped", [False, True])
def test_rows_that_fail_together_are_not_left_out_of_a_certificate(tmp_path, grouped):
    arrays, spoiled = spoiled_rows()
    if grouped:  # too large a group for the split to hold out
        arrays["groups"] = np.where(spoiled, "static", "")
    summary = diagnose_file(tmp_path, {"certificate.unseen": True}, **arrays)
    assert 0.1 < summary["certificate/err_binary"] < 0.2
    assert 0.1 * 5 / 6 < summary["certificate/top1_error"] < 0.2
    assert summary["certificate/uncovered"] == pytest.approx(grouped * spoiled.mean(), abs=1e-3)


def test_copies_of_a_row_are_one_unit(tmp_path):
    copies = {"embeddings": EMBEDDINGS.repeat(4, axis=0), "labels": LABELS.repeat(4)}
    summary = diagnose_file(tmp_path, {"certificate.unseen": True}, **copies)
    assert (summary["certificate/examples"], summary["certificate/units"]) == (60, 15)


THIRDS = np.arange(75) % 3 == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arrays", "settings", "reason"),
    [
        ({"groups": LABELS}, {}, "Each group is a whole class"),
        (
            {"split": np.where(THIRDS & (LABELS > 0), "test", "train")},
            {"rho": "uniform"},
            "1 class",
        ),
        ({"split": np.where(THIRDS | (LABELS < 0), "test", "train")}, {}, "no train row"),
        ({"split": np.full(75, "test")}, {}, None),
    ],
)
def test_an_awkward_split_can_stop_the_certificates_but_not_the_bounds(
    tmp_path, arrays, settings, reason
):
    summary = diagnose_file(tmp_path, {"certificate.unseen": True, **settings}, **arrays)
    assert summary["bound/examples"] == 75
    assert ("certificate/top1_error" in summary) == (reason is None)
    assert reason is None or reason in summary["certificate/withheld"]


def test_too_few_labels_to_monitor_on_are_not_called_no_labels(tmp_path):
    summary = diagnose_file(tmp_path, embeddings=EMBEDDINGS[:4], labels=[0, 0, 1, 1])
    assert "too few examples" in summary["verdict/text"]


@pytest.mark.slow
def test_a_diagnosis_repeats_the_run_on_one_process_and_on_two(run, tmp_path):
    probe = crl.probe(run, out=tmp_path / "probe", **QUICK | CPU)
    assert probe.summary["certificate/top1_error"] == run.summary["certificate/top1_error"]
    one = crl.diagnose(run, out=tmp_path / "one", **CPU).summary
    two = crl.diagnose(probe, out=tmp_path / "two", devices=2, batch_size=7, **CPU).summary
    assert {"bound/CE_bound_aug", "certificate/L_mu", "health/lidar", "verdict/gain"} <= one.keys()
    assert one == pytest.approx({name: run.summary[name] for name in one})
    assert two.pop("verdict/text") == one.pop("verdict/text")
    assert two.pop("verdict") == one.pop("verdict")
    assert two == pytest.approx(one, rel=1e-3, abs=1e-4)


@pytest.mark.slow
def test_a_runs_bounds_and_certificates_come_from_its_reported_split(run, photos, tmp_path):
    summary = crl.diagnose(run, out=tmp_path / "out", temperature=0.7, **CPU).summary
    features = np.load(crl.embed(run, data=photos, out=tmp_path / "e.npz"))
    method = crl.methods.SimCLR(run.encoder()).eval()
    method.load_state_dict(run.state.weights)
    embeddings, labels = (
        method.project(torch.tensor(features["embeddings"])).detach(),
        torch.tensor(features["labels"]),
    )
    roles = torch.tensor(crl.data.load_corpus(photos).roles)
    test_set, monitored = roles == Role.TEST, roles == Role.MONITOR

    expected = all_bounds(embeddings[test_set], labels[test_set], 0.7, k=22)
    assert under("bound/", summary, expected) == pytest.approx(expected, rel=1e-3, abs=1e-5)
    best = best_temperature(embeddings[monitored], labels[monitored])
    assert summary["bound/best/temperature"] == pytest.approx(best, rel=0.02)
    assert summary["bound/best/descriptive"] == 0

    means = torch.stack([embeddings[~test_set & (labels == c)].mean(dim=0) for c in range(3)])
    scores = embeddings[test_set] @ means.T / 0.2  # the training temperature, not the given one
    margins = (scores.gather(1, labels[test_set, None]) - scores)[F.one_hot(labels[test_set]) == 0]
    assert summary["certificate/L_mu_observed"] == pytest.approx(
        float(F.softplus(-margins).mean()), rel=1e-3
    )
    assert summary["certificate/top1_error_observed"] == pytest.approx(1 - summary["probe/top1"])


@pytest.mark.slow
def test_certificates_are_withheld_for_data_that_was_trained_on(photos, tmp_path):
    flat = tmp_path / "flat"
    flat.mkdir()
    for index, path in enumerate(photos.rglob("*.png")):
        shutil.copy(path, flat / f"{index}.png")
    run = crl.pretrain(data=flat, out=tmp_path / "run", **SMALL)
    summary = crl.diagnose(
        run, data=photos, out=tmp_path / "a", certificate={"unseen": True}, **CPU
    ).summary
    assert summary["certificate/withheld"].startswith("18 of the held-out examples")
    assert "certificate/top1_error" not in summary
    assert (
        crl.diagnose(run, out=tmp_path / "b", **CPU).summary["verdict"].endswith("without labels")
    )


@pytest.mark.slow
def test_an_outside_encoder_is_certified_only_if_declared_and_by_groups(tmp_path):
    write_classes(tmp_path / "clips", {"a": 40, "b": 40})
    rows = [(f"clips/{c}/{i:03}.png", c, f"{c}{i // 4}") for c in "ab" for i in range(40)]
    data = write_csv(tmp_path / "clips.csv", ["path", "label", "group"], rows)
    settings = SMALL | {"encoder": "tests.support.TinyNet", "method": "latent_class"}
    run = crl.pretrain(data=data, out=tmp_path / "run", **settings | {"method.normalize": False})
    assert "the encoder that you supplied" in run.summary["certificate/withheld"]
    summary = crl.diagnose(run, out=tmp_path / "a", certificate={"unseen": True}, **CPU).summary
    assert (summary["certificate/examples"], summary["certificate/units"]) == (16, 4)
    assert summary["certificate/err_binary_n_eff"] == pytest.approx(4)
    assert summary["certificate/declared_unseen"] == 1
    assert "no known norm limit" in summary["certificate/L_mu_withheld"]
    assert "bound/Delta" not in summary
