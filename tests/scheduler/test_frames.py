import msgspec

from latentserve.runtime.messages import MOST_REUSED_BYTES, reusing_encoder


def test_a_frame_s_memory_is_reused_unless_it_is_large():
    encode = reusing_encoder()
    small = encode([1, 2, 3])
    assert encode([4]) is small and msgspec.msgpack.decode(small) == [4]
    large = encode(bytes(MOST_REUSED_BYTES))
    assert encode([5]) is not large and msgspec.msgpack.decode(large) == bytes(MOST_REUSED_BYTES)
