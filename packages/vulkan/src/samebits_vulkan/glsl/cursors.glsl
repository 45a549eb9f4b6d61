// How a matmul shader loads its operands.

// Where a thread's next loads are, as an index into each buffer. An index is a sum over the bits of
// the row, the token and the column. So a thread carries one cursor through its loop, and reaches
// the other loads of a step by adding an offset that all threads share.
//
// Loads past N, M or K get whatever follows, up to the end of the window. Such rows and tokens are
// never stored, and such columns meet zeros of x.
struct Cursor {
    uint codes, scale, sub_scale, minimum, sub_minimum, zero_point;
    uint block;  // In the stored order, which is how outer blocks go.
};

uint field_offset(uint dtype, uint elems, uint row, uint column) {
    return value_word(row, column / elems, ITEM_BYTES(dtype), tile_bytes);
}

Cursor moved(Cursor c, uint row, uint column) {
    c.codes += quad_index(row, column / CHUNK_ELEMS, CEIL_DIV(k, CHUNK_ELEMS));
    c.scale += field_offset(SCALE_DTYPE, SCALE_ELEMS, row, column);
    c.sub_scale += field_offset(SUB_SCALE_DTYPE, SUB_SCALE_ELEMS, row, column);
    c.minimum += field_offset(MINIMUM_DTYPE, SCALE_ELEMS, row, column);
    c.sub_minimum += field_offset(SUB_MINIMUM_DTYPE, SUB_SCALE_ELEMS, row, column);
    c.zero_point += field_offset(ZERO_POINT_DTYPE, SCALE_ELEMS, row, column);
    c.block += row * (k / SCALE_ELEMS) + column / SCALE_ELEMS;
    return c;
}

Cursor cursor_at(uint row, uint column) {
    uvec4 fields =
        (starts[FACTORS] + uvec4(sub_scale_at, minimum_at, sub_minimum_at, zero_point_at)) / 4u;
    return moved(Cursor(starts[CODES] / 16u, starts[FACTORS] / 4u, fields.x, fields.y, fields.z,
                        fields.w, 0u),
                 row, column);
}

// To the next step. Where a block is longer than a step, only the block's last step moves its
// scale.
void advance(inout Cursor c, uint step, uint step_elems) {
    Cursor next = moved(c, 0u, step_elems), past_block = moved(c, 0u, SCALE_ELEMS);
    if (SCALE_ELEMS > step_elems && (step + step_elems) % SCALE_ELEMS == 0u) {
        next.scale = past_block.scale, next.minimum = past_block.minimum;
        next.zero_point = past_block.zero_point, next.block = past_block.block;
    }
    c = next;
}

// A row's codes in one chunk: as stored, or as 32 signed bytes.
struct Codes {
    uvec4 low, high;
};

Codes load_codes(Cursor c) {
    const uint SECOND = NIBBLES ? 0u : TILE_ROWS;
    uint quads = quad_index(CEIL_DIV(n, TILE_ROWS) * TILE_ROWS, 0u, CEIL_DIV(k, CHUNK_ELEMS));
    uint index = min(c.codes, starts[CODES] / 16u + quads - 1u - SECOND);
    return Codes(read_quad(CODES, index), NIBBLES ? uvec4(0u) : read_quad(CODES, index + SECOND));
}

// The words that hold a row's values. Nothing is done to them on loading, so that a shader can ask
// for them ahead of time without waiting.
struct StoredFactors {
    uint scale, sub_scale, minimum, sub_minimum, zero_point, outer_scale;
};

uint load_value(uint dtype, uint index) {
    if (dtype == ABSENT || WHOLE_ROW) return 0u;
    return read_word(FACTORS,
                     min(index, (starts[FACTORS] + CEIL_DIV(n, TILE_ROWS) * tile_bytes) / 4u - 1u));
}

uint load_outer_scale(uint block) {
    if (!NESTED) return 0u;
    return load_word(OUTER,
                     1u + min(first_outer + (skipped_blocks + block) / OUTER_BLOCKS, last_outer));
}

StoredFactors load_factors(Cursor c) {
    return StoredFactors(load_value(SCALE_DTYPE, c.scale), load_value(SUB_SCALE_DTYPE, c.sub_scale),
                         load_value(MINIMUM_DTYPE, c.minimum),
                         load_value(SUB_MINIMUM_DTYPE, c.sub_minimum),
                         load_value(ZERO_POINT_DTYPE, c.zero_point), load_outer_scale(c.block));
}

// The cursors of x are single numbers: of 16 codes where X_WHOLE, and of a block.
uint x_offset(uint token, uint column) { return token * (x_pitch / 16u) + column / 16u; }
uint x_block(uint token, uint column) {
    return token * CEIL_DIV(k, TERM_ELEMS) + column / TERM_ELEMS;
}

// 16 codes of x, at `offset`, which is that of this token and column.
uvec4 load_x(uint offset, uint token, uint column) {
    if (X_WHOLE) return read_quad(X_CODE, starts[X_CODE] / 16u + min(offset, x_offset(m, 0u) - 1u));
    return load_chunk(X_CODE, token * x_pitch + column, 16u,
                      token < m ? valid_items(column, k, 16u) : 0u);
}

// The stored scale and sum of a block of x.
uvec2 load_x_factors(uint block) {
    block = min(block, x_block(m, 0u) - 1u);
    return WHOLE_ROW ? uvec2(0u)
                     : uvec2(load_word(X_SCALE, block), HAS_MINIMUM ? load_word(X_SUM, block) : 0u);
}
