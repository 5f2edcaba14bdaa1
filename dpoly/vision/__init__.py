"""Photographs: scenes and their boxes, patches and their features, and mining for hard negatives."""
