"""Avoidance of page faults in loops that allocate and free arrays of a few megabytes."""

import numpy as np

MAX_DYNAMIC_MMAP_THRESHOLD = 2**25  # bytes, in glibc


def raise_mmap_threshold() -> None:
    """Allocate and free one large block, which is never written.

    glibc then serves smaller blocks from its heap, and returns less of that heap to the system; see M_MMAP_THRESHOLD
    in mallopt(3). Otherwise, page faults can triple the time to evaluate a network. Other allocators are unaffected.
    """
    np.empty(MAX_DYNAMIC_MMAP_THRESHOLD - 2**16, dtype=np.uint8)
