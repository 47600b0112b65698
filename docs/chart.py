"""Draws performance.svg from the tables of performance.md: python docs/chart.py"""

import math
from itertools import takewhile
from pathlib import Path

CHART = Path(__file__).with_name("performance.svg")
COLUMN = "Ratio to the best"
_PANEL_WIDTH, _LABEL_WIDTH, _ROW_HEIGHT, _PIXELS_A_DOUBLING = 500, 140, 17, 70
_PANELS_ACROSS = 2


def ratios() -> dict[str, dict[str, float]]:
    """By heading and case, from each table that has COLUMN."""
    found = {}
    for section in CHART.with_suffix(".md").read_text().split("\n## ")[1:]:
        heading, *lines = section.splitlines()
        for start in (index for index, line in enumerate(lines) if line.startswith("|") and COLUMN in line):
            table = takewhile(lambda line: line.startswith("|"), lines[start:])
            header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table)
            found[heading] = {row[0]: float(row[header.index(COLUMN)]) for row in rows}
    return found


def _panel(heading: str, cases: dict[str, float], left: int, top: int) -> list[str]:
    room_for_losses = max(round(-_PIXELS_A_DOUBLING * math.log2(min(cases.values()))), _PIXELS_A_DOUBLING)
    parity, bottom = left + _LABEL_WIDTH + room_for_losses, top + _ROW_HEIGHT * len(cases) + 8
    shapes = [f'<text x="{left + 16}" y="{top}" font-weight="bold">{heading}</text>']
    for index, (case, ratio) in enumerate(cases.items(), 1):
        y, length = top + _ROW_HEIGHT * index, round(_PIXELS_A_DOUBLING * math.log2(ratio))
        colour = "#c0392b" if ratio < 1 else "#2471a3"
        shapes += [
            f'<text x="{left + 16}" y="{y}">{case}</text>',
            f'<rect x="{parity + min(length, 0)}" y="{y - 10}" width="{abs(length)}" height="12" fill="{colour}"/>',
            f'<text x="{parity + max(length, 0) + 5}" y="{y}" fill="{colour}">{ratio:.2f}</text>',
        ]
    return [*shapes, f'<path d="M{parity} {top + 4}V{bottom}" stroke="#555"/>']


def chart() -> str:
    panels, top = list(ratios().items()), 56
    shapes = ['<text x="16" y="24">The best peer\'s time over oprkit\'s, on a log scale. Red is a loss.</text>']
    for first in range(0, len(panels), _PANELS_ACROSS):
        row = panels[first : first + _PANELS_ACROSS]
        for index, (heading, cases) in enumerate(row):
            shapes += _panel(heading, cases, index * _PANEL_WIDTH, top)
        top += _ROW_HEIGHT * (max(len(cases) for _, cases in row) + 2)
    size = f'width="{_PANELS_ACROSS * _PANEL_WIDTH}" height="{top - _ROW_HEIGHT}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


if __name__ == "__main__":
    CHART.write_text(chart())
