"""Draw docs/images/speed.svg from the table in docs/performance.md."""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parent
LEFT, ROW, UNIT, TOP = 250, 22, 110, 34
COLOURS = {"Train": "#2563eb", "Run": "#0d9488"}


def main():
    table = (DOCS / "performance.md").read_text("utf-8")
    rows = re.findall(
        r"^\| ((Train|Run) [^|]+?) \|[^|]+\|[^|]+\| ([\d.]+)x \|", table, re.MULTILINE
    )
    width, height = LEFT + 4 * UNIT + 40, TOP + ROW * len(rows) + 10
    parts = [f'<rect width="{width}" height="{height}" fill="white"/>']
    for times in range(1, 5):
        x, colour = LEFT + times * UNIT, "#111" if times == 1 else "#ddd"
        label = "the fastest peer" if times == 1 else f"{times}x"
        parts.append(f'<path d="M{x} {TOP - 6}V{height - 6}" stroke="{colour}"/>')
        parts.append(f'<text x="{x}" y="{TOP - 12}" text-anchor="middle">{label}</text>')
    for number, (name, kind, ratio) in enumerate(rows):
        y, length = TOP + ROW * number, round(float(ratio) * UNIT)
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 13}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{length}" height="17" fill="{COLOURS[kind]}"/>',
            f'<text x="{LEFT + 6}" y="{y + 13}" fill="white">{ratio}x</text>',
        ]
    size = f'width="{width}" height="{height}" font-family="sans-serif" font-size="13"'
    lines = [f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"]
    (DOCS / "images" / "speed.svg").write_text("\n".join(lines), "utf-8")


if __name__ == "__main__":
    main()
