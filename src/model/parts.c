#include "model/parts.h"

#include <math.h>
#include <stdio.h>

#include "base/macros.h"
#include "model/model.h"

/* Which layers have a part. TOP is outside the layers. */
typedef enum { TOP, EVERY, PLAIN, HYBRID, ATTENTION, QK_NORM, DELTA, DENSE, MIXTURE, ROUTED } scope;

/* Sizes, in the letters of ops.h. QUERIES includes any gates; a ROUTED part is a stack of E. */
typedef enum { ONE, D, F, VOCAB, QUERIES, KEYS, HEADS, HEAD, C, VALUES, HV, DV, KERNEL, E, FE, N_SIZES } size;

typedef struct {
    scope scope;
    const char *hf, *gguf; /* in a layer, these follow "layers.N." and "blk.N." */
    size rows, cols;
    size_t offset;
    int flags;
} part_kind;

enum {
    VECTOR = RF_PART_VECTOR,
    GAIN = VECTOR | RF_PART_PLUS_ONE,
    BIAS = VECTOR | RF_PART_OPTIONAL,
    ROTARY = RF_PART_ROTARY_ROWS,
    TILED = RF_PART_VALUE_ROWS,
    SENSITIVE = RF_PART_SENSITIVE,
};

#define TOP_AT(field) offsetof(rf_weights, field)
#define AT(field) offsetof(rf_layer, field)
/* clang-format off */
static const part_kind kinds[] = {
    {TOP, "embed_tokens.weight", "token_embd.weight", VOCAB, D, TOP_AT(embedding), 0},
    {TOP, "norm.weight", "output_norm.weight", D, ONE, TOP_AT(final_norm.gain), GAIN},
    {TOP, "lm_head.weight", "output.weight", VOCAB, D, TOP_AT(head), RF_PART_HEAD | RF_PART_OPTIONAL},

    {EVERY, "input_layernorm.weight", "attn_norm.weight", D, ONE, AT(mixer_norm.gain), GAIN},
    {PLAIN, "post_attention_layernorm.weight", "ffn_norm.weight", D, ONE, AT(ffn_norm.gain), GAIN},
    {HYBRID, "post_attention_layernorm.weight", "post_attention_norm.weight", D, ONE, AT(ffn_norm.gain), GAIN},

    {ATTENTION, "self_attn.q_proj.weight", "attn_q.weight", QUERIES, D, AT(q.weight), ROTARY},
    {ATTENTION, "self_attn.k_proj.weight", "attn_k.weight", KEYS, D, AT(k.weight), ROTARY},
    {ATTENTION, "self_attn.v_proj.weight", "attn_v.weight", KEYS, D, AT(v.weight), SENSITIVE},
    {ATTENTION, "self_attn.o_proj.weight", "attn_output.weight", D, HEADS, AT(out.weight), 0},
    {ATTENTION, "self_attn.q_proj.bias", "attn_q.bias", QUERIES, ONE, AT(q.bias), BIAS | ROTARY},
    {ATTENTION, "self_attn.k_proj.bias", "attn_k.bias", KEYS, ONE, AT(k.bias), BIAS | ROTARY},
    {ATTENTION, "self_attn.v_proj.bias", "attn_v.bias", KEYS, ONE, AT(v.bias), BIAS},
    {ATTENTION, "self_attn.o_proj.bias", "attn_output.bias", D, ONE, AT(out.bias), BIAS},
    {QK_NORM, "self_attn.q_norm.weight", "attn_q_norm.weight", HEAD, ONE, AT(q_norm.gain), GAIN},
    {QK_NORM, "self_attn.k_norm.weight", "attn_k_norm.weight", HEAD, ONE, AT(k_norm.gain), GAIN},

    {DELTA, "linear_attn.in_proj_qkv.weight", "attn_qkv.weight", C, D, AT(mixed.weight), TILED | SENSITIVE},
    {DELTA, "linear_attn.in_proj_z.weight", "attn_gate.weight", VALUES, D, AT(z.weight), TILED},
    {DELTA, "linear_attn.in_proj_a.weight", "ssm_alpha.weight", HV, D, AT(a.weight), TILED},
    {DELTA, "linear_attn.in_proj_b.weight", "ssm_beta.weight", HV, D, AT(b.weight), TILED},
    {DELTA, "linear_attn.out_proj.weight", "ssm_out.weight", D, VALUES, AT(out.weight), RF_PART_VALUE_COLUMNS},
    {DELTA, "linear_attn.conv1d.weight", "ssm_conv1d.weight", C, KERNEL, AT(delta.conv), VECTOR | TILED},
    {DELTA, "linear_attn.A_log", "ssm_a", HV, ONE, AT(delta.decay), VECTOR | TILED | RF_PART_LOG_DECAY},
    {DELTA, "linear_attn.dt_bias", "ssm_dt.bias", HV, ONE, AT(delta.dt_bias), VECTOR | TILED},
    {DELTA, "linear_attn.norm.weight", "ssm_norm.weight", DV, ONE, AT(delta.norm.gain), VECTOR},

    {DENSE, "mlp.gate_proj.weight", "ffn_gate.weight", F, D, AT(ffn.gate), 0},
    {DENSE, "mlp.up_proj.weight", "ffn_up.weight", F, D, AT(ffn.up), 0},
    {DENSE, "mlp.down_proj.weight", "ffn_down.weight", D, F, AT(ffn.down), SENSITIVE},

    {MIXTURE, "mlp.gate.weight", "ffn_gate_inp.weight", E, D, AT(moe.router), RF_PART_EXACT},
    {ROUTED, "mlp.experts.gate_proj", "ffn_gate_exps.weight", FE, D, AT(moe.routed.gate), RF_PART_FIRST_HALF},
    {ROUTED, "mlp.experts.up_proj", "ffn_up_exps.weight", FE, D, AT(moe.routed.up), RF_PART_SECOND_HALF},
    {ROUTED, "mlp.experts.down_proj", "ffn_down_exps.weight", D, FE, AT(moe.routed.down), SENSITIVE},
    {MIXTURE, "mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight", ONE, D, AT(moe.shared_gate), RF_PART_EXACT},
    {MIXTURE, "mlp.shared_expert.gate_proj.weight", "ffn_gate_shexp.weight", F, D, AT(moe.shared.gate), 0},
    {MIXTURE, "mlp.shared_expert.up_proj.weight", "ffn_up_shexp.weight", F, D, AT(moe.shared.up), 0},
    {MIXTURE, "mlp.shared_expert.down_proj.weight", "ffn_down_shexp.weight", D, F, AT(moe.shared.down), SENSITIVE},
};
/* clang-format on */

