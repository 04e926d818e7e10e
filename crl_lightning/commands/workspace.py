"""`crl workspace`."""

from crl_lightning.errors import UserError, require
from crl_lightning.global_state import keeping_global_state
from crl_lightning.reporting import terminal, tracking
from crl_lightning.reporting.workspace import build_workspace


@keeping_global_state()
def workspace(
    project: str | None = None, entity: str | None = None, name: str = "Contrastive pretraining"
) -> str:
    """Publish the W&B workspace as a new saved view of a project, and return its address.

    Args:
        project: The project; by default the one that runs log to.
        entity: The team; by default your own.
        name: The view's name.
    """
    wandb = tracking.import_wandb()
    require(
        tracking.choose_mode("online") == "online",
        "Publishing needs a W&B account and a connection. Run wandb login first.",
    )
    defaults = wandb.setup().settings
    project = project or defaults.project or tracking.PROJECT
    try:
        entity = entity or defaults.entity or wandb.Api().default_entity
        require(entity, "Your W&B account has no default team. Give --entity.")
        url = build_workspace(str(entity), project, name).save().url
    except UserError:
        raise
    except Exception as error:  # the client has no one class for what a server refuses
        raise UserError(
            f"W&B did not save the workspace: {' '.join(str(error).split())}\n"
            "Check --project, --entity and --name. A project exists once a run has logged to it."
        ) from error
    terminal.say(f"Published {url}")
    return url
