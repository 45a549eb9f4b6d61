// Of grouped_matmul's `experts` matrices, a launch's windows hold `own_experts` from `first_expert`
// on. The including shader has those three as arguments.

const uint ELSEWHERE = ~0u;

// An entry's matrix in the windows, or ELSEWHERE if another launch takes it. grouped_matmul.range:
// the launch that has expert 0 also writes the NaNs, for a matrix just past its own.
uint matrix_of(uint expert) {
    if (expert >= experts) return first_expert == 0u ? own_experts : ELSEWHERE;
    return expert - first_expert < own_experts ? expert - first_expert : ELSEWHERE;
}
