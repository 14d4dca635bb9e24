/* Attention, with every type of KV cache. */
#include <stdio.h>

#include "backend/kv_codec.h"
#include "base/macros.h"
#include "support/scenario.h"

typedef struct {
    int n_heads;
    rf_kv_shape kv;
    int rope_dims;
    int lengths[RF_RIG_MAX_SEQS];
    bool adjacent, gated, normed, bidirectional;
    int n_probe_rows; /* if not 0, the result is each step's attention probe */
    int window;
    int n_unattended; /* steps that end by this position only store K and V */
    float score_scale, rope_scale;
    int rope_offset;
    rf_position_scale position_scale;
    bool has_v_norm, has_sinks, has_gates, v_is_k;
    bool shares_kv;           /* an earlier call stores the keys and values */
    int page_group;           /* if not 0, the pages that have left the window are taken away */
    int n_listed, rope_shift; /* M-RoPE */
    uint64_t row_pairs, col_pairs;
} attention_shape;

enum { N_SLIDING_GROUPS = 3, NO_PAGE = -1 };

static rf_attention random_attention(rf_rig *rig, const attention_shape *s, int n_pages)
{
    float frequencies[RF_MAX_HEAD_DIM / 2] = {0};
    for (int i = 0; i < s->rope_dims / 2; i++)
        frequencies[i] = 1.0f / (float)(1 + i * i * i);
    size_t page_bytes = rig->be->kv_page_bytes(rig->be, s->kv);
    assert_int_equal(page_bytes % 256, 0);
    size_t page_stride = page_bytes + 512;
    char *pages = rf_rig_poisoned(rig, (1 + n_pages) * page_stride); /* reading NO_PAGE gives NaN */
    rf_attention a = {
        .n_heads = s->n_heads,
        .gated = s->gated,
        .causal = !s->bidirectional,
        .rope = {s->rope_dims, s->adjacent, rf_rig_upload(rig, frequencies, RF_COUNT(frequencies)), s->rope_scale,
                 s->rope_offset, s->row_pairs, s->col_pairs},
        .kv = {s->kv, pages + page_stride, page_stride, s->page_group},
        .window = s->window,
        .scale = s->score_scale,
        .position_scale = s->position_scale,
    };
    if (s->normed) {
        a.q_norm = (rf_norm){rf_rig_vector(rig, s->kv.head_dim, 2, 0.5f), 1e-3f};
        a.k_norm = rf_rig_norm(rig, s->kv.head_dim);
    }
    if (s->has_v_norm)
        a.v_norm = rf_rig_norm(rig, s->kv.head_dim);
    if (s->has_sinks)
        a.sinks = rf_rig_vector(rig, s->n_heads, 2, 3);
    return a;
}

/* Replaces the span's page table by one for each group. Only the shape's group has pages, from the window on. */
static void use_page_groups(rf_rig *rig, rf_batch_span *span, const attention_shape *s)
{
    rf_error err;
    int n_groups = 1 + N_SLIDING_GROUPS, n_pages = RF_CEIL_DIV(span->position + span->n_rows, RF_PAGE_TOKENS);
    int first_kept = RF_MAX(0, span->position + 1 - s->window) / RF_PAGE_TOKENS;
    int32_t *tables = rf_arena_alloc(&rig->host, n_pages * n_groups, sizeof *tables, &err);
    rf_expect_ok(tables, &err);
    for (int i = 0; tables && i < n_pages; i++)
        for (int group = 0; group < n_groups; group++)
            tables[i * n_groups + group] = group == s->page_group && i >= first_kept ? span->pages[i] : NO_PAGE;
    span->pages = tables;
    span->n_sliding_groups = N_SLIDING_GROUPS;
}

/* Positions that differ on every axis and in every sequence. */
static rf_rope_positions rope_positions_of(rf_rig *rig, const attention_shape *s, int seq)
{
    rf_error err;
    int32_t *listed = rf_arena_alloc(&rig->host, 1 + s->n_listed * RF_ROPE_AXES, sizeof *listed, &err);
    rf_expect_ok(listed, &err);
    for (int i = 0; listed && i < s->n_listed * RF_ROPE_AXES; i++)
        listed[i] = (i * i + 5 * seq) % 53;
    return (rf_rope_positions){listed, s->n_listed, s->rope_shift * (1 + seq)};
}

