"""Bar charts as SVG."""

from html import escape

_WIDTH, _LABEL_WIDTH, _MAX_BAR_WIDTH, _ROW_HEIGHT = 760, 210, 460, 22


def render_bar_chart(panels: dict[str, dict[str, float]], unit: str, *, highlight: str) -> str:
    """One panel under another, each sorted and with its own scale from zero."""
    shapes, y = [], 4
    for title, values in panels.items():
        y += _ROW_HEIGHT
        shapes.append(f'<text x="16" y="{y}" font-weight="bold">{escape(title)}: {escape(unit.lower())}</text>')
        for label, value in sorted(values.items(), key=lambda item: -item[1]):
            y += _ROW_HEIGHT
            length = max(_MAX_BAR_WIDTH * value / max(values.values()), 1)
            colour = "#0b62d6" if label == highlight else "#aab2bd"
            shapes += [
                f'<text x="{_LABEL_WIDTH - 8}" y="{y}" text-anchor="end">{escape(label)}</text>',
                f'<rect x="{_LABEL_WIDTH}" y="{y - 13}" width="{length:.1f}" height="17" fill="{colour}"/>',
                f'<text x="{_LABEL_WIDTH + length + 6:.1f}" y="{y}">{value:,.0f}</text>',
            ]
        y += 16
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y}" viewBox="0 0 {_WIDTH} {y}"'
            ' role="img" font-family="sans-serif" font-size="13" fill="#1f2328">',
            f"<title>{escape(unit)}</title>",
            '<rect width="100%" height="100%" fill="#fff"/>',
            *shapes,
            "</svg>\n",
        ]
    )
