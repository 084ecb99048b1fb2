from megatron_lite.parallel.group import AsyncHandle, Group


class Unconnected(Group):
    """A group with no peers behind it, for tests of where tensors lie and not of their values."""

    devices = frozenset()

    def _start(self, collective, *tensors):
        self.issued += 1
        self.devices |= {tensor.device.type for tensor in tensors}
        return AsyncHandle(self, (), ())

    def batch_isend_irecv(self, sends, receives):
        return self._start(None, *(tensor for _, tensor in (*sends, *receives)))
