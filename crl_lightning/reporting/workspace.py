"""The W&B workspace, which shows the report's charts during training."""

from typing import Any

from crl_lightning.reporting import glossary
from crl_lightning.reporting.tracking import STEP

_FINAL = {
    "probe/top1": "Linear probe, top-1",
    "untrained/probe/top1": "Linear probe, untrained",
    "certificate/top1_error": "Certified top-1 error, at most",
    "bound/best/lemma_bound": "Bound on pairs of classes, best temperature",
}


def build_workspace(entity: str, project: str, name: str) -> Any:
    """Return a `wandb_workspaces` view, which the caller must save."""
    import wandb_workspaces.reports.v2 as panels  # slow to import
    import wandb_workspaces.workspaces as workspaces

    def plot(curves: glossary.Curves) -> Any:
        lines = [*curves.lines, *([curves.chance] if curves.chance else [])]
        return panels.LinePlot(
            title=curves.title,
            x=STEP,
            y=[*lines],
            title_x="step",
            title_y=curves.unit,
            range_y=curves.span,
        )

    sections = [
        workspaces.Section(name=title, panels=[plot(curves) for curves in charts], is_open=True)
        for title, charts in glossary.CURVES.items()
    ]
    final: Any = [panels.ScalarChart(title=title, metric=name) for name, title in _FINAL.items()]
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name=name,
        sections=[*sections, workspaces.Section(name="Final results", panels=final, is_open=True)],
        settings=workspaces.WorkspaceSettings(x_axis=STEP),
        runset_settings=workspaces.RunsetSettings(pinned_columns=["summary:verdict"]),
    )
