"""This module finds the groups and options in the config folders, and what kind of thing each key is."""

from functools import cached_property
from pathlib import Path

import yaml
from hydra.core.object_type import ObjectType
from omegaconf import DictConfig, OmegaConf

from components.request.settings import RequestSettings, RunSettings
from components.system.errors import RequestError
from components.system.fields import PLAIN, Kind, kind_within
from components.system.files import user_path
from pipelines.config.hydra_internals import CONFIG_NAME, open_loader, option_file
from pipelines.config.instantiation import import_target
from pipelines.config.overrides import ROOT, Tree, register_resolvers

SHIPPED_FOLDER = ROOT / "conf"


def _shipped_groups() -> tuple[str, ...]:
    defaults = yaml.load((SHIPPED_FOLDER / f"{CONFIG_NAME}.yaml").read_text(), yaml.CSafeLoader)["defaults"]
    return tuple(group for entry in defaults if isinstance(entry, dict) for group in entry if "/" not in group)


SHIPPED_GROUPS = _shipped_groups()  # Every job has one option of each.
# These say how a run is carried out or measured, and not what it makes. A replay takes them afresh.
CIRCUMSTANCE_GROUPS = ("logger", "scores", "pipeline", "experiment")


class ConfigFolders:
    """Stands for the shipped folder, a user's `--config-dir`, and any that `hydra.searchpath` adds."""

    def __init__(self, config_dir: str | None, search_path: tuple[str, ...]) -> None:
        """Opens the folders. `search_path` holds the overrides that set `hydra.searchpath`."""
        register_resolvers()
        self.config_dir, self.search_path = config_dir and str(user_path(config_dir)), search_path
        if self.config_dir and not Path(self.config_dir).is_dir():
            raise RequestError(f"--config-dir {config_dir} is not a folder.")
        self.loader = open_loader(str(SHIPPED_FOLDER), self.config_dir)
        self._option_nodes: dict[str, list[Tree]] = {}

    @cached_property
    def groups(self) -> tuple[str, ...]:
        """Names the shipped groups, and then the user's."""
        found = self._listed("", ObjectType.GROUP)
        return *SHIPPED_GROUPS, *(group for group in found if group not in (*SHIPPED_GROUPS, "hydra", "_dummy_"))

    def options(self, group: str) -> list[str]:
        return self._listed(group, ObjectType.CONFIG)

    def kind_of(self, key: str) -> Kind:
        """Returns what the key's field says of it, in whichever option of its group has that field."""
        group, *path = key.split(".")
        if group not in self.groups:
            return kind_within(RequestSettings, [group, *path]) | kind_within(RunSettings, [group, *path])
        kind = PLAIN
        # A quantization's class is not imported before it is needed, since it brings a tensor framework with it.
        for node in self._nodes_of(group) if path and group != "quantization" else ():
            if node.get("_target_"):
                kind |= kind_within(import_target(node["_target_"]), path)
            for stage in filter(None, node.get("stages", {}).values()):  # a pipeline hands its own keys to its stages
                for argument in (name for name, value in stage.items() if value == f"${{{key}}}"):
                    kind |= kind_within(import_target(stage.get("_target_")), [argument])
        return kind

    def _listed(self, parent: str, kind: ObjectType) -> list[str]:
        config_name = CONFIG_NAME if self.search_path else None  # with a name, Hydra parses that file for each call
        return self.loader.get_group_options(parent, kind, config_name, list(self.search_path))

    def _nodes_of(self, group: str) -> list[Tree]:
        """Returns each option's own values. One that cannot be read or imported fails only when it is chosen."""
        if group not in self._option_nodes:
            nodes = (self._node_of(group, option) for option in self.options(group))
            self._option_nodes[group] = [node for node in nodes if node]
        return self._option_nodes[group]

    def _node_of(self, group: str, option: str) -> Tree | None:
        try:
            file = option_file(self.loader, group, option) or DictConfig({})
            content = OmegaConf.to_container(file)
            assert isinstance(content, dict)
            node: Tree = content.get(group, content)  # a file for the global package has its values under the group
            if node.get("_target_") and group != "quantization":
                import_target(node["_target_"])
        except (RequestError, yaml.YAMLError, ValueError, OSError):
            return None
        return node