static rf_tensor no_columns(rf_tensor x)
{
    return (rf_tensor){x.data, x.n_rows, 0};
}

static void store_without_queries(rf_backend *be, rf_tensor q, rf_tensor k, rf_tensor v, rf_attention a)
{
    a.n_heads = 0;
    be->rope_and_store(be, no_columns(q), k, v, &a);
}

static rf_values run_attention(rf_rig *rig, const void *shape, rf_batching batching)
{
    const attention_shape *s = shape;
    rf_backend *be = rig->be;
    rf_steps steps = rf_steps_of(s->lengths, batching);
    int T = rf_steps_total(&steps), pages_each = RF_CEIL_DIV(s->lengths[0], RF_PAGE_TOKENS);
    int32_t *pages = rf_assign_pages(rig, &steps, pages_each);
    rf_attention a = random_attention(rig, s, pages_each * steps.n_seqs);
    int width = s->n_heads * s->kv.head_dim, kv_width = s->kv.n_heads * s->kv.head_dim;
    enum { Q, K, V, OUT, GATES, N_TENSORS };
    int widths[] = {width * (s->gated ? 2 : 1), kv_width, kv_width, width, width}, heads[] = {s->n_heads - 1, 0};
    rf_tensor whole[N_TENSORS], step[N_TENSORS];
    for (int i = 0; i < N_TENSORS; i++) {
        whole[i] = rf_rig_input(rig, T, widths[i]);
        step[i] = rf_rig_output(rig, T, widths[i]);
    }
    rf_tensor probe_weights = rf_rig_output(rig, RF_COUNT(heads), T);

    rf_values values = {0};
    while (rf_steps_next(&steps)) {
        probe_weights.n_cols = 0;
        for (int i = 0; i < steps.n_spans; i++) {
            rf_batch_span *span = &steps.spans[i];
            span->pages = pages + steps.seq_of_span[i] * pages_each;
            span->rope = rope_positions_of(rig, s, steps.seq_of_span[i]);
            if (s->page_group)
                use_page_groups(rig, span, s);
            span->n_probe_rows = i == 1 ? 0 : RF_MIN(span->n_rows, s->n_probe_rows);
            probe_weights.n_cols += span->position + span->n_rows;
        }
        for (int i = 0; i < N_TENSORS; i++)
            step[i] = rf_steps_gather(&steps, be, step[i], whole[i]);
        rf_tensor k = step[K], v = s->v_is_k ? k : step[V];
        a.gates = s->has_gates ? step[GATES].data : NULL;
        be->begin(be, steps.spans, steps.n_spans);
        if (steps.spans[0].position + steps.n_rows <= s->n_unattended) {
            store_without_queries(be, step[Q], k, v, a);
            rf_rig_finish(rig);
            continue;
        }
        if (s->shares_kv) {
            store_without_queries(be, step[Q], k, v, a);
            k = v = no_columns(k);
        }
        be->rope_and_store(be, step[Q], k, v, &a);
        if (s->n_probe_rows)
            be->attention_probe(be, probe_weights, step[Q], &a, heads);
        be->attend(be, step[OUT], step[Q], &a);
        if (s->n_probe_rows)
            rf_rig_collect(rig, &values, probe_weights);
        rf_rig_finish(rig);
        rf_steps_scatter(&steps, be, whole[OUT], step[OUT]);
    }
    if (!s->n_probe_rows)
        rf_rig_collect(rig, &values, rf_rig_rows(whole[OUT], s->n_unattended, T - s->n_unattended));
    return values;
}

static const char *name_attention(char name[128], const attention_shape *s)
{
    snprintf(name, 128, "%d/%d heads of %d, %s keys, %s values, %d tokens", s->n_heads, s->kv.n_heads, s->kv.head_dim,
             rf_kv_type_name(s->kv.k_type), rf_kv_type_name(s->kv.v_type), s->lengths[0]);
    return name;
}

static double tolerance_of(const attention_shape *s)
{
    bool is_quantised = s->kv.k_type != RF_KV_F16 || s->kv.v_type != RF_KV_F16;
    return is_quantised ? 1.5e-2 : 3e-3;
}

