"""Draws the first table of docs/benchmarks.md as docs/benchmarks.svg."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "benchmarks.md"
_ROW = re.compile(r"^\| `(\w+)` \|.*?\| ([\d.]+)x \| ([\d.]*)x? ?\| (\w*) ?\|$", re.MULTILINE)
_LEFT, _UNIT, _STEP = 90, 40, 28


def chart(page: str) -> str:
    rows = _ROW.findall(page.split("\n## ")[1])
    bottom, parts = 40 + _STEP * len(rows), []
    for number, (name, ratio, target, verdict) in enumerate(rows):
        y, width, goal = (
            36 + _STEP * number,
            float(ratio) * _UNIT,
            _LEFT + float(target or 0) * _UNIT,
        )
        colour = "#b0b7bf" if verdict == "missed" else "#2a7ab0"
        parts += [
            f'<text x="{_LEFT - 8}" y="{y + 14}" text-anchor="end">{name}</text>',
            f'<rect x="{_LEFT}" y="{y}" width="{width:.0f}" height="18" fill="{colour}"/>',
            f'<path d="M{goal:.0f} {y - 3}v24" stroke="#111" stroke-width="2"/>' * bool(target),
            f'<text x="{max(_LEFT + width, goal) + 8:.0f}" y="{y + 14}">{ratio}x</text>',
        ]
    title = "Rate over the fastest peer's (dashed). A tick is the target; grey bars miss it."
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="640" height="{bottom}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        f'<text x="{_LEFT}" y="20">{title}</text>',
        *parts,
        f'<path d="M{_LEFT + _UNIT} 30V{bottom}" stroke="#111" stroke-dasharray="3"/>',
        "</svg>\n",
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.with_suffix(".svg").write_text(chart(PAGE.read_text()))
