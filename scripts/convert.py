"""Make a checkpoint from the bare weights of the transformer generator's prototype trainer.

    python scripts/convert.py latest.safetensors OUT.safetensors

The result has no detector: add one with `train PHOTOS --out RUN --init OUT.safetensors --finish`.
"""

import argparse
import re
from pathlib import Path

from safetensors.torch import load_file

from progressive_inpaint.models.checkpoint import Checkpoint, build_model, save_checkpoint
from progressive_inpaint.training.recipe import read_recipe

FEATURE_HEAD_COUNT = 3  # the discriminator's later heads read tokens


def convert_weights(source: Path, destination: Path) -> None:
    recipe, generator_state, critic_state = read_recipe("default"), {}, {}
    for name, tensor in load_file(source).items():
        if name.startswith("generator."):
            generator_state[name.removeprefix("generator.")] = tensor
        elif match := re.fullmatch(r"discriminator\.([a-z]+)(\d)_(\w+)", name):
            token_index = int(match[2]) - FEATURE_HEAD_COUNT
            head = f"feature_heads.{match[2]}" if token_index < 0 else f"token_heads.{token_index}"
            critic_state[f"{head}.{match[1]}.{match[3]}"] = tensor
    generator, critic = build_model(recipe.generator), build_model(recipe.critic)
    generator.load_state_dict(generator_state)
    critic.load_state_dict(critic_state)
    save_checkpoint(Checkpoint(generator, critic), destination)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("destination", type=Path)
    convert_weights(**vars(parser.parse_args()))
