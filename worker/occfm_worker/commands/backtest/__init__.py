"""Replays recorded data through the live engine, and says whether the model is worth shipping."""
