"""The experts' load as a map that fits the terminal: layers down, experts across."""

from bisect import bisect_right
from dataclasses import dataclass

import numpy as np
from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from latentserve.protocol import ExpertLoad

STEPS = (0.5, 1.5, 2, 3, 5)  # between the shades, in times an even share
SHADES = "·▁▂▃▅█"  # they tell the same without colour
ASCII_SHADES = ".:=+#@"
STYLES = ("dim", "blue", "green", "yellow", "red", "bold bright_red")
LABEL = 6  # columns for a row's layers
LEAST_ROWS = 4
MOST_ROWS = 32


@dataclass(frozen=True)
class HeatMap:
    """Where a cell stands for several experts it shows the busiest: a mean would hide it."""

    load: ExpertLoad
    lines_above: int

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        tokens = np.array(self.load.experts, float)
        layers, experts = tokens.shape
        title = Text.assemble(("experts    ", "dim"), f"{layers} layers x {experts}")
        if not tokens.any():
            yield title + ", no tokens yet"
            return
        shares = tokens * experts / np.maximum(tokens.sum(1, keepdims=True), 1)
        layer, expert = np.unravel_index(shares.argmax(), shares.shape)
        imbalance = f"; imbalance {self.load.imbalance:.2f}" if len(self.load.groups[0]) > 1 else ""
        yield title + f"{imbalance}; top: layer {layer}, expert {expert}, {shares.max():.1f}x"

        columns = max(1, options.max_width - LABEL)
        rows = min(max(options.size.height - self.lines_above - 3, LEAST_ROWS), MOST_ROWS)
        down = -(-layers // rows)  # layers in a cell
        across = -(-experts // columns)  # experts in a cell
        cells = np.maximum.reduceat(np.maximum.reduceat(shares, range(0, layers, down)), range(0, experts, across), 1)
        width = min(4, columns // cells.shape[1])
        shades = list(zip(ASCII_SHADES if options.ascii_only else SHADES, STYLES, strict=True))
        marks = range(0, cells.shape[1], spacing := 8 if width < 4 else 1)
        axis = "".join(f"{mark * across:<{spacing * width}}" for mark in marks)
        yield Text(f"{'layer':<{LABEL}}{axis}".rstrip(), "dim", no_wrap=True, overflow="crop")
        for first, row in zip(range(0, layers, down), cells, strict=True):
            last = min(first + down, layers) - 1
            line = Text.assemble((f"{f'{first}-{last}' if last > first else first:>{LABEL - 1}} ", "dim"))
            for shade, style in (shades[bisect_right(STEPS, share)] for share in row):
                line.append(shade * width, style)
            yield line
        legend = Text(" " * LABEL)
        for styled, step in zip(shades, (0, *STEPS), strict=True):
            legend += Text.assemble(styled, (f" {step:g}+  ", "dim"))
        yield legend + Text("x an even share, at most" if down * across > 1 else "x an even share", "dim")
