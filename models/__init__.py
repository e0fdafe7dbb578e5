"""The networks, their blocks and the checkpoint format."""
