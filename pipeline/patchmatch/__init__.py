"""Patch synthesis: the stage that adds texture to the fill of a generator that draws none."""