typedef struct {
    const rf_model_config *config;
    rf_archive *archive;
    rf_parts_source source;
    const char *hf_root; /* what precedes the name of every tensor but the head */
    int sizes[N_SIZES];
    bool *used; /* for each tensor of the archive */
} search;

typedef struct {
    char text[160];
} tensor_name;

static bool has_part(const rf_model_config *c, scope part, int layer)
{
    if (layer < 0)
        return part == TOP;
    bool hybrid = rf_arch_is_hybrid(c->arch), attends = rf_layer_attends(c, layer);
    const bool present[] = {
        [EVERY] = true,
        [PLAIN] = !hybrid,
        [HYBRID] = hybrid,
        [ATTENTION] = attends,
        [QK_NORM] = attends && (hybrid || c->arch == RF_ARCH_QWEN3),
        [DELTA] = !attends,
        [DENSE] = c->n_experts == 0,
        [MIXTURE] = c->n_experts > 0,
        [ROUTED] = c->n_experts > 0,
    };
    return present[part];
}

static int pending_flags(const search *s, int flags)
{
    if (s->source.in_gguf)
        flags &= ~(RF_PART_PLUS_ONE | RF_PART_LOG_DECAY | ROTARY | TILED | RF_PART_VALUE_COLUMNS);
    if (!rf_arch_is_hybrid(s->config->arch))
        flags &= ~RF_PART_PLUS_ONE;
    return s->config->arch == RF_ARCH_LLAMA ? flags : flags & ~ROTARY;
}

