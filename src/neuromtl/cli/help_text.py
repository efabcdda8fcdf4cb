"""The options of each group, read from the config files for ``--help`` and error messages."""

import textwrap
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf

from neuromtl.configs import list_option_names
from neuromtl.errors import InputError

LINE_LENGTH = 110
#: Where the second column starts in ``conf/hydra/help``.
INDENT = " " * 20


def register_resolvers(conf: Path) -> None:
    def list_files(group: str) -> list[Path]:
        return sorted((conf / group).glob("[!_]*.yaml"))

    def format_options(group: str) -> str:
        names = ", ".join(path.stem for path in list_files(group))
        return f"\n{INDENT}".join(textwrap.wrap(names, LINE_LENGTH - len(INDENT)))

    def format_descriptions(group: str) -> str:
        return "\n".join(f"  {path.stem:<22} {_read_first_comment(path)}" for path in list_files(group))

    OmegaConf.register_resolver("options", format_options, replace=True)
    OmegaConf.register_resolver("described", format_descriptions, replace=True)


def parse_selected_options(conf: Path, arguments: list[str]) -> list[tuple[str, str]]:
    """Return a (config group, option) pair per choice in ``arguments``; raise InputError if one is not a name."""
    selected = []
    for argument in arguments:
        group = argument.partition("=")[0].lstrip("+")
        if "=" in argument and group.isidentifier() and (conf / group).is_dir():
            try:
                override = OverridesParser.create().parse_override(argument)
            except HydraException:
                continue
            values = list(override.sweep_iterator()) if override.is_discrete_sweep() else [override.value()]
            accepts_list = group == "callbacks"
            if accepts_list:
                values = [item for value in values for item in (value if isinstance(value, list) else [value])]
            if not all(isinstance(value, str | QuotedString) for value in values):
                names = ", ".join(list_option_names(group))
                expected = "one or a list" if accepts_list else "one"
                raise InputError(f"{argument}: {group} takes {expected} of {names}.")
            selected += [(group, getattr(value, "text", str(value))) for value in values]
    return selected


def check_cohort_named(arguments: list[str]) -> None:
    """Raise InputError if ``arguments`` set ``data.KEY=`` (not ``+data.KEY=``) without ``data=`` or ``experiment=``."""
    keys = [argument.partition("=")[0] for argument in arguments]
    named = {"data", "experiment"} & {key.lstrip("+") for key in keys}
    if not named and (data_keys := [key for key in keys if key.startswith("data.")]):
        raise InputError(
            f"{data_keys[0]} is set, but no cohort is selected. For your files add data=table, as in "
            f"data=table data.table=new.tsv 'data.files=new/*.tsv'. For the run's cohort, write +{data_keys[0]}=..."
        )


def _read_first_comment(path: Path) -> str:
    lines = path.read_text(encoding="utf-8").splitlines()
    return next((line[2:] for line in lines if line.startswith("# ") and "@package" not in line), "")
