"""Object detection in photographs by a sliding window over HoG features.

A window is a fixed-size rectangle of a scaled photograph, and a patch is a window that has been cut out. A box is
the rectangle around an object, given as (xmin, ymin, xmax, ymax) in the photograph's pixels. A background is a
photograph without any object. The names say "person" and "people" for whatever kind of object is to be detected.
"""
