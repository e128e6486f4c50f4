"""Draws comparisons as bars, in SVG."""

import math
from html import escape

from measuring import Comparison

LABELS, PLOT, MARGIN, ROW = 400, 440, 48, 20
MET, MISSED = "#3b75af", "#d1802f"


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def upright(x: float, top: float, height: float, colour: str) -> str:
    return f'<path d="M{x:.0f} {top:.0f}v{height:.0f}" stroke="{colour}" stroke-width="1.5"/>'


def draw_ratios(comparisons: list[Comparison], title: str) -> str:
    most = math.ceil(max(max(comparison.ratio, comparison.target) for comparison in comparisons))
    unit, bottom = PLOT / most, MARGIN + ROW * len(comparisons)
    width, height = LABELS + PLOT + MARGIN, bottom + MARGIN
    marks = [f'<rect width="{width}" height="{height}" fill="white"/>']
    marks.append(text(LABELS, MARGIN - ROW, f"{title}. A black line is the target."))
    for multiple in range(most + 1):
        marks.append(upright(LABELS + multiple * unit, MARGIN, bottom - MARGIN, "#ddd"))
        marks.append(text(LABELS + multiple * unit, bottom + ROW, f"{multiple}x", "middle"))
    for index, comparison in enumerate(comparisons):
        top, ratio, target = MARGIN + ROW * index, comparison.ratio, comparison.target
        colour = MET if ratio >= target else MISSED
        marks.append(text(LABELS - 8, top + 14, comparison.work.replace(" | ", " · "), "end"))
        marks.append(
            f'<rect x="{LABELS}" y="{top + 4}" width="{ratio * unit:.0f}" height="12" fill="{colour}"/>'
        )
        marks.append(upright(LABELS + target * unit, top + 1, ROW - 2, "black"))
        marks.append(text(LABELS + max(ratio, target) * unit + 6, top + 14, f"{ratio:.2f}"))
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif"'
    )
    return "\n".join([f'{opening} font-size="12">', *marks, "</svg>\n"])
