"""The default batch size, and the sizes that a job's data and processes allow."""

from crl_lightning.data.indexing.images import Images
from crl_lightning.errors import require

_SMALLEST_DEFAULT, _STEPS_PER_EPOCH_WANTED = 16, 5
_LARGEST_DEFAULT = 4096  # SimCLR's; a larger batch gains nothing in as many epochs
_SMALLEST_BUSY_SHARE = 32
_FEWEST_A_PROCESS = 2  # for BatchNorm, and for a loss without negatives from other processes


def default_batch_size(
    examples: int, ranks: int = 1, largest: int = Images.largest_batch, accelerator: str = "cpu"
) -> int:
    """Return `largest` for each GPU, or for all CPUs, halved until an epoch has 5 steps."""
    shares = 1 if accelerator == "cpu" else ranks
    size = largest
    while size > _SMALLEST_BUSY_SHARE and size * shares > _LARGEST_DEFAULT:
        size //= 2
    size *= shares
    while size > _SMALLEST_DEFAULT and size * _STEPS_PER_EPOCH_WANTED > examples:
        size //= 2
    return max(_FEWEST_A_PROCESS, min(size, examples) // ranks) * ranks


def check_batch_size(size: int, examples: int, ranks: int, noun: str, flag: str) -> None:
    """Refuse a batch that the data cannot fill or the ranks share, and advise one that fits."""
    require(
        examples >= _FEWEST_A_PROCESS * ranks,
        f"{examples} training {noun} are too few for {ranks} processes, which need "
        f"{_FEWEST_A_PROCESS} each. Use --devices {examples // _FEWEST_A_PROCESS} or fewer.",
    )
    fitting = max(_FEWEST_A_PROCESS, min(size, examples) // ranks) * ranks
    require(
        size <= examples,
        f"The batch of {size} is larger than the {examples} training {noun}. Use {flag} {fitting}.",
    )
    require(
        size == fitting,
        f"The batch of {size} does not give {ranks} process(es) equal shares of "
        f"{_FEWEST_A_PROCESS} or more. Use {flag} {fitting}, or, as a resumed run must, a number "
        "of devices that divides the batch.",
    )
