/* params.h: the push constants and tables that the shaders read. Shared by C and GLSL, so it has only what both accept.
 *
 * There are no descriptor sets: a shader reaches memory through the addresses here, and 0 means "none". Addresses come
 * first in each struct, which gives it one layout in both languages. */
#ifdef VULKAN
#define uint32_t uint
#define rf_vk_address uvec2
#else
#pragma once
#include <stdint.h>
typedef uint64_t rf_vk_address;
#endif

#define RF_VK_PUSH_BYTES 128    /* all that Vulkan promises. The last word is the dispatch's first z */
#define RF_VK_TILE_ROWS 8       /* rows of a weight that are interleaved; see weight.h */
#define RF_VK_INPUT_PADDING 256 /* a matmul's input has zeros up to a multiple of this many columns */
#define RF_VK_NONE 0xFFFFFFFFu

/* Where each codebook starts, in words. */
#define RF_VK_IQ4_LEVELS 0
#define RF_VK_FP4_LEVELS 256
#define RF_VK_IQ3_XXS_GRID 512
#define RF_VK_IQ3_S_GRID 768
#define RF_VK_IQ2_XXS_GRID 1280
#define RF_VK_IQ2_XS_GRID 1792
#define RF_VK_IQ2_S_GRID 2816
#define RF_VK_IQ1_GRID 4864
#define RF_VK_CODEBOOK_WORDS 8960

/* The formats of a matmul's input. */
#define RF_VK_F32 0
#define RF_VK_INT8 1 /* each 32 values take 48 bytes: the codes, the scale, and the sums of each half and of both */
#define RF_VK_F16 2  /* divided by a scale for each row; each four values are in the order 0, 2, 1, 3 */

/* A KV page is [head][keys, values], and each of those planes is [token][code words], then [token][scale words].
 * `type` is an rf_kv_type. An f16 head has zeros up to a multiple of 16 values. */
#define RF_VK_PADDED_HEAD(head_dim) (((head_dim) + 15) / 16 * 16)
#define RF_VK_KV_CODE_WORDS(type, head_dim) (RF_VK_PADDED_HEAD(head_dim) * ((type) == 3 ? 3 : 16 >> (type)) / 32)
#define RF_VK_KV_SCALE_WORDS(type, head_dim) ((type) == 0 ? 0 : ((head_dim) + 63) / 64)
#define RF_VK_KV_PLANE_BYTES(type, head_dim) \
    (256 * (RF_VK_KV_CODE_WORDS(type, head_dim) + RF_VK_KV_SCALE_WORDS(type, head_dim)))

/* Items of one size, which may be spread over several allocations. */
struct rf_vk_array {
    rf_vk_address address; /* of the first item; or, if items_per_chunk is not 0, of a table of the chunks' addresses */
    uint32_t item_bytes, items_per_chunk;
};

#ifndef VULKAN
typedef struct rf_vk_array rf_vk_array;
#endif

/* An rf_batch_span, with the page table of one group. A step also has a table of `rows`, with four words for each: its
 * span or RF_VK_NONE, and its position on each axis of RoPE. */
struct rf_vk_span {
    rf_vk_address pages, recurrent;
    uint32_t first_row, n_rows, position, n_probe_rows;
};

/* cast.comp and rotate.comp. The source is norm(x), or with `gate`, the FFN's product of `gate` and x. */
struct rf_vk_cast_params {
    rf_vk_address y, row_scales, x, gate, norm_weight, signs;
    uint32_t n_cols, y_stride; /* the stride is in units of 16 bytes */
    uint32_t activation;
    float eps;
    uint32_t block_size, head_dim, n_groups, is_inverse; /* of a rotation */
};

/* gemv.comp, matmul.comp and embed.comp: y = scale (matrix_scales[e] W[e] x + bias[e]), where e is 0 or an expert.
 * With experts, a row of y is a route: one of the experts that one token uses. */
struct rf_vk_matmul_params {
    rf_vk_array tiles;
    rf_vk_address codebooks, matrix_scales, bias, y, x, row_scales;
    rf_vk_address routes;  /* GEMV: each route's expert; matmul: the routes, sorted by expert; embed: the tokens */
    rf_vk_address batches; /* matmul: for each workgroup, its expert and its range of the sorted routes; GEMV: the
                              routes' weights if some may be 0, and those are skipped */
    uint32_t n_rows, n_outputs, n_cols, x_stride;
    uint32_t routes_per_input, accumulates, n_slices;
    float scale;
};

struct rf_vk_unstrip_params {
    rf_vk_address tiles, strips;
    uint32_t n_rows, row_bytes, strip_bytes, block_bytes, halves_start, halves_end, n_single_bytes;
    uint32_t tile_words, unit_words, unit_bytes;
};

/* route.comp, sort_routes.comp and mix_experts.comp. Sorting leaves out the routes whose weight is 0. */
struct rf_vk_experts_params {
    rf_vk_address logits, expert_scales, routes, route_weights, sorted, batches;
    rf_vk_address y, routed, shared_out, shared_logits;
    uint32_t n_experts, n_used, is_normalised, n_routes, batch_rows, n_batches, n_cols, accumulates;
};

/* norm.comp: y = *scale (y + norm(x) + bias) silu(gate), of which each part is optional. */
struct rf_vk_norm_params {
    rf_vk_address y, x, weight, bias, scale, gate;
    uint32_t n_cols, y_stride, subtracts_mean, accumulates;
    float eps;
};

struct rf_vk_activate_params {
    rf_vk_address x, times;
    uint32_t n_cols, times_stride, function;
    float cap;
};

struct rf_vk_convolve_params {
    rf_vk_address y, x, base, kernels;
    uint32_t n_cols, kernels_stride, n_lags, n_groups;
};

struct rf_vk_top_k_params {
    rf_vk_address best, logits, candidates, sums;
    uint32_t n_cols, n_best, n_slices, slice_cols;
};

struct rf_vk_rope_params {
    rf_vk_array pages;
    rf_vk_address spans, rows, x, norm_weight, frequencies;
    uint32_t page_offset, pair_bytes; /* where the first head's plane is in a page, and the distance to the next's */
    uint32_t n_heads, head_stride, is_stored;
    uint32_t n_rope_dims, is_adjacent, position_offset, scale_interval;
    uint32_t row_pairs[2], col_pairs[2];
    float eps, rope_scale, scale_beta;
};

/* attend.comp, attend_coopmat.comp, attend_merge.comp and probe.comp. The first two write partial results, for each key
 * head, split and slot. The query of a row's g-th head has slot row * group_size + g + span * slot_padding. */
struct rf_vk_attend_params {
    rf_vk_array pages;
    rf_vk_address spans, q, partials, stats, y;
    uint32_t page_offset, n_kv_heads, group_size, head_stride, window, is_causal;
    uint32_t n_splits, n_slots, slot_padding, head;
    float scale; /* includes log2(e) */
};

struct rf_vk_merge_params {
    rf_vk_address rows, partials, stats, y, sinks, gates;
    uint32_t n_heads, group_size, n_splits, n_slots, slot_padding, gate_stride;
};

/* delta_prepare.comp and delta_rule.comp. A prepared row is [q | k | v | decay and beta of each value head], with each
 * head of q and k padded to a multiple of 32. */
struct rf_vk_delta_params {
    rf_vk_address spans, rows, prepared, y, mixed, a, b, conv, decay, dt_bias;
    uint32_t state_offset, prepared_stride, n_key_heads, n_value_heads, is_tiled, keeps_state;
};
