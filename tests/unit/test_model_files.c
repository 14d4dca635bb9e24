/* Placing and parking models, and what damage to their files does. */
#include <stdio.h>
#include <unistd.h>

#include "base/macros.h"
#include "base/random.h"
#include "model/sequence.h"
#include "model/tools/convert.h"
#include "model/tools/perplexity.h"
#include "os/file.h"
#include "support/check.h"

static rf_error err;
static rf_backend *ref;
static rf_path temporary;
static const char *const folder = temporary.text;
static const char *const folder_files[] = {"config.json", "tokenizer.json", "model.safetensors", "m.gguf"};

static rf_path path_of(const char *parent, const char *name)
{
    rf_path path;
    rf_expect_ok(rf_path_format(&path, &err, "%s/%s", parent, name), &err);
    return path;
}

static rf_buf read_whole(const char *parent, const char *name)
{
    rf_buf bytes = {0};
    rf_expect_ok(rf_file_read(path_of(parent, name).text, &bytes, &err), &err);
    return bytes;
}

static void write_at(const char *name, const char *mode, size_t offset, const char *bytes, size_t n_bytes)
{
    FILE *file = fopen(path_of(folder, name).text, mode);
    assert_non_null(file);
    assert_int_equal(fseek(file, (long)offset, SEEK_SET), 0);
    assert_int_equal(fwrite(bytes, 1, n_bytes, file), n_bytes);
    fclose(file);
}

/* The folder gets the mixture of experts, in both formats. */
static int set_up(void **state)
{
    (void)state;
    rf_expect_ok(rf_folder_make_temporary(&temporary, &err), &err);
    for (size_t i = 0; i + 1 < RF_COUNT(folder_files); i++) {
        rf_buf bytes = read_whole(RF_TINY_MODELS "/qwen35moe", folder_files[i]);
        write_at(folder_files[i], "wb", 0, bytes.p, bytes.n);
        rf_buf_free(&bytes);
    }
    size_t n_bytes;
    rf_pool *pool = rf_pool_new(1, &err);
    rf_expect_ok(pool && rf_model_convert(folder, path_of(folder, "m.gguf").text, RF_Q8_0, pool, &n_bytes, &err), &err);
    rf_pool_free(pool);
    rf_expect_ok(ref = rf_ref_open(&err), &err);
    return 0;
}

static int tear_down(void **state)
{
    (void)state;
    ref->close(ref);
    return rf_remove_tree(folder);
}

/* Returns whether the model opens. One that opens must also run, or fail with an error message. */
static bool opens_and_runs(const char *path)
{
    err = (rf_error){0};
    rf_model *model = rf_model_open(path, &err);
    float log_probs[2];
    bool ran = model && rf_model_place(model, ref, (rf_placement){0}, &err) &&
               rf_text_log_probs(model, (rf_token[]){1, 2, 3}, 3, (rf_eval_options){.step_tokens = 2}, log_probs, &err);
    assert_true(ran || (err.code != RF_OK && err.code != RF_ERR_MEMORY && *err.message));
    bool opened = model != NULL;
    rf_model_close(model);
    return opened;
}

static void mutate(const char *name, const char *model, size_t n_header_bytes, int n_trials)
{
    static const char extremes[][9] = {"\0\0\0\0\0\0\0", "\1\0\0\0\0\0\0", "\0\0\0\x80\0\0\0", "99999999",
                                       "\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF"};
    rf_buf good = read_whole(folder, name);
    rf_random random = {n_header_bytes};
    int n_refused = 0, n_starts = (int)RF_MIN(n_header_bytes, good.n) - 8;
    for (int trial = 0; trial < n_trials; trial++) {
        size_t at = rf_random_below(&random, n_starts), n = trial % 2 ? 1 : (size_t)1 << rf_random_below(&random, 4);
        char flipped = (char)(good.p[at] ^ 1 << rf_random_below(&random, 8));
        write_at(name, "r+b", at, trial % 2 ? &flipped : extremes[rf_random_below(&random, RF_COUNT(extremes))], n);
        n_refused += !opens_and_runs(model);
        write_at(name, "r+b", at, good.p + at, n);
    }
    assert_in_range(n_refused, n_trials / 4, n_trials);
    assert_true(opens_and_runs(model));
    rf_buf_free(&good);
}

static void test_damaged_headers(void **state)
{
    (void)state;
    mutate("m.gguf", path_of(folder, "m.gguf").text, 1200, 300); /* the settings */
    mutate("m.gguf", path_of(folder, "m.gguf").text, 16000, 400);
    mutate("model.safetensors", folder, 8000, 200);
    mutate("config.json", folder, 1000, 200);
}

