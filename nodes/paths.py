"""The pack's files in ComfyUI's directories: checkpoints, and the example workflows' images."""

import logging
import shutil
from pathlib import Path

import folder_paths  # pyright: ignore[reportMissingImports]

from ..models.checkpoint import BUNDLED

FOLDER_KEY = "progressive_inpaint"
BUNDLED_NAME = "bundled"
EXAMPLE_INPUT_DIRECTORY = Path(__file__).parents[1] / "examples" / "input"

logger = logging.getLogger(__name__)


def register_checkpoint_directory() -> None:
    """Add `models/progressive_inpaint` to the directories from `extra_model_paths.yaml`."""
    folder_paths.add_model_folder_path(FOLDER_KEY, str(Path(folder_paths.models_dir, FOLDER_KEY)))


def list_checkpoint_names() -> list[str]:
    """Return the loader's options: the bundled weights, then the user's files."""
    files = folder_paths.get_filename_list(FOLDER_KEY)
    return [BUNDLED_NAME, *folder_paths.filter_files_extensions(files, {".safetensors"})]


def get_checkpoint_path(name: str) -> Path:
    """Return the file for an entry of `list_checkpoint_names()`."""
    if name == BUNDLED_NAME:
        return BUNDLED
    return Path(folder_paths.get_full_path_or_raise(FOLDER_KEY, name))


def copy_example_inputs() -> None:
    """Copy the templates' images to the input directory, the only one that Load Image lists."""
    input_directory = Path(folder_paths.get_input_directory())
    try:
        for source in EXAMPLE_INPUT_DIRECTORY.glob("progressive-inpaint-*"):
            if not (input_directory / source.name).exists():
                shutil.copyfile(source, input_directory / source.name)
    except OSError as error:
        # A read-only input directory must not prevent the nodes from loading.
        logger.warning("Progressive Inpaint could not copy its example images: %s", error)
