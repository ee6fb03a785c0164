#!/usr/bin/env python3
"""An example of `tfshards.write_tasks`: a folder of images, with one subfolder for each label.

Usage: write_images.py IMAGE_DIR OUT_DIR
"""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tfshards

SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".png", ".webp"}
SCHEMA = {"image": "bytes", "label": "int32", "label_name": "string", "file": "string"}
TASK_IMAGES = 256


def is_labelled_image(path: Path) -> bool:
    is_hidden = any(part.startswith(".") for part in path.parts)
    return len(path.parts) > 1 and path.suffix.lower() in SUFFIXES and not is_hidden


def write_images(folder: Path, out_dir: str) -> tfshards.Dataset:
    walk = os.walk(folder, followlinks=True)
    files = sorted(Path(above, name) for above, _, names in walk for name in names)
    images = [path for path in files if is_labelled_image(path.relative_to(folder))]
    if not images:
        raise tfshards.InputError(f"{folder} has no subfolders with images in them.")
    print(
        f"Found {len(images):,} images, and {len(files) - len(images):,} other files.",
        file=sys.stderr,
    )
    names = sorted({path.relative_to(folder).parts[0] for path in images})
    labels = {name: label for label, name in enumerate(names)}

    def read_task(paths: list[Path]) -> Iterator[dict[str, Any]]:
        for path in paths:
            file = path.relative_to(folder)
            name = file.parts[0]
            # The image stays encoded. `tf.io.decode_image` can decode it in the input pipeline.
            yield {
                "image": path.read_bytes(),
                "label": labels[name],
                "label_name": name,
                "file": file,
            }

    tasks = [images[start : start + TASK_IMAGES] for start in range(0, len(images), TASK_IMAGES)]
    options = {"index_fields": ["label", "label_name"], "seed": 0, "version": 1}
    return tfshards.write_tasks(read_task, tasks, out_dir, schema=SCHEMA, **options)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    try:
        print(write_images(Path(sys.argv[1]), sys.argv[2]).counts("label_name"))
    except tfshards.Error as error:
        sys.exit(f"Error: {error}")
