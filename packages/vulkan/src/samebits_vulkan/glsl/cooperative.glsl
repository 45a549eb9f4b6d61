// The int8 cooperative matrices of a device. The including shader has their sizes as constants.

#define Sums coopmat<int, gl_ScopeSubgroup, MMA_ROWS, MMA_TOKENS, gl_MatrixUseAccumulator>
#define Left coopmat<int8_t, gl_ScopeSubgroup, MMA_ROWS, MMA_ELEMS, gl_MatrixUseA>
#define Right coopmat<int8_t, gl_ScopeSubgroup, MMA_ELEMS, MMA_TOKENS, gl_MatrixUseB>
const int ROW_MAJOR = gl_CooperativeMatrixLayoutRowMajor;
const int COLUMN_MAJOR = gl_CooperativeMatrixLayoutColumnMajor;

// Matrices of only 8 columns are emulated on a CPU, where each takes long to compile. So a loop
// over matrices is unrolled only elsewhere.
const bool EMULATED = MMA_ELEMS < 16u;
#define EACH_MATRIX(index, count, statement)                            \
    if (EMULATED) {                                                     \
        [[dont_unroll]] for (uint index = 0u; index < count; ++index)   \
            statement;                                                  \
    } else {                                                            \
        UNROLL for (uint index = 0u; index < count; ++index) statement; \
    }

// lavapipe treats it as the workgroup's, so all subgroups must come to it equally often.
void subgroup_barrier() {
    controlBarrier(gl_ScopeSubgroup, gl_ScopeSubgroup, gl_StorageSemanticsShared,
                   gl_SemanticsAcquireRelease);
}
