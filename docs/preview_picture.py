"""Remakes the README's picture from the generated demo corpus. It needs Chromium."""

import os
import subprocess
import tempfile
from pathlib import Path

from PIL import Image, ImageChops

from taskdata.cli.main import main

RUN = [
    "--task=multimodal_pretraining",
    "--world-size=2",
    "--batches=1",
    "task.mix.weights={audio: 0.5, image: 0.3, text: 0.2}",
    "task.mix.schedule=[{update: 201, weights: {audio: 0.3, image: 0.5, text: 0.2}},"
    " {update: 401, weights: {audio: 0.2, image: 0.2, text: 0.6}}]",
]
CHROMIUM = [
    *("chromium", "--headless", "--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *(["--no-sandbox"] if os.geteuid() == 0 else []),
    *("--hide-scrollbars", "--window-size=1200,1600"),
]
MARGIN = 24

with tempfile.TemporaryDirectory() as folder:
    page, shot = Path(folder, "page.html"), Path(folder, "page.png")
    if code := main(["preview", *RUN, f"--out={page}"]):
        raise SystemExit(code)
    own = [f"--user-data-dir={folder}/profile", f"--screenshot={shot}", page.as_uri()]
    subprocess.run([*CHROMIUM, *own], check=True, capture_output=True)
    picture = Image.open(shot).convert("RGB")

background = Image.new("RGB", picture.size, picture.getpixel((0, 0)))
*_, bottom = ImageChops.difference(picture, background).getbbox()
picture = picture.crop((0, 0, picture.width, bottom + MARGIN))
picture = picture.quantize(method=Image.Quantize.MAXCOVERAGE, kmeans=3)
picture.save(Path(__file__).with_name("preview.png"), optimize=True)
