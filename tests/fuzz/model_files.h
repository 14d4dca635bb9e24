/* model_files.h: what the targets for model files share. An input is a byte of options and then files, each after the
 * mark "\n@@" and a digit that picks its name. What opens is checked against its mapping, and then run. */
#pragma once

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/macros.h"
#include "format/scaled.h"
#include "fuzz.h"
#include "model/draft/head.h"
#include "model/embedding/embedder.h"
#include "model/load/checkpoint.h"
#include "model/tools/convert.h"
#include "model/vision/vision.h"

/* Weights are zeros that the target appends, so a seed is only a header. RAW leaves every file as the input has it. */
enum { RAW = 1, QUANTISE = 2, EMBED = 4, SEE = 8, CONVERT = 0xF0, ZERO_BYTES = 1 << 18, MAX_PAGE_BYTES = 1 << 20 };

static char folder[] = "/tmp/riffle-fuzz-XXXXXX";
static rf_backend *be;
static rf_pool *pool;
static rf_error err;

/* Every call that can fail goes through this. */
static bool passes(bool ok)
{
    assert(ok || (err.code != RF_OK && err.code != RF_ERR_MEMORY && *err.message));
    err = (rf_error){0};
    return ok;
}

static rf_path path_of(const char *name)
{
    rf_path path;
    assert(rf_path_format(&path, &err, "%s/%s", folder, name));
    return path;
}

static void clean_up(void)
{
    rmdir(path_of("head").text);
    rmdir(folder);
}

static void set_up(void)
{
    if (be)
        return;
    assert(mkdtemp(folder) && mkdir(path_of("head").text, 0700) == 0 && atexit(clean_up) == 0);
    assert((be = rf_cpu_open(1, NULL, &err)) && (pool = rf_pool_new(1, &err)));
}

static void write_file(const char *name, rf_str bytes, unsigned options)
{
    int fd = open(path_of(name).text, O_WRONLY | O_CREAT, 0600);
    bool has_length = !(options & RAW) && rf_str_ends(rf_cstr(name), ".safetensors");
    assert(fd >= 0 && (!has_length || write(fd, &(uint64_t){bytes.n}, 8) == 8));
    assert(write(fd, bytes.p, bytes.n) == (ssize_t)bytes.n);
    if (has_length || (!(options & RAW) && rf_str_ends(rf_cstr(name), ".gguf")))
        assert(ftruncate(fd, (off_t)bytes.n + ZERO_BYTES) == 0);
    close(fd);
}

/* Fills `files`, in which those that the input lacks stay {0}, and writes them. */
static void write_files(rf_str *files, const char *const *names, size_t n_names, rf_str input, unsigned options)
{
    const rf_str mark = RF_STR("\n@@");
    for (size_t at = rf_str_find(input, mark, 0); at != RF_NOT_FOUND;) {
        input = rf_str_from(input, at + mark.n);
        size_t which = (rf_fuzz_byte(&input) - '0') % n_names;
        at = rf_str_find(input, mark, 0);
        files[which] = rf_str_slice(input, 0, RF_MIN(at, input.n));
    }
    for (size_t i = 0; i < n_names; i++)
        if (files[i].p)
            write_file(names[i], files[i], options);
}

static void remove_files(const rf_str *files, const char *const *names, size_t n_names)
{
    for (size_t i = 0; i < n_names; i++)
        assert(!files[i].p || unlink(path_of(names[i]).text) == 0);
}

static bool is_mapped(const rf_tensor_file *tensor_file, const void *bytes, size_t n_bytes)
{
    for (const rf_mapping *file = tensor_file->files.items; file < tensor_file->files.items + tensor_file->files.n;
         file++) {
        size_t offset = (uintptr_t)bytes - (uintptr_t)file->bytes;
        if (offset <= file->n_bytes && n_bytes <= file->n_bytes - offset)
            return true;
    }
    return false;
}

static void check_tensor_file(const rf_tensor_file *tensor_file)
{
    for (size_t i = 0; i < tensor_file->tensors.n; i++) {
        const rf_file_tensor *tensor = &tensor_file->tensors.items[i];
        assert(rf_tensor_file_find(tensor_file, tensor->name) == tensor);
        assert(tensor->foreign_type ||
               is_mapped(tensor_file, tensor->data, rf_type_bytes(tensor->type, tensor->n_values)));
    }
}

