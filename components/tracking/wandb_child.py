"""Runs as the child process of `wandb_run`. It reads one run as JSON, and if it fails, prints why as its last line."""

import json
import signal
import sys
from typing import Any


def record(description: dict[str, Any]) -> None:
    """Sends wandb the run that `wandb_run.describe_run` described."""
    import wandb

    # What wandb gathers by itself would describe this process, not the render.
    settings = wandb.Settings(
        silent=True,
        console="off",
        disable_git=True,
        disable_code=True,
        x_disable_meta=True,
        x_disable_stats=True,
        x_disable_machine_info=True,
        x_save_requirements=False,
    )
    run = wandb.init(**description["init"], mode=description["mode"], settings=settings)
    for row in description["steps"]:
        run.log({f"step/{name}": value for name, value in row.items() if name != "step"}, step=row["step"])
    if description["clip"]:
        run.log({"clip": wandb.Video(description["clip"], format="mp4")})
    run.summary.update(description["summary"])
    run.finish(exit_code=description["exit_code"])


if __name__ == "__main__":
    signal.alarm(int(sys.argv[1]))  # ends a hang even if the parent was killed meanwhile
    try:
        record(json.load(sys.stdin))
    except Exception as error:
        print(" ".join(str(error).split())[:300].rstrip(".") or type(error).__name__, flush=True)
        sys.exit(1)
