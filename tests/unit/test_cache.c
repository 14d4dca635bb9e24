/* A cached prompt gives the logits of a cold one, from every tier: to the bit on the CPU, and within GPU_TOLERANCE on a
 * GPU. */
#include <stdio.h>

#include "base/macros.h"
#include "cache/folder.h"
#include "cache/prefix_cache.h"
#include "model/arch/arch.h"
#include "model/forward.h"
#include "os/folder.h"
#include "support/check.h"
#include "support/rig.h"

#define GPU_TOLERANCE 0.03 /* of the logits' norm */

enum { MAX_TOKENS = 640, MAX_PAGES = MAX_TOKENS / RF_PAGE_TOKENS, N_VOCAB = 512 };

typedef struct {
    const char *model_name;
    rf_device device;
    int window; /* if not 0, all layers but the last get this sliding window */

    rf_backend *be;
    rf_model *model;
    rf_runner *runner;
    rf_kv_pool *kv_pool, *cold_pool;
    rf_cache *cache;
    rf_offload_config offload;
    rf_tenant tenant; /* who is being served */
    rf_path folder;
    rf_random random;
} fixture;

static rf_error err;

static void add_window(rf_layer_spec *spec, const rf_model_config *config, int layer)
{
    spec->window = layer + 1 < config->n_layers ? config->head.windows[0] : 0;
}

static int set_up(void **state)
{
    fixture *b = *state;
    if (!(b->be = rf_backend_open(b->device, 1, &err)))
        return b->device == RF_DEVICE_CPU;
    rf_path path;
    rf_expect_ok(rf_folder_make_temporary(&b->folder, &err), &err);
    rf_expect_ok(rf_path_format(&path, &err, "%s/%s", RF_TINY_MODELS, b->model_name) &&
                     (b->model = rf_model_open(path.text, &err)),
                 &err);
    if (b->window) {
        static rf_arch sliding;
        sliding = *b->model->config.arch;
        sliding.describe_layer = add_window;
        b->model->config.arch = &sliding;
        b->model->config.head.windows[0] = b->window;
    }
    rf_expect_ok(
        rf_model_place(b->model, b->be, (rf_placement){0}, &err) && (b->runner = rf_runner_new(b->model, &err)), &err);
    assert_int_equal(b->model->config.n_vocab, N_VOCAB);
    b->offload = (rf_offload_config){b->model->fingerprint, .cache_dir = b->folder.text};
    b->random.state = 7;
    return 0;
}

static void stop(fixture *b)
{
    rf_cache_free(b->cache);
    rf_kv_pool_free(b->kv_pool);
    rf_kv_pool_free(b->cold_pool);
    b->cache = NULL;
    b->kv_pool = b->cold_pool = NULL;
}

static void clear(const fixture *b)
{
    size_t n_bytes;
    rf_expect_ok(rf_prompts_clear(b->folder.text, &n_bytes, &err), &err);
}

static int tear_down(void **state)
{
    fixture *b = *state;
    if (!b->be)
        return 0;
    stop(b);
    rf_runner_free(b->runner);
    rf_model_close(b->model);
    b->be->close(b->be);
    clear(b);
    return !rf_fs_delete_folder(b->folder.text);
}

/* `n_pages` in group 0, and in each sliding group a window and three more. */
static int with_windows(const rf_kv_pool_layout *layout, int n_pages)
{
    return n_pages + layout->sliding.n_groups * (layout->sliding.window_pages + 3);
}

/* Makes a new cache, as after a restart: only what is on disk remains. The cold pool never releases a page. */
static void start(fixture *b, int n_pages, int n_slots, rf_kv_type kv_type)
{
    if (!b->be)
        rf_skip_without_gpu();
    stop(b);
    rf_kv_pool_layout layout, cold_layout;
    rf_expect_ok(rf_kv_pool_layout_get_grouped(&layout, b->be, b->model, kv_type, kv_type, &err) &&
                     rf_kv_pool_layout_get(&cold_layout, b->be, b->model, 0, kv_type, kv_type, &err) &&
                     (b->kv_pool = rf_kv_pool_new(b->be, &layout, with_windows(&layout, n_pages), n_slots, &err)) &&
                     (b->cold_pool = rf_kv_pool_new(b->be, &cold_layout, MAX_PAGES, 1, &err)) &&
                     (b->cache = rf_cache_new(b->kv_pool, 4, &b->offload, &err)),
                 &err);
    assert_true(!b->window || layout.sliding.n_groups);
}

