"""Draws docs/speed.svg from the benchmark tables of docs/performance.md, where each figure stands once."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
# In pixels.
LABEL = 190  # the labels' width
UNIT = 110  # a bar as fast as the peer
ROW = 22  # a line's height


def speedups(page: str) -> list[tuple[str, float | None]]:
    """A table's title, then its rows with latentserve's speed over the better peer's."""
    lines: list[tuple[str, float | None]] = []
    peers: list[int] = []
    for line in page.splitlines():
        name, *cells = (cell.strip(" *`") for cell in line.strip("|").split("|"))
        if cells[:1] == ["latentserve"]:
            peers = [column for column, title in enumerate(cells) if re.match("vLLM|SGLang", title)]
            lines.append((name, None))
        elif not line.startswith("|"):
            peers = []
        elif peers and name.endswith(("_ms", "_tok_s")):
            ours, *theirs = (float(cells[at].replace(",", "")) for at in (0, *peers) if cells[at])
            lines.append((name, min(theirs) / ours if name.endswith("_ms") else ours / max(theirs)))
    return lines


def draw(lines: list[tuple[str, float | None]]) -> str:
    width = LABEL + UNIT * max(speed or 0 for _, speed in lines) + 60
    height = ROW * (len(lines) + 2)
    parts = [f'<rect width="{width:.0f}" height="{height}" fill="white"/>']
    for index, (name, speed) in enumerate(lines):
        y = ROW * (index + 1)
        parts.append(f'<text x="8" y="{y}" font-weight="{"normal" if speed else "bold"}">{name}</text>')
        if speed:
            colour = "#2a6fb0" if speed >= 1 else "#c8553d"
            parts.append(f'<rect x="{LABEL}" y="{y - 13}" width="{UNIT * speed:.0f}" height="16" fill="{colour}"/>')
            parts.append(f'<text x="{LABEL + UNIT * max(speed, 1) + 6:.0f}" y="{y}">{speed:.2f}x</text>')
    parts.append(f'<path d="M{LABEL + UNIT} {ROW + 6}V{height - ROW - 10}" stroke="black" stroke-dasharray="3"/>')
    parts.append(f'<text x="{LABEL + UNIT}" y="{height - 14}" text-anchor="middle">the better peer</text>')
    frame = f'xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height}" font-family="sans-serif"'
    return "\n".join([f'<svg {frame} font-size="13">', *parts, "</svg>", ""])


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(draw(speedups((DOCS / "performance.md").read_text())))
