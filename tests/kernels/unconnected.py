from megatron_lite.parallel.group import AsyncHandle, Group


class Unconnected(Group):
    """A group with no peers behind it, for tests of where tensors lie and not of their values."""

    devices = frozenset()

    def note(self, *tensors):
        self.issued += 1
        self.devices |= {tensor.device.type for tensor in tensors}
        return AsyncHandle(self, (), ())

    all_reduce_async = all_gather_async = note

    def reduce_scatter_async(self, shard, full, fp32_accumulation=False):
        return self.note(shard, full)

    def all_to_all(self, tensor):
        self.note(tensor)
        return tensor.contiguous().clone()

    def all_to_all_async(self, received, sent, received_sizes, sent_sizes):
        return self.note(received, sent)

    def batch_isend_irecv(self, sends, receives):
        return self.note(*(tensor for _, tensor in (*sends, *receives)))