/* The sanitizer does not guard a mapping, so the last codes and scales of a scaled tensor are checked here. */
static void check_scaled(const rf_tensor_file *tensor_file, const rf_file_tensor *tensor)
{
    const rf_scales *scales = tensor->scales;
    bool is_mxfp4 = tensor->type == RF_MXFP4;
    assert(is_mapped(tensor_file, tensor->data, tensor->n_values / (is_mxfp4 ? 2 : 1)));
    if (!scales->data || !tensor->n_values)
        return;
    size_t n_rows = tensor->shape[tensor->n_dims - 2], n_cols = tensor->shape[tensor->n_dims - 1];
    size_t n_matrices = scales->is_shared ? 1 : tensor->n_values / n_rows / n_cols;
    if (is_mxfp4) {
        assert(is_mapped(tensor_file, scales->data, tensor->n_values / 32));
        return;
    }
    assert(scales->n_rows * scales->block_rows >= n_rows && scales->n_cols * scales->block_cols >= n_cols);
    assert(is_mapped(tensor_file, scales->data,
                     rf_type_bytes(scales->type, n_matrices * scales->n_rows * scales->n_cols)));
}

static void check_checkpoint(const rf_checkpoint *c)
{
    check_tensor_file(&c->tensor_file);
    for (const rf_model_tensor *tensor = c->tensors.items; tensor < c->tensors.items + c->tensors.n; tensor++)
        for (int i = 0; i < tensor->n_stack && !(tensor->flags & RF_TENSOR_CONSTANT); i++)
            if (rf_model_tensor_is_scaled(tensor))
                check_scaled(&c->tensor_file, tensor->origins[i].tensor);
            else
                assert(is_mapped(&c->tensor_file, tensor->slices[i], rf_model_tensor_slice_bytes(tensor)));
}

static bool take_draft(void *n_vocab, rf_token token, float probability)
{
    assert(token >= 0 && token < *(int *)n_vocab && probability >= 0 && probability <= 1);
    return true;
}

static void run_steps(rf_model *model, rf_runner *runner, rf_seq *seq)
{
    rf_token tokens[] = {0, model->config.n_vocab - 1, 0};
    float *logits = rf_alloc(model->config.n_vocab, sizeof *logits, &err);
    rf_batch_item item = {seq, tokens, RF_COUNT(tokens), 1, .logits = logits};
    rf_draft_request request = {seq, tokens[1], 1, take_draft, .context = &model->config.n_vocab};
    bool ok =
        passes(rf_forward_speculative(runner, &item, 1, &err) && rf_forward_commit(runner, &item, &(int){2}, 1, &err));
    for (int kind = 0; ok && kind < RF_N_HEAD_KINDS; kind++)
        ok = !model->draft_heads[kind] || passes(rf_draft_head_propose(runner, kind, &request, 1, &err));
    free(logits);
}

static void run_model(rf_model *model, unsigned options)
{
    rf_placement placement = {.quantise = options & QUANTISE};
    rf_kv_pool_layout layout;
    assert(rf_model_bytes(model, be, placement) && rf_runner_bytes(model, be, 512, model->config.n_context));
    assert(rf_kv_pool_layout_get(&layout, be, model, 0, RF_KV_F16, RF_KV_F16, &err));
    if (layout.page_bytes + layout.state_bytes > MAX_PAGE_BYTES || !passes(rf_model_place(model, be, placement, &err)))
        return;
    rf_kv_pool *kv_pool = rf_kv_pool_new(be, &layout, 1, 1, &err);
    rf_seq *seq = rf_seq_new(kv_pool, &err);
    rf_runner *runner = rf_runner_new(model, &err);
    run_steps(model, runner, seq);
    rf_runner_free(runner);
    rf_seq_free(seq);
    rf_kv_pool_free(kv_pool);
}

/* What `convert` writes opens as the same model. */
static void convert_model(const rf_model *model, unsigned options)
{
    rf_path out = path_of("converted");
    rf_type type = options & QUANTISE ? RF_Q4_K : RF_BF16;
    if (!passes(rf_model_convert(model->checkpoint->path.text, out.text, type, pool, &(size_t){0}, &err)))
        return;
    rf_model *copy = rf_model_open(out.text, &err);
    assert(copy && unlink(out.text) == 0);
    rf_model_config config;
    memcpy(&config, &copy->config, sizeof config);
    config.rope_adjacent = model->config.rope_adjacent;
    config.query_scale = model->config.query_scale;
    config.tiled_value_heads = model->config.tiled_value_heads;

    /* GGUF's M-RoPE sections count only the pairs that exist. */
    int n_pairs = config.rope_dims / 2;
    assert(config.rope_row_pairs == RF_MIN(model->config.rope_row_pairs, (n_pairs + 1) / 3));
    assert(config.rope_col_pairs == RF_MIN(model->config.rope_col_pairs, n_pairs / 3));
    config.rope_row_pairs = model->config.rope_row_pairs;
    config.rope_col_pairs = model->config.rope_col_pairs;

    /* It lists the layers that slide, so it cannot tell apart intervals that are past the last layer. */
    for (int layer = 0; layer < config.n_layers; layer++)
        assert(rf_layer_slides(&config, layer) == rf_layer_slides(&model->config, layer));
    config.full_interval = model->config.full_interval;
    assert(memcmp((const char *)&config, (const char *)&model->config, sizeof config) == 0);
    assert(copy->eos == model->eos && rf_str_equal(copy->template_source, model->template_source));
    rf_model_close(copy);
}

