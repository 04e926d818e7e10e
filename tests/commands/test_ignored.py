"""Settings that would have no effect."""

import pytest

import crl_lightning as crl
from crl_lightning.cli import main
from tests.support import QUICK

pytestmark = pytest.mark.usefixtures("brisk")
SUPERVISED = "--data {photos} --encoder small_cnn"


@pytest.mark.parametrize(
    ("arguments", "flag"),
    [
        ("--data {articles} --method quick_thoughts", "--method.hidden_dim 8"),
        ("--data {photos} --method.output_dim null", "--method.hidden_dim 8"),
        ("--data {photos} --method latent_class --method.negatives 2", "--method.gather false"),
        (
            "--data {photos} --method autoencoder --method.decoder linear",
            "--method.decoder_width 8",
        ),
        ("--data {photos}", "--optimizer.trust 0"),
        ("--data {photos} --optimizer.name sgd", "--optimizer.clip_trust true"),
        ("--data {articles} --method masked", "--trainer.compile true"),
        (f"probe {SUPERVISED} --protocol sgd", "--optimizer.trust 0.1"),
        (f"finetune {SUPERVISED}", "--optimizer.trust 0.1"),
        (f"finetune {SUPERVISED} --unlabeled {{photos}}", "--regularization.rate 1"),
        (
            "finetune --data {articles} --encoder transformer --unlabeled {articles} "
            "--method masked",
            "--trainer.compile true",
        ),
    ],
)
def test_a_flag_with_no_effect_is_refused(articles, photos, tmp_path, capsys, arguments, flag):
    words = f"{arguments} {flag} --max_steps 1".format(articles=articles, photos=photos).split()
    assert main([*words, "--out", str(tmp_path / "a")]) == 2
    assert capsys.readouterr().err.startswith(f"crl: {flag.split()[0]} ")
    assert not (tmp_path / "a").exists()


def test_a_files_settings_are_named_and_their_run_resumes_with_them(articles, tmp_path, capsys):
    (file := tmp_path / "job.yaml").write_text("optimizer: {trust: 0.02}\ntrainer: {compile: true}")
    settings = {"data": articles, "method": "masked", "max_steps": 1, "encoder_args": {"width": 16}}
    run = crl.pretrain(file, out=tmp_path / "a", **settings, **QUICK)
    facts = {line[:10].strip(): line[11:] for line in capsys.readouterr().out.splitlines()}
    assert facts["ignored"].startswith("optimizer.trust, which goes with --optimizer.name lars; ")
    assert "trainer.compile" in facts["ignored"]
    assert ", not compiled," in facts["hardware"]
    again = crl.pretrain(out=run.path, optimizer={"trust": 0.02}, **QUICK)
    assert again.summary == run.summary
