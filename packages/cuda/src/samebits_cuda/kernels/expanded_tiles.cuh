// An expanded weight: its folded int8 codes, exactly as they will lie in shared memory. A line is
// one row's codes in one block, and N is padded to whole groups.
//
//     [K tile][group of 32 rows][line][128 bytes]
//
// It is an MMA's right operand, and x the left one. A lane's sums then belong to two tokens, so it
// loads two ratios for a block. The other way round, it would load one for every two sums.
#pragma once

constexpr int LINE_GROUP = 2 * TILE_ROWS, LANE_ROWS = LINE_GROUP / 4;

// Lane 4g + t gets the sums of lines 8j + 2t and 8j + 2t + 1. A group's rows are ordered so that
// those are eight neighbouring rows, which the lane stores at once.
DEVICE u32 line_of(u32 row) { return row % LANE_ROWS / 2 * 8 + row / LANE_ROWS * 2 + row % 2; }

// A line, like a slot of x, has a block's even chunks of 16 bytes first. Each store of the four
// lanes that write it then fills whole sectors of 32 bytes.
DEVICE u32 place_of_chunk(u32 chunk) { return chunk / 2 + chunk % 2 * 4; }
