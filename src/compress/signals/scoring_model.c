#include "compress/signals/scoring_model.h"

#include "base/macros.h"

enum {
    MAX_WINDOW_TOKENS = 672, /* and at least half that: about 512 */
    MIN_WINDOW_TOKENS = 16,
    MAX_QUESTION_TOKENS = 128,
    MAX_HEADER_TOKENS = 16,
    MIN_GROUP_ROWS = 2048,
    MIN_GROUP_WINDOWS = 8,
};

/* Takes the frame from the model's template, by seeing what it puts around a message. */
static bool frame_as_chat(rf_window_frame *f, const rf_model *model, rf_error *err)
{
    rf_message message = {RF_USER, .content = RF_STR("WINDOW0AND0QUESTION")};
    rf_prompt prompt = {0};
    bool ok =
        model->tpl && rf_template_apply(model->tpl, &(rf_chat){.messages = &message, .n_messages = 1}, &prompt, err);
    rf_str text = rf_buf_str(&prompt.text);
    size_t at = rf_str_find(text, message.content, 0);
    ok = ok && at != RF_NOT_FOUND && at > 0 &&
         rf_tokenize(model->tokenizer, rf_str_slice(text, 0, at), RF_MARKUP, &f->opening, err) &&
         rf_tokenize(model->tokenizer, rf_str_from(text, at + message.content.n), RF_MARKUP, &f->header, err);
    rf_prompt_free(&prompt);
    return ok && (int)f->opening.n <= RF_MIN(model->config.n_context, MAX_WINDOW_TOKENS) / 4;
}

static bool begin_with_bos(rf_window_frame *f, rf_token bos, rf_error *err)
{
    if (bos == RF_NO_TOKEN || (f->opening.n && f->opening.items[0] == bos))
        return true;
    if (!rf_array_reserve(&f->opening, 1, err))
        return false;
    memmove(f->opening.items + 1, f->opening.items, f->opening.n++ * sizeof bos);
    f->opening.items[0] = bos;
    return true;
}

static bool make_frame(rf_window_frame *f, const rf_model *model, rf_error *err)
{
    *err = (rf_error){0};
    if (!frame_as_chat(f, model, err)) {
        if (err->code == RF_ERR_MEMORY)
            return false;
        f->opening.n = f->header.n = 0;
        if (!rf_tokenize(model->tokenizer, RF_STR("Text:\n"), RF_PLAIN, &f->opening, err) ||
            !rf_tokenize(model->tokenizer, RF_STR("\nAnswer:"), RF_PLAIN, &f->header, err))
            return false;
    }
    if (!begin_with_bos(f, rf_tokenizer_bos(model->tokenizer), err) ||
        !rf_tokenize(model->tokenizer, RF_STR("\n\nQuestion:"), RF_PLAIN, &f->label, err))
        return false;
    f->header.n = RF_MIN(f->header.n, MAX_HEADER_TOKENS);
    int n_free = model->config.n_context - (int)(f->opening.n + f->label.n + f->header.n);
    f->max_question = RF_MIN(n_free / 3, MAX_QUESTION_TOKENS);
    /* A hybrid has a large state for each window, and little attention to pay for in a longer one. */
    int longest = model->config.attention_interval > 1 ? 2 * MAX_WINDOW_TOKENS : MAX_WINDOW_TOKENS;
    f->max_window = RF_MIN(n_free - f->max_question, longest);
    return f->max_window >= MIN_WINDOW_TOKENS ||
           rf_fail(err, RF_ERR_UNSUPPORTED,
                   "%s reads only %d tokens at once, too few to score with; name another --drafter", model->name,
                   model->config.n_context);
}

rf_scoring_model *rf_scoring_model_open(const char *path, rf_backend *be, rf_error *err)
{
    rf_scoring_model *drafter = rf_alloc(1, sizeof *drafter, err);
    if (!drafter)
        return NULL;
    drafter->be = be;
    drafter->model = rf_model_open(path, err);
    if (!drafter->model || !make_frame(&drafter->frame, drafter->model, err)) {
        rf_scoring_model_close(drafter);
        return NULL;
    }
    drafter->step_rows = RF_MAX(be->prefill_rows, rf_frame_longest_question(&drafter->frame));
    drafter->group_rows = RF_MAX(drafter->step_rows, MIN_GROUP_ROWS);
    drafter->group_windows =
        RF_MAX(drafter->group_rows * 3 / (2 * RF_MAX(drafter->frame.max_window, MAX_WINDOW_TOKENS)), MIN_GROUP_WINDOWS);
    return drafter;
}

void rf_scoring_model_close(rf_scoring_model *drafter)
{
    if (!drafter)
        return;
    rf_scoring_model_park(drafter);
    rf_model_close(drafter->model);
    free(drafter->frame.opening.items);
    free(drafter->frame.label.items);
    free(drafter->frame.header.items);
    free(drafter);
}

