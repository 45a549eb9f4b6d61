// An expanded weight: its w8, exactly as they will lie in shared memory.
//
//     [K tile][group of 32 rows][line][128 bytes]
//
// It is an MMA's right operand, and x the left one. A lane's sums then belong to two tokens, and so
// it needs two ratios for a block, where the other way round it needs one for every two sums.
#pragma once

constexpr int LINE_GROUP = 2 * TILE_ROWS, LANE_ROWS = LINE_GROUP / 4;

// Lane 4g + t gets the sums of lines 8j + 2t and 8j + 2t + 1. Those are eight neighbouring rows.
DEVICE u32 line_of(u32 row) { return row % LANE_ROWS / 2 * 8 + row / LANE_ROWS * 2 + row % 2; }

// A line, and a slot of x, has the even chunks of a block first: four lanes then fill whole
// sectors.
DEVICE u32 place_of_chunk(u32 chunk) { return chunk / 2 + chunk % 2 * 4; }
