"""The step between training and final scoring, which decides the weights that a run keeps."""

from crl_lightning.callbacks import Monitor
from crl_lightning.cluster import global_rank
from crl_lightning.config.schema import PretrainConfig
from crl_lightning.data.processes.progress import hidden_unless, shown_once
from crl_lightning.distributed import copy_from_rank_zero, gather_objects
from crl_lightning.engine.trainer import rank_device
from crl_lightning.engine.training import Training
from crl_lightning.evaluation.choice import SHARES, Choice, choose, choose_without_labels
from crl_lightning.evaluation.evaluator import Evaluation, monitored_rows
from crl_lightning.evaluation.features import collect, encode
from crl_lightning.methods import Method
from crl_lightning.networks.blending import Blends
from crl_lightning.runs.checkpoint import CHECKPOINT
from crl_lightning.runs.kept import save_kept


def keep_best(training: Training[PretrainConfig, Method], step: int, monitor: Monitor) -> Choice:
    """Choose the weights, and put them into the encoder and the checkpoint. Every rank calls this.

    The candidates are scored on the monitor's sample, whether or not the monitor was turned on.
    """
    config, corpus, writer = training.config, training.data.corpus, training.writer
    device = rank_device(training.hardware, config.trainer.workers)
    encoder = training.module.encoder.to(device.device)
    copy_from_rank_zero(encoder.buffers())
    blends, rows = Blends(encoder, writer.state.encoder.untrained), monitored_rows(corpus)
    batches = device.preload(corpus.labeled, rows, encoder.form)

    def evaluate(share: float) -> Evaluation:
        if share == 1 and monitor.evaluation is not None and monitor.evaluation.step == step:
            return monitor.evaluation
        encoder.load_state_dict(blends.at(share), strict=False)
        with device.precision():
            features = collect([encode(encoder, batch) for batch in batches])
        evaluation = Evaluation.of(step, features, corpus.labeled)
        evaluation.add_labeled(corpus, features, device.device)
        return evaluation

    if len(rows):
        with hidden_unless(config.trainer.progress):
            shares = shown_once((0.0, *SHARES), 1 + len(SHARES), "Choosing the weights to keep")
            candidates = {share: evaluate(share) for share in shares}
        choice = choose(candidates.pop(0.0), candidates)
    else:
        choice = choose_without_labels(monitor.verdict)
    choice = gather_objects(choice)[0]  # near a threshold, processes could round differently
    encoder.load_state_dict(kept := blends.at(choice.share), strict=False)
    if global_rank() == 0:
        save_kept(writer.folder / CHECKPOINT, choice.share, kept, blends.end)
    return choice
