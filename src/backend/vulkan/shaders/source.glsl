/* source.glsl: the values that a matmul's input is made from; see rf_vk_cast_params. */
const uint SILU = 0, GELU_TANH = 1; /* rf_activation */
const uint BATCH = 5;               /* loads in flight */

/* Four values of this workgroup's row, before the norm. */
vec4 source4(uint first)
{
    vec4 up = load4(p.x, GROUP_Z * p.n_cols, first, p.n_cols);
    if (!is_set(p.gate))
        return up;
    vec4 gate = load4(p.gate, GROUP_Z * p.n_cols, first, p.n_cols);
    if (p.activation == SILU)
        return up * silu(gate);
    if (p.activation == GELU_TANH)
        return up * gelu_tanh(gate);
    gate = min(gate, 7);
    return gate * sigmoid(1.702 * gate) * (clamp(up, -7, 7) + 1);
}

vec4 norm_weights4(uint first)
{
    return is_set(p.norm_weight) ? load4(p.norm_weight, 0, first, p.n_cols) : vec4(1);
}

/* The norm's factor for the row. Every thread must call it. */
float norm_factor()
{
    if (!is_set(p.norm_weight))
        return 1;
    vec4 squares = vec4(0);
    for (uint first = 4 * THREAD; first < p.n_cols; first += 4 * BATCH * THREADS) {
        vec4 x[BATCH];
        [[unroll]] for (uint i = 0; i < BATCH; i++)
            x[i] = load4(p.x, GROUP_Z * p.n_cols, first + 4 * i * THREADS, p.n_cols);
        [[unroll]] for (uint i = 0; i < BATCH; i++)
            squares = fma(x[i], x[i], squares);
    }
    return rms_factor(sum_of(squares), p.n_cols, p.eps);
}
