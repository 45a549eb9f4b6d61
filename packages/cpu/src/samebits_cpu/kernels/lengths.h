// What a length or a start counts as (attention.sequences).
#pragma once
#include "vectors.h"

INLINE i64 count_of(i32 length) { return length >= 0 && length <= ATTENTION_MAX_KEYS ? length : 0; }
