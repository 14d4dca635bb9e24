/* ops.h: the operands of the operations in backend.h. Plain data, shared by C and CUDA C++.
 *
 * A pointer refers to the back end's memory unless its comment says "host". Shapes are row-major:
 * T rows (tokens) in the step, D hidden size, F intermediate size of the FFN, H heads, E experts. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "format/types.h"

enum {
    RF_PAGE_TOKENS = 64,    /* tokens in a page of the KV cache */
    RF_EXACT_ROWS = 16,     /* the largest batch-invariant step on a GPU; see "Exactness" in backend.h */
    RF_MAX_HEAD_DIM = 512,  /* of attention */
    RF_MAX_DELTA_DIM = 256, /* of the delta net's keys and values */
    RF_MAX_CONV_KERNEL = 8, /* of the delta net */
    RF_MAX_EXPERTS = 1024,
    RF_MAX_EXPERTS_USED = 16,
    RF_MAX_PROJECTIONS = 4,
    RF_PREFIX_ROWS = 128, /* see `linear` */
    RF_MAX_TOP_K = 64,
    RF_ROPE_AXES = 3,     /* of M-RoPE: time, row and column */
    RF_MIN_ROTATION = 32, /* the range of a rotation's block size */
    RF_MAX_ROTATION = 4096,
};

/* Activations: dense f32. */
typedef struct {
    float *data;
    int n_rows, n_cols;
} rf_tensor;

/* A matrix that is stored in a rotated basis, which makes it easier to quantise: the true matrix is (stored) R, with
 * R x = H (s * P x). H is the orthonormal Walsh-Hadamard transform of each run of `block_size` columns, s are signs,
 * and P reorders heads from [group size, n_groups] to [n_groups, group size].
 *
 * The rotated projections of one `linear` have the same rotation, and so do an FFN's gate and up matrices. The matrices
 * of `experts` have none. */
typedef struct {
    int block_size;         /* a power of two that divides the number of columns, or 0 for no rotation */
    const uint32_t *signs;  /* a bit for each column, set for -1 */
    int head_dim, n_groups; /* head_dim is a multiple of 32, or 0 if P changes nothing, as it must in an embedding */
} rf_rotation;

/* Weights in the model file's format: `n_stack` consecutive matrices of [n_rows, n_cols]. */
typedef struct {
    rf_type type;
    int n_stack, n_rows, n_cols;
    const void *data;    /* host, at any alignment */
    bool persistent;     /* `data` outlives the weight, so a back end may use it without copying */
    const float *scales; /* host, optional: [n_stack], a factor for each matrix */
    rf_rotation rotation;
} rf_matrix;

/* A block consists of four-byte fields, except that bytes [halves_start, halves_end) are two-byte fields, and
 * that the first `n_single_bytes` (0 or 1) are fields of their own. */
typedef struct {
    int n_bytes, halves_start, halves_end, n_single_bytes;
} rf_fields;

enum { RF_STRIP_ROWS = 32 };

/* Weights in the CPU back end's layout, which a GPU reads when they are streamed to it. Each matrix is a series of
 * strips of RF_STRIP_ROWS zero-padded rows. A row is the file's bytes, cut into blocks of fields.n_bytes. The field at
 * byte `at` of row r, of `size` bytes, is at byte at * RF_STRIP_ROWS + r * size of its strip. */
typedef struct {
    rf_matrix matrix; /* its `data` is the strips */
    rf_fields fields;
    size_t strip_bytes;
} rf_strips;

/* Weights loaded on a back end. Each back end embeds this as the first member of its own struct. */
typedef struct {
    rf_type type;
    int n_stack, n_rows, n_cols;
    bool zero_copy; /* the weight still reads the rf_matrix's `data` */
    bool on_host;   /* set by a model on a GPU, for a weight that it keeps on the CPU back end */
    rf_rotation rotation;
} rf_weight;

static inline rf_weight rf_weight_of(const rf_matrix *matrix)
{
    rf_weight weight = {matrix->type, matrix->n_stack, matrix->n_rows, matrix->n_cols, false, false, matrix->rotation};
    return weight;
}

