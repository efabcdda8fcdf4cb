"""``report.html``: one self-contained page for a study, an evaluation or a comparison."""

import base64
import hashlib
from importlib.resources import files

from neuromtl.files import write_text
from neuromtl.report.blocks import Block, Table
from neuromtl.report.checklist.section import build_checklist_section, create_checklist_rows, write_checklist
from neuromtl.report.reading import Run
from neuromtl.report.sections import format_title, select_sections
from neuromtl.study.design import COMPONENT_GROUPS
from neuromtl.study.run_folder import RunFolder


def write_report(folder: RunFolder) -> None:
    """Write ``report.html``, and ``figures/`` if it has scores, in the finished run ``folder``, unless it exists."""
    path = folder.path / "report.html"
    if path.exists():
        return
    run = Run(folder)
    sections = select_sections(run).items()
    if not run.has_scores:
        write_text(path, _render_html(run, {heading: list(section(run)) for heading, section in sections}))
        return
    # These import matplotlib, which is slow and is not needed for a report without figures.
    from neuromtl.report.drawing import use_figure_style
    from neuromtl.report.paging import paginate_section

    with use_figure_style():
        blocks = {heading: paginate_section(run, section) for heading, section in sections}
    if run.tasks:
        checklist = create_checklist_rows(run, [heading for heading in blocks if blocks[heading]])
        write_checklist(run, checklist)
        blocks["Checklist"] = build_checklist_section(checklist)
    write_text(path, _render_html(run, blocks))


def _render_html(run: Run, sections: dict[str, list[Block]]) -> str:
    from jinja2 import Environment, StrictUndefined

    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(files("neuromtl.report").joinpath("page.jinja").read_text("utf-8"))
    script = ""
    if any(isinstance(block, Table) and block.is_sortable for blocks in sections.values() for block in blocks):
        script = files("neuromtl.report").joinpath("sort.js").read_text("utf-8")
    return template.render(
        title=format_title(run),
        design=" ".join(f"{key}={run.config[key]['name']}" for key in COMPONENT_GROUPS if key in run.config),
        sections={heading: blocks for heading, blocks in sections.items() if blocks},
        script=script,
        # The page's content security policy allows only the script with this digest.
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        versions=run.config["provenance"]["versions"],
    )
