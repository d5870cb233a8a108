"""Writes a figure as SVG with its text as text, so that the browser draws letters that Matplotlib's font lacks.

Matplotlib can do that too, but only through a setting that would apply to the user's figures as well.
"""

# Matplotlib's SVG backend has no annotations.
# mypy: allow-untyped-calls
from __future__ import annotations

import io
from typing import Any

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.backends.backend_svg import RendererSVG
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font

_POINTS_PER_INCH = 72


class _Renderer(RendererSVG):
    def get_text_width_height_descent(self, s: str, prop: FontProperties, ismath: Any) -> Any:
        font = get_font(findfont(prop))
        measurable = "".join(letter if font.get_char_index(ord(letter)) else "W" for letter in s)
        return super().get_text_width_height_descent(measurable, prop, ismath)

    def draw_text(
        self, gc: Any, x: float, y: float, s: str, prop: Any, angle: float, ismath: Any = False, mtext: Any = None
    ) -> None:
        style = f"font: {prop.get_size_in_points():g}px 'DejaVu Sans', sans-serif; fill: {to_hex(gc.get_rgb())}"
        # With its length given, the text stays where it was laid out, whichever font the browser has.
        length = self.get_text_width_height_descent(s, prop, ismath)[0]
        place = f"translate({x:.2f} {y:.2f}) rotate({-angle:g})"
        self.writer.element("text", s, style=style, transform=place, textLength=f"{length:.2f}")


class _Canvas(FigureCanvasBase):
    """Has the figure's layout measure text with the renderer that will draw it."""

    renderer: _Renderer

    def get_renderer(self) -> _Renderer:
        return self.renderer


def svg_text(figure: Figure) -> str:
    """Draw a figure, which is of no other use afterwards."""
    figure.set_dpi(_POINTS_PER_INCH)
    width, height = figure.get_size_inches() * _POINTS_PER_INCH
    canvas = _Canvas(figure)
    canvas.renderer = _Renderer(width, height, text := io.StringIO())
    figure.draw(canvas.renderer)
    canvas.renderer.finalize()
    return text.getvalue()