static inline bool rf_is_rotated(const rf_weight *weight)
{
    return weight->rotation.block_size != 0;
}

/* RMSNorm: norm(x) = x / sqrt(mean(x^2) + eps) * weight. If `weight` is NULL, norm(x) = x. */
typedef struct {
    const float *weight;
    float eps;
} rf_norm;

/* The value of an optional `scale` field. 0 means "not set", so a zeroed operand scales nothing. */
static inline float rf_scale_or_one(float scale)
{
    return scale != 0 ? scale : 1;
}

/* y = scale (W x + bias). The bias may be NULL. */
typedef struct {
    const rf_weight *weight;
    const float *bias;
    float scale; /* optional */
} rf_linear;

typedef struct {
    rf_tensor out;
    rf_linear linear;
} rf_projection;

typedef enum {
    RF_SILU,      /* x sigmoid(x) */
    RF_GELU_TANH, /* x (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3))) / 2 */

    /* Changes both factors of an FFN: g sigmoid(RF_SWIGLU_ALPHA g) (u + 1), where g is the gate, at most
     * RF_SWIGLU_LIMIT, and u is the up projection, clamped to that magnitude. */
    RF_CLAMPED_SWIGLU,
} rf_activation;

/* RF_GELU_TANH equals x sigmoid(x (RF_GELU_LINEAR + RF_GELU_CUBIC x^2)). The CPU and CUDA back ends use this form. */
#define RF_GELU_LINEAR 1.5957691216f
#define RF_GELU_CUBIC 0.0713548163f

#define RF_SWIGLU_ALPHA 1.702f
#define RF_SWIGLU_LIMIT 7.0f

typedef enum {
    RF_FN_GELU,      /* x Phi(x) */
    RF_FN_GELU_TANH, /* as RF_GELU_TANH */
    RF_FN_SIGMOID,
    RF_FN_SOFTCAP, /* cap tanh(x / cap) */
} rf_function;

/* f(x)[t][c] = function(x[t][c]) times[t][first_col + c]. Without `times`, it is only the function. */
typedef struct {
    rf_function function;
    float cap;
    rf_tensor times;
    int first_col;
} rf_elementwise;

/* ffn(h) = scale W_down (activation(W_gate h) * W_up h) */
typedef struct {
    const rf_weight *gate, *up; /* [F, D] */
    const rf_weight *down;      /* [D, F] */
    rf_activation activation;
    float scale;    /* optional */
    bool overwrite; /* `feed_forward` stores its result instead of adding it */
} rf_ffn;

/* The result of routing: each row's experts, in descending order, and their factors p_e expert_scales[e]. */
typedef struct {
    int32_t *experts; /* [T, n_used] */
    float *factors;   /* [T, n_used] */
} rf_expert_choices;

/* Mixture of experts. Let p be the n_used largest entries of softmax(router_scale (W_router h + router_bias)),
 * renormalised to sum to 1; ties go to the lower index. Then
 * moe(h) = sum_e p_e expert_scales[e] routed_e(h) + sigmoid(w_shared_gate . h) shared(h) */
typedef struct {
    const rf_weight *router; /* [E, D] */
    rf_ffn routed;           /* each weight is a stack of E matrices */
    int n_used;
    rf_ffn shared;
    const rf_weight *shared_gate; /* [1, D]; NULL if there is no shared expert */

    /* All of these are optional. */
    const float *router_norm_weight; /* [D]: the norm weight of the router's input; only without a shared expert */
    const float *router_bias;        /* [E] */
    float router_scale;
    const float *expert_scales;       /* [E] */
    const float *gate_bias, *up_bias; /* [E, F], added to the routed experts' projections */
    const float *down_bias;           /* [E, D] */
    bool unnormalised;                /* p is not renormalised */
    bool overwrite;                   /* `experts` stores its result instead of adding it */

    /* If set, these replace the router's choices. They index `routed` and its biases, which may then have fewer than E
     * matrices. A row may name a matrix several times. A choice whose factor is 0 need not be computed. */
    rf_expert_choices given;
} rf_moe;

