"""The step, the loop and what they store. Nothing here knows an objective by name."""
