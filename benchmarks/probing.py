"""The probe and kNN beside scikit-learn, extraction beside the bare model, and streaming.

python benchmarks/probing.py linear A.npz B.npz ...   # files of `crl embed`, with labels
python benchmarks/probing.py knn A.npz                # of 60,000 rows
python benchmarks/probing.py streaming A.npz
python benchmarks/probing.py extraction FOLDER --encoder resnet18 --image_size 32
"""

import argparse
import re
import statistics
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from common import per_second, print_table
from sklearn import linear_model, metrics, model_selection, neighbors, pipeline, preprocessing

from crl_lightning.config.hardware import Hardware
from crl_lightning.config.schema import TrainerConfig
from crl_lightning.data import LabeledDataModule, load_corpus
from crl_lightning.data.decoding import on_disk
from crl_lightning.data.indexing.embeddings import read_embeddings
from crl_lightning.data.modules.labeled import scoring_batch_size
from crl_lightning.data.splitting.record import Role
from crl_lightning.engine.process import quiet_lightning, reusing_memory
from crl_lightning.engine.trainer import make_trainer
from crl_lightning.evaluation.accuracy import hits_of
from crl_lightning.evaluation.embeddings import Embeddings
from crl_lightning.evaluation.features import Features
from crl_lightning.evaluation.linear import LogisticRegression
from crl_lightning.evaluation.neighbors import KNN_NEIGHBORS, KNN_TEMPERATURE, knn_hits
from crl_lightning.evaluation.probing import DEFAULT_PENALTY, PENALTIES, fit_probe
from crl_lightning.methods import LinearProbe
from crl_lightning.networks import ImageSpec, build_encoder

CPU, ROUNDS = torch.device("cpu"), 3
FEW_ROWS = 5000  # up to here scikit-learn is tuned by cross-validation


def anonymous_bytes() -> int:
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measured(work: Callable[[], object]) -> tuple[object, float, float]:
    """Its result, its seconds, and the most gigabytes that it added, mapped files apart."""
    sizes, done = [anonymous_bytes()], threading.Event()

    def evaluator() -> None:
        while not done.wait(0.02):
            sizes.append(anonymous_bytes())

    threading.Thread(target=evaluator).start()
    started = time.perf_counter()
    try:
        return work(), time.perf_counter() - started, (max(sizes) - sizes[0]) / 1e9
    finally:
        done.set()


def scikit_learn(train: Features, monitor: Features, test: Features) -> tuple[float, float]:
    """The seconds of our own sweep and refit, and the test accuracy when tuned for accuracy."""
    started = time.perf_counter()
    x, y = (torch.cat(parts).numpy() for parts in zip(train[:2], monitor[:2], strict=True))
    scaler, count = preprocessing.StandardScaler().fit(x), len(train.labels)
    scaled = scaler.transform(x)
    model = linear_model.LogisticRegression(max_iter=2000, warm_start=True)
    losses, accuracies, solutions, seconds = [], [], [], None

    def refitted(place: int) -> linear_model.LogisticRegression:
        final = linear_model.LogisticRegression(max_iter=2000, warm_start=True)
        final.coef_, final.intercept_ = solutions[place]
        return final.set_params(C=1 / (PENALTIES[place] * len(y))).fit(scaled, y)

    for place, penalty in enumerate(PENALTIES):
        model.set_params(C=1 / (penalty * count)).fit(scaled[:count], y[:count])
        solutions.append((model.coef_.copy(), model.intercept_.copy()))
        chances = model.predict_proba(scaled[count:])
        losses.append(metrics.log_loss(y[count:], chances, labels=model.classes_))
        accuracies.append(model.score(scaled[count:], y[count:]))
        if seconds is None and (losses[-1] > min(losses) or penalty == PENALTIES[-1]):
            refitted(int(np.argmin(losses)))
            seconds = time.perf_counter() - started
        if seconds is not None and place >= np.argmax(accuracies) + 2:
            break
    if len(y) > FEW_ROWS:
        tuned = pipeline.make_pipeline(scaler, refitted(int(np.argmax(accuracies))))
    else:
        steps = pipeline.make_pipeline(scaler, linear_model.LogisticRegression(max_iter=2000))
        grid = {"logisticregression__C": [1 / (penalty * len(y)) for penalty in PENALTIES]}
        tuned = model_selection.GridSearchCV(steps, grid).fit(x, y)
    return seconds, tuned.score(test.values.numpy(), test.labels.numpy())


def linear(files: list[Path]) -> None:
    rows = []
    for path in files:
        file = Embeddings.split(read_embeddings(path), 0, as_declared=True)
        corpus, tuning = file.corpus, (Role.MONITOR, Role.VALIDATION)
        both, train, monitor, test = (
            file.features(corpus.rows(*roles))
            for roles in ([Role.TRAIN, *tuning], [Role.TRAIN], tuning, [Role.TEST])
        )
        fitted, ours, _ = measured(lambda c=corpus, f=both: fit_probe(c, f, CPU))
        theirs, accuracy = scikit_learn(train, monitor, test)
        own = float(hits_of(fitted.head, test).double().mean())
        shape = f"{len(both.rows):,} x {both.values.shape[1]}, {len(corpus.labeled.classes)}"
        speeds = [f"{ours:.1f} s", f"{theirs:.1f} s", f"{theirs / ours:.1f}x"]
        rows.append([path.stem, shape, f"{own:.2%}", f"{accuracy:.2%}", *speeds])
    print_table(
        ["", "rows x width, classes", "crl", "scikit-learn", "crl", "scikit-learn", ""], rows
    )


