"""ltood dashboard"""

import argparse
import json

from ltood.cli.usage import COMMANDS
from ltood.errors import InputError, require


def main(args: list[str]) -> None:
    parser = argparse.ArgumentParser("ltood dashboard", description=COMMANDS["dashboard"], allow_abbrev=False)
    parser.add_argument("--entity", required=True, help="the W&B team or user")
    parser.add_argument("--project", default="ltood", help="the W&B project (ltood)")
    parser.add_argument("--dry_run", "--dry-run", action="store_true", help="print the workspace and contact no server")
    options = parser.parse_args(args)

    from ltood.reporting.outputs import dashboard

    workspace = dashboard.build_workspace(options.entity, options.project)
    if options.dry_run:
        print(json.dumps(dashboard.serialise(workspace), indent=1))
        return

    from ltood.reporting.outputs.tracking import has_credentials, without_key

    try:
        require(has_credentials(), "there are no credentials; run `wandb login`, or try --dry_run")
        print(f"Workspace: {dashboard.save(workspace)}")
    except Exception as error:  # wandb raises many kinds
        raise InputError(f"W&B did not save the workspace: {without_key(error)}") from None
