#include "model/arch/ollama.h"

#include <stdio.h>

#include "base/macros.h"
#include "model/load/settings.h"

typedef struct {
    rf_gguf_metadata *metadata;
    rf_tensor_file *file;
    const char *arch; /* llama.cpp's name for the family */
    rf_error *err;
} blob;

/* Editing keys. A key that starts with a dot follows the family's name. */

static rf_gguf_key full_key(const blob *b, const char *key)
{
    rf_gguf_key full;
    snprintf(full.text, sizeof full.text, "%s%s", key[0] == '.' ? b->arch : "", key);
    return full;
}

static rf_gguf_value *find(const blob *b, const char *key)
{
    return (rf_gguf_value *)rf_gguf_find(b->metadata, full_key(b, key).text);
}

static double number(const blob *b, const char *key)
{
    return rf_gguf_number(find(b, key), 0);
}

static void remove_key(const blob *b, const char *key)
{
    rf_gguf_value *value = find(b, key);
    if (value)
        value->key = RF_STR("");
}

static bool name_value(const blob *b, rf_gguf_value *value, const char *key)
{
    value->key = rf_arena_copy(&b->file->arena, rf_cstr(full_key(b, key).text), b->err);
    return value->key.p != NULL;
}

static bool rename_key(const blob *b, const char *old_key, const char *key)
{
    rf_gguf_value *value = find(b, old_key);
    return !value || find(b, key) || name_value(b, value, key);
}

/* `bytes` are as a file would have them. */
static bool set(const blob *b, const char *key, rf_gguf_kind kind, rf_str bytes)
{
    rf_gguf_value value = {.kind = kind, .n_items = 1, .bytes = rf_arena_copy(&b->file->arena, bytes, b->err)};
    remove_key(b, key);
    return value.bytes.p && name_value(b, &value, key) && rf_array_push(b->metadata, value, b->err);
}

static bool set_number(const blob *b, const char *key, double value)
{
    return set(b, key, RF_GGUF_F64, (rf_str){(const char *)&value, sizeof value});
}

static bool set_string(const blob *b, const char *key, const char *text)
{
    uint64_t n_bytes = strlen(text);
    rf_buf stored = {0};
    rf_buf_put(&stored, (rf_str){(const char *)&n_bytes, sizeof n_bytes});
    rf_buf_puts(&stored, text);
    bool ok = rf_buf_check(&stored, b->err) && set(b, key, RF_GGUF_STRING, rf_buf_str(&stored));
    rf_buf_free(&stored);
    return ok;
}

static bool default_number(const blob *b, const char *key, double value)
{
    return find(b, key) || set_number(b, key, value);
}

static bool default_string(const blob *b, const char *key, const char *text)
{
    return find(b, key) || set_string(b, key, text);
}

/* Ollama writes "default" for a pre-tokenizer that it does not recognise. */
static bool default_pre_tokenizer(const blob *b, const char *pre)
{
    rf_str stated = rf_gguf_string(find(b, "tokenizer.ggml.pre"));
    return (stated.n && !rf_str_is(stated, "default")) || set_string(b, "tokenizer.ggml.pre", pre);
}

/* Editing tensors */

static bool rename_tensors(const blob *b, const char *old_end, const char *end)
{
    for (rf_file_tensor *tensor = b->file->tensors.items; tensor < RF_END(&b->file->tensors); tensor++) {
        rf_str old_name = rf_cstr(tensor->name);
        char name[160];
        if (!rf_str_ends(old_name, old_end))
            continue;
        snprintf(name, sizeof name, "%.*s%s", (int)(old_name.n - strlen(old_end)), old_name.p, end);
        tensor->name = rf_arena_copy(&b->file->arena, rf_cstr(name), b->err).p;
        if (!tensor->name)
            return false;
    }
    return rf_tensor_file_index(b->file, b->err);
}

/* Returns whether there were any. */
static bool remove_tensors(const blob *b, const char *prefix)
{
    size_t n_before = b->file->tensors.n;
    b->file->tensors.n = 0;
    for (size_t i = 0; i < n_before; i++)
        if (!rf_str_starts(rf_cstr(b->file->tensors.items[i].name), prefix))
            b->file->tensors.items[b->file->tensors.n++] = b->file->tensors.items[i];
    return b->file->tensors.n < n_before;
}

/* The families */

static bool translate_llama(const blob *b)
{
    enum { LLAMA_3_TOKENS = 128256 };
    const rf_gguf_value *tokens = find(b, "tokenizer.ggml.tokens");
    return !tokens || tokens->n_items != LLAMA_3_TOKENS || default_pre_tokenizer(b, "llama-bpe");
}

/* Older blobs list the KV heads of each layer, with 0 for a delta net, and keep the MTP head in a form of their own. */
static bool translate_qwen35(const blob *b)
{
    const rf_gguf_value *kv_heads = find(b, ".attention.head_count_kv");
    double most = 0;
    for (size_t i = 0; kv_heads && i < kv_heads->n_items; i++)
        most = fmax(most, rf_gguf_number(kv_heads, i));
    if (number(b, ".attention.head_count_kv") == 0 && !set_number(b, ".attention.head_count_kv", most))
        return false;
    if (number(b, ".ssm.v_head_reordered") == 0)
        return rf_setting_refuse_value(b->err, full_key(b, ".ssm.v_head_reordered").text);
    remove_tensors(b, "mtp.");
    return rename_tensors(b, ".ssm_dt", ".ssm_dt.bias");
}

