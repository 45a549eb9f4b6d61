"""Loads and stores any field of any format, from the pieces that the spec lists.

An `index` counts a field's values from the start of the tensor, padding included, as an int64.
"""

import triton
import triton.language as tl

from samebits import spec

FILL = tl.constexpr(spec.load().fill("dequantize", "w"))


@triton.jit
def _locate(position: tl.tensor, PIECE: tl.constexpr) -> tl.tuple:
    """`Piece.locate`."""
    turn = position // PIECE.run
    byte = turn // len(PIECE.lanes) * PIECE.run + position % PIECE.run
    return PIECE.byte + byte * PIECE.width, PIECE.lanes[0] + turn % len(
        PIECE.lanes
    ) * PIECE.lane_step


@triton.jit
def _record(plane: tl.tensor, index: tl.tensor, FIELD: tl.constexpr) -> tl.tuple:
    """The start of the record that holds a value, and the value's position in it."""
    index = index.to(tl.uint64)  # Unsigned, dividing by a power of two is one shift.
    record = index // FIELD.record_values
    return plane + record * FIELD.record_bytes, (index % FIELD.record_values).to(tl.int32)


@triton.jit
def exists(
    count: tl.tensor, SLOTS: tl.constexpr, SLOT_ELEMS: tl.constexpr, RAGGED: tl.constexpr
) -> tl.tensor:
    """The mask of each run's slots, of SLOT_ELEMS elements each, when `count` elements exist.

    Unless RAGGED, a run is whole or absent. Saying so lets the compiler use wide accesses.
    """
    if RAGGED:
        return tl.arange(0, SLOTS)[None, :] * SLOT_ELEMS < count[:, None]
    else:
        return tl.broadcast_to(count[:, None] > 0, (count.shape[0], SLOTS))


