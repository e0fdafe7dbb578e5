"""Which masks, seeds and errors the pipeline accepts, rejects or retries."""

import errno

import pytest
import torch
import torch.nn.functional as F

from progressive_inpaint.pipeline.device import retry_on_out_of_memory, select_device
from progressive_inpaint.pipeline.polarity import is_mask_inverted
from progressive_inpaint.pipeline.validation import InvertedMaskError

HEIGHT, WIDTH = 120, 180
Y, X = torch.meshgrid(torch.linspace(0, 1, HEIGHT), torch.linspace(0, 1, WIDTH), indexing="ij")


def make_box(top, bottom, left, right):
    return (top <= Y) & (bottom >= Y) & (left <= X) & (right >= X)


def make_ellipse(y, x, y_radius, x_radius):
    return torch.hypot((Y - y) / y_radius, (X - x) / x_radius) < 1


def make_noise(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


IMAGE = make_noise(3, HEIGHT, WIDTH)
OBJECTS = {
    "small box": make_box(0.4, 0.6, 0.4, 0.6),
    "corner": make_box(0, 0.3, 0, 0.3),
    "large ellipse": make_ellipse(0.5, 0.5, 0.4, 0.33),
    "large off-center box": make_box(0.1, 0.7, 0.4, 0.9),
    "person on the bottom edge": make_box(0.4, 1, 0.35, 0.65) | make_ellipse(0.3, 0.5, 0.15, 0.08),
    "two objects": make_box(0.1, 0.5, 0.1, 0.4) | make_box(0.5, 0.9, 0.6, 0.9),
    "nothing": make_box(2, 2, 2, 2),
}
LARGE_HOLES = {
    "central 80 %": make_box(0.05, 0.95, 0.05, 0.95),
    "left 80 %": make_box(0, 1, 0, 0.8),
    "all but a corner of 20 %": ~make_box(0, 0.45, 0, 0.45),
    "speckle": make_noise(HEIGHT, WIDTH) < 0.8,
    "border of 80 %": ~make_box(0.275, 0.725, 0.275, 0.725),
    "border on three sides": ~make_box(0.4, 1, 0.3, 0.7),
    "border and an object": ~make_box(0.2, 0.8, 0.2, 0.8) | make_ellipse(0.7, 0.5, 0.15, 0.1),
    "corners of a rotated image": (Y - 0.5).abs() + (X - 0.5).abs() > 0.5,
    "outside a vignette": ~make_ellipse(0.5, 0.5, 0.48, 0.48),
}


@pytest.mark.parametrize("name", OBJECTS)
def test_background_of_an_object_is_rejected(inpainter, name):
    assert not is_mask_inverted(OBJECTS[name], IMAGE)
    with pytest.raises(InvertedMaskError, match=r"^Invert the mask.* \d+% of the image"):
        inpainter.inpaint(IMAGE[None], ~OBJECTS[name])


@pytest.mark.parametrize("name", LARGE_HOLES)
def test_large_hole_is_accepted(name):
    assert not is_mask_inverted(LARGE_HOLES[name], IMAGE)


@pytest.mark.parametrize("padding", [(300, 10, 40, 200), (250, 250, 180, 180), (0, 900, 0, 300)])
@pytest.mark.parametrize("value", [0.5, torch.nan])
def test_wide_outpainting_is_accepted_only_over_blank_padding(padding, value):
    feathered = F.pad(torch.zeros(HEIGHT - 30, WIDTH - 30), (15,) * 4, value=1)
    mask = F.pad(feathered, padding, value=1) > 0
    assert not is_mask_inverted(mask, F.pad(IMAGE, padding, value=value))
    assert is_mask_inverted(mask, make_noise(3, *mask.shape))


def test_background_of_a_product_or_document_on_white_is_rejected():
    product, stamp = OBJECTS["large ellipse"], OBJECTS["small box"]
    assert is_mask_inverted(~product, IMAGE.where(product, 1))
    assert is_mask_inverted(~stamp, IMAGE.where(stamp | make_box(0.1, 0.12, 0.1, 0.5), 1))


LABELS = OBJECTS["small box"].long() + make_box(0.5, 0.6, 0.4, 0.6)


@pytest.mark.parametrize("mask", [LABELS, LABELS.byte(), 1.2 * LABELS.sign() - 0.05])
def test_labels_and_values_over_1_are_filled(inpainter, mask):
    assert torch.equal(inpainter.inpaint(IMAGE[None], mask, grow=0).mask[0, 0] > 0, LABELS > 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_labels_divided_by_255_are_rejected(inpainter, dtype):
    with pytest.raises(ValueError, match=r"^Threshold the mask.*2/255"):
        inpainter.inpaint(IMAGE[None], (LABELS / 255).to(dtype))


def test_faint_frame_among_painted_frames_is_empty(inpainter):
    result = inpainter.inpaint(IMAGE[None], torch.stack([LABELS / 255, LABELS / 2]))
    assert result.mask.flatten(1).any(1).tolist() == [False, True]


def test_seed_may_be_2_to_the_64(inpainter):
    assert inpainter.inpaint(IMAGE[None], LABELS, seed=2**64).mask.any()
    with pytest.raises(ValueError, match="seed must be"):
        inpainter.inpaint(IMAGE[None], LABELS, seed=2**64 + 1)


def record_divisors(error):
    divisors = []

    def raise_error(memory_divisor):
        divisors.append(memory_divisor)
        raise error

    with pytest.raises(type(error)):
        retry_on_out_of_memory(raise_error)
    return divisors


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        OSError(errno.ENOMEM, "Cannot allocate memory"),
        torch.OutOfMemoryError("Allocation on device"),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("MPS backend out of memory (MPS allocated: 8.00 GB)"),
        RuntimeError("Invalid buffer size: 14.00 GB"),
        RuntimeError("UR backend returns: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes"),
        RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes"),
        RuntimeError("std::bad_alloc"),
        RuntimeError("could not create a primitive"),
    ],
)
def test_out_of_memory_error_is_retried(error):
    assert record_divisors(error) == [1, 4, 16]


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("could not create a primitive descriptor for a convolution"),
        ValueError("out of memory.png is not an image"),
        FileNotFoundError(errno.ENOENT, "out of memory.png"),
    ],
)
def test_other_error_is_not_retried(error):
    assert record_divisors(error) == [1]


def test_xpu_is_selected_when_it_is_the_only_accelerator(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.xpu, "is_available", lambda: True)
    assert select_device() == torch.device("xpu")