static tensor_name full_name(const char *root, const char *layers, int layer, const char *name)
{
    tensor_name full;
    if (layer < 0)
        snprintf(full.text, sizeof full.text, "%s%s", root, name);
    else
        snprintf(full.text, sizeof full.text, "%s%s.%d.%s", root, layers, layer, name);
    return full;
}

static tensor_name stored_name(const search *s, const rf_part *part, const char *hf, const char *gguf)
{
    return s->source.in_gguf ? full_name("", "blk", part->layer, gguf)
                             : full_name(part->flags & RF_PART_HEAD ? "" : s->hf_root, "layers", part->layer, hf);
}

/* Points `n_slices` of the part into a tensor whose matrices are `n_halves` times as tall, at one of those halves. */
static bool claim(search *s, rf_part *part, const char *name, int first_slice, int n_slices, int n_halves,
                  rf_error *err)
{
    const int shape[] = {n_slices, n_halves * part->n_rows, part->n_cols};
    const rf_stored *tensor = rf_archive_get(s->archive, name, shape, 3, err);
    if (!tensor)
        return false;
    bool splits_blocks = part->n_cols % rf_type_get(tensor->type)->block_values;
    if (splits_blocks || (first_slice > 0 && tensor->type != part->type))
        return rf_fail(err, RF_ERR_INPUT, "the tensor %s cannot have the type %s; download the model again", name,
                       rf_type_get(tensor->type)->name);
    s->used[tensor - s->archive->tensors.items] = true;
    part->type = tensor->type;
    int half = n_halves == 2 && part->flags & RF_PART_SECOND_HALF;
    for (int i = 0; i < n_slices; i++)
        part->slices[first_slice + i] = tensor->data + (size_t)(n_halves * i + half) * rf_part_slice_bytes(part);
    return true;
}

/* Experts come as a stack, as a stack of gate and up together, or singly. */
static bool claim_experts(search *s, rf_part *part, const part_kind *kind, rf_error *err)
{
    tensor_name stack = stored_name(s, part, kind->hf, kind->gguf);
    tensor_name fused = stored_name(s, part, "mlp.experts.gate_up_proj", "ffn_gate_up_exps.weight");
    if (part->flags & (RF_PART_FIRST_HALF | RF_PART_SECOND_HALF) && rf_archive_find(s->archive, fused.text))
        return claim(s, part, fused.text, 0, part->n_stack, 2, err);
    if (s->source.in_gguf || rf_archive_find(s->archive, stack.text))
        return claim(s, part, stack.text, 0, part->n_stack, 1, err);
    for (int i = 0; i < part->n_stack; i++) {
        char single[64];
        snprintf(single, sizeof single, "mlp.experts.%d%s.weight", i, strrchr(kind->hf, '.'));
        if (!claim(s, part, stored_name(s, part, single, single).text, i, 1, 1, err))
            return false;
    }
    return true;
}

static bool add_part(search *s, rf_parts *parts, const part_kind *kind, int layer, rf_error *err)
{
    rf_part part = {
        .flags = pending_flags(s, kind->flags),
        .layer = layer,
        .offset = kind->offset,
        .n_stack = kind->scope == ROUTED ? s->sizes[E] : 1,
        .n_rows = s->sizes[kind->rows],
        .n_cols = s->sizes[kind->cols],
    };
    tensor_name name = stored_name(s, &part, kind->hf, kind->gguf);
    if (part.flags & RF_PART_OPTIONAL && !rf_archive_find(s->archive, name.text))
        return true;
    rf_arena *arena = &s->archive->arena;
    part.gguf_name = rf_arena_copy(arena, rf_cstr(full_name("", "blk", layer, kind->gguf).text), err).p;
    part.slices = rf_arena_alloc(arena, part.n_stack, sizeof *part.slices, err);
    if (!part.gguf_name || !part.slices)
        return false;
    bool found = kind->scope == ROUTED ? claim_experts(s, &part, kind, err) : claim(s, &part, name.text, 0, 1, 1, err);
    return found && rf_array_push(parts, part, err);
}

