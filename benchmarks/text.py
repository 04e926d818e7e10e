"""Text: topics beside TF-IDF, blocks, masked tokens a second, adapting a model, and memory.

python benchmarks/text.py {topics,blocks,speed,adapt,memory} BBC_NEWS_FOLDER
"""

import argparse
import random
import re
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from common import crl, logged_rate, print_rates, print_table, run, summary, take_turns

SEEDS, BATCH, WARMUP, STEPS = 3, 32, 10, 160
CONTESTANTS = ("crl", "Trainer", "Trainer, bf16", "Trainer, bf16 and eager attention")
PRETRAINED, ADAPTED_DOCUMENTS = "hf:distilbert/distilbert-base-uncased", 300


def tf_idf(data: Path, seed: int) -> float:
    """The 5-shot accuracy of scikit-learn's features, on the same split and the same draws."""
    import torch
    from sklearn.feature_extraction.text import TfidfVectorizer

    from crl_lightning.data import load_corpus
    from crl_lightning.data.splitting.record import Role
    from crl_lightning.evaluation.features import Features
    from crl_lightning.evaluation.means import ClassMeans
    from crl_lightning.evaluation.suite import FEW_SHOT_DRAWS

    corpus = load_corpus(data, split_seed=seed)
    words = TfidfVectorizer(sublinear_tf=True, min_df=2, dtype=np.float32)
    words.fit(corpus.training_texts())

    def features(*roles: Role) -> Features:
        rows = corpus.rows(*roles)
        values = words.transform(corpus.labeled.documents.texts(rows)).toarray()
        return Features(*map(torch.from_numpy, (values, corpus.labeled.labels[rows], rows)))

    means = ClassMeans(features(Role.TRAIN, Role.MONITOR), len(corpus.labeled.classes))
    hits = means.few_shot_hits(features(Role.TEST), 5, FEW_SHOT_DRAWS, seed)
    return float(hits.float().mean())


def topics(data: Path, out: Path) -> None:
    """Each seed draws another split too."""
    rows = []
    for seed in range(SEEDS):
        flags = ["--seed", seed, "--split_seed", seed, "--out", out / str(seed)]
        seconds = crl("--method", "quick_thoughts", "--data", data, *flags).seconds
        found = summary(out / str(seed))
        scores = [found[name] for name in ("fewshot/5", "untrained/fewshot/5", "probe/top1")]
        rows.append([*(100 * x for x in (*scores, tf_idf(data, seed))), seconds])
    names, rows = [*range(SEEDS), "mean"], [*rows, map(statistics.mean, zip(*rows, strict=True))]
    print_table(
        ["seed", "5-shot", "untrained", "linear probe", "TF-IDF, 5-shot", "seconds"],
        [[name, *(f"{x:.1f}" for x in row)] for name, row in zip(names, rows, strict=True)],
    )


def blocks(data: Path, out: Path) -> None:
    from crl_lightning.reporting.glossary import show

    bounds = ("temperature", "L_mu", "L_neq_block5", "L_neq", "lemma_bound", "CE", "CE_bound")
    names, rows = ["fewshot/1", "fewshot/5", "probe/top1", *(f"bound/best/{n}" for n in bounds)], []
    for size in (1, 2, 5):
        flags = ["--method.block_size", size, "--out", out / str(size)]
        crl("--method", "latent_class", "--data", data, *flags)
        found = summary(out / str(size))
        rows.append([size, *(show(found, name).partition(" ±")[0] for name in names)])
    print_table(["block", *names[:3], *bounds], rows)


