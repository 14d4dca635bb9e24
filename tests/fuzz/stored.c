/* All that riffle reads back from --cache-dir. The first byte says which kind of file the rest is, or damages. */
#include <fcntl.h>
#include <glob.h>
#include <math.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/macros.h"
#include "base/utf8.h"
#include "cache/folder.h"
#include "compress/scorer_internal.h"
#include "compress/signals/calibration_text.h"
#include "engine/first_load.h"
#include "fuzz.h"
#include "model/tools/selftest.h"
#include "plan/cost.h"
#include "plan/selection_store.h"
#include "support/check.h"
#include "tune/saved_rates.h"

enum { PAGES, STATES, VIEW_TEXT, VIEW_FIELDS, TUNING, PROFILE, SELF_TEST, N_KINDS };
enum { N_TOKENS = 140, MAX_FILES = 3, HEADER_BYTES = 56, VERSION_AT = 8, CHECKSUM_AT = 48, N_MESSAGES = 5 };

/* A model, and the files that its cache leaves of the prompt. */
typedef struct {
    rf_model *model;
    rf_kv_pool *kv_pool;
    rf_runner *runner;
    size_t n_files;
    rf_path paths[MAX_FILES];
    rf_buf files[MAX_FILES], pages; /* the second as they are on the back end */
} subject;

static rf_error err;
static char folder[] = "/tmp/riffle-fuzz-XXXXXX";
static rf_backend *be;
static subject subjects[2]; /* by kind */
static rf_tokens prompt;
static rf_scorer *scorer, *word_scorer;
static rf_message messages[N_MESSAGES];
static rf_path view_path, tuning_path, profile_path, self_test_path;
static float logits[512];

#define MUST(call) ((call) ? (void)0 : (fprintf(stderr, "%s\n", err.message), abort()))

/* Waiting for the disk would take most of the time. */
int fsync(int fd)
{
    (void)fd;
    return 0;
}

static void put_file(const char *path, rf_str bytes)
{
    rf_path parent;
    MUST(rf_path_format(&parent, &err, "%.*s", (int)(rf_path_name(path) - path), path) &&
         rf_folder_make(parent.text, 0700, &err) && rf_file_replace(path, &bytes, 1, &err));
}

static bool file_is(const char *path, rf_str bytes)
{
    rf_buf found = {0};
    bool same = rf_is_file(path) && rf_file_read(path, &found, &err) && rf_str_equal(rf_buf_str(&found), bytes);
    rf_buf_free(&found);
    return same;
}

static size_t find_files(rf_path *paths, size_t most, const char *pattern)
{
    rf_path whole;
    glob_t found;
    MUST(rf_path_format(&whole, &err, "%s/%s", folder, pattern) && glob(whole.text, 0, NULL, &found) == 0);
    size_t n = found.gl_pathc;
    assert(n <= most);
    for (size_t i = 0; i < n; i++)
        MUST(rf_path_format(&paths[i], &err, "%s", found.gl_pathv[i]));
    globfree(&found);
    return n;
}

/* riffle leaves a file alone if it is too damaged to be recognised, so those are deleted here. */
static void clear_prompts(void)
{
    rf_path pattern;
    glob_t left = {0};
    MUST(rf_prompts_clear(folder, &(size_t){0}, &err) && rf_path_format(&pattern, &err, "%s/prompts/*/*", folder));
    glob(pattern.text, 0, NULL, &left);
    for (size_t i = 0; i < left.gl_pathc; i++)
        remove(left.gl_pathv[i]);
    globfree(&left);
    MUST(rf_prompts_clear(folder, &(size_t){0}, &err));
}

/* Pages and states */

static rf_cache *open_cache(subject *s, size_t budget_bytes)
{
    rf_offload_config offload = {s->model->fingerprint, .disk_bytes = budget_bytes, .cache_dir = folder};
    rf_cache *cache = rf_cache_new(s->kv_pool, 0, &offload, &err);
    MUST(cache);
    return cache;
}

static rf_cursor resume(rf_cache *cache)
{
    rf_cursor cursor = {&prompt, .n_prompt = (int)prompt.n};
    int n_offered = rf_cache_peek(cache, cursor.tenant, prompt.items, N_TOKENS);
    for (bool ready = false; !ready;)
        MUST(rf_cache_resume(cache, &cursor, N_TOKENS, &ready, &err));
    assert(cursor.seq->n_tokens <= n_offered);
    return cursor;
}

static bool read_on(subject *s, rf_cache *cache, rf_seq *seq, int n_tokens)
{
    rf_batch_item item = {seq, prompt.items + seq->n_tokens, n_tokens, 1, .logits = logits};
    return rf_cache_reserve(cache, seq, n_tokens, &err) && rf_forward(s->runner, &item, 1, NULL, &err);
}