static const char gemma3_template[] = "{{ bos_token }}{% set has_system = messages[0].role == 'system' %}"
                                      "{% for message in (messages[1:] if has_system else messages) %}"
                                      "<start_of_turn>{{ 'model' if message.role == 'assistant' else 'user' }}\n"
                                      "{% if loop.first and has_system %}{{ messages[0].content }}\n\n{% endif %}"
                                      "{{ message.content | trim }}<end_of_turn>\n"
                                      "{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}";

/* The blobs of the models with a long context lack their RoPE scaling, and the 1B's states a cap that it lacks. */
static bool translate_gemma3(const blob *b)
{
    enum { LONG_CONTEXT = 131072, SCALING_FACTOR = 8, LAYERS_OF_1B = 26 };
    bool has_towers = remove_tensors(b, "v.");
    bool has_own_keys = find(b, ".mm.tokens_per_image") || find(b, ".rope.local.freq_base");
    if (!has_towers && !has_own_keys && find(b, ".attention.layer_norm_rms_epsilon"))
        return true;
    if (number(b, ".block_count") == LAYERS_OF_1B)
        remove_key(b, ".final_logit_softcapping");
    bool is_scaled = has_towers || number(b, ".context_length") >= LONG_CONTEXT;
    if (is_scaled && !default_number(b, ".rope.scaling.factor", SCALING_FACTOR))
        return false;
    return rename_key(b, ".rope.global.freq_base", ".rope.freq_base") &&
           rename_key(b, ".rope.local.freq_base", ".rope.freq_base_swa") &&
           default_number(b, ".attention.layer_norm_rms_epsilon", 1e-6) &&
           default_number(b, "tokenizer.ggml.add_space_prefix", 0) &&
           default_string(b, "tokenizer.chat_template", gemma3_template);
}

static bool translate_gemma4(const blob *b)
{
    remove_tensors(b, "a.");
    remove_tensors(b, "model.vision_tower.");
    bool has_own_tokenizer = rf_str_is(rf_gguf_string(find(b, "tokenizer.ggml.pre")), "gemma4");
    if (has_own_tokenizer && !set_string(b, "tokenizer.ggml.model", "gemma4"))
        return false;
    return rename_tensors(b, ".ffn_gate_inp.per_expert_scale", ".ffn_down_exps.scale");
}

static bool rename_family(const blob *b, const char *old_prefix)
{
    for (rf_gguf_value *value = b->metadata->items; value < RF_END(b->metadata); value++) {
        rf_gguf_key key;
        if (!rf_str_starts(value->key, old_prefix))
            continue;
        rf_str suffix = rf_str_slice(value->key, strlen(old_prefix), value->key.n);
        snprintf(key.text, sizeof key.text, ".%.*s", RF_STR_ARG(suffix));
        if (!name_value(b, value, key.text))
            return false;
    }
    return set_string(b, "general.architecture", b->arch);
}

static bool translate_gpt_oss(const blob *b)
{
    const rf_file_tensor *gate = rf_tensor_file_find(b->file, "blk.0.ffn_gate_exps.weight");
    if (!gate) /* the first blobs interleave the experts' gate and up rows, in a weight type of their own */
        return rf_fail(b->err, RF_ERR_UNSUPPORTED,
                       "riffle does not support this early blob; pull it again with Ollama");
    return rename_family(b, "gptoss.") && default_number(b, ".expert_feed_forward_length", (double)gate->shape[1]) &&
           default_string(b, ".rope.scaling.type", "yarn") && default_pre_tokenizer(b, "gpt-4o") &&
           rename_tensors(b, ".attn_out.weight", ".attn_output.weight") &&
           rename_tensors(b, ".attn_out.bias", ".attn_output.bias") &&
           rename_tensors(b, ".attn_sinks", ".attn_sinks.weight") &&
           rename_tensors(b, ".ffn_norm.weight", ".post_attention_norm.weight");
}

static bool translate_mistral3(const blob *b)
{
    return rename_key(b, ".rope.scaling.mscale_all_dim", ".rope.scaling.yarn_log_multiplier") &&
           rename_key(b, ".rope.scaling_beta", ".attention.temperature_scale") && default_pre_tokenizer(b, "tekken");
}

bool rf_ollama_translate(rf_gguf_metadata *metadata, rf_tensor_file *tensor_file, rf_error *err)
{
    static const struct {
        const char *stated, *arch;
        bool (*translate)(const blob *b);
    } families[] = {
        {"llama", "llama", translate_llama},          {"qwen35", "qwen35", translate_qwen35},
        {"qwen35moe", "qwen35moe", translate_qwen35}, {"gemma3", "gemma3", translate_gemma3},
        {"gemma4", "gemma4", translate_gemma4},       {"gptoss", "gpt-oss", translate_gpt_oss},
        {"mistral3", "mistral3", translate_mistral3},
    };
    rf_str stated = rf_gguf_string(rf_gguf_find(metadata, "general.architecture"));
    for (size_t i = 0; i < RF_COUNT(families); i++) {
        const blob b = {metadata, tensor_file, families[i].arch, err};
        if (rf_str_is(stated, families[i].stated))
            return families[i].translate(&b) &&
                   rename_key(&b, ".rope.scaling.beta_fast", ".rope.scaling.yarn_beta_fast") &&
                   rename_key(&b, ".rope.scaling.beta_slow", ".rope.scaling.yarn_beta_slow");
    }
    return true;
}
