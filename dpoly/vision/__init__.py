"""Photographs: scenes and their boxes, patches and their features, mining for hard negatives, and detection."""
