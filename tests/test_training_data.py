from dataclasses import replace
from pathlib import Path
from threading import Event

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from progressive_inpaint.models.blocks import layer_norm_2d
from progressive_inpaint.training.data.augmentation import TextOverlay
from progressive_inpaint.training.data.cache import ImageCache
from progressive_inpaint.training.data.dataset import ImageDataset
from progressive_inpaint.training.data.degradation import apply_camera_degradation
from progressive_inpaint.training.data.graphics import draw_graphic
from progressive_inpaint.training.data.loader import BatchLoader, get_cache_capacity
from progressive_inpaint.training.data.masks import MaskSampler, draw_masks_with_fraction
from progressive_inpaint.training.data.sampling import CPU, SeededRng
from progressive_inpaint.training.data.scenes import generate_synthetic_scenes
from progressive_inpaint.training.features import FeatureExtractor, TokenExtractor
from progressive_inpaint.training.recipe import DataConfig, FeatureSource, TokenSource, read_recipe


def create_flat_dataset(names, reads=None):
    """Images of one gray level each: 200 in the directory `light`, and otherwise 50."""

    def read(name):
        if reads is not None:
            reads.append(name)
        return np.full((20, 30, 3), 200 if name.startswith("light/") else 50, np.uint8)

    return ImageDataset(Path("photos"), names, read)


def create_loader(dataset, **data):
    recipe = read_recipe("smoke").replace_sections(data={"photo_side": 32} | data)
    return BatchLoader(dataset, recipe, CPU)


def sample_at_step(loader, step, count, size):
    loader.update(step)
    return loader.sample_batch(count, size, SeededRng(step))


def test_the_split_holds_as_photos_are_added():
    few, many = (
        create_flat_dataset([f"{n}.jpg" for n in range(count)]).split(0.1) for count in (300, 900)
    )
    assert set(few[0]) < set(many[0])
    assert set(few[1]) < set(many[1])
    assert len(many[1]) == pytest.approx(90, abs=25)
    assert not set(many[0]) & set(many[1])


def test_tiny_sets_have_both_sides():
    assert create_flat_dataset(["a.jpg"]).split(0.04) == (["a.jpg"], ["a.jpg"])
    assert [len(side) for side in create_flat_dataset(["a.jpg", "b.jpg"]).split(0.04)] == [1, 1]


@pytest.mark.parametrize("cached", [4000, 199])
def test_folders_are_drawn_by_weight(cached):
    names = [f"{folder}/{n}.jpg" for folder in ("light", "dark") for n in range(150)]
    loader = create_loader(create_flat_dataset(names), folders={"light": 9}, cached_photos=cached)
    images, _ = sample_at_step(loader, 0, 400, 16)
    assert (images.mean((1, 2, 3)) > 0.5).float().mean() == pytest.approx(0.9, abs=0.1)


def test_a_large_dataset_streams_through_the_cache():
    reads, names = [], [f"{n}.jpg" for n in range(10**5)]
    loader = create_loader(create_flat_dataset(names, reads), cached_photos=40)
    for step in range(21):
        loader.update(step)
    assert len(loader.cache.pixels) == 40
    assert 80 <= len(reads) <= 90  # two a step, and one chunk ahead


def test_an_accelerator_starts_before_every_image_is_read():
    dataset, can_continue = create_flat_dataset([f"{n}.jpg" for n in range(1500)]), Event()

    def read(name):
        assert name not in loader.names[1024:] or can_continue.wait(30)
        return dataset.read(name)

    recipe = read_recipe("smoke").replace_sections(data={"photo_side": 32})
    loader = BatchLoader(replace(dataset, read=read), recipe, torch.device("meta"))
    loader.update(0)
    assert loader.cached_count == 1024
    can_continue.set()
    while loader.cached_count < len(loader.names):
        loader.update(1)


def test_30_000_photos_fit_an_80_gb_device_and_a_small_one_holds_fewer():
    recipe = read_recipe("default")
    assert get_cache_capacity(recipe, 80 * 10**9) >= 30_000
    assert get_cache_capacity(recipe, 8 * 10**9) * 384 * 576 * 3 < 2.5 * 10**9


