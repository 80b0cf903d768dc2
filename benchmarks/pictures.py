"""Makes the README's two pictures from a pre-training run. It needs Chromium on the PATH.

    python benchmarks/pictures.py runs/tiny

The report is cut off below its first nine charts, so no text from the run's corpus shows.
"""

import argparse
import io
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from PIL import Image, ImageChops
from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

from rtd_jax.inference.loading import load_model
from rtd_jax.inference.trace import trace
from rtd_jax.runs.report import report

SENTENCE = "The old city was built on the north side of the river."
SEED = 1
ZOOM, MARGIN = 2, 40
CUT = "<style>figure:nth-child(n + 10), section:has(.charts) ~ section { display: none }</style>"
TERMINAL = """<!DOCTYPE html><meta charset="utf-8">
<body style="margin: 24px; color: {foreground}; background: {background}">
<pre style="font: 14px/1.35 'DejaVu Sans Mono', Menlo, monospace">{code}</pre>"""
CHROMIUM_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--hide-scrollbars",
    f"--force-device-scale-factor={ZOOM}",
    "--window-size=1100,1500",
]


def report_page(workdir: Path, scratch: Path) -> str:
    report([workdir], scratch / "report.html")
    return (scratch / "report.html").read_text(encoding="utf-8") + CUT


def trace_page(workdir: Path) -> str:
    console = Console(record=True, width=100, file=io.StringIO())
    command = f'rtd trace runs/{workdir.name} "{SENTENCE}" --seed {SEED}'
    console.print(Text.assemble(("$ ", "dim"), (command, "bold")))
    console.print(trace(load_model(workdir), SENTENCE, SEED))
    return console.export_html(theme=MONOKAI, code_format=TERMINAL, inline_styles=True)


def photograph(page: str, scratch: Path, out: Path) -> None:
    source, shot = scratch / "page.html", scratch / "shot.png"
    source.write_text(page, encoding="utf-8")
    flags = [*CHROMIUM_FLAGS, f"--user-data-dir={scratch / 'profile'}", f"--screenshot={shot}"]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")  # Chromium does not start as root without it
    subprocess.run(["chromium", *flags, source.as_uri()], check=True, capture_output=True)

    image = Image.open(shot).convert("RGB")
    blank = Image.new("RGB", image.size, image.getpixel((0, 0)))
    left, top, right, bottom = ImageChops.difference(image, blank).getbbox()
    image = image.crop((left - MARGIN, top - MARGIN, right + MARGIN, bottom + MARGIN))
    image.quantize(128, Image.Quantize.MAXCOVERAGE, kmeans=1).save(out, optimize=True)
    print(f"{out}: {image.width} × {image.height}, {out.stat().st_size / 1000:.0f} kB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workdir", type=Path)
    parser.add_argument("--out", type=Path, default=Path("docs/images"))
    arguments = parser.parse_args()
    if not shutil.which("chromium"):
        parser.error("chromium is not on the PATH")
    workdir, out = arguments.workdir, arguments.out
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        photograph(report_page(workdir, scratch), scratch, out / "report.png")
        photograph(trace_page(workdir), scratch, out / "trace.png")


if __name__ == "__main__":
    main()