static void copy_full_pages(rf_buf *out, const rf_seq *seq)
{
    for (int i = 0; i < seq->n_tokens / RF_PAGE_TOKENS; i++)
        rf_buf_append(out, rf_seq_page_extent(seq, 0, i, 0).start, seq->kv_pool->layout.page_bytes);
}

static void open_subject(subject *s, const char *path)
{
    rf_kv_pool_layout layout;
    MUST((s->model = rf_model_open(path, &err)) && rf_model_place(s->model, be, (rf_placement){0}, &err) &&
         rf_kv_pool_layout_get(&layout, be, s->model, 0, RF_KV_Q4_0, RF_KV_TQ3, &err) &&
         (s->kv_pool = rf_kv_pool_new(be, &layout, 8, 3, &err)) && (s->runner = rf_runner_new(s->model, &err)));
    rf_cache *cache = open_cache(s, RF_GIB);
    rf_cursor cursor = resume(cache);
    MUST(read_on(s, cache, cursor.seq, N_TOKENS));
    copy_full_pages(&s->pages, cursor.seq);
    rf_cache_release(cache, &cursor);
    rf_cache_free(cache);
    s->n_files = find_files(s->paths, MAX_FILES, "prompts/*/*");
    for (size_t i = 0; i < s->n_files; i++)
        MUST(rf_file_read(s->paths[i].text, &s->files[i], &err));
    clear_prompts();
}

static size_t take_number(rf_str *input, int n_bytes)
{
    size_t number = 0;
    while (n_bytes--)
        number = number << 8 | rf_fuzz_byte(input);
    return number;
}

/* One edit of a file's bytes. True if it was given a checksum that hides the edit. */
static bool edit(rf_buf *file, rf_str *input)
{
    unsigned how = rf_fuzz_byte(input);
    size_t at = take_number(input, how & 1 ? 1 : 3) % (file->n + 1);
    rf_str bytes = rf_fuzz_field(input, '\n');
    if (how % 8 == 2)
        rf_buf_truncate(file, at);
    else if (how % 8 == 4)
        rf_buf_put(file, bytes);
    else
        for (size_t i = 0; bytes.n && at + i < file->n && i < bytes.n << (how >> 4); i++)
            file->p[at + i] = bytes.p[i % bytes.n];
    if (!(how & 8) || file->n < HEADER_BYTES)
        return false;
    uint64_t checksum = XXH3_64bits(file->p + HEADER_BYTES, file->n - HEADER_BYTES);
    memcpy(file->p + CHECKSUM_AT, &checksum, sizeof checksum);
    return true;
}

/* Something else under the file's name, another time on it, or a neighbour with a name like it. */
static void disturb(const char *path, rf_str *input)
{
    rf_path other;
    unsigned how = rf_fuzz_byte(input) % 8;
    if (how >= 1 && how <= 4)
        unlink(path);
    if (how == 2)
        mkdir(path, 0700);
    if (how == 3)
        mkfifo(path, 0600);
    if (how == 4)
        MUST(symlink(rf_path_name(path), path) == 0);
    if (how == 5) {
        struct timespec time = {(time_t)take_number(input, 8), 0};
        utimensat(AT_FDCWD, path, (struct timespec[]){time, time}, 0);
    }
    if (how == 6) {
        size_t n_kept = strlen(path) - rf_fuzz_byte(input) % (strlen(rf_path_name(path)) + 1);
        rf_str ending = rf_fuzz_field(input, '/');
        if (rf_path_format(&other, &err, "%.*s%.*s", (int)n_kept, path, RF_STR_ARG(ending)))
            (void)!link(path, other.text);
    }
}

static bool is_of_later_version(rf_str file)
{
    uint32_t version = 0;
    if (file.n >= VERSION_AT + sizeof version && rf_str_starts(file, "rifflekv"))
        memcpy(&version, file.p + VERSION_AT, sizeof version);
    return version > 1;
}