/* The norm of the router's input, given that of the experts'. */
static inline rf_norm rf_router_norm(const rf_moe *moe, rf_norm norm)
{
    if (moe->router_norm_weight)
        norm.weight = moe->router_norm_weight;
    return norm;
}

/* M-RoPE (arXiv 2409.12191): the positions that RoPE gives to a sequence's tokens, one on each axis. With all zeros,
 * every axis has the token's position in the sequence. Masks, windows and pages always use that position. */
typedef struct {
    const int32_t *listed; /* host: [n_listed, RF_ROPE_AXES], for the sequence's first tokens */
    int n_listed;
    int shift; /* on every axis, a later token has its position in the sequence plus this */
} rf_rope_positions;

/* One sequence's part of a step: rows [first_row, first_row + n_rows) are its tokens, starting at `position`. The spans
 * of a step cover its rows in order, and each belongs to a different sequence.
 *
 * KV pages come in groups, each with its own page table. Group 0 has every token up to the span's end. The sliding
 * groups, numbered from 1, need not have the pages that precede the window of the span's first row. */
typedef struct {
    int first_row, n_rows;
    int position;
    const int32_t *pages; /* host: the page tables, interleaved; see rf_page_id */
    void *recurrent;      /* the sequence's delta net state, or NULL */
    int n_probe_rows;     /* `attention_probe` averages over this many final rows; may be 0 */
    int n_sliding_groups; /* the same for all spans of a step */
    rf_rope_positions rope;
} rf_batch_span;

/* RoPE's position on `axis` for the token at `position`. */
static inline int32_t rf_rope_position(const rf_batch_span *span, int position, int axis)
{
    if (position < span->rope.n_listed)
        return span->rope.listed[(size_t)position * RF_ROPE_AXES + axis];
    return position + span->rope.shift;
}

/* The page of `group` that stores the token at `position`. */
static inline int32_t rf_page_id(const rf_batch_span *span, int group, unsigned position)
{
    return span->pages[(size_t)(position / RF_PAGE_TOKENS) * (1 + span->n_sliding_groups) + group];
}

/* KV cache types, defined in kv_codec.h. All but f16 need a head_dim that is a multiple of 32. */
typedef enum { RF_KV_F16, RF_KV_Q8_0, RF_KV_Q4_0, RF_KV_TQ3, RF_KV_TYPE_LIMIT } rf_kv_type;

typedef struct {
    int n_heads, head_dim; /* key and value heads; head_dim is even */
    rf_kv_type k_type, v_type;
} rf_kv_shape;

/* One layer's KV cache. Page p is the kv_page_bytes(shape) bytes at base + p * page_stride; base and stride are
 * multiples of 256. Each back end chooses the layout inside a page. Slots past the end of a span are undefined and may
 * be NaN. */
typedef struct {
    rf_kv_shape shape;
    void *base;
    size_t page_stride;
    int page_group; /* whose page table to use */
} rf_kv;

/* RoPE. For i < n_dims / 2, pair i of a head is rotated by the angle (float)position * frequencies[i] and multiplied by
 * `scale`, where the position is rf_rope_position on the pair's axis. The frequencies already include linear or YaRN
 * scaling. A layer without RoPE has n_dims 0. */
typedef struct {
    int n_dims;
    bool adjacent; /* pair i is (2i, 2i + 1); otherwise (i, i + n_dims / 2) */
    const float *frequencies;
    float scale; /* optional: YaRN's magnitude factor */
    int offset;  /* added to the position */

    /* Pair i < 64 is on axis 1 if bit i of row_pairs is set, or else on axis 2 if that of col_pairs is. All other pairs
     * are on axis 0. */
    uint64_t row_pairs, col_pairs;
} rf_rope;

/* A macro, so that kernels can use it too. */
#define RF_ROPE_AXIS(rope, i) ((i) >= 64 ? 0 : (rope).row_pairs >> (i)&1 ? 1 : (rope).col_pairs >> (i)&1 ? 2 : 0)

/* At position p, the factor 1 + beta ln(1 + floor(p / interval)). It is 1 if `interval` is 0. */
typedef struct {
    float beta;
    int interval;
} rf_position_scale;

