"""Pagination of a section over batches of tasks, since one figure shows at most ``MAX_TASKS_PER_FIGURE``."""

import base64
from collections.abc import Iterator
from dataclasses import replace

from neuromtl.report import drawing
from neuromtl.report.blocks import BatchMarker, Block, CollapsibleGroup, FigureBlock, ImageBlock
from neuromtl.report.reading import Run
from neuromtl.report.sections import Section


def paginate_section(run: Run, section: Section) -> list[Block]:
    """Return the report elements that ``section`` yields for ``run``, per four tasks if it yields a ``BatchMarker``.

    Each figure is saved and replaced by its image at once, so that many tasks' figures are never in memory together.
    """
    first_blocks = [_render_figure(run, block) for block in section(run)]
    if BatchMarker() not in first_blocks:
        return first_blocks
    marker_index = first_blocks.index(BatchMarker())
    del first_blocks[marker_index]
    batches = run.split_into_batches()
    groups = []
    for batch in batches[1:]:
        if blocks := [_render_figure(run, block) for block in _build_new_blocks(batch, section, first_blocks)]:
            names = ", ".join(drawing.shorten_label(task.name) for task in batch.batch_tasks)
            title = f"{_format_task_range(batch).capitalize()}: {names}"
            groups.append(CollapsibleGroup(title, blocks, is_open=len(batches) == 2))
    return [*first_blocks[:marker_index], *groups, *first_blocks[marker_index:]]


def _format_task_range(batch: Run) -> str:
    last = batch.batch_start + len(batch.batch_tasks)
    return f"tasks {batch.batch_start + 1} to {last}" if len(batch.batch_tasks) > 1 else f"task {last}"


def _build_new_blocks(batch: Run, section: Section, first_blocks: list[Block]) -> Iterator[Block]:
    """Yield ``section``'s elements for ``batch`` that are not in ``first_blocks``, with unique figure file names."""
    for block in section(batch):
        # A name that ends in its task's number is already unique.
        if isinstance(block, FigureBlock) and not block.name[-1].isdigit():
            yield replace(block, name=f"{block.name}_{_format_task_range(batch).replace(' ', '_')}")
        elif block not in (BatchMarker(), *first_blocks):
            yield block


def _render_figure(run: Run, block: Block) -> Block:
    """Save a ``FigureBlock`` in ``figures/`` and return its ``ImageBlock``. Return any other ``block`` unchanged."""
    if not isinstance(block, FigureBlock):
        return block
    png = drawing.save_figure(block.figure, run.directory.path / "figures" / block.name)
    return ImageBlock(block.name, base64.b64encode(png).decode(), block.figure.get_figwidth(), block.caption)