def shuffled(path: Path) -> Features:
    arrays = np.load(path)
    values, labels = (torch.from_numpy(arrays[name]) for name in ("embeddings", "labels"))
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return Features(values[order], labels[order], torch.arange(len(labels)))


def knn(path: Path) -> None:
    features = shuffled(path)
    train, test = (
        features.select(mask) for mask in (features.rows < 50_000, features.rows >= 50_000)
    )

    def theirs(metric: str, similarity: Callable[[np.ndarray], np.ndarray]) -> float:
        x, queries = (preprocessing.normalize(part.values.numpy()) for part in (train, test))
        model = neighbors.KNeighborsClassifier(
            KNN_NEIGHBORS,
            metric=metric,
            algorithm="brute",
            weights=lambda distance: np.exp((similarity(distance) - 1) / KNN_TEMPERATURE),
        )
        return model.fit(x, train.labels.numpy()).score(queries, test.labels.numpy())

    contestants = {
        "crl": lambda: float(knn_hits(train, test).mean()),
        "scikit-learn, cosine": lambda: theirs("cosine", lambda d: 1 - d),
        "scikit-learn, Euclidean": lambda: theirs("euclidean", lambda d: 1 - d**2 / 2),
    }
    rounds = [[measured(work) for work in contestants.values()] for _ in range(ROUNDS)]
    rows = []
    for name, results in zip(contestants, zip(*rounds, strict=True), strict=True):
        accuracy, seconds, memory = zip(*results, strict=True)
        rows.append([name, f"{accuracy[0]:.2%}", f"{statistics.median(seconds):.2f} s"])
        rows[-1].append(f"{max(memory):.2f} GB")
    print_table(["", "accuracy", "time", "added memory"], rows)


def streaming(path: Path) -> None:
    """A solve and a kNN search on the file's rows, and on ten noisy copies of them."""
    features, rows = shuffled(path), []
    (count, width), classes = features.values.shape, int(features.labels.max()) + 1

    def work(copies: int) -> float:
        values, generator = (
            on_disk.allocate(copies * count, width),
            torch.Generator().manual_seed(0),
        )
        for part in values.split(count):
            part.normal_(0, 0.01, generator=generator).add_(features.values)
        train = Features(values, features.labels.repeat(copies), torch.arange(len(values)))
        test = features.select(features.rows < 10_000)
        knn_hits(train, test)
        head = LogisticRegression(train, classes).solve(DEFAULT_PENALTY)
        return float(hits_of(head, test).double().mean())

    for copies, share in ((1, 1.0), (10, 1.0), (10, 0.002)):
        on_disk.MEMORY_SHARE = share
        accuracy, seconds, memory = measured(lambda n=copies: work(n))
        place = "in memory" if share == 1 else "streamed"
        rows.append([f"{copies * count:,}, {place}", f"{accuracy:.2%}", f"{seconds:.1f} s"])
        rows[-1].append(f"{memory:.2f} GB")
    print_table(["rows", "accuracy", "time", "added memory"], rows)


def extraction(folder: Path, name: str, size: int, images: int) -> None:
    """`Trainer.test` of the probe over so many of the folder's images, repeated if they are few."""
    corpus, hardware = load_corpus(folder, folder), Hardware.choose(1, TrainerConfig())
    order = np.resize(np.arange(len(corpus.labeled)), images)
    data_index, pictures = corpus.labeled, corpus.labeled.images
    pixels = None if pictures.pixels is None else pictures.pixels[order]
    pictures = replace(
        pictures, indices=pictures.indices[order], sizes=pictures.sizes[order], pixels=pixels
    )
    data_index = replace(data_index, inputs=pictures, labels=data_index.labels[order])
    corpus = replace(corpus, labeled=data_index, roles=np.full(images, Role.TEST))
    data = LabeledDataModule(corpus, image_size=size)
    probe, trainer = (
        LinearProbe(build_encoder(name, size), len(data.classes)),
        make_trainer(hardware),
    )
    probe.classes, device = data.classes, trainer.strategy.root_device
    batch = torch.rand(scoring_batch_size(ImageSpec(size)), 3, size, size, device=device)
    batch = batch.contiguous(memory_format=torch.channels_last)

    def bare() -> int:
        with torch.inference_mode(), trainer.precision_plugin.forward_context():
            return len(probe.encoder.backbone.to(device)(batch).cpu())

    def ours() -> int:
        trainer.test(probe, data, verbose=False)
        return len(probe.test_features.rows)

    rates = [[per_second(bare, 2, 5), per_second(ours, 0, 1)] for _ in range(ROUNDS)]
    model, found = map(statistics.median, zip(*rates, strict=True))
    row = [
        f"{name}, {size} px, {folder.name}",
        f"{found:,.0f}",
        f"{model:,.0f}",
        f"{found / model:.0%}",
    ]
    print_table(["images a second", "crl", "bare model", ""], [row])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["linear", "knn", "streaming", "extraction"])
    parser.add_argument("paths", type=Path, nargs="+")
    parser.add_argument("--encoder", default="resnet18")
    parser.add_argument("--image_size", type=int, default=32)
    parser.add_argument("--images", type=int, default=4096)
    arguments = parser.parse_args()
    if arguments.part == "linear":
        linear(arguments.paths)
    elif arguments.part == "extraction":
        with quiet_lightning(), reusing_memory():
            extraction(
                arguments.paths[0], arguments.encoder, arguments.image_size, arguments.images
            )
    else:
        {"knn": knn, "streaming": streaming}[arguments.part](arguments.paths[0])


if __name__ == "__main__":
    main()