static void test_attention(void **state)
{
    (void)state;
    static const attention_shape shapes[] = {
        {1, {1, 2, RF_KV_F16, RF_KV_F16}, 2, .lengths = {3}},
        {6, {2, 24, RF_KV_F16, RF_KV_F16}, 8, {70, 1, 33}, .gated = true, .normed = true},
        {9, {3, 64, RF_KV_F16, RF_KV_F16}, 64, {150, 64, 65}, .adjacent = true},
        {2, {2, 64, RF_KV_F16, RF_KV_F16}, 64, {700}, .normed = true},
        {7, {1, 128, RF_KV_F16, RF_KV_F16}, 128, {130, 17}, .normed = true},
        {6, {1, 256, RF_KV_F16, RF_KV_F16}, 64, {200, 20}, .gated = true, .normed = true},
        {18, {1, 80, RF_KV_F16, RF_KV_F16}, 80, .lengths = {20, 2, 3, 1, 5, 1, 1, 2, 9, 1, 1, 4, 1, 1, 2, 1, 6, 1, 1}},
    };
    char name[128];
    for (size_t i = 0; i < RF_COUNT(shapes); i++)
        rf_check_scenario(run_attention, &shapes[i], 3e-3, name_attention(name, &shapes[i]));
    rf_assert_checks_passed();
}

/* Each shape is run whole and in short steps, so a GPU uses both its prefill and its decode kernels. */
static void test_score_scale_and_rope_choices(void **state)
{
    (void)state;
    static const attention_shape shapes[] = {
        {4, {2, 64, RF_KV_F16, RF_KV_F16}, 64, {140, 9}, .adjacent = true, .score_scale = 1.0f / 64},
        {4, {1, 128, RF_KV_F16, RF_KV_F16}, 0, {140, 9}, .score_scale = 0.12f}, /* no RoPE */
        {4, {1, 128, RF_KV_F16, RF_KV_F16}, 128, {140, 9}, .adjacent = true, .rope_scale = 1.2f, .rope_offset = 1},
        {2,
         {1, 256, RF_KV_F16, RF_KV_F16},
         64,
         {70},
         .gated = true,
         .normed = true,
         .score_scale = 0.04f,
         .rope_scale = 1.3f},
    };
    char name[128];
    for (size_t i = 0; i < RF_COUNT(shapes); i++)
        rf_check_scenario(run_attention, &shapes[i], 3e-3, name_attention(name, &shapes[i]));
    attention_shape probed = shapes[0];
    probed.n_probe_rows = 21;
    rf_check_batchings(run_attention, &probed, 3e-3, "a probe of scaled scores", &(rf_batching){RF_WHOLE, true}, 1);
    rf_assert_checks_passed();
}

/* A language model's interleaved axes, more pairs than the masks have bits, and an image encoder's heads. */
static void test_multimodal_rope(void **state)
{
    (void)state;
    static const attention_shape shapes[] = {
        {2,
         {1, 256, RF_KV_F16, RF_KV_F16},
         64,
         {100, 40},
         .gated = true,
         .n_listed = 30,
         .rope_shift = -11,
         .row_pairs = 0x92492492,
         .col_pairs = 0x24924924},
        {2,
         {1, 160, RF_KV_F16, RF_KV_F16},
         160,
         {70, 9},
         .rope_offset = 1,
         .n_listed = 8,
         .rope_shift = -3,
         .row_pairs = 1 | 1ull << 63,
         .col_pairs = 2 | 1ull << 40},
        {4,
         {4, 72, RF_KV_F16, RF_KV_F16},
         72,
         {200},
         .bidirectional = true,
         .n_listed = 200,
         .row_pairs = 0x3ffff,
         .col_pairs = 0x3ffffull << 18},
    };
    char name[128];
    for (const attention_shape *s = shapes; s < shapes + RF_COUNT(shapes); s++)
        if (s->bidirectional)
            rf_check_batchings(run_attention, s, 3e-3, name_attention(name, s), &(rf_batching){RF_WHOLE, true}, 1);
        else
            rf_check_scenario(run_attention, s, 3e-3, name_attention(name, s));
    rf_assert_checks_passed();
}

/* A value that lies between two codes may go either way, so the tolerance is wider; it is still far below what
 * quantising to four bits itself changes. */
