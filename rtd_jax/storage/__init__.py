"""Folders on a disk or in an object store, and holding one for a run."""