@pytest.mark.parametrize("cached", [64, 8])
def test_a_batch_depends_only_on_its_step(picture, cached):
    def read(name):
        return (picture(30, 40, seed=int(name))[0].permute(1, 2, 0) * 255).byte().numpy()

    dataset = ImageDataset(Path("photos"), list(map(str, range(30))), read)
    data = dict.fromkeys(["scenes", "graphics", "text", "warp", "colour", "noise"], 0.4)
    continuous, resumed = (create_loader(dataset, cached_photos=cached, **data) for _ in range(2))
    batches = [sample_at_step(continuous, step, 8, 32) for step in range(27)]
    assert all(map(torch.equal, batches[26], sample_at_step(resumed, 26, 8, 32)))
    assert not torch.equal(batches[25][0], batches[26][0])


def test_a_batch_of_one_has_the_stated_fraction_of_graphics():
    loader = create_loader(create_flat_dataset(["a", "b"]), graphics=0.2, cached_photos=8)
    loader.update(0)
    images = torch.cat([loader.sample_batch(1, 16, SeededRng(seed))[0] for seed in range(200)])
    is_graphic = (images - 50 / 255).abs().amax((1, 2, 3)) > 0.01
    assert is_graphic.float().mean() == pytest.approx(0.2, abs=0.07)


@pytest.mark.parametrize("shape", [(20, 28), (28, 20)])
def test_a_native_crop_is_a_window_of_the_image_or_of_its_mirror(shape):
    pixels = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    cache = ImageCache.from_images([pixels], 24, CPU)
    image = cache.sample_image(SeededRng(0))[0]
    assert torch.equal(image, torch.from_numpy(pixels).permute(2, 0, 1) / 255)
    windows = torch.stack([image, image.flip(2)]).unfold(2, 16, 1).unfold(3, 16, 1)
    for crop in cache.sample_crops(16, 16, SeededRng(0), zoom=0.5, native=1):
        assert (windows - crop[:, None, None]).abs().amax((1, 4, 5)).min() < 1e-4


@pytest.mark.parametrize("shape", [(1, 1), (5, 300), (300, 5), (90, 70)])
def test_a_crop_never_shows_the_padding_of_a_slot(shape):
    cache = ImageCache.from_images([np.full((*shape, 3), 255, np.uint8)], 32, CPU)
    assert cache.sample_crops(32, 24, SeededRng(0), 0.3, warp=0.7, native=0.3).min() > 0.999


def test_text_is_drawn_only_outside_the_hole():
    images, holes = torch.full((8, 3, 96, 96), 0.8), torch.zeros(8, 1, 96, 96)
    holes[..., 20:70, 30:60] = 1
    change = TextOverlay(CPU).apply(images, holes, torch.ones(8, 1, 1, 1), SeededRng(0)) - images
    assert not (change * holes).any()
    assert (change.abs().amax((1, 2, 3)) > 0.1).sum() >= 5


def test_graphics_are_repeatable_and_mostly_flat():
    for seed in range(9):
        graphic = draw_graphic(seed)
        assert graphic.shape == (384, 576, 3) and np.array_equal(graphic, draw_graphic(seed))
        assert 0.3 < (graphic[:, 1:] == graphic[:, :-1]).mean() < 1


def test_mask_kinds_are_mixed_by_weight_in_a_small_batch():
    sampler = MaskSampler(DataConfig(masks={"borders": 1, "scratches": 3}), CPU)
    masks = torch.cat([sampler.sample(3, 128, SeededRng(seed)) for seed in range(100)])
    has_border = torch.cat([masks[:, 0, [0, -1]], masks[:, 0, :, [0, -1]].mT], 1).all(2).any(1)
    assert has_border.float().mean() == pytest.approx(0.25, abs=0.06)


