// The rows of a 2-D block share a row of scales, and blocks start afresh every `matrix_rows` lines.
// Lines and rows of scales are counted here from the start of a matrix.

uint matrix_scale_rows() { return CEIL_DIV(matrix_rows, BLOCK_ROWS); }

uint scale_row_of(uint line) {
    return line / matrix_rows * matrix_scale_rows() + line % matrix_rows / BLOCK_ROWS;
}

uint first_line_of(uint scale_row) {
    return scale_row / matrix_scale_rows() * matrix_rows +
           scale_row % matrix_scale_rows() * BLOCK_ROWS;
}