static void add_turn(fixture *b, rf_prompt *chat, int n_tokens)
{
    rf_expect_ok(rf_array_push(&chat->boundaries, chat->tokens.n, &err), &err);
    while (n_tokens--)
        rf_expect_ok(rf_array_push(&chat->tokens, rf_random_below(&b->random, N_VOCAB), &err), &err);
}

static void cut(rf_prompt *chat, int n_tokens)
{
    chat->tokens.n = n_tokens;
    while (chat->boundaries.n && chat->boundaries.items[chat->boundaries.n - 1] >= n_tokens)
        chat->boundaries.n--;
}

static void step(fixture *b, rf_seq *seq, const rf_token *tokens, int end, float *logits)
{
    rf_batch_item item = {seq, tokens + seq->n_tokens, end - seq->n_tokens, logits != NULL, .logits = logits};
    rf_expect_ok(rf_forward(b->runner, &item, 1, NULL, &err), &err);
}

static void expect_cold_logits(fixture *b, const rf_tokens *tokens, float *warm)
{
    float cold[N_VOCAB];
    rf_seq *seq = rf_seq_new(b->cold_pool, &err);
    step(b, seq, tokens->items, tokens->n, cold);
    rf_seq_free(seq);
    assert_true(rf_values_agree(&(rf_values){warm, N_VOCAB, 0}, &(rf_values){cold, N_VOCAB, 0},
                                b->be->on_gpu ? GPU_TOLERANCE : 0, "warm against cold"));
}

/* Reads the chat as the engine would, up to `n_read` tokens if the client hangs up. Returns how many were cached. */
static int serve_until(fixture *b, const rf_prompt *chat, int n_read, bool check)
{
    int n_tokens = chat->tokens.n;
    float logits[N_VOCAB];
    rf_cursor cursor = {&chat->tokens, .n_prompt = n_tokens, .tenant = b->tenant};
    if (rf_layout_needs_snapshots(&b->kv_pool->layout))
        cursor.snapshot_points = rf_snapshot_points_choose(chat, 256);
    for (bool ready = false; !ready;)
        rf_expect_ok(rf_cache_resume(b->cache, &cursor, n_tokens - 1, &ready, &err), &err);
    int n_cached = cursor.seq->n_tokens;

    for (int at = n_cached; at < n_read; at = cursor.seq->n_tokens) {
        const rf_snapshot_point *point = rf_snapshot_points_from(&cursor.snapshot_points, at + 1);
        int end = RF_MIN(RF_MIN(at + 200, n_read), point ? point->n_tokens : n_read);
        end = at + rf_cache_fit_step(b->cache, &cursor, end - at);
        rf_expect_ok(rf_cache_reserve(b->cache, cursor.seq, end - at, &err), &err);
        step(b, cursor.seq, chat->tokens.items, end, end == n_tokens ? logits : NULL);
        rf_cache_snapshot_if_due(b->cache, &cursor);
    }
    rf_cache_release(b->cache, &cursor);
    if (check && n_read == n_tokens && n_cached)
        expect_cold_logits(b, &chat->tokens, logits);
    return n_cached;
}

static int serve(fixture *b, const rf_prompt *chat)
{
    return serve_until(b, chat, chat->tokens.n, true);
}

static rf_prompt new_chat(fixture *b, int n_tokens)
{
    rf_prompt chat = {0};
    add_turn(b, &chat, n_tokens - 3);
    add_turn(b, &chat, 3);
    return chat;
}

