/* A Hugging Face folder: a model of any kind, whole or in shards, and a draft head. Also the hub's list of files. */
#include "hub/listing.h"
#include "model/encoder/encoder.h"
#include "model_files.h"

enum { CONFIG, HEAD_WEIGHTS, LISTING, N_FILES = 18 };
static const char *const names[N_FILES] = {
    "config.json",
    "head/model.safetensors",
    "listing",
    "head/config.json",
    "model.safetensors",
    "model.safetensors.index.json",
    "a.safetensors",
    "b.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.json",
    "chat_template.jinja",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "preprocessor_config.json",
};

static void try_encoder(unsigned options)
{
    rf_encoder *encoder = rf_encoder_open(folder, be, &err);
    if (passes(encoder) && rf_encoder_bytes(encoder, options & QUANTISE) < 64 * RF_MIB &&
        passes(rf_encoder_place(encoder, options & QUANTISE, &err))) {
        rf_tokens text = {0};
        passes(rf_encoder_tokenize(encoder, RF_STR("aa b"), &text, &err));
        rf_token tokens[20] = {text.n ? text.items[text.n - 1] : 0};
        free(text.items);
        rf_encoder_text passages[] = {{tokens, RF_COUNT(tokens)}, {tokens, 0}};
        float logits[RF_COUNT(passages)];
        passes(rf_encoder_step(encoder, (rf_encoder_text){tokens, 9}, passages, RF_COUNT(passages), logits, &err));
    }
    rf_encoder_close(encoder);
}

/* A line with the quantisation, and then a page. What is chosen is safe to write into the cache. */
static void try_listing(rf_str text)
{
    rf_listing listing = {0};
    const char *quant = rf_arena_copy(&listing.arena, rf_fuzz_field(&text, '\n'), &err).p, *gguf_path;
    json_t *page = rf_json_parse(text, &err);
    bool ok = passes(page && rf_listing_add_page(&listing, page, &err) &&
                     rf_listing_choose(&listing, *quant ? quant : NULL, true, &gguf_path, &err));
    assert(!ok || listing.files.n);
    for (size_t i = 0; ok && i < listing.files.n; i++) {
        const rf_hub_file *file = &listing.files.items[i];
        assert(*file->path && *file->path != '/' && !rf_str_starts(rf_cstr(file->path), "../"));
        assert(!strstr(file->path, "/../") && strlen(file->hash) >= 40 && !strpbrk(file->hash, "/."));
    }
    json_decref(page);
    rf_listing_free(&listing);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t n_bytes)
{
    set_up();
    rf_str input = {(const char *)bytes, n_bytes}, files[N_FILES] = {0};
    unsigned options = rf_fuzz_byte(&input);
    write_files(files, names, N_FILES, input, options);
    rf_path head = path_of("head");
    if (files[LISTING].p)
        try_listing(files[LISTING]);
    if (options & SEE)
        try_vision(folder);
    else if (options & EMBED)
        try_embedder(folder);
    else if (rf_str_find(files[CONFIG], RF_STR("bert"), 0) != RF_NOT_FOUND)
        try_encoder(options);
    else
        try_model(folder, files[HEAD_WEIGHTS].p ? head.text : NULL, options);
    remove_files(files, names, N_FILES);
    return 0;
}
