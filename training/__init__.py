"""The standalone trainer."""