static void serve_other_chat(fixture *b, int n_tokens)
{
    rf_prompt chat = new_chat(b, n_tokens);
    serve_until(b, &chat, n_tokens, false);
    rf_prompt_free(&chat);
}

static void each_tier_resumes_a_conversation(void **state)
{
    fixture *b = *state;
    enum { BACK_END, NOWHERE, HOST, DISK, RESTART, N_CASES };
    for (int tier = 0; tier < N_CASES; tier++) {
        b->offload.host_bytes = tier == HOST ? 64 * RF_MIB : 0;
        b->offload.disk_bytes = tier >= DISK ? 64 * RF_MIB : 0;
        rf_kv_type kv_type = tier == RESTART && b->be && b->model->config.head_dim % 32 == 0 ? RF_KV_Q4_0 : RF_KV_F16;
        start(b, MAX_PAGES + 1, 3, kv_type);
        rf_prompt chat = new_chat(b, 300);
        assert_int_equal(serve(b, &chat), 0);
        if (tier == RESTART)
            start(b, MAX_PAGES + 1, 3, kv_type);
        else if (tier != BACK_END)
            serve_other_chat(b, MAX_TOKENS), serve_other_chat(b, MAX_TOKENS);

        add_turn(b, &chat, 30);
        assert_int_equal(rf_cache_peek(b->cache, (rf_tenant){{1}}, chat.tokens.items, chat.tokens.n), 0);
        int n_wanted = tier == NOWHERE ? 0 : tier == BACK_END || b->kv_pool->n_slots ? 300 : 256;
        assert_int_equal(rf_cache_peek(b->cache, b->tenant, chat.tokens.items, chat.tokens.n), n_wanted);
        assert_int_equal(serve(b, &chat), n_wanted);
        rf_prompt_free(&chat);
    }
}

/* One of: another turn, an edit anywhere, a regenerated last turn, a branch off another chat, the same again. */
static void change(fixture *b, rf_prompt *chat, const rf_prompt *other)
{
    int kind = rf_random_below(&b->random, 8);
    if (kind == 0 && other != chat) {
        cut(chat, 0);
        for (size_t i = 0; i < other->tokens.n; i++)
            rf_expect_ok(rf_array_push(&chat->tokens, other->tokens.items[i], &err), &err);
    }
    if (kind == 1 || chat->tokens.n > MAX_TOKENS - 160)
        cut(chat, rf_random_below(&b->random, RF_MIN((int)chat->tokens.n, MAX_TOKENS - 160) + 1));
    else if (kind == 2 && chat->boundaries.n)
        cut(chat, chat->boundaries.items[chat->boundaries.n - 1]);
    if (kind == 3 && chat->tokens.n)
        return;
    int n_turn = 1 + rf_random_below(&b->random, 150);
    add_turn(b, chat, kind == 4 ? RF_PAGE_TOKENS - chat->tokens.n % RF_PAGE_TOKENS : (size_t)n_turn);
    if (kind > 4)
        add_turn(b, chat, 3);
}

static void warm_equals_cold_whatever_happens(void **state)
{
    fixture *b = *state;
    int n_tokens = 0, n_cached = 0;
    rf_prompt chats[4] = {0};
    for (int round = 0; round < 120; round++) {
        if (round % 20 == 0) {
            b->offload.host_bytes = (size_t[]){0, RF_MIB, 64 * RF_MIB}[round / 20 % 3];
            b->offload.disk_bytes = (size_t[]){64 * RF_MIB, RF_MIB, 0}[round / 40];
            start(b, MAX_PAGES + 1 + rf_random_below(&b->random, 8), 2 + rf_random_below(&b->random, 5), RF_KV_F16);
        }
        rf_prompt *chat = &chats[rf_random_below(&b->random, RF_COUNT(chats))];
        b->tenant.id[0] = (chat - chats) / 2;
        change(b, chat, &chats[rf_random_below(&b->random, RF_COUNT(chats))]);
        if (rf_random_below(&b->random, 6) == 0)
            serve_until(b, chat, (int)(rf_random_unit(&b->random) * chat->tokens.n), false);
        n_cached += serve(b, chat);
        n_tokens += chat->tokens.n;
        for (int n_saves = rf_random_below(&b->random, 4); n_saves--;)
            rf_cache_save(b->cache);
    }
    assert_true(n_cached > n_tokens / 3);
    for (size_t i = 0; i < RF_COUNT(chats); i++)
        rf_prompt_free(&chats[i]);
}

