// attention.sequences: a length or a start outside 0 to max_keys counts as 0.
uint counted(uint length) { return length <= ATTENTION_MAX_KEYS ? length : 0u; }
