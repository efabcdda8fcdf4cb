"""The style, layout helpers and file output that all figures use."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from neuromtl.files import write_atomically
from neuromtl.report.font import load_font_families
from neuromtl.statistics.results import Interval

#: Okabe and Ito's palette, which colour-blind readers can distinguish.
COLOURS = BLUE, RED, GREEN, PINK, ORANGE, SKY = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
GREY = "#6b7280"
#: The width of a two-column journal figure.
FIGURE_INCHES = 7.2
DPI = 200
STYLE = {
    # A dollar sign in a user's label must not start mathtext.
    "text.parse_math": False,
    "font.size": 8,
    "axes.titlesize": 9,
    "axes.titlelocation": "left",
    # A fixed height avoids measuring every tick label each time a title is drawn.
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.linewidth": 0.6,
    "axes.formatter.useoffset": False,
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelcolor": "black",
    "ytick.labelcolor": "black",
    "figure.constrained_layout.wspace": 0.06,
    "figure.constrained_layout.hspace": 0.05,
    "lines.linewidth": 1.3,
    "lines.markersize": 4,
    "legend.frameon": False,
    "legend.fontsize": 7.5,
    # Publishers reject Type 3 fonts.
    "pdf.fonttype": 42,
}


@contextmanager
def use_figure_style() -> Iterator[None]:
    """Apply ``STYLE`` instead of the user's matplotlibrc. Figures must be both built and saved in this context."""
    with style.context(["default", STYLE, {"font.family": load_font_families()}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def create_panels(count: int, row_inches: float) -> tuple[Figure, list[Axes]]:
    """Return a figure and its ``count`` axes, in a grid of up to two columns. Each row is ``row_inches`` high."""
    column_count = min(count, 2)
    row_count = -(-count // column_count)
    size = (FIGURE_INCHES if column_count > 1 else 0.62 * FIGURE_INCHES, row_count * row_inches)
    figure = Figure(size, DPI, layout="constrained")
    grid = figure.add_gridspec(row_count, column_count)
    for index in range(count):
        figure.add_subplot(grid[divmod(index, column_count)]).locator_params(nbins=5)
    return figure, figure.axes


def shorten_label(text: object, max_length: int = 26) -> str:
    """Return ``text`` on one line of at most ``max_length`` characters. The middle is elided, as suffixes differ."""
    line = " ".join(str(text).split())
    return line if len(line) <= max_length else f"{line[: max_length - 9]}…{line[-8:]}"


def label_rows(axes: Axes, labels: Sequence[object]) -> None:
    """Set ``labels``, shortened, as the y tick labels at 0, 1, ..., with the first at the top."""
    axes.set_yticks(range(len(labels)), [shorten_label(label) for label in labels])
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)


def draw_reference_line(axes: Axes, x: float) -> None:
    axes.axvline(x, color=GREY, linewidth=0.7, linestyle=":", zorder=0)


def draw_intervals(axes: Axes, rows: Sequence[tuple[str, Interval, str]], null: float, title: str, xlabel: str) -> None:
    """Draw a forest plot with a line at the value ``null``. Each of ``rows`` is a label, an interval and a colour."""
    labels, intervals, colours = zip(*rows, strict=True)
    values, lows, highs = np.array([(item.value, item.low, item.high) for item in intervals], float).T
    axes.hlines(range(len(rows)), lows, highs, colors=colours)
    axes.scatter(values, range(len(rows)), c=list(colours), zorder=3)
    label_rows(axes, labels)
    draw_reference_line(axes, null)
    axes.set(title=shorten_label(title), xlabel=xlabel)


def set_log_x_axis(axes: Axes) -> None:
    """Make the x axis logarithmic, with decimal labels because matplotlib's default labels need mathtext."""
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    if high < 8 * low:
        axes.xaxis.set_major_locator(MaxNLocator(4))
    else:
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 200 * low else (1,), numticks=8))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.xaxis.set_minor_locator(NullLocator())


def _skip_redundant_measurements(axes: Axes) -> None:
    """Exclude from the layout what cannot affect it, since positioning each part measures all ticks again."""
    for spine in axes.spines.values():
        spine.set_in_layout(False)
    for axis in (axes.xaxis, axes.yaxis):
        if not axis.get_label_text():
            axis.set_label_coords(0, 0)
            axis.label.set_visible(False)


def save_pdf(figure: Figure, stem: Path) -> None:
    for axes in figure.axes:
        _skip_redundant_measurements(axes)
    # The layout is computed once here. ``savefig`` would compute it for each format, with an extra draw.
    if engine := figure.get_layout_engine():
        engine.execute(figure)
        figure.set_layout_engine(None)
    with write_atomically(stem.with_suffix(".pdf")) as path:
        figure.savefig(path, metadata={"CreationDate": None})


def save_figure(figure: Figure, stem: Path) -> bytes:
    """Write ``figure`` to the path ``stem`` with the suffixes .pdf and .png, and return the PNG file's bytes."""
    # With a persistent canvas, the layout and the PNG use the same cache of text metrics.
    FigureCanvasAgg(figure)
    save_pdf(figure, stem)
    with write_atomically(stem.with_suffix(".png")) as path:
        figure.savefig(path, pil_kwargs={"compress_level": 3})
        return path.read_bytes()