@triton.jit
def as_bits(value: tl.tensor) -> tl.tensor:
    """A value's stored bits, in the low end of an int32."""
    if value.dtype.primitive_bitwidth == 8:
        return value.to(tl.uint8, bitcast=True).to(tl.int32)
    elif value.dtype.primitive_bitwidth == 16:
        return value.to(tl.uint16, bitcast=True).to(tl.int32)
    else:
        return value.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(bits: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if DTYPE.primitive_bitwidth == 8:
        return bits.to(tl.uint8).to(DTYPE, bitcast=True)
    elif DTYPE.primitive_bitwidth == 16:
        return bits.to(tl.uint16).to(DTYPE, bitcast=True)
    else:
        return bits.to(DTYPE, bitcast=True)


@triton.jit
def _extract(stored: tl.tensor, bit: tl.tensor, PIECE: tl.constexpr) -> tl.tensor:
    return ((stored.to(tl.int32) >> bit) & ((1 << PIECE.bits) - 1)) << PIECE.shift


@triton.jit
def _load_bytes(
    pointer: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr, FIELD: tl.constexpr
) -> tl.tensor:
    """COUNT bytes of a record as a little-endian int32, in as few loads as alignment allows."""
    WIDTH: tl.constexpr = FIELD.word_bytes if FIELD.word_bytes < COUNT else COUNT
    if WIDTH > 1:
        pointer = pointer.to(tl.pointer_type(tl.uint16 if WIDTH == 2 else tl.uint32))
    bits = tl.load(pointer, mask, FILL).to(tl.int32)
    for i in tl.static_range(1, COUNT // WIDTH):
        bits |= tl.load(pointer + i, mask, FILL).to(tl.int32) << (8 * WIDTH * i)
    return bits


@triton.jit
def _load_piece(
    record: tl.tensor,
    position: tl.tensor,
    mask: tl.tensor,
    FIELD: tl.constexpr,
    PIECE: tl.constexpr,
) -> tl.tensor:
    if PIECE.count < FIELD.record_values:
        position -= PIECE.first
        mask &= (position >= 0) & (position < PIECE.count)
    byte, bit = _locate(position, PIECE)
    return _extract(_load_bytes(record + byte, mask, PIECE.width, FIELD), bit, PIECE)


@triton.jit
def load(plane: tl.tensor, index: tl.tensor, mask: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    """The values at `index`, in the field's dtype."""
    if len(FIELD.pieces) == 0:
        return tl.load(plane + index, mask, FILL)
    else:
        record, position = _record(plane, index, FIELD)
        bits = tl.zeros(index.shape, tl.int32)
        for p in tl.static_range(len(FIELD.pieces)):
            bits |= _load_piece(record, position, mask, FIELD, FIELD.pieces[p])
        return from_bits(bits, FIELD.dtype)


@triton.jit
def _load_piece_quads(
    record: tl.tensor,
    position: tl.tensor,
    mask: tl.tensor,
    FIELD: tl.constexpr,
    PIECE: tl.constexpr,
) -> tl.tensor:
    """A piece's bits of the four codes from `position` on, each in its own byte of an int32."""
    tl.static_assert(PIECE.count == FIELD.record_values)
    byte, bit = _locate(position, PIECE)
    if PIECE.run % 4 == 0 or len(PIECE.lanes) == 1:
        quad = _load_bytes(record + byte, mask, 4, FIELD).to(tl.uint32) >> bit
    else:
        tl.static_assert(PIECE.run == 1 and PIECE.lane_step == 1 and len(PIECE.lanes) % 4 == 0)
        # Four neighbouring bits. The product's copies of them are 7 apart, and do not meet.
        quad = ((_load_bytes(record + byte, mask, 1, FIELD) >> bit) & 15) * 0x00204081
    if PIECE.bits < 8:
        quad &= ((1 << PIECE.bits) - 1) * 0x01010101
    return quad.to(tl.int32) << PIECE.shift


@triton.jit
def _load_quads(
    record: tl.tensor, position: tl.tensor, mask: tl.tensor, FIELD: tl.constexpr
) -> tl.tensor:
    """Four codes are put together at once, for a quarter of the shifts and masks."""
    quad = _load_piece_quads(record, position, mask, FIELD, FIELD.pieces[0])
    for p in tl.static_range(1, len(FIELD.pieces)):
        quad |= _load_piece_quads(record, position, mask, FIELD, FIELD.pieces[p])
    return quad[:, None]


@triton.jit
def _byte_of(
    quad: tl.tensor, index: tl.tensor, DTYPE: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """One byte of a quad, as an int32. Without PTX, the compiler would take the quad apart."""
    if PTX:
        # Each nibble picks a byte of the result: 4 is a zero, and 8 + i the sign of byte i.
        picks = 0x8880 + index * 0x1111 if DTYPE.is_int_signed() else 0x4440 + index
        return tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, 0, $2;", "=r,r,r", [quad, picks], tl.int32, True, 1
        )
    else:
        return from_bits(quad >> (8 * index), DTYPE).to(tl.int32)


@triton.jit
def load_runs(
    plane: tl.tensor,
    index: tl.tensor,
    count: tl.tensor,
    RUN: tl.constexpr,
    RAGGED: tl.constexpr,
    FIELD: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """Runs of RUN codes from each `index` as int32, of which `count` exist, with wide loads."""
    step = tl.arange(0, RUN)[None, :]
    if len(FIELD.pieces) == 0:
        stored = tl.load(plane + index[:, None] + step, exists(count, RUN, 1, RAGGED), FILL)
        return stored.to(tl.int32)
    elif FIELD.record_bytes == 1:
        PIECE: tl.constexpr = FIELD.pieces[0]
        tl.static_assert(len(FIELD.pieces) == 1 and len(PIECE.lanes) == 2)
        # Written as a product, so that the compiler sees that a whole run is aligned.
        start = index >> 1 if RAGGED else (index.to(tl.uint64) // RUN) * (RUN // 2)
        pairs = plane + start[:, None] + tl.arange(0, RUN // 2)[None, :]
        stored = tl.load(pairs, exists(count, RUN // 2, 2, RAGGED), FILL)
        even, odd = _extract(stored, PIECE.lanes[0], PIECE), _extract(stored, PIECE.lanes[1], PIECE)
        return tl.interleave(even, odd)
    else:
        tl.static_assert(RUN == 8 and not RAGGED)
        record, position = _record(plane, index, FIELD)
        position &= -RUN  # It is a multiple already, and now the compiler knows.
        first = _load_quads(record, position, count > 0, FIELD)
        second = _load_quads(record, position + 4, count > 0, FIELD)
        return _byte_of(tl.where(step < 4, first, second), step % 4, FIELD.dtype, PTX)


@triton.jit
def piece_slots(offset: tl.tensor, LANE: tl.constexpr, PIECE: tl.constexpr) -> tl.tuple:
    """The inverse of `Piece.locate`, for the byte `offset` from the piece's first.

    Gives the position in the record of the value in that lane, and the shift to its bits there.
    """
    slot, part = offset // PIECE.width, offset % PIECE.width
    turn = slot // PIECE.run * len(PIECE.lanes) + LANE
    return PIECE.first + turn * PIECE.run + slot % PIECE.run, PIECE.shift + 8 * part


@triton.jit
def pack(record: tl.tensor, values: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    """Adds a field to a row of int32 bytes per record, from a row of int32 bits per record."""
    for p in tl.static_range(len(FIELD.pieces)):
        offset = tl.arange(0, record.shape[1])[None, :] - FIELD.pieces[p].byte
        in_piece = (offset >= 0) & (offset < FIELD.pieces[p].nbytes)
        for lane in tl.static_range(len(FIELD.pieces[p].lanes)):
            position, shift = piece_slots(tl.where(in_piece, offset, 0), lane, FIELD.pieces[p])
            if FIELD.record_values == 1:
                bits = values
            else:
                bits = tl.gather(values, tl.broadcast_to(position, record.shape), 1)
            bits = (bits >> shift) & ((1 << (FIELD.pieces[p].bits // FIELD.pieces[p].width)) - 1)
            record |= tl.where(in_piece, bits, 0) << FIELD.pieces[p].lanes[lane]
    return record


@triton.jit
def store(
    plane: tl.tensor, index: tl.tensor, value: tl.tensor, mask: tl.tensor, FIELD: tl.constexpr
) -> None:
    """Stores values that fill whole bytes."""
    if len(FIELD.pieces) == 0:
        tl.store(plane + index, value, mask)
    else:
        tl.static_assert(len(FIELD.pieces) == 1 and FIELD.bits % 8 == 0)
        record, position = _record(plane, index, FIELD)
        byte, _ = _locate(position, FIELD.pieces[0])
        for i in tl.static_range(FIELD.bits // 8):
            tl.store(record + byte + i, (as_bits(value) >> (8 * i)).to(tl.uint8), mask)


@triton.jit
def _store_piece_blocks(
    record: tl.tensor,
    codes: tl.tensor,
    count: tl.tensor,
    RAGGED: tl.constexpr,
    CODE_BITS: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = codes.shape[0]
    LANES: tl.constexpr = len(PIECE.lanes)
    BYTES: tl.constexpr = codes.shape[1] // LANES
    packed = codes >> PIECE.shift
    if PIECE.shift + PIECE.bits < CODE_BITS:
        packed &= (1 << PIECE.bits) - 1
    if LANES > 1:
        bit = PIECE.lanes[0] + tl.arange(0, LANES) * PIECE.lane_step
        lanes = tl.reshape(packed, (BLOCKS, BYTES // PIECE.run, LANES, PIECE.run))
        packed = tl.reshape(tl.sum(lanes << bit[None, None, :, None], 2), (BLOCKS, BYTES))
    byte = tl.arange(0, BYTES)[None, :]
    in_plane = exists(count, BYTES, LANES, RAGGED)
    tl.store(record[:, None] + PIECE.byte + byte, packed.to(tl.uint8), in_plane)


@triton.jit
def store_blocks(
    plane: tl.tensor,
    index: tl.tensor,
    codes: tl.tensor,
    count: tl.tensor,
    RAGGED: tl.constexpr,
    FIELD: tl.constexpr,
) -> None:
    """Packs a block of int32 codes at each `index`, and stores the bytes of the first `count`."""
    if len(FIELD.pieces) == 0:
        step = tl.arange(0, codes.shape[1])[None, :]
        in_plane = exists(count, codes.shape[1], 1, RAGGED)
        tl.store(plane + index[:, None] + step, codes.to(FIELD.dtype), in_plane)
    else:
        # A block's bytes are adjacent: it is one record, or its records hold nothing but codes.
        tl.static_assert(FIELD.record_values == codes.shape[1] or FIELD.record_bytes == 1)
        record, _ = _record(plane, index, FIELD)
        for p in tl.static_range(len(FIELD.pieces)):
            _store_piece_blocks(record, codes, count, RAGGED, FIELD.bits, FIELD.pieces[p])