static void test_quantised_kv(void **state)
{
    (void)state;
    static const attention_shape shapes[] = {
        {4, {1, 256, RF_KV_Q8_0, RF_KV_Q8_0}, 64, {100, 9}, .gated = true, .normed = true},
        {4, {2, 128, RF_KV_Q4_0, RF_KV_Q4_0}, 128, {100, 9}, .normed = true},
        {2, {1, 256, RF_KV_TQ3, RF_KV_TQ3}, 64, {100, 9}, .gated = true},
        {3, {3, 64, RF_KV_Q8_0, RF_KV_TQ3}, 64, {140}, .adjacent = true},
        {2, {1, 96, RF_KV_F16, RF_KV_Q4_0}, 32, .lengths = {70, 30}},
        {2, {2, 32, RF_KV_TQ3, RF_KV_F16}, 32, .lengths = {70, 30}},
    };
    char name[128];
    for (size_t i = 0; i < RF_COUNT(shapes); i++)
        rf_check_scenario(run_attention, &shapes[i], 1.5e-2, name_attention(name, &shapes[i]));
    rf_assert_checks_passed();
}

/* These results depend on the batching, so each is compared with the reference under the same batching. */
static void test_bidirectional_attention_and_probe(void **state)
{
    (void)state;
    static const attention_shape shapes[] = {
        {4, {4, 32, RF_KV_F16, RF_KV_F16}, 0, {140, 7, 64}, .bidirectional = true},
        {4, {2, 128, RF_KV_F16, RF_KV_F16}, 128, {70, 9}, .normed = true, .bidirectional = true},
        {9, {3, 64, RF_KV_F16, RF_KV_F16}, 64, {150, 20, 70, 3}, .n_probe_rows = 21},
        {4, {1, 256, RF_KV_F16, RF_KV_F16}, 64, {130, 5, 90}, .gated = true, .normed = true, .n_probe_rows = 70},
        {2, {1, 24, RF_KV_F16, RF_KV_F16}, 24, {40}, .n_probe_rows = 1},
    };
    static const rf_batching batchings[] = {{RF_WHOLE, true}, {50, true}, {9, false}};
    char name[128];
    for (size_t i = 0; i < RF_COUNT(shapes); i++)
        for (size_t c = 0; c < RF_COUNT(batchings); c++)
            rf_check_batchings(run_attention, &shapes[i], 3e-3, name_attention(name, &shapes[i]), &batchings[c], 1);
    rf_assert_checks_passed();
}

/* The last shape has so many key heads that a GPU divides its pages into few splits, each of which skips some. */
static void test_attention_in_a_window(void **state)
{
    (void)state;
    static const attention_shape shapes[] = {
        {4, {2, 32, RF_KV_F16, RF_KV_F16}, 32, {150, 20}, .normed = true, .window = 5},
        {8, {2, 128, RF_KV_F16, RF_KV_F16}, 128, {640}, .normed = true, .window = 100, .n_unattended = 560},
        {2, {1, 64, RF_KV_Q8_0, RF_KV_Q8_0}, 64, {672}, .window = 300, .n_unattended = 560},
        {90, {90, 6, RF_KV_F16, RF_KV_F16}, 6, {600}, .window = 70, .n_unattended = 560},
    };
    static const rf_batching batchings[] = {{RF_EXACT_ROWS, true}, {7, false}, {1, false}};
    char name[128];
    for (size_t i = 0; i < RF_COUNT(shapes); i++) {
        attention_shape s = shapes[i];
        double tolerance = tolerance_of(&s);
        rf_check_batchings(run_attention, &s, tolerance, name_attention(name, &s), batchings, RF_COUNT(batchings));
        s.bidirectional = true;
        rf_check_batchings(run_attention, &s, tolerance, name, batchings, 1);
        rf_check_batchings(run_attention, &s, tolerance, name, &(rf_batching){80, true}, 1);
    }
    rf_assert_checks_passed();
}

static void check_shapes(const attention_shape *shapes, size_t n_shapes)
{
    char name[128];
    for (const attention_shape *s = shapes; s < shapes + n_shapes; s++)
        rf_check_scenario(run_attention, s, tolerance_of(s), name_attention(name, s));
}