static void restore(subject *s, rf_str input)
{
    rf_buf files[MAX_FILES] = {0}, pages = {0};
    bool is_forged = false, must_stay[MAX_FILES] = {0}, is_intact = true;
    size_t budget_bytes = rf_fuzz_byte(&input) << 9;
    for (size_t i = 0; i < s->n_files; i++) {
        rf_buf_put(&files[i], rf_buf_str(&s->files[i]));
        for (unsigned n_edits = rf_fuzz_byte(&input) % 4; n_edits; n_edits--)
            is_forged |= edit(&files[i], &input);
        put_file(s->paths[i].text, rf_buf_str(&files[i]));
    }
    for (size_t i = 0; i < s->n_files; i++)
        disturb(s->paths[i].text, &input);
    for (size_t i = 0; i < s->n_files; i++) {
        rf_str file = rf_buf_str(&files[i]);
        must_stay[i] = !budget_bytes && is_of_later_version(file) && file_is(s->paths[i].text, file);
        is_intact &= !budget_bytes && file_is(s->paths[i].text, rf_buf_str(&s->files[i]));
    }

    rf_cache *cache = open_cache(s, budget_bytes ? budget_bytes : RF_GIB);
    rf_cursor cursor = resume(cache);
    assert(!is_intact || cursor.seq->n_tokens >= N_TOKENS / RF_PAGE_TOKENS * RF_PAGE_TOKENS);
    copy_full_pages(&pages, cursor.seq);
    assert(is_forged || !pages.n || memcmp(pages.p, s->pages.p, pages.n) == 0);
    if (is_forged && cursor.seq->n_tokens)
        assert(read_on(s, cache, cursor.seq, 1) || err.message[0]);
    rf_cache_release(cache, &cursor);
    rf_cache_free(cache);

    for (size_t i = 0; i < s->n_files; i++) {
        assert(!must_stay[i] || file_is(s->paths[i].text, rf_buf_str(&files[i])));
        rf_buf_free(&files[i]);
    }
    rf_buf_free(&pages);
    clear_prompts();
}

/* Views */

static rf_uncached all_is_uncached(void *context, const rf_prompt *text)
{
    (void)context;
    return (rf_uncached){rf_prompt_length(text), text->text.n};
}

static rf_scores *score_words(void *context, rf_score_job job, rf_error *error)
{
    (void)context;
    return rf_score(word_scorer, &job, error);
}

static const rf_plan_config plan_config = {RF_COMPRESS_ON, .keep = 0.5, .max_prompt = 1 << 12};

static rf_planner *open_planner(rf_scorer *with)
{
    rf_planner *planner = rf_planner_new(&plan_config, with, NULL, &(rf_disk_config){folder, RF_GIB}, 0, &err);
    MUST(planner);
    return planner;
}

/* Whatever view is found, the conversation is served. */
static void serve_chat(void)
{
    rf_planner *planner = open_planner(word_scorer);
    rf_target target = rf_target_of(subjects[PAGES].model, 1 << 20);
    rf_request *request = rf_request_new(&err);
    request->chat = (rf_chat){messages, .n_messages = N_MESSAGES};
    rf_plan plan = {0};
    rf_plan_host host = {100, all_is_uncached, .score = score_words};
    MUST(rf_plan_admit(planner, &target, request, &plan, &err) && rf_plan_make(planner, request, &host, &plan, &err));
    for (int i = 0; i < N_MESSAGES; i++)
        assert(rf_utf8_valid_prefix(plan.chat.messages[i].content) == plan.chat.messages[i].content.n);
    rf_plan_free(&plan);
    rf_request_free(request);
    rf_planner_free(planner);
}

static int take_index(rf_str *input) /* from -128 */
{
    return (int)(rf_fuzz_byte(input) ^ 128) - 128;
}

/* Has riffle write the view, so that its checksum is right. */
static void file_view(rf_str input)
{
    rf_selection view = {1 + (int)(rf_fuzz_byte(&input) % N_MESSAGES), .keep = rf_fuzz_byte(&input) / 128.0};
    while (input.n) {
        rf_passage passage = {.message = take_index(&input)};
        passage.host = take_index(&input);
        passage.span.start = take_number(&input, 1) * 2;
        passage.span.end = passage.span.start + (int16_t)take_number(&input, 2);
        MUST(rf_array_push(&view.passages, passage, &err));
    }
    rf_selection_store *history = rf_selection_store_new(&plan_config, &(rf_disk_config){folder, RF_GIB}, 0, &err);
    rf_selection_store_put(history, &(rf_request){.chat = {messages, .n_messages = view.n_messages}}, &view);
    rf_selection_store_free(history);
    free(view.passages.items);
}

/* The rest */

static rf_instance instance_with(rf_proposers *proposers)
{
    static rf_runtime runtime;
    subject *s = &subjects[PAGES];
    runtime.scorer = scorer;
    return (rf_instance){&runtime, .scheduler = {s->model, s->runner, s->kv_pool, .proposers = proposers,
                                                 .prefill_rate = {1, 1, 1, 64, 1000}}};
}

static void start_from_tuning(void)
{
    static rf_proposers proposers;
    rf_controller_init(&proposers.controller, 0);
    rf_instance s = instance_with(&proposers);
    MUST(rf_tuning_apply(&s, &(rf_engine_config){.cache_dir = folder}, &err));
    double tok_s = rf_prefill_rate_tok_s(&s.scheduler.prefill_rate), steps[RF_EXACT_ROWS];
    rf_planner *planner = open_planner(scorer);
    assert(tok_s > 0 && isfinite(rf_cost_saving(planner, tok_s, RF_ALL_SIGNALS, 1 << 24, 0.5)));
    assert(rf_prefill_rate_rows(&s.scheduler.prefill_rate, 250) > 0);
    rf_planner_free(planner);
    rf_cost_filter_note(&proposers.controller.costs, 3, 1);
    rf_cost_filter_read(&proposers.controller.costs, steps);
    for (int i = 0; i < RF_EXACT_ROWS; i++)
        assert(steps[i] > 0 && isfinite(steps[i]));
}