static void small_requests_do_not_evict_a_large_one(void **state)
{
    fixture *b = *state;
    start(b, MAX_PAGES + 4, 4, RF_KV_F16);
    rf_prompt chat = new_chat(b, 600);
    serve(b, &chat);
    for (int i = 0; i < 300; i++)
        serve_other_chat(b, 10 + i % 30);
    add_turn(b, &chat, 5);
    assert_int_equal(serve(b, &chat), 600);
    rf_prompt_free(&chat);
}

static size_t n_downloaded_bytes;
static void (*plain_download)(rf_backend *be, void *host, const void *from, size_t bytes);

static void count_download(rf_backend *be, void *host, const void *from, size_t bytes)
{
    n_downloaded_bytes += bytes;
    plain_download(be, host, from, bytes);
}

static void eviction_spills_only_what_leaves_the_pool(void **state)
{
    fixture *b = *state;
    b->offload.host_bytes = 64 * RF_MIB;
    b->offload.disk_bytes = 0;
    start(b, MAX_PAGES, 4, RF_KV_F16);
    rf_prompt chat = new_chat(b, 9 * RF_PAGE_TOKENS + 1);
    serve(b, &chat);

    plain_download = b->be->download;
    b->be->download = count_download;
    n_downloaded_bytes = 0;
    rf_seq *other = rf_seq_new(b->kv_pool, &err);
    rf_expect_ok(other && rf_cache_reserve(b->cache, other, 3 * RF_PAGE_TOKENS, &err), &err);
    b->be->download = plain_download;
    assert_int_equal(n_downloaded_bytes, 2 * b->kv_pool->layout.page_bytes);

    for (int n_pages = 4; n_pages <= MAX_PAGES; n_pages++) /* the rest leaves a page at a time */
        rf_expect_ok(rf_cache_reserve(b->cache, other, n_pages * RF_PAGE_TOKENS, &err), &err);
    rf_seq_free(other);
    add_turn(b, &chat, 10);
    assert_true(serve(b, &chat) >= 9 * RF_PAGE_TOKENS);
    rf_prompt_free(&chat);
}

/* Caches a conversation of 64 pages, whose keys and values are whatever the pool holds. */
static void release_large_chat(fixture *b, rf_prompt *chat)
{
    *chat = new_chat(b, 64 * RF_PAGE_TOKENS);
    rf_cursor cursor = {&chat->tokens, .n_prompt = chat->tokens.n, .seq = rf_seq_new(b->kv_pool, &err)};
    rf_expect_ok(cursor.seq && rf_cache_reserve(b->cache, cursor.seq, cursor.n_prompt, &err), &err);
    rf_seq_advance(cursor.seq, cursor.n_prompt);
    rf_cache_release(b->cache, &cursor);
}

static void spare_room_is_freed_in_small_steps(void **state)
{
    fixture *b = *state;
    b->offload.disk_bytes = 256 * RF_MIB;
    start(b, 2 * 64 + 1, 4, RF_KV_F16);
    plain_download = b->be->download;
    b->be->download = count_download;
    n_downloaded_bytes = 0;
    rf_prompt chats[2];
    release_large_chat(b, &chats[0]);
    release_large_chat(b, &chats[1]);
    assert_int_equal(n_downloaded_bytes, 0);

    for (rf_move_status status = RF_MOVE_MORE; status != RF_MOVE_DONE; n_downloaded_bytes = 0) {
        status = rf_cache_save(b->cache);
        assert_true(n_downloaded_bytes <= 32 * b->kv_pool->layout.page_bytes + b->kv_pool->layout.state_bytes);
    }
    b->be->download = plain_download;
    assert_true(b->kv_pool->n_free_pages >= 4);
    for (size_t i = 0; i < RF_COUNT(chats); i++) {
        assert_int_equal(rf_cache_peek(b->cache, b->tenant, chats[i].tokens.items, chats[i].tokens.n),
                         chats[i].tokens.n);
        rf_prompt_free(&chats[i]);
    }
}

