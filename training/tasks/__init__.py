"""What a run trains: the generator, then the confidence detector."""