static void score_with_profile(void)
{
    rf_profile profile = rf_profile_load(folder, rf_scorer_drafter(scorer));
    if (!profile.heads.n_heads)
        return;
    RF_SWAP(rf_profile, scorer->profile, profile);
    rf_score_job job = {RF_STR("It is up.\n\nWe do."), RF_STR("Is it?"), .signals = RF_ALL_SIGNALS};
    rf_scores *scores = rf_score(scorer, &job, &err);
    MUST(scores);
    assert(scores->signals & RF_SIGNAL(RF_DRAFTER));
    for (int i = 0; i < scores->n_units; i++)
        assert(isfinite(scores->units[i].score));
    rf_scores_free(scores);
    RF_SWAP(rf_profile, scorer->profile, profile);
}

/* Without a tokenizer's or a network's work: only the record is at stake here. */
bool rf_selftest_text(rf_selftest *selftest, rf_error *error)
{
    (void)selftest, (void)error;
    return true;
}

bool rf_selftest_weights(rf_selftest *selftest, rf_error *error)
{
    return rf_selftest_text(selftest, error);
}

void rf_selftest_free(rf_selftest *selftest)
{
    (void)selftest;
}

static void check_first_load(void)
{
    rf_first_load_check(subjects[PAGES].model, folder, true, &err);
}

static void try_record(const rf_path *path, rf_str text, void (*use)(void))
{
    put_file(path->text, text);
    use();
    json_t *record = rf_json_parse(text, &err);
    assert(json_integer_value(json_object_get(record, "version")) <= 1 || file_is(path->text, text));
    json_decref(record);
}

static void remove_folder(void)
{
    rf_remove_tree(folder);
}

static void set_up(void)
{
    MUST(mkdtemp(folder) && atexit(remove_folder) == 0 && (be = rf_cpu_open(1, NULL, &err)));
    for (rf_token token = 0; token <= N_TOKENS; token++)
        MUST(rf_array_push(&prompt, token, &err));
    open_subject(&subjects[PAGES], RF_TINY_MODELS "/llama");
    open_subject(&subjects[STATES], RF_TINY_MODELS "/qwen35moe");

    MUST((word_scorer = rf_scorer_open(&(rf_scorer_config){0}, be, &err)) &&
         (scorer = rf_scorer_open(&(rf_scorer_config){.drafter = RF_TINY_MODELS "/qwen35"}, be, &err)));
    scorer->profile.heads = (rf_heads){{{2, 0}}, 1, 1};
    scorer->memory.is_swapped = true;

    static rf_buf notes;
    rf_buf_puts(&notes, "Café — 東京.\n\n");
    rf_calibration_text(&notes, 0, 5);
    for (int i = 0; i < N_MESSAGES; i++)
        messages[i] = (rf_message){i % 2 ? RF_ASSISTANT : RF_USER, .content = rf_calibration_question(i)};
    messages[0].content = messages[2].content = rf_buf_str(&notes);

    rf_instance s = instance_with(NULL);
    MUST(rf_tuning_path(&tuning_path, &s.scheduler, folder, &err) &&
         rf_profile_path(&profile_path, folder, rf_scorer_drafter(scorer), &err));
    file_view(RF_STR("\2"));
    find_files(&view_path, 1, "prompts/conversations/*");
    clear_prompts();
    check_first_load();
    find_files(&self_test_path, 1, "checked/*");
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    (void)argc, (void)argv;
    set_up();
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t n_bytes)
{
    rf_str input = {(const char *)bytes, n_bytes};
    unsigned kind = rf_fuzz_byte(&input) % N_KINDS;
    if (kind == PAGES || kind == STATES)
        restore(&subjects[kind], input);
    if (kind == VIEW_TEXT)
        try_record(&view_path, input, serve_chat);
    if (kind == VIEW_FIELDS) {
        file_view(input);
        serve_chat();
    }
    if (kind == VIEW_TEXT || kind == VIEW_FIELDS)
        clear_prompts();
    if (kind == TUNING)
        try_record(&tuning_path, input, start_from_tuning);
    if (kind == PROFILE)
        try_record(&profile_path, input, score_with_profile);
    if (kind == SELF_TEST)
        try_record(&self_test_path, input, check_first_load);
    return 0;
}
