"""The pretended device's memory. A tensor is on the device if its storage carries an `Allocation`.

The mark is on the storage so that views and `parameter.data = ...` keep it, and it dies when the bytes are freed.
"""

from collections import Counter

import torch

from tests.pretend.places import place

unseen = torch._C.DisableTorchFunction  # inside, the function mode is not called


class Memory:
    """The bytes of live tensors, and their peak. With `by_line`, also which line of source allocated them."""

    def __init__(self, capacity, by_line=False):
        self.capacity, self.by_line = capacity, by_line
        self.live = self.peak = 0
        self._lines, self._lines_at_peak = Counter(), {}
        self._at_peak = False

    def take(self, size, line):
        if self.live + size > self.capacity:
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {size / 2**20:.2f} MiB, with {self.live} bytes in use"
            )
        self.live += size
        self._lines[line] += size
        if self.live > self.peak:
            self.peak, self._at_peak = self.live, True

    def give_back(self, size, line):
        self._leave_peak()
        self.live -= size
        self._lines[line] -= size

    def reset_peak(self):
        self.peak, self._at_peak = self.live, True

    def live_at_peak(self):
        """The bytes that were live at the peak for each line, the largest first."""
        self._leave_peak()
        return {line: size for line, size in Counter(self._lines_at_peak).most_common() if line and size}

    def _leave_peak(self):
        if self._at_peak:
            self._at_peak, self._lines_at_peak = False, dict(self._lines)


class Allocation:
    """Bytes that are taken for as long as this object lives."""

    size = 0

    def __init__(self, memory, size):
        self._memory, self._line = memory, place() if memory.by_line else None
        memory.take(size, self._line)
        self.size = size

    def __del__(self):
        if self.size:
            self._memory.give_back(self.size, self._line)


def storage_of(tensor):
    with unseen():
        while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            tensor = torch._C._functorch.get_unwrapped(tensor)
        return tensor.untyped_storage()


def on_device(tensor):
    return hasattr(storage_of(tensor), "allocation")


def claim(storage, memory):
    """Puts a storage on the device, or counts anew one that has been resized there."""
    held = getattr(storage, "allocation", None)
    if held is None or held.size != storage.nbytes():
        storage.allocation = Allocation(memory, storage.nbytes())
