"""Networks to and from Hugging Face folders, without torch or transformers."""
