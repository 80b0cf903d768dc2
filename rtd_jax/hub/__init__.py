"""Hugging Face files and downloads, without torch or transformers. It knows no family."""
