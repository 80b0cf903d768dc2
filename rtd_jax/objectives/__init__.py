"""The pre-training objectives, each in a file of its own, and the steps that they share."""
