"""kiln doctor"""

import json
from dataclasses import asdict

import typer

from kiln.cli import common


def doctor(as_json: common.Json = False) -> None:
    """Say what this machine lacks for a build, and how to get it. Exits 1 if nothing can build."""
    from kiln.host.doctor import can_build, examine

    findings = examine()
    ready = can_build(findings)
    if as_json:
        print(json.dumps({"ready": ready, "checks": [*map(asdict, findings)]}, indent=2))
    else:
        for finding in findings:
            print(f"{'ok' if finding.ok else 'missing':<9}{finding.name}: {finding.detail}")
            if finding.next_step:
                print(f"{'':<9}{finding.next_step}")
        print("This machine can build." if ready else "This machine cannot build yet.")
    raise typer.Exit(0 if ready else 1)
