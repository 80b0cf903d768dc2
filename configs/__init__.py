"""Recipes, which say what is learned, and hardware profiles, which say only how."""
