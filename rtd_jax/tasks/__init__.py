"""Fine-tuning tasks: each reads examples, supplies an objective and scores predictions."""
