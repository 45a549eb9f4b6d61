// attention.order: how the terms of a row's tiles are added.
//
// For few queries the terms go through a workspace. A row has there a vector with its number of
// tiles and its first L, and then for each tile a vector of m, l and top, and f32(pv).
#include "memory.glsl"
#include "floats.glsl"
#include "vectors.glsl"
#include "powers.glsl"

// Stands for -inf. It is below every score, and differences with it are finite. A tile of which a
// row sees nothing has this m, and l = top = 0, and so changes nothing.
const float NO_SCORE = -1.0e37;

// l is NaN if the row sees a key that is not finite.
struct Term {
    float m, l, top;
};

struct Totals {
    float m, l;
};

uint term_at(uint tile, uint head_elems) { return 4u + tile * (4u + head_elems); }

float decay(float power) {
    return power >= float(int(ATTENTION_LEAST_DECAY)) ? power_of_two(int(power)) : 0.0;
}

// Moves M and L on, and gives the factors of O and of f32(pv).
vec2 add_term(inout Totals totals, Term term) {
    float m = max(totals.m, term.m), a = decay(totals.m - m), b = decay(term.m - m);
    totals = Totals(m, totals.l * a + term.l * b);
    float unit = power_of_two(8 - int(ATTENTION_WEIGHT_UNIT_LOG2));
    return vec2(a, floored(term.top * unit * b, ATTENTION_TERM_FLOOR));
}

// L is 0 if the row saw no key.
float final_factor(Totals totals) {
    return is_nan(totals.l) || totals.l == 0.0 ? nan() : divide(ATTENTION_SUM_UNIT, totals.l);
}

void store_result(uint dtype, uint index, vec4 o, float factor) {
    store_floats(OUT, dtype, index, floored(o, ATTENTION_TERM_FLOOR) * factor, 4u);
}
