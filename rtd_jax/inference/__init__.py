"""Using a trained model: load, score, embed, predict, trace and export."""
