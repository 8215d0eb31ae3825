"""Optimizer state: its representation, checkpoints, and transfer to another model."""