@pytest.mark.parametrize(
    ("kind", "low", "high"),
    [
        ("strokes", 0.2, 0.5),
        ("boxes", 0.1, 0.3),
        ("blobs", 0.1, 0.3),
        ("union", 0.4, 0.7),
        ("borders", 0.2, 0.5),
        ("scratches", 0.01, 0.1),
        ("text", 0.05, 0.35),
    ],
)
def test_each_kind_of_mask_is_binary_varied_and_of_a_useful_size(kind, low, high):
    masks = MaskSampler(DataConfig(masks={kind: 1}), CPU).sample(64, 96, SeededRng(0))
    assert masks.unique().tolist() == [0, 1]
    assert low < masks.mean() < high
    assert len(masks.flatten(1).unique(dim=0)) > 48


def test_masks_from_a_folder(tmp_path):
    Image.fromarray(np.tri(40, 40, dtype=np.uint8)).save(tmp_path / "labels.png")
    masks = MaskSampler(DataConfig(mask_folder=str(tmp_path)), CPU).sample(4, 32, SeededRng(0))
    assert masks.mean((1, 2, 3)).tolist() == pytest.approx([0.51] * 4, abs=0.03)


def test_masks_with_a_stated_fraction():
    fractions = draw_masks_with_fraction(20, 64, 0.5, 0.6, SeededRng(0)).mean((1, 2, 3))
    assert 0.5 <= fractions.min() < fractions.max() <= 0.601


def test_scenes_add_edges_to_flat_surfaces():
    surfaces = torch.linspace(0, 1, 8).view(8, 1, 1, 1).expand(8, 3, 48, 48)
    made = generate_synthetic_scenes(surfaces, 16, SeededRng(0))
    assert (made.diff(dim=2).abs().amax((1, 2, 3)) > 0.05).sum() >= 12


def test_vgg19_is_tapped_at_the_first_relu_of_each_stage(picture):
    torch.manual_seed(0)
    features = FeatureExtractor(FeatureSource(pretrained=False))
    torch.manual_seed(0)
    layers = timm.create_model("vgg19", pretrained=False).features
    image, expected, first = picture(32, 32), [], True
    flow = (image - features.mean) / features.spread
    for layer in layers:
        flow = layer(flow)
        if isinstance(layer, torch.nn.ReLU) and first:
            expected.append(flow.detach().clone())
        first = isinstance(layer, torch.nn.MaxPool2d) or (
            first and isinstance(layer, torch.nn.Conv2d)
        )
    assert [tap.shape[1:3] for tap in expected] == [
        (64, 32),
        (128, 16),
        (256, 8),
        (512, 4),
        (512, 2),
    ]
    torch.testing.assert_close(features(image), expected, atol=1e-4, rtol=1e-4)


def test_features_from_a_local_file(tmp_path, picture):
    network = timm.create_model("resnet10t").eval()
    save_file(network.state_dict(), tmp_path / "net.safetensors")
    features = FeatureExtractor(
        FeatureSource(network="resnet10t", file=str(tmp_path / "net.safetensors"))
    )
    expected = network.forward_features((picture(64, 64) - features.mean) / features.spread)
    torch.testing.assert_close(features(picture(64, 64))[-1], expected, atol=1e-4, rtol=1e-4)


def test_a_failed_download_says_what_to_do(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(ValueError, match=r"(?s)resnet10t.*features\.file"):
        FeatureExtractor(FeatureSource(network="resnet10t"))


@pytest.mark.parametrize("side", [16, 37, 96])
def test_a_degraded_photo_keeps_its_shape_and_range(picture, side):
    photo = picture(side, side)
    for seed in range(80):
        image = apply_camera_degradation(photo, SeededRng(seed))
        assert image.shape == photo.shape
        assert 0 <= image.min() < image.max() <= 1


def test_token_features_equal_the_transformers_own(picture):
    torch.manual_seed(0)
    extractor = TokenExtractor(TokenSource(network="test_vit", pretrained=False, layers=(1, 3)))
    image = picture(64, 64)
    outputs = extractor.network.forward_intermediates(
        (image - extractor.mean) / extractor.spread, [1, 3], intermediates_only=True
    )
    expected = [layer_norm_2d(output) for output in outputs]
    torch.testing.assert_close(extractor(image), expected, atol=1e-4, rtol=1e-4)