static void cut_ever_shorter(const char *name, const char *model)
{
    rf_buf good = read_whole(folder, name);
    for (size_t n = good.n - 32; n > 0; n = n * 9 / 10) {
        assert_int_equal(truncate(path_of(folder, name).text, (off_t)n), 0);
        rf_expect_error(opens_and_runs(model), &err, n < 4 ? name : "truncated");
    }
    write_at(name, "wb", 0, good.p, good.n);
    rf_buf_free(&good);
}

static void test_truncated_files(void **state)
{
    (void)state;
    cut_ever_shorter("m.gguf", path_of(folder, "m.gguf").text);
    cut_ever_shorter("model.safetensors", folder);
}

static void test_placements(void **state)
{
    (void)state;
    rf_model *model = rf_model_open(RF_TINY_MODELS "/llama", &err);
    rf_expect_ok(model && rf_model_place(model, ref, (rf_placement){0}, &err), &err);
    assert_ptr_equal(model->weights.head, model->weights.embedding);

    rf_placement scoring = {.n_layers = 2, .quantise = true};
    rf_expect_ok(rf_model_place(model, ref, scoring, &err), &err);
    assert_int_equal(model->weights.n_layers, 2);
    assert_null(model->weights.head);
    assert_int_equal(model->weights.embedding->type, RF_BF16);
    assert_int_equal(model->weights.layers[1].ffn.down->type, RF_Q8_0);
    assert_true(rf_model_bytes(model, ref, scoring) < rf_model_bytes(model, ref, (rf_placement){0}));

    rf_model_park(model);
    assert_null(model->weights.be);
    rf_model_close(model);
}

/* A slot alone, such as an MTP head needs, does not keep a sequence from being rewound. */
static void test_only_delta_nets_make_a_model_recurrent(void **state)
{
    (void)state;
    rf_kv_pool_layout layout;
    rf_model *hybrid = rf_model_open(folder, &err), *plain = rf_model_open(RF_TINY_MODELS "/llama", &err);
    rf_expect_ok(hybrid && rf_kv_pool_layout_get(&layout, ref, hybrid, 0, RF_KV_F16, RF_KV_F16, &err), &err);
    assert_true(layout.is_recurrent);
    if (!plain) {
        fail_msg("%s", err.message);
        return;
    }
    plain->draft_heads[RF_HEAD_MTP] = &(rf_model){.config = rf_mtp_config(&plain->config)};
    rf_expect_ok(rf_kv_pool_layout_get(&layout, ref, plain, 0, RF_KV_F16, RF_KV_F16, &err), &err);
    plain->draft_heads[RF_HEAD_MTP] = NULL;
    assert_true(layout.state_bytes && !layout.is_recurrent);

    rf_kv_pool *kv_pool = rf_kv_pool_new(ref, &layout, 2, 2, &err);
    rf_seq *seq = rf_seq_new(kv_pool, &err);
    rf_expect_ok(rf_seq_reserve(seq, 100, &err), &err);
    seq->n_tokens = 100;
    rf_seq *prefix = rf_seq_fork(seq, 10, &err);
    assert_true(prefix && prefix->n_tokens == 10 && prefix->slot != seq->slot);
    rf_seq_free(prefix);
    rf_seq_free(seq);
    rf_kv_pool_free(kv_pool);
    rf_model_close(plain);
    rf_model_close(hybrid);
}

static int n_loads_left, n_weights;

static rf_weight *load_until_full(rf_backend *be, const rf_matrix *matrix, rf_error *error)
{
    (void)be;
    if (n_loads_left-- == 0) {
        rf_error_set(error, RF_ERR_MEMORY, "full");
        return NULL;
    }
    n_weights++;
    return ref->weight_load(ref, matrix, error);
}

static void count_free(rf_backend *be, rf_weight *weight)
{
    (void)be;
    n_weights -= weight != NULL;
    ref->weight_free(ref, weight);
}

static void test_a_failed_placement_leaves_nothing(void **state)
{
    (void)state;
    rf_backend *be = rf_ref_open(&err);
    rf_model *model = rf_model_open(folder, &err);
    if (!be || !model) {
        fail_msg("%s", err.message);
        return;
    }
    be->weight_load = load_until_full;
    be->weight_free = count_free;
    int n_allowed = 0;
    for (; n_loads_left = n_allowed, !rf_model_place(model, be, (rf_placement){0}, &err); n_allowed++) {
        assert_null(model->weights.be);
        assert_int_equal(n_weights, 0);
    }
    assert_int_equal(n_weights, n_allowed);
    rf_model_close(model);
    assert_int_equal(n_weights, 0);
    be->close(be);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_damaged_headers),
        cmocka_unit_test(test_truncated_files),
        cmocka_unit_test(test_placements),
        cmocka_unit_test(test_only_delta_nets_make_a_model_recurrent),
        cmocka_unit_test(test_a_failed_placement_leaves_nothing),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
