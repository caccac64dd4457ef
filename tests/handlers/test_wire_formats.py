"""The hand-made AMQP frames must mean what pamqp's own do."""

from datetime import UTC, datetime

from hypothesis import given
from hypothesis import strategies as st
from pamqp import commands, frame
from pamqp.body import ContentBody
from pamqp.header import ContentHeader

from batchsender import Format, Message
from batchsender.handlers.rabbitmq import wire as amqp_wire

NAMES = st.text(max_size=30)
SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), -129) | st.integers(0, 2**63 - 1),  # pamqp 3 cannot write the rest
    st.floats(width=32, allow_nan=False, allow_infinity=False),  # all that pamqp writes exactly
    st.text(),
    st.binary().map(bytearray),
    st.integers(0, 2**31).map(lambda seconds: datetime.fromtimestamp(seconds, UTC)),
)
VALUES = st.recursive(SCALARS, lambda v: st.lists(v) | st.dictionaries(NAMES, v), max_leaves=5)
MESSAGES = st.builds(
    Message,
    payload=st.binary(max_size=300),
    channel=st.just("orders"),
    headers=st.none() | st.dictionaries(NAMES, VALUES, min_size=1, max_size=3),
    format=st.builds(Format, st.text(min_size=1, max_size=30), st.sampled_from([None, "gzip"])),
)


def decode_frames(data):
    frames = []
    while data:
        size, channel, decoded = frame.unmarshal(data)
        data = data[size:]
        if isinstance(decoded, ContentHeader):
            frames.append((channel, decoded.body_size, dict(decoded.properties)))
        else:
            frames.append(
                (channel, decoded.value if decoded.name == "ContentBody" else dict(decoded))
            )
    return frames


@given(
    messages=st.lists(MESSAGES, max_size=4),
    exchange=st.sampled_from(["", "events"]),
    routing_key=st.text(max_size=60),
    has_own_keys=st.booleans(),
    mandatory=st.booleans(),
    channel=st.integers(1, 2047),
    frame_max=st.sampled_from([9, 108, 131072]),
)
def test_a_batch_of_frames_means_the_same_as_pamqps(
    messages, exchange, routing_key, has_own_keys, mandatory, channel, frame_max
):
    keys = {each: routing_key + str(n) * has_own_keys for n, each in enumerate(messages)}
    frames = []
    for message in messages:
        properties = commands.Basic.Properties(
            content_type=message.format.content_type,
            content_encoding=message.format.content_encoding,
            headers=message.headers,
            delivery_mode=2,
            message_id=message.id,
        )
        body, most = message.payload, frame_max - 8
        frames += [
            commands.Basic.Publish(
                exchange=exchange, routing_key=keys[message], mandatory=mandatory
            ),
            ContentHeader(body_size=len(body), properties=properties),
            *(ContentBody(body[start : start + most]) for start in range(0, len(body), most)),
        ]
    theirs = b"".join(frame.marshal(each, channel) for each in frames)
    batch = amqp_wire.Batch(messages, exchange, keys if has_own_keys else routing_key, mandatory)
    ours = amqp_wire.encode_batch(batch, channel, frame_max)
    assert decode_frames(ours) == decode_frames(theirs)
    if not any(message.headers for message in messages):
        assert ours == theirs
