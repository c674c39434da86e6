"""The paper's Figure 2, for any two sets of images."""

from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from middlegan_tf.data.image_grid import grid
from middlegan_tf.data.readers import read_unlabelled
from middlegan_tf.errors import InputError
from middlegan_tf.gan.training import train_gan
from middlegan_tf.settings import SettingsSource, resolve_settings
from middlegan_tf.training.trainer import Trainer
from middlegan_tf.utils.files import write_atomically

GRID_SIDE, CAPTION_HEIGHT, PANEL_GAP, MAX_IMAGE_SIZE = 8, 22, 12, 96


def render_blend(source: Any, target: Any, output_path: Path, settings: SettingsSource = None) -> Path:
    """Train a GAN without classes, and save 64 source images, 64 target images and 64 fakes side by side."""
    resolved = resolve_settings(settings)
    if output_path.exists() or output_path.suffix.lower() != ".png":
        raise InputError(f"The figure should go to a new .png file. Received {output_path}.")
    domains = {"source": read_unlabelled(source, "The source"), "target": read_unlabelled(target)}
    size = resolved.gan.image_size
    if resolved.gan.generator == "translation":
        size = max(size, min(domains["source"].median_side, MAX_IMAGE_SIZE))
    images = {name: domain.sample(GRID_SIDE**2).images(size) for name, domain in domains.items()}
    gan = train_gan("gan", domains["source"], domains["target"], resolved.gan, Trainer(resolved.seed))
    if gan.translates:
        # Each row of fakes is one source image's sweep.
        fakes = gan.sweep(domains["source"].sample(GRID_SIDE), GRID_SIDE, image_size=size)
    else:
        fakes = gan.generate(GRID_SIDE**2)[0]
    panels = {name: grid(batch, GRID_SIDE) for name, batch in {**images, "fakes": fakes}.items()}
    width, height = map(max, zip(*(panel.size for panel in panels.values()), strict=True))
    figure = Image.new("RGB", (3 * width + 2 * PANEL_GAP, height + CAPTION_HEIGHT), "white")
    for index, (name, panel) in enumerate(panels.items()):
        figure.paste(panel, (index * (width + PANEL_GAP), CAPTION_HEIGHT))
        ImageDraw.Draw(figure).text((index * (width + PANEL_GAP), 2), name, "black", font_size=15)
    with write_atomically(output_path) as path:
        figure.save(path)
    return output_path