typedef struct {
    int n_heads;            /* query heads; head h reads key head h / (n_heads / kv.shape.n_heads) */
    bool gated;             /* each head of q is [query | gate], and its output is multiplied by sigmoid(gate) */
    bool causal;            /* if false, a row also attends to the later rows of its span */
    rf_norm q_norm, k_norm; /* applied to each head */
    rf_rope rope;
    rf_kv kv;
    int window;  /* sliding window, or 0 for none: the row at position p ignores tokens up to p - window */
    float scale; /* multiplies the scores q . k; positive, or 0 for 1 / sqrt(head_dim) */

    /* All of these are optional. */
    rf_norm v_norm;                   /* applied to each head; a norm without weights has a weight of all ones */
    rf_position_scale position_scale; /* multiplies the queries */
    const float *sinks;               /* [n_heads]: exp(sinks[h]) is added to head h's softmax denominator */
    const float *gates;               /* [T, H head_dim]: multiplies the output by sigmoid(gates); not with `gated` */
} rf_attention;

/* The gated delta net (arXiv 2412.06464), over C = 2 Hk dk + Hv dv channels laid out as [all q | all k | all v].
 * For each token in order, with m its row of `mixed`, and earlier rows of the sequence (zero before the first):
 *
 *   q, k, v = split(silu(sum_j conv[c][j] m_{t - conv_kernel + 1 + j}[c]))
 *   q = l2(q) / sqrt(dk),  k = l2(k),  where l2(x) = x / sqrt(sum(x^2) + 1e-6), for each key head
 *   for each value head:  S *= exp(decay * softplus(a + dt_bias));  S += k (sigmoid(b) (v - S^T k))^T
 *                         out = norm(S^T q) * silu(z)
 *
 * A span's state is the Hv dk dv + (conv_kernel - 1) C floats at recurrent + state_offset, a multiple of 256. Each
 * back end chooses their order. A sequence starts from a state of all zeros. */
typedef struct {
    int n_key_heads, n_value_heads, key_dim, value_dim, conv_kernel; /* Hk, Hv, dk, dv */
    bool tiled;                   /* value head j reads key head j % Hk; otherwise j / (Hv / Hk) */
    const float *conv;            /* [C, conv_kernel] */
    const float *decay, *dt_bias; /* [Hv]; decay is negative */
    rf_norm norm;                 /* [dv] */
    size_t state_offset;
    bool speculative; /* leave the states and the input unchanged; only in steps of up to RF_EXACT_ROWS rows */
} rf_delta_net;

typedef struct {
    rf_tensor mixed; /* [T, C] */
    rf_tensor z;     /* [T, Hv dv] */
    rf_tensor a, b;  /* [T, Hv] */
} rf_delta_input;

/* One layer's operands, recorded in a speculative step for `delta_replay`. */
typedef struct {
    rf_delta_net net;
    rf_delta_input in; /* z is not read */
} rf_delta_record;

/* A convolution down the rows of a tensor [T, D], whose kernel varies by row for each of G groups of channels:
 *
 *   conv(x)[t][c] = sum_{j < n_lags, j <= t} (base[j][c] + varying[t][first_col + j G + c / (D / G)]) x[t - j][c] */
typedef struct {
    int n_lags, n_groups;
    const float *base; /* [n_lags, D] */
    rf_tensor varying;
    int first_col;
} rf_convolution;

typedef struct {
    int32_t id;
    float log_prob;
} rf_top_token;

/* The largest operand shapes of a model, from which a back end sizes its workspace. Unused ones are 0. */
typedef struct {
    int n_rows;
    int hidden_size;      /* the widest input of `linear` or `linear_add` */
    int ffn_size;         /* F, of a dense FFN or a shared expert */
    size_t matrix_values; /* elements in a layer's largest matrix or stack */
    int n_experts, n_experts_used, expert_size;
    int n_heads, n_kv_heads, head_dim, n_context;
    int delta_channels, n_value_heads, key_dim, value_dim;
    int gqa_group; /* the most query heads for one key head */
    bool has_rotations;
} rf_max_shapes;