def tokens_per_second(name: str, data: Path) -> float:
    """All train the default transformer on the same windows. Padding and marks do not count."""
    import torch
    import transformers

    from crl_lightning.data import UnlabeledDataModule, load_corpus
    from crl_lightning.networks import build_encoder

    corpus = load_corpus(data)
    encoder = build_encoder("transformer", texts=corpus.training_texts)
    module = UnlabeledDataModule(corpus, form=encoder.form)
    rows, view_loader = module.sampler.rows, module.view_loader
    windows = torch.from_numpy(
        view_loader.tokens.padded(view_loader.starts[rows], view_loader.starts[rows + 1])
    )
    length = float((windows >= 0).sum() / len(windows))
    if name == "crl":
        flags = ["--method", "masked", "--batch_size", BATCH, "--max_steps", STEPS]
        return length * logged_rate(WARMUP, "--data", data, *flags)

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__) -> None:
            times.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as out:
        encoder.backbone.save(Path(out), encoder.form)
        attention, times = "eager" if "eager" in name else "sdpa", []
        settings = {"bf16": "bf16" in name, "use_cpu": not torch.cuda.is_available()}
        settings |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
        trainer = transformers.Trainer(
            transformers.AutoModelForMaskedLM.from_pretrained(out, attn_implementation=attention),
            transformers.TrainingArguments(
                out, per_device_train_batch_size=BATCH, max_steps=STEPS // 4, **settings
            ),
            transformers.DataCollatorForLanguageModeling(
                transformers.AutoTokenizer.from_pretrained(out)
            ),
            [{"input_ids": ids[ids >= 0].tolist()} for ids in encoder.normalized(windows)],
            callbacks=[Clock()],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return length * BATCH * (len(times) - WARMUP) / (times[-1] - times[WARMUP - 1])


def adapt(data: Path, out: Path) -> None:
    """On a sample of the articles, since a CPU takes minutes to encode them all."""
    for path in random.Random(0).sample(sorted(data.glob("*/*.txt")), ADAPTED_DOCUMENTS):
        (out / "some" / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, out / "some" / path.parent.name)
    flags = ["--encoder", PRETRAINED, "--epochs", 1, "--out", out / "run"]
    flags += ["--train_layers", "all", "--keep", "end"]
    seconds = crl("--method", "masked", "--data", out / "some", *flags).seconds
    found, names = summary(out / "run"), ("health/perplexity", "health/filled", "fewshot/5")
    rows = [[name, *(f"{found[p + name]:.3f}" for p in ("untrained/", ""))] for name in names]
    print_table([f"{found['step']} steps, {seconds:.0f} s", "before", "after"], rows)


def private_memory(data: Path, out: Path) -> None:
    """Prints the process's own megabytes, mapped files apart, at three steps."""
    import crl_lightning
    from crl_lightning.callbacks import SeedEachStep

    def note(self, trainer, *_) -> None:
        if trainer.global_step in (50, 250, 450):
            kilobytes = re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]
            print(f"private {int(kilobytes) // 1000}")

    SeedEachStep.on_train_batch_end = note
    crl_lightning.pretrain(data=data, method="quick_thoughts", max_steps=450, out=out)


def memory(data: Path, out: Path) -> None:
    """The larger corpus has each article ten times, with its paragraphs in other orders."""
    rows = []
    for copies in (1, 10):
        folder, shuffler = out / f"corpus{copies}", random.Random(0)
        for path in data.glob("*/*.txt"):
            (folder / path.parent.name).mkdir(parents=True, exist_ok=True)
            paragraphs = path.read_text("cp1252", "replace").split("\n\n")
            for copy in range(copies):
                text = "\n\n".join([f"Copy {copy}.", *shuffler.sample(paragraphs, len(paragraphs))])
                (folder / path.parent.name / f"{copy}-{path.name}").write_text(text, "utf-8")
        done = run(__file__, "memory", folder, "--only", "crl")
        sizes = [f"{size} MB" for size in re.findall(r"private (\d+)", done.output)]
        rows.append([f"{copies}x", *sizes, f"{done.peak_gb:.2f} GB", f"{done.seconds:.0f} s"])
    print_table(["corpus", "step 50", "step 250", "step 450", "peak", "whole command"], rows)


def main() -> None:
    parts = {"topics": topics, "blocks": blocks, "adapt": adapt, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=[*parts, "speed"])
    parser.add_argument("data", type=Path, help="a folder of .txt files for each topic")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--only", choices=CONTESTANTS, help="print this contestant's figures alone")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as out:
        if arguments.only and arguments.part == "speed":
            print(tokens_per_second(arguments.only, arguments.data))
        elif arguments.only:
            private_memory(arguments.data, Path(out))
        elif arguments.part == "speed":
            rates = take_turns(CONTESTANTS, arguments.rounds, __file__, "speed", arguments.data)
            print_rates("masked", rates, "tokens")
        else:
            parts[arguments.part](arguments.data, Path(out))


if __name__ == "__main__":
    main()
