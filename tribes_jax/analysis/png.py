"""A figure as PNG, whatever text its labels hold."""

import io
import warnings

from matplotlib.figure import Figure
from matplotlib.text import Text

from tribes_jax.terminal import visible


def to_png(figure: Figure, dpi: int) -> bytes:
    """A run's name may have letters that the font lacks, and bytes that are no letters at all."""
    for label in figure.findobj(Text):
        label.set_text(visible(label.get_text()))
    picture = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(picture, format="png", dpi=dpi)
    return picture.getvalue()
