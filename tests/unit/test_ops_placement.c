/* The hooks for weights on the host. Each must give the same bits as the back end gives with ordinary weights. */
#include <stdio.h>

#include "base/macros.h"
#include "support/scenario.h"

enum { N_EXPERTS = 5, N_USED = 2, N_RESIDENT = 2 };

static rf_backend *host;

static rf_matrix part_of(rf_matrix stack, int first, int n_stack)
{
    stack.data = (const char *)stack.data + first * rf_type_bytes(stack.type, (size_t)stack.n_rows * stack.n_cols);
    stack.scales = stack.scales ? stack.scales + first : NULL;
    stack.n_stack = n_stack;
    return stack;
}

/* The matrix, with its first `n_resident` matrices loaded, and the rest streamed from the host. */
static const rf_weight *stream(rf_rig *rig, const rf_matrix *matrix, int n_resident)
{
    rf_error err;
    rf_backend *be = rig->be;
    rf_matrix first = part_of(*matrix, 0, n_resident),
              rest = part_of(*matrix, n_resident, matrix->n_stack - n_resident);
    const rf_weight *resident = n_resident ? rf_rig_load(rig, &first) : NULL;
    rf_weight *on_host = host->weight_load(host, &rest, &err);
    rf_expect_ok(on_host, &err);
    rf_strips strips = rf_cpu_strips(on_host);
    size_t n_bytes = host->weight_bytes(host, &rest);
    void *arrived = rf_rig_poisoned(rig, n_bytes), *memory = rf_rig_poisoned(rig, be->weight_bytes(be, matrix));
    (be->prefetch ? be->prefetch : be->upload)(be, arrived, strips.matrix.data, n_bytes);
    strips.matrix.data = arrived;
    rf_weight *weight = be->weight_stream(be, memory, resident, &strips, &err);
    rf_expect_ok(weight && rf_array_push(&rig->weights, weight, &err), &err);
    rf_rig_finish(rig);
    host->weight_free(host, on_host);
    return weight;
}

static void expect_same(rf_rig *rig, rf_tensor got, rf_tensor want, const char *what)
{
    rf_values got_values = {0}, wanted_values = {0};
    char name[256];
    snprintf(name, sizeof name, "%s (%s), %s, %d rows", rig->be->name, rig->be->device, what, got.n_rows);
    rf_rig_collect(rig, &got_values, got);
    rf_rig_collect(rig, &wanted_values, want);
    bool is_same = rf_values_agree(&got_values, &wanted_values, 0, name);
    free(got_values.items);
    free(wanted_values.items);
    assert_true(is_same);
}

static rf_tensor multiply(rf_rig *rig, const rf_weight *weight, rf_tensor x)
{
    rf_tensor out = rf_rig_output(rig, x.n_rows, weight->n_rows);
    rig->be->linear(rig->be, &(rf_projection){out, {.weight = weight}}, 1, x, (rf_norm){0});
    return out;
}

static void test_streamed_weights_of_every_type(void **state)
{
    (void)state;
    for (int b = 0; b < rf_n_backends; b++)
        for (rf_type type = 0; rf_backends[b]->weight_stream && type < RF_TYPE_LIMIT; type++) {
            const rf_type_info *info = rf_type_get(type);
            if (!info || !rf_cpu_has_strips(type))
                continue;
            rf_rig rig = rf_rig_start(rf_backends[b], type);
            int n_cols = 512 + (info->block_values > 1 ? info->block_values : 7); /* the last tile is partly filled */
            rf_matrix matrix = rf_rig_matrix(&rig, type, 1, 75, n_cols);
            rf_tensor x = rf_rig_input(&rig, 20, n_cols);
            rf_tensor got = multiply(&rig, stream(&rig, &matrix, 0), x);
            expect_same(&rig, got, multiply(&rig, rf_rig_load(&rig, &matrix), x), info->name);
            rf_rig_end(&rig);
        }
}

typedef struct {
    rf_matrix gate, up, down;
    rf_moe moe;
    rf_norm norm;
    rf_tensor h;
} mixture;

static mixture random_mixture(rf_rig *rig, rf_type type, int n_rows)
{
    enum { D = 512, F = 256 };
    mixture m = {rf_rig_matrix(rig, type, N_EXPERTS, F, D), rf_rig_matrix(rig, type, N_EXPERTS, F, D),
                 rf_rig_matrix(rig, type, N_EXPERTS, D, F), .norm = rf_rig_norm(rig, D),
                 .h = rf_rig_input(rig, n_rows, D)};
    m.up.scales = rf_rig_numbers(rig, N_EXPERTS, 1, 0.2f);
    m.moe = (rf_moe){
        .router = rf_rig_weight(rig, RF_F32, 1, N_EXPERTS, D),
        .routed = {.gate = rf_rig_load(rig, &m.gate), .up = rf_rig_load(rig, &m.up), .down = rf_rig_load(rig, &m.down)},
        .n_used = N_USED,
        .shared = {.gate = rf_rig_weight(rig, type, 1, F, D),
                   .up = rf_rig_weight(rig, type, 1, F, D),
                   .down = rf_rig_weight(rig, type, 1, D, F)},
        .shared_gate = rf_rig_weight(rig, RF_F32, 1, 1, D),
        .expert_scales = rf_rig_vector(rig, N_EXPERTS, 1, 0.2f),
        .overwrite = true,
    };
    return m;
}

