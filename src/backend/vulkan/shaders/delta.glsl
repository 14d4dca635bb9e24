/* delta.glsl: the delta net's shapes. A state is S [Hv, dv, dk], then the last rows of `mixed`, oldest first. */
layout(constant_id = 1) const uint KEY_DIM = 128;
layout(constant_id = 2) const uint VALUE_DIM = 128;
layout(constant_id = 3) const uint CONV_KERNEL = 4;

const uint PADDED_KEY = (KEY_DIM + 31) / 32 * 32, N_PAST = CONV_KERNEL - 1;

#define N_CHANNELS (2 * p.n_key_heads * KEY_DIM + p.n_value_heads * VALUE_DIM)

/* Where the parts of a prepared row start. */
#define VALUES_AT (2 * p.n_key_heads * PADDED_KEY)
#define GATES_AT (VALUES_AT + p.n_value_heads * VALUE_DIM)

uvec2 history_of(rf_vk_span span)
{
    return advance(span.recurrent, p.state_offset + 4 * p.n_value_heads * VALUE_DIM * KEY_DIM);
}

/* Channel c of row i of the history followed by the span's rows. */
float mixed_at(rf_vk_span span, uint i, uint c)
{
    bool is_past = i < N_PAST;
    return F32(is_past ? history_of(span) : p.mixed)[(is_past ? i : span.first_row + i - N_PAST) * N_CHANNELS + c];
}
