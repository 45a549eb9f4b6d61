// Blocks of several rows. Those rows are a band, and bands start afresh every `sheet_lines` lines.
// Lines and bands are counted here from the start of a sheet.

uint sheet_bands() { return CEIL_DIV(sheet_lines, BLOCK_ROWS); }

uint band_of(uint line) {
    return line / sheet_lines * sheet_bands() + line % sheet_lines / BLOCK_ROWS;
}

uint first_line_of(uint band) {
    return band / sheet_bands() * sheet_lines + band % sheet_bands() * BLOCK_ROWS;
}
