"""Training images and masks: reading, caching on the device, sampling and augmentation."""