static size_t bytes_for(const fixture *b, int n_pages, int n_states)
{
    rf_kv_pool_layout layout;
    rf_expect_ok(rf_kv_pool_layout_get_grouped(&layout, b->be, b->model, RF_KV_F16, RF_KV_F16, &err), &err);
    return with_windows(&layout, n_pages) * layout.page_bytes + n_states * layout.state_bytes;
}

/* The host has room for one of two conversations that take turns on the back end. */
static void making_room_for_a_restore_does_not_evict_it(void **state)
{
    fixture *b = *state;
    b->offload.host_bytes = bytes_for(b, 13, 2);
    start(b, MAX_PAGES + 1, 3, RF_KV_F16);
    rf_prompt chat = new_chat(b, 600);
    serve(b, &chat);
    serve_other_chat(b, 600);
    assert_true(serve(b, &chat) >= 576);
    rf_prompt_free(&chat);
}

static rf_names list_files(fixture *b)
{
    rf_names files = {0};
    rf_expect_ok(rf_folder_glob(&files, b->folder.text, "prompts/*/*", &err), &err);
    return files;
}

enum { FLIP_PAYLOAD, FLIP_VERSION, TRUNCATE, SWAP, DELETE, N_DAMAGES };

static void damage(const char *path, int how, const char *other_path)
{
    rf_buf bytes = {0};
    rf_expect_ok(rf_file_read(how == SWAP ? other_path : path, &bytes, &err), &err);
    if (how == FLIP_PAYLOAD || how == FLIP_VERSION)
        bytes.p[how == FLIP_VERSION ? 8 : bytes.n - 1] ^= 1;
    rf_expect_ok(rf_file_replace(path, &(rf_str){bytes.p, bytes.n - (how == TRUNCATE)}, 1, &err), &err);
    if (how == DELETE)
        rf_fs_delete(path);
    rf_buf_free(&bytes);
}

static void damaged_files_are_ignored_and_replaced(void **state)
{
    fixture *b = *state;
    b->offload.disk_bytes = 64 * RF_MIB;
    start(b, MAX_PAGES, 3, RF_KV_F16);
    rf_prompt chat = new_chat(b, 200);
    serve(b, &chat);
    for (int how = 0; how < 2 * N_DAMAGES; how++) {
        start(b, MAX_PAGES, 3, RF_KV_F16);
        assert_true(rf_cache_peek(b->cache, b->tenant, chat.tokens.items, 199) >= 192);
        rf_names files = list_files(b);
        size_t n = files.n, only = rf_random_below(&b->random, 3); /* one of the pages, or every file */
        for (size_t i = 0; i < n; i++)
            if (how >= N_DAMAGES || i == only)
                damage(files.items[i], how % N_DAMAGES, files.items[(i + 1) % n]);
        rf_names_free(&files);
        assert_true(serve(b, &chat) < 192);
    }
    rf_prompt_free(&chat);
}

static void another_model_or_setting_finds_nothing(void **state)
{
    fixture *b = *state;
    b->offload.disk_bytes = 64 * RF_MIB;
    start(b, MAX_PAGES, 3, RF_KV_F16);
    rf_prompt chat = new_chat(b, 200);
    serve(b, &chat);
    for (int i = 0; i < 4; i++) {
        b->offload.fingerprint = b->model->fingerprint + (i == 0);
        b->be->layout[0] ^= i == 1;
        start(b, MAX_PAGES, 3, i == 2 ? RF_KV_Q8_0 : RF_KV_F16);
        b->be->layout[0] ^= i == 1;
        assert_int_equal(rf_cache_peek(b->cache, b->tenant, chat.tokens.items, 199) > 0, i == 3);
    }
    rf_prompt_free(&chat);
}