/* The windows end inside a page, at its edge and just past it, and are shorter and longer than a step. */
static void test_prefill_in_a_window(void **state)
{
    (void)state;
    static const attention_shape shapes[] = {
        {2, {1, 32, RF_KV_F16, RF_KV_F16}, 32, {140, 20}, .window = 1, .page_group = 1},
        {6, {2, 24, RF_KV_F16, RF_KV_F16}, 8, {150, 70, 3}, .window = 5},
        {8, {1, 64, RF_KV_F16, RF_KV_F16}, 64, {300, 130}, .window = 128, .page_group = 1, .has_sinks = true},
        {2, {1, 128, RF_KV_F16, RF_KV_F16}, 128, {280}, .window = 65, .page_group = 2, .has_gates = true},
        {2, {1, 256, RF_KV_F16, RF_KV_F16}, 256, {200}, .window = 64, .page_group = 3, .has_v_norm = true},
        {1, {1, 32, RF_KV_Q8_0, RF_KV_Q4_0}, 32, {620}, .window = 300, .page_group = 2},
    };
    check_shapes(shapes, RF_COUNT(shapes));
    attention_shape probed = {4, {2, 64, RF_KV_F16, RF_KV_F16}, 64, {340, 9, 90}, .window = 70, .n_probe_rows = 21};
    rf_check_batchings(run_attention, &probed, 3e-3, "a probe in a window", &(rf_batching){RF_WHOLE, true}, 1);
    rf_assert_checks_passed();
}

static void test_heads_of_512(void **state)
{
    (void)state;
    static const attention_shape shapes[] = {
        {8, {1, 512, RF_KV_F16, RF_KV_F16}, 512, {90, 9}, .normed = true, .has_v_norm = true, .v_is_k = true},
        {2, {2, 512, RF_KV_Q8_0, RF_KV_Q4_0}, 128, {70}, .normed = true, .has_v_norm = true},
        {1, {1, 512, RF_KV_TQ3, RF_KV_F16}, 512, {70}, .window = 40},
        {1, {1, 288, RF_KV_F16, RF_KV_F16}, 32, .lengths = {270}},
    };
    check_shapes(shapes, RF_COUNT(shapes));
    attention_shape probed = shapes[0];
    probed.n_probe_rows = 21;
    rf_check_batchings(run_attention, &probed, 3e-3, "a probe of wide heads", &(rf_batching){RF_WHOLE, true}, 1);
    rf_assert_checks_passed();
}

static void test_optional_operands(void **state)
{
    (void)state;
    static const attention_shape shapes[] = {
        {6, {2, 64, RF_KV_F16, RF_KV_F16}, 64, {100, 9}, .has_sinks = true},
        {2, {1, 32, RF_KV_Q8_0, RF_KV_Q8_0}, 32, {280}, .has_sinks = true, .has_v_norm = true, .v_is_k = true},
        {6, {3, 24, RF_KV_F16, RF_KV_F16}, 24, {70, 9}, .normed = true, .v_is_k = true, .has_gates = true},
        {4, {1, 128, RF_KV_F16, RF_KV_F16}, 128, {100, 40}, .adjacent = true, .position_scale = {0.4f, 30}},
        {4, {2, 64, RF_KV_F16, RF_KV_F16}, 64, {100, 9}, .normed = true, .shares_kv = true},
        {2, {1, 256, RF_KV_F16, RF_KV_F16}, 256, {150}, .window = 20, .shares_kv = true, .page_group = 1},
    };
    check_shapes(shapes, RF_COUNT(shapes));
    rf_assert_checks_passed();
}

/* Covers more pages than splits in decode, short prefill steps with split-KV, and many reuses of each tile. */
static void test_long_attention_on_a_gpu(void **state)
{
    (void)state;
    rf_gpu_or_skip();
    static const attention_shape shapes[] = {
        {3, {1, 256, RF_KV_F16, RF_KV_F16}, 64, {620, 70}, .gated = true, .normed = true},
        {1, {1, 256, RF_KV_Q8_0, RF_KV_Q4_0}, 64, {600}, .gated = true, .normed = true},
        {2, {1, 160, RF_KV_TQ3, RF_KV_F16}, 32, .lengths = {330}},
        {2, {2, 250, RF_KV_F16, RF_KV_F16}, 10, {70, 3}, .gated = true},
        {1, {1, 128, RF_KV_Q8_0, RF_KV_Q8_0}, 128, .lengths = {800}},
        {90, {90, 6, RF_KV_F16, RF_KV_F16}, 6, {300, 10}, .normed = true},
        {67, {67, 32, RF_KV_Q4_0, RF_KV_Q8_0}, 32, .lengths = {210}},
        {2, {1, 512, RF_KV_F16, RF_KV_F16}, 512, {620, 70}, .normed = true, .has_v_norm = true, .v_is_k = true},
        {2, {1, 256, RF_KV_F16, RF_KV_F16}, 256, {1300}, .window = 512, .page_group = 2, .has_sinks = true},
        {1, {1, 512, RF_KV_Q4_0, RF_KV_TQ3}, 512, {530}, .has_sinks = true, .has_gates = true},
        {5,
         {1, 512, RF_KV_F16, RF_KV_F16},
         512,
         {200, 30},
         .gated = true,
         .window = 70,
         .page_group = 1,
         .has_sinks = true},
        {1, {1, 64, RF_KV_F16, RF_KV_F16}, 64, {1400}, .window = 700, .page_group = 3, .has_gates = true},
    };
    check_shapes(shapes, RF_COUNT(shapes));
    rf_assert_checks_passed();
}

