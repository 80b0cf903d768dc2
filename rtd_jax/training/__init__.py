"""The step and the loop. Nothing here knows an objective, a task or a family."""