static void the_disk_keeps_its_budget_and_the_large_conversation(void **state)
{
    fixture *b = *state;
    b->offload.disk_bytes = bytes_for(b, 20, 4);
    start(b, MAX_PAGES + 1, 3, RF_KV_F16);
    rf_prompt chat = new_chat(b, 600);
    serve(b, &chat);
    for (int i = 0; i < 15; i++)
        serve_other_chat(b, 140);
    start(b, MAX_PAGES + 1, 3, RF_KV_F16);

    rf_names files = list_files(b);
    size_t n_bytes = 0;
    for (size_t i = 0; i < files.n; i++) {
        rf_file_info info;
        assert_true(rf_fs_info(files.items[i], &info));
        assert_int_equal(info.mode & 0077, 0);
        n_bytes += info.n_bytes;
    }
    rf_names_free(&files);
    assert_in_range(n_bytes, b->offload.disk_bytes / 2, b->offload.disk_bytes);
    assert_true(serve(b, &chat) >= 576);
    rf_prompt_free(&chat);
}

static int count_files(fixture *b)
{
    rf_names files = list_files(b);
    int n = (int)files.n;
    rf_names_free(&files);
    return n;
}

/* The window is two pages. Serving checks the logits, so a resume from an incomplete window would fail it. */
static void a_sliding_model_resumes_only_where_it_has_the_window(void **state)
{
    fixture *b = *state;
    b->offload.disk_bytes = 64 * RF_MIB;
    start(b, 4 * MAX_PAGES, 0, RF_KV_F16);
    rf_prompt chat = {0};
    add_turn(b, &chat, 134);
    add_turn(b, &chat, 376);
    add_turn(b, &chat, 3);
    serve(b, &chat);
    const rf_token *tokens = chat.tokens.items;
    static const struct {
        int n_common, in_pool, on_disk;
    } edits[] = {{30, 30, 0}, {300, 134, 128}, {447, 134, 128}, {448, 448, 448}, {500, 500, 448}, {513, 513, 512}};
    for (size_t i = 0; i < RF_COUNT(edits); i++)
        assert_int_equal(rf_cache_peek(b->cache, b->tenant, tokens, edits[i].n_common), edits[i].in_pool);
    start(b, 4 * MAX_PAGES, 0, RF_KV_F16);
    for (size_t i = 0; i < RF_COUNT(edits); i++)
        assert_int_equal(rf_cache_peek(b->cache, b->tenant, tokens, edits[i].n_common), edits[i].on_disk);

    /* The next turn stores its one new page in group 0 and in the window, and not the window again. */
    int n_files = count_files(b);
    add_turn(b, &chat, 70);
    assert_int_equal(serve(b, &chat), 512);
    start(b, 4 * MAX_PAGES, 0, RF_KV_F16);
    assert_int_equal(count_files(b), n_files + 2);

    cut(&chat, 300);
    add_turn(b, &chat, 20);
    assert_int_equal(serve(b, &chat), 128);
    rf_prompt_free(&chat);
}

/* The system prompt is in the pool, and gives up its window to a restore that then fails. */
static void a_failed_restore_leaves_no_hole_in_the_window(void **state)
{
    fixture *b = *state;
    b->offload.disk_bytes = 64 * RF_MIB;
    start(b, 4 * MAX_PAGES, 0, RF_KV_F16);
    rf_prompt chat = {0};
    add_turn(b, &chat, 100);
    add_turn(b, &chat, 400);
    serve(b, &chat);
    start(b, 4 * MAX_PAGES, 0, RF_KV_F16);
    serve_until(b, &(rf_prompt){.tokens = {chat.tokens.items, .n = 100}}, 100, true);

    rf_names files = list_files(b);
    for (size_t i = 0; i < files.n; i++)
        if (strcmp(strrchr(files.items[i], '-'), "-448") == 0)
            damage(files.items[i], FLIP_PAYLOAD, NULL);
    rf_names_free(&files);
    assert_int_equal(serve(b, &chat), 100);
    rf_prompt_free(&chat);
}

