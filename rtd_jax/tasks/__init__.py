"""The fine-tuning tasks. Each reads examples, names its head, and owns its loss and scores."""