/* `head` may be NULL. */
static void try_model(const char *path, const char *head, unsigned options)
{
    rf_model *model = rf_model_open(path, &err);
    if (!passes(model))
        return;
    check_checkpoint(model->checkpoint);
    for (int i = 0; i < model->n_stop_tokens; i++)
        assert(model->stop_tokens[i] >= 0 && model->stop_tokens[i] < rf_tokenizer_size(model->tokenizer));
    rf_tokens tokens = {0};
    passes(rf_tokenize(model->tokenizer, RF_STR("ab <|im_end|>"), RF_MARKUP, &tokens, &err));
    for (size_t i = 0; i < tokens.n; i++)
        assert(tokens.items[i] >= 0 && tokens.items[i] < model->config.n_vocab);
    free(tokens.items);

    passes(rf_model_attach(model, NULL, &err));
    if (head && passes(rf_model_attach(model, head, &err)))
        assert(model->draft_heads[RF_HEAD_MTP] || rf_is_draft_head(head));
    for (int kind = 0; kind < RF_N_HEAD_KINDS; kind++)
        if (model->draft_heads[kind])
            check_checkpoint(model->draft_heads[kind]->checkpoint);
    run_model(model, options);
    if ((options & CONVERT) == CONVERT)
        convert_model(model, options);
    rf_model_close(model);
}

static void try_embedder(const char *path)
{
    rf_embedder *embedder = rf_embedder_open(path, (rf_embedder_config){.n_context = 0}, be, &err);
    rf_tokens tokens = {0};
    if (passes(embedder) && rf_embedder_bytes(embedder) < 64 * RF_MIB && passes(rf_embedder_place(embedder, &err)) &&
        passes(rf_embedder_tokenize(embedder, RF_STR("Aa b[SEP]"), &tokens, &err)) && tokens.n) {
        const rf_embedder_info *info = rf_embedder_info_get(embedder);
        for (size_t i = 0; i < tokens.n; i++)
            assert(tokens.items[i] >= 0 && tokens.items[i] < info->n_vocab);
        rf_encoder_text text = {tokens.items, RF_MIN((int)tokens.n, info->max_tokens)};
        rf_embedding_pass pass = {&text, 1, .vectors = rf_alloc(tokens.n * info->n_dims, sizeof(float), &err)};
        while (!pass.n_done && passes(rf_embedding_pass_step(embedder, &pass, &err)))
            continue;
        rf_embedding_pass_stop(embedder, &pass);
        free(pass.vectors);
    }
    free(tokens.items);
    rf_embedder_close(embedder);
}

/* Encodes an image of one token, for a model that is always the same. */
static void try_vision(const char *path)
{
    enum { MAX_SIDE = 128 };
    static uint8_t black[3 * MAX_SIDE * MAX_SIDE];
    static rf_model *model;
    model = model ? model : rf_model_open(RF_TINY_MODELS "/qwen35-vision", &err);
    assert(model);
    rf_vision *vision = rf_vision_new(model, 0, 4, &err);
    if (passes(rf_vision_open(vision, path, &err)) && rf_vision_bytes_on(vision, be).pass_bytes < 64 * RF_MIB) {
        int side = vision->spec.token_pixels;
        assert(side <= MAX_SIDE && 1 <= vision->spec.min_tokens && vision->spec.min_tokens <= vision->spec.max_tokens);
        float *out = rf_alloc(model->config.hidden_size, sizeof *out, &err);
        rf_pixels pixels = {black, side, side};
        rf_vision_pass *pass = rf_vision_pass_new(vision, be, NULL, &pixels, out, &err);
        for (double share_done = 0; share_done < 1;)
            assert(pass && rf_vision_pass_step(pass, &share_done, &err));
        rf_vision_pass_free(pass);
        free(out);
    }
    rf_vision_free(vision);
}