static bool is_ignored(const search *s, const char *name)
{
    static const char *const prefixes[] = {"mtp.", "model.mtp.", "visual.", "model.visual.", "v.", "mm."};
    for (size_t i = 0; i < RF_COUNT(prefixes); i++)
        if (rf_str_starts(rf_cstr(name), prefixes[i]))
            return true;
    if (!s->source.in_gguf)
        return rf_str_ends(rf_cstr(name), "rotary_emb.inv_freq");
    long block = rf_str_starts(rf_cstr(name), "blk.") ? strtol(name + 4, NULL, 10) : -1;
    return strcmp(name, RF_ROPE_TENSOR) == 0 ||
           (block >= s->config->n_layers && block < s->config->n_layers + s->source.n_mtp_layers);
}

static bool find_all(search *s, rf_parts *parts, rf_error *err)
{
    for (int layer = -1; layer < s->config->n_layers; layer++)
        for (const part_kind *kind = kinds; kind < kinds + RF_COUNT(kinds); kind++)
            if (has_part(s->config, kind->scope, layer) && !add_part(s, parts, kind, layer, err))
                return false;
    for (size_t i = 0; i < s->archive->tensors.n; i++)
        if (!s->used[i] && !is_ignored(s, s->archive->tensors.items[i].name))
            return rf_fail(err, RF_ERR_UNSUPPORTED,
                           "riffle knows no use for the tensor %s in this %s; " RF_TRY_UPSTREAM,
                           s->archive->tensors.items[i].name, rf_arch_name(s->config->arch));
    return true;
}

bool rf_parts_find(rf_parts *parts, const rf_model_config *c, rf_archive *archive, rf_parts_source source,
                   rf_error *err)
{
    bool multimodal = rf_archive_find(archive, "model.language_model.embed_tokens.weight") != NULL;
    search s = {
        .config = c,
        .archive = archive,
        .source = source,
        .hf_root = multimodal ? "model.language_model." : "model.",
        .sizes = {[ONE] = 1,
                  [D] = c->width,
                  [F] = c->ffn_width,
                  [VOCAB] = c->n_vocab,
                  [QUERIES] = c->n_heads * c->head_dim * (c->gated_attention ? 2 : 1),
                  [KEYS] = c->n_kv_heads * c->head_dim,
                  [HEADS] = c->n_heads * c->head_dim,
                  [HEAD] = c->head_dim,
                  [C] = rf_delta_channels(c),
                  [VALUES] = c->n_value_heads * c->value_dim,
                  [HV] = c->n_value_heads,
                  [DV] = c->value_dim,
                  [KERNEL] = c->conv_kernel,
                  [E] = c->n_experts,
                  [FE] = c->expert_width},
        .used = rf_alloc(archive->tensors.n + 1, sizeof(bool), err),
    };
    bool ok = s.used && find_all(&s, parts, err);
    free(s.used);
    return ok;
}

void rf_part_decode(const rf_part *part, int slice, size_t first, size_t n_values, float *out)
{
    rf_type_get(part->type)->decode(out, part->slices[slice] + rf_type_bytes(part->type, first), n_values);
    if (part->flags & (RF_PART_PLUS_ONE | RF_PART_LOG_DECAY))
        for (size_t i = 0; i < n_values; i++)
            out[i] = part->flags & RF_PART_PLUS_ONE ? out[i] + 1 : -expf(out[i]);
}

void rf_part_release(const rf_part *part)
{
    for (int i = 0; i < part->n_stack; i++)
        rf_file_release(part->slices[i], rf_part_slice_bytes(part));
}
