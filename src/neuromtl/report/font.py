"""The figures' font, as a subset of common characters.

matplotlib parses the whole font for every PDF, to embed the glyphs in use. With the 6,000 glyphs of DejaVu Sans,
that takes as long as drawing the figure.
"""

from functools import cache
from pathlib import Path

import matplotlib
from matplotlib import font_manager

from neuromtl.files import write_atomically

FULL_FAMILY = "DejaVu Sans"
SUBSET_FAMILY = "DejaVu Sans Basic"
#: Latin-1, an ellipsis and a minus sign.
CHARACTERS = [*range(0x20, 0x7F), *range(0xA0, 0x100), 0x2026, 0x2212]
#: The IDs of the family and the typographic family in an OpenType ``name`` table.
FAMILY_NAME_IDS = (1, 16)


@cache
def load_font_families() -> list[str]:
    """Register a cached subset of DejaVu Sans. Return the families ``[subset, full]``, or ``[full]`` if it fails."""
    path = Path(matplotlib.get_cachedir()) / f"neuromtl-basic-{matplotlib.__version__}.ttf"
    try:
        if not path.is_file():
            _write_subset_font(path)
        font_manager.fontManager.addfont(path)
    except (OSError, RuntimeError):
        # The cache is not writable, or FreeType cannot read the cached file.
        return [FULL_FAMILY]
    return [SUBSET_FAMILY, FULL_FAMILY]


def _write_subset_font(path: Path) -> None:
    from fontTools import subset

    options = subset.Options(glyph_names=True, notdef_outline=True, legacy_kern=True)
    options.drop_tables += ["FFTM", "MATH"]
    subsetter = subset.Subsetter(options)
    subsetter.populate(unicodes=CHARACTERS)
    with subset.load_font(Path(matplotlib.get_data_path()) / "fonts/ttf/DejaVuSans.ttf", options) as font:
        subsetter.subset(font)
        for record in font["name"].names:
            if record.nameID in FAMILY_NAME_IDS:
                record.string = SUBSET_FAMILY
        with write_atomically(path) as temporary:
            font.save(temporary)