/* The layers of Gemma 4, gpt-oss and Muse Glimmer, late in a sequence. Every step size divides the number of rows that
 * only store K and V. */
static void test_real_shapes_on_a_gpu(void **state)
{
    (void)state;
    rf_gpu_or_skip();
    static const attention_shape shapes[] = {
        {16, {2, 512, RF_KV_F16, RF_KV_F16}, 512, {600}, .n_unattended = 560, .has_v_norm = true, .v_is_k = true},
        {16, {1, 512, RF_KV_Q8_0, RF_KV_Q8_0}, 512, {590}, .n_unattended = 560},
        {16, {8, 256, RF_KV_F16, RF_KV_F16}, 256, {1160}, .n_unattended = 1120, .window = 1024, .page_group = 2},
        {64, {8, 64, RF_KV_F16, RF_KV_F16}, 64, {2260}, .n_unattended = 2240, .has_sinks = true},
        {64,
         {8, 64, RF_KV_F16, RF_KV_F16},
         64,
         {700},
         .n_unattended = 560,
         .window = 128,
         .page_group = 1,
         .has_sinks = true},
        {32,
         {2, 128, RF_KV_F16, RF_KV_F16},
         128,
         {2260},
         .n_unattended = 2240,
         .window = 2048,
         .page_group = 3,
         .has_gates = true},
    };
    static const rf_batching batchings[] = {{280, true}, {RF_EXACT_ROWS, true}, {5, false}};
    char name[128];
    for (const attention_shape *s = shapes; s < shapes + RF_COUNT(shapes); s++)
        rf_check_batchings(run_attention, s, tolerance_of(s), name_attention(name, s), batchings, RF_COUNT(batchings));
    rf_assert_checks_passed();
}

static int use_small_gpu(void **state)
{
    (void)state;
    rf_act_as_small_gpu(rf_backends[rf_n_backends - 1], true);
    rf_backends[rf_n_backends - 1]->approximations.precision = RF_PRECISION_INT8; /* long steps have f16 sums */
    return 0;
}

static int use_whole_gpu(void **state)
{
    (void)state;
    rf_act_as_small_gpu(rf_backends[rf_n_backends - 1], false);
    rf_backends[rf_n_backends - 1]->approximations.precision = RF_PRECISION_F16;
    return 0;
}

/* Runs the test that is its state. */
static void test_on_a_small_gpu(void **state)
{
    rf_gpu_or_skip();
    const struct CMUnitTest *test = *state;
    test->test_func(NULL);
}

/* A test, and the same again with a consumer GPU's kernels. */
#define TEST_ON_BOTH(test)                                                     \
    cmocka_unit_test(test),                                                    \
    {                                                                          \
        "small_gpu_" #test, test_on_a_small_gpu, use_small_gpu, use_whole_gpu, \
            &(struct CMUnitTest)cmocka_unit_test(test)                         \
    }

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        TEST_ON_BOTH(test_attention),
        TEST_ON_BOTH(test_score_scale_and_rope_choices),
        TEST_ON_BOTH(test_multimodal_rope),
        TEST_ON_BOTH(test_quantised_kv),
        TEST_ON_BOTH(test_bidirectional_attention_and_probe),
        TEST_ON_BOTH(test_attention_in_a_window),
        TEST_ON_BOTH(test_prefill_in_a_window),
        TEST_ON_BOTH(test_heads_of_512),
        TEST_ON_BOTH(test_optional_operands),
        TEST_ON_BOTH(test_long_attention_on_a_gpu),
        TEST_ON_BOTH(test_real_shapes_on_a_gpu),
    };
    return rf_test_backends(tests, RF_COUNT(tests), argc, argv);
}
