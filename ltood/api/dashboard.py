"""`ltood.dashboard`: the saved W&B workspace."""

import json

from ltood.errors import InputError, require


def dashboard(*, entity: str, project: str = "ltood", dry_run: bool = False) -> str:
    """Create the W&B workspace, or replace the one that an earlier call made.

    Args:
        entity: The W&B team or user.
        project: The W&B project.
        dry_run: Give the workspace as JSON, and contact no server.

    Returns:
        The workspace's URL, or in a dry run its JSON.
    """
    from ltood.reporting.outputs import workspace

    built = workspace.build_workspace(entity, project)
    if dry_run:
        return json.dumps(workspace.serialise(built), indent=1)

    from ltood.reporting.outputs.tracking import has_credentials, without_key

    try:
        require(has_credentials(), "there are no credentials; run `wandb login`, or try --dry_run")
        return workspace.save(built)
    except Exception as error:  # wandb raises many kinds
        raise InputError(f"W&B did not save the workspace: {without_key(error)}") from None
