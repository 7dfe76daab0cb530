"""This module runs a sweep's jobs in other processes, through the launcher that Hydra's config names."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import cast

from omegaconf import DictConfig, OmegaConf

from pipelines.config.composer import Composer, hydra_overrides
from pipelines.config.hydra_internals import CONFIG_NAME, application
from pipelines.config.overrides import Tree, to_override, without

POLL_SECONDS = 0.5
Task = Callable[[], object]


@dataclass(frozen=True)
class Launcher:
    composer: Composer
    overrides: list[str]  # those that choose and configure it

    @staticmethod
    def of(composer: Composer, overrides: Sequence[str], folder: Path) -> "Launcher | None":
        """Returns the launcher that the config names, or None if the jobs run in this process."""
        chosen = [*without(["hydra.sweep.dir"], hydra_overrides(overrides)), to_override("hydra.sweep.dir", folder)]
        launcher = Launcher(composer, chosen)
        return None if launcher.config["_target_"].endswith(".BasicLauncher") else launcher

    @property
    def config(self) -> Tree:
        """Returns the launcher's settings, resolved."""
        composed = self.composer.composed(tuple(self.overrides))
        whole = OmegaConf.create(composed.tree | {"hydra": composed.hydra})
        return cast(Tree, OmegaConf.to_container(whole.hydra.launcher, resolve=True))

    def run(self, tasks: Sequence[Task], gpus: Sequence[int], while_waiting: Callable[[], None]) -> None:
        """Runs the tasks and waits for them. `gpus` has the number of GPUs that each one uses."""
        if not tasks:
            return
        let_other_processes_find_the_code()
        if "submitit" in self.config["_target_"]:
            self._submit(tasks, gpus, while_waiting)
        else:
            numbers = ["hydra.sweeper.params=null", "hydra.sweep.subdir=.", f"+task_number=range({len(tasks)})"]
            task = partial(_run_numbered, tasks)
            application(self.composer.folders.loader).multirun(CONFIG_NAME, task, self.overrides + numbers, False)

    def _submit(self, tasks: Sequence[Task], gpus: Sequence[int], while_waiting: Callable[[], None]) -> None:
        """Uses Submitit itself, since Hydra's plugin stops waiting at the first lost job and cancels none."""
        import submitit
        from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf

        config, common = self.config, set(OmegaConf.structured(BaseQueueConf))
        cluster = "local" if config.pop("_target_").endswith("LocalLauncher") else "slurm"
        config = {key if key in common else f"{cluster}_{key}": value for key, value in config.items()}
        timeouts = {key: config.pop(key) for key in config.keys() & {"slurm_max_num_timeout"}}
        executor = submitit.AutoExecutor(config.pop("submitit_folder"), cluster, **timeouts)
        # A cluster that counts GPUs in another way is left to the user's own setting.
        counts_gpus = cluster == "slurm" and not (config.get("slurm_gres") or config.get("slurm_gpus_per_task"))
        pending: list[submitit.Job[None]] = []
        try:
            for count in sorted(set(gpus)):
                more = {"gpus_per_node": count} if counts_gpus and count > (config["gpus_per_node"] or 1) else {}
                executor.update_parameters(**config | more)
                pending += executor.submit_array(
                    [_Requeued(task) for task, needed in zip(tasks, gpus, strict=True) if needed == count]
                )
            while pending := [job for job in pending if not job.done()]:
                while_waiting()
                time.sleep(POLL_SECONDS)
        finally:
            with ThreadPoolExecutor(16) as pool:
                pool.map(lambda job: job.cancel(check=False), pending)


def let_other_processes_find_the_code() -> None:
    """Puts the code on PYTHONPATH, since a launcher's processes may start in any folder."""
    top_folder = Path(__file__).resolve().parents[__name__.count(".")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(top_folder), os.environ.get("PYTHONPATH"))))


@dataclass(frozen=True)
class _Requeued:
    """Submitit puts a task with a `checkpoint` back in the queue when it is pre-empted or times out."""

    task: Task

    def __call__(self) -> None:
        self.task()

    def checkpoint(self) -> object:
        import submitit

        return submitit.helpers.DelayedSubmission(self)


def _run_numbered(tasks: Sequence[Task], config: DictConfig) -> None:
    tasks[config.task_number]()
