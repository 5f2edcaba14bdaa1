"""Stores, users' files and image patches, and how their rows become blocks."""
