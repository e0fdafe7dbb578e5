"""Finding, reading and writing image and mask files."""