static rf_tensor run_experts(rf_rig *rig, const mixture *m, const rf_moe *moe)
{
    rf_tensor out = rf_rig_output(rig, m->h.n_rows, m->h.n_cols);
    rig->be->experts(rig->be, out, m->h, m->norm, moe);
    return out;
}

static void test_streamed_and_rewritten_experts(void **state)
{
    (void)state;
    static const rf_type types[] = {RF_Q4_K, RF_Q6_K, RF_F16};
    for (int b = 0; b < rf_n_backends; b++)
        for (size_t i = 0; i < RF_COUNT(types); i++) {
            rf_rig rig = rf_rig_start(rf_backends[b], i);
            mixture m = random_mixture(&rig, types[i], 40);
            rf_tensor want = run_experts(&rig, &m, &m.moe);
            rf_moe moe = m.moe;
            if (rig.be->weight_stream) {
                moe.routed = (rf_ffn){.gate = stream(&rig, &m.gate, N_RESIDENT),
                                      .up = stream(&rig, &m.up, N_RESIDENT),
                                      .down = stream(&rig, &m.down, N_RESIDENT)};
                expect_same(&rig, run_experts(&rig, &m, &moe), want, "streamed experts");
            }
            if (rig.be->weight_write) {
                rf_matrix other = rf_rig_matrix(&rig, types[i], N_EXPERTS, m.up.n_rows, m.up.n_cols);
                other.scales = rf_rig_numbers(&rig, N_EXPERTS, 2, 0.2f);
                moe.routed.up = rf_rig_load(&rig, &other);
                for (int e = N_EXPERTS - 1; e >= 0; e--) {
                    rf_matrix one = part_of(m.up, e, 1);
                    rig.be->weight_write(rig.be, (rf_weight *)moe.routed.up, e, &one);
                }
                expect_same(&rig, run_experts(&rig, &m, &moe), want, "rewritten experts");
            }
            rf_rig_end(&rig);
        }
}

/* The resident experts and the shared one, plus the others in a stack of their own. */
static rf_tensor run_in_two_parts(rf_rig *rig, const mixture *m, rf_expert_choices chosen)
{
    rf_backend *be = rig->be;
    size_t n_pairs = (size_t)m->h.n_rows * N_USED, n_bytes = n_pairs * sizeof(float);
    rf_tensor out = rf_rig_output(rig, m->h.n_rows, m->h.n_cols);
    for (int first = 0, end = N_RESIDENT; first < N_EXPERTS; first = end, end = N_EXPERTS) {
        int32_t *experts = (int32_t *)rf_rig_numbers(rig, n_pairs, 0, 0);
        float *factors = rf_rig_numbers(rig, n_pairs, 0, 0);
        be->download(be, experts, chosen.experts, n_bytes);
        be->download(be, factors, chosen.factors, n_bytes);
        for (size_t i = 0; i < n_pairs; i++) {
            bool is_here = experts[i] >= first && experts[i] < end;
            experts[i] = is_here ? experts[i] - first : 0;
            factors[i] = is_here ? factors[i] : 0;
        }
        rf_matrix gate = part_of(m->gate, first, end - first), up = part_of(m->up, first, end - first);
        rf_matrix down = part_of(m->down, first, end - first);
        rf_moe moe = m->moe;
        moe.routed =
            (rf_ffn){.gate = rf_rig_load(rig, &gate), .up = rf_rig_load(rig, &up), .down = rf_rig_load(rig, &down)};
        moe.given = (rf_expert_choices){(int32_t *)rf_rig_upload(rig, (float *)experts, n_pairs),
                                        rf_rig_upload(rig, factors, n_pairs)};
        moe.overwrite = first == 0;
        moe.shared_gate = first == 0 ? moe.shared_gate : NULL;
        be->experts(be, out, m->h, m->norm, &moe);
    }
    return out;
}

static void test_given_routing(void **state)
{
    (void)state;
    static const int row_counts[] = {1, 7, RF_EXACT_ROWS, 150};
    for (int b = -1; b < rf_n_backends; b++)
        for (size_t i = 0; i < RF_COUNT(row_counts); i++) {
            rf_backend *be = b < 0 ? rf_reference : rf_backends[b];
            if (!be->route)
                continue;
            rf_rig rig = rf_rig_start(be, i);
            mixture m = random_mixture(&rig, RF_Q4_K, row_counts[i]);
            size_t n_bytes = sizeof(float) * row_counts[i] * N_USED;
            rf_expert_choices chosen = {rf_rig_poisoned(&rig, n_bytes), rf_rig_poisoned(&rig, n_bytes)};
            be->route(be, chosen, m.h, m.norm, &m.moe);
            rf_values got = {0}, want = {0};
            rf_rig_collect(&rig, &got, run_in_two_parts(&rig, &m, chosen));
            rf_rig_collect(&rig, &want, run_experts(&rig, &m, &m.moe));
            assert_true(rf_values_agree(&got, &want, be->on_gpu ? 3e-3 : 1e-5, be->name));
            free(got.items);
            free(want.items);
            rf_rig_end(&rig);
        }
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_streamed_weights_of_every_type),
        cmocka_unit_test(test_streamed_and_rewritten_experts),
        cmocka_unit_test(test_given_routing),
    };
    host = rf_cpu_open(1, NULL, &(rf_error){0});
    if (!host)
        return 1;
    int status = rf_test_backends(tests, RF_COUNT(tests), argc, argv);
    host->close(host);
    return status;
}