static void snapshot_points_are_few_and_leave_no_long_gap(void **state)
{
    (void)state;
    rf_random random = {3};
    for (int i = 0; i < 3000; i++) {
        int n_tokens = 1 + rf_random_below(&random, 2 << rf_random_below(&random, 19));
        int spacing = 1 + n_tokens / (1 + rf_random_below(&random, 50));
        rf_prompt prompt = {.tokens.n = n_tokens};
        for (int at = 0; i % 4 && at < n_tokens; at += 1 + rf_random_below(&random, 2 * spacing))
            rf_expect_ok(rf_array_push(&prompt.boundaries, at, &err), &err);
        int reply = prompt.boundaries.n ? prompt.boundaries.items[prompt.boundaries.n - 1] : 0, before = 0;
        rf_snapshot_points points = rf_snapshot_points_choose(&prompt, 256);
        for (int m = 0; m < points.n; before = points.items[m++].n_tokens)
            assert_in_range(points.items[m].n_tokens - before, 1, RF_MAX(2400, n_tokens * 2 / 3));
        assert_in_range(n_tokens - before, 1, RF_PAGE_TOKENS);
        assert_true(points.n <= 12);
        assert_true(!reply || rf_snapshot_points_from(&points, reply)->n_tokens == reply);
        rf_prompt_free(&prompt);
    }
}

#define TEST_WITH(test, name, device, window)                                       \
    {                                                                               \
#test " " name " " #device " " #window, test, set_up, tear_down, &(fixture) \
        {                                                                           \
            .model_name = (name), RF_DEVICE_##device, window                        \
        }                                                                           \
    }
#define TEST_ON(test, name, device) TEST_WITH(test, name, device, 0)
#define TEST_SLIDING(test, device) TEST_WITH(test, "llama", device, 100)
#define TEST_ON_ALL(test, device) \
    TEST_ON(test, "qwen3", device), TEST_ON(test, "qwen35", device), TEST_SLIDING(test, device)

/* An argument, such as "*window*", chooses among the tests. */
int main(int argc, char **argv)
{
    cmocka_set_test_filter(argc > 1 ? argv[1] : NULL);
    const struct CMUnitTest tests[] = {
        TEST_ON_ALL(each_tier_resumes_a_conversation, CPU),
        TEST_ON_ALL(each_tier_resumes_a_conversation, CUDA),
        TEST_ON(warm_equals_cold_whatever_happens, "llama", CPU),
        TEST_ON(warm_equals_cold_whatever_happens, "qwen35", CPU),
        TEST_SLIDING(warm_equals_cold_whatever_happens, CPU),
        TEST_ON_ALL(warm_equals_cold_whatever_happens, CUDA),
        TEST_ON_ALL(small_requests_do_not_evict_a_large_one, CPU),
        TEST_ON(eviction_spills_only_what_leaves_the_pool, "qwen3", CPU),
        TEST_ON(spare_room_is_freed_in_small_steps, "qwen35", CPU),
        TEST_ON_ALL(making_room_for_a_restore_does_not_evict_it, CPU),
        TEST_ON_ALL(damaged_files_are_ignored_and_replaced, CPU),
        TEST_ON_ALL(another_model_or_setting_finds_nothing, CPU),
        TEST_ON_ALL(the_disk_keeps_its_budget_and_the_large_conversation, CPU),
        TEST_SLIDING(a_sliding_model_resumes_only_where_it_has_the_window, CPU),
        TEST_SLIDING(a_failed_restore_leaves_no_hole_in_the_window, CPU),
        cmocka_unit_test(snapshot_points_are_few_and_leave_no_long_gap),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
