"""Draws the timed workloads as an SVG of bars, one panel for each."""

from targets import Results

WORKLOADS = {
    "chain": "µs an op",
    "mixed": "µs an op",
    "train small": "µs a step",
    "train speech": "µs a step",
}
WIDTH, LEFT, RIGHT, ROW = 720, 170, 60, 20


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{words}</text>'


def draw(results: Results, hardware: str) -> str:
    parts = [text(10, 20, f"Median times on {hardware}. Shorter is better.")]
    y = 30
    for workload, unit in WORKLOADS.items():
        times = {key[1]: row["median"] for key, row in results.items() if key[0] == workload}
        if not times:
            continue
        parts.append(text(10, y + 22, f"{workload}, {unit}", 'font-weight="bold"'))
        y += 30
        for peer, time in sorted(times.items(), key=lambda item: item[1]):
            length = (WIDTH - LEFT - RIGHT) * time / max(times.values())
            colour = "#1f6feb" if peer.startswith("troupe") else "#9aa4af"
            parts += [
                text(LEFT - 8, y + 13, peer, 'text-anchor="end"'),
                f'<rect x="{LEFT}" y="{y}" width="{length:.1f}" height="16" fill="{colour}"/>',
                text(LEFT + length + 6, y + 13, f"{time:.0f}" if time >= 100 else f"{time:.3g}"),
            ]
            y += ROW
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 10}" '
        'font-family="sans-serif" font-size="13">'
    )
    background = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([head, background, *parts, "</svg>\n"])