static bool can_stream(const rf_scoring_model *drafter)
{
    rf_weight_sizes sizes;
    rf_model_weight_sizes(&sizes, drafter->model, drafter->be, (rf_placement){0});
    return sizes.can_stream && !drafter->be->shares_host_memory && !drafter->model->config.n_experts;
}

static rf_placement placement_of(const rf_scoring_model *drafter, rf_backend *host, int n_layers)
{
    rf_placement placement = {.n_layers = n_layers, .quantise = !drafter->be->on_gpu};
    if (host && can_stream(drafter)) {
        placement.host = host;
        placement.n_host_layers = drafter->model->config.n_layers;
        placement.head_on_host = true;
    }
    return placement;
}

void rf_scoring_model_use_host(rf_scoring_model *drafter, rf_backend *host)
{
    rf_scoring_model_park(drafter);
    rf_model_park(drafter->model);
    drafter->host = host;
}

/* Each window may end in a part-filled page, which it copies before the question is added. */
static int group_pages(const rf_scoring_model *drafter)
{
    int each = 2 + RF_CEIL_DIV(rf_frame_longest_question(&drafter->frame), RF_PAGE_TOKENS);
    return RF_CEIL_DIV(drafter->group_rows, RF_PAGE_TOKENS) + drafter->group_windows * each;
}

size_t rf_scoring_model_bytes(const rf_scoring_model *drafter, rf_backend *host, int n_layers, int n_heads)
{
    rf_kv_pool_layout layout = {0};
    rf_kv_pool_layout_get(&layout, drafter->be, drafter->model, n_layers, RF_KV_F16, RF_KV_F16, &(rf_error){0});
    int longest_chat = rf_frame_longest_window(&drafter->frame) + rf_frame_longest_question(&drafter->frame);
    rf_placement placement = placement_of(drafter, host, n_layers);
    rf_stream_sizes streams = rf_model_stream_sizes(drafter->model, drafter->be, placement);
    return rf_model_bytes(drafter->model, drafter->be, placement) +
           rf_runner_streaming_bytes(&drafter->model->config, &streams, drafter->step_rows) +
           rf_runner_bytes(drafter->model, drafter->be, drafter->step_rows, longest_chat) +
           group_pages(drafter) * layout.page_bytes +
           drafter->group_windows * (layout.state_bytes + (size_t)n_heads * longest_chat * sizeof(float));
}

static bool make_kv_pool(rf_scoring_model *drafter, int n_layers, size_t window_bytes, rf_error *err)
{
    rf_kv_pool_layout layout;
    if (!rf_kv_pool_layout_get(&layout, drafter->be, drafter->model, n_layers, RF_KV_F16, RF_KV_F16, err))
        return false;
    int usual_pages =
        RF_CEIL_DIV(rf_frame_longest_window(&drafter->frame) - drafter->frame.max_window / 4, RF_PAGE_TOKENS);
    size_t n_windows = RF_MIN(window_bytes / (usual_pages * layout.page_bytes + layout.state_bytes), 1 << 14);
    drafter->cache = (rf_window_cache){.n_free_pages = (int)n_windows * usual_pages, .n_free_slots = (int)n_windows};
    drafter->n_cache_windows = n_windows;
    drafter->kv_pool = rf_kv_pool_new(drafter->be, &layout, group_pages(drafter) + drafter->cache.n_free_pages,
                                      drafter->group_windows + drafter->cache.n_free_slots, err);
    return drafter->kv_pool != NULL;
}

bool rf_scoring_model_place(rf_scoring_model *drafter, int n_layers, size_t window_bytes, rf_error *err)
{
    rf_scoring_model_park(drafter);
    bool is_placed = drafter->model->weights.be && drafter->model->weights.placement.n_layers == n_layers;
    if (is_placed || rf_model_place(drafter->model, drafter->be, placement_of(drafter, drafter->host, n_layers), err))
        drafter->runner = rf_runner_new(drafter->model, err);
    bool ok = drafter->runner && make_kv_pool(drafter, n_layers, window_bytes, err);
    if (!ok && drafter->runner && window_bytes)
        ok = make_kv_pool(drafter, n_layers, 0, err); /* without the window cache */
    if (!ok)
        rf_scoring_model_park(drafter);
    return ok;
}

void rf_scoring_model_park(rf_scoring_model *drafter)
{
    rf_window_cache_free(&drafter->cache);
    rf_kv_pool_free(drafter->kv_pool);
    rf_runner_free(drafter->runner);
    drafter->kv_pool = NULL;
    drafter->runner = NULL;
    if (drafter->model && !drafter->model->weights.host)
        rf_model_park(drafter->model);
}
