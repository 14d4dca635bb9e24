/* arch.h: the descriptor of a model family. Each family is one file in this folder and one row in arch.c, and no code
 * outside this folder names a family. docs/extending.md shows how to add one.
 *
 * A descriptor states only how its family differs from a plain transformer: RMS norms before each sublayer, causal
 * attention with RoPE, and a dense SwiGLU FFN. Every field but the names and the settings may be left out. */
#pragma once

#include "model/load/settings.h"
#include "sample/sampling.h"

enum { RF_MAX_SETTING_TABLES = 2 };

/* A family's own name in safetensors for the tensors whose usual names start with `usual`. */
typedef struct {
    const char *usual, *own;
} rf_tensor_rename;

/* What a family has that can see, with the encoder in model/vision/. */
typedef struct {
    const char *projector_type; /* clip.projector_type in its mmproj GGUF */
    const char *markup, *pad;   /* as in rf_image_spec */
} rf_vision_family;

struct rf_arch {
    const char *name;           /* general.architecture in GGUF */
    const char *model_types[4]; /* model_type in config.json */

    /* The config. `defaults` has the values of the settings that a file leaves out. */
    const rf_setting *settings[RF_MAX_SETTING_TABLES]; /* beyond rf_common_settings */
    rf_model_config defaults;
    double rotary_share; /* the default partial_rotary_factor; 0 if the family always rotates whole heads */
    bool has_rope_table; /* llama.cpp reads rope_freqs.weight for it, so config.json may ask for such a scaling */
    bool gguf_has_fractional_ramp; /* its YaRN does not round the ends of the blend, for which GGUF has no key */
    bool gguf_has_log_multiplier;  /* llama.cpp reads rope.scaling.yarn_log_multiplier for it */
    bool scales_embedding;         /* by sqrt(D) */
    bool normalises_embedding;     /* with no weight */

    /* For what the tables cannot express. The readers run after the tables were read, and the writer after they were
     * written. They refuse what the config, or the GGUF, cannot represent. */
    bool (*read_json)(rf_model_config *config, const json_t *root, rf_error *err);
    bool (*read_gguf)(rf_model_config *config, const rf_gguf_metadata *metadata, const rf_tensor_file *tensor_file,
                      rf_error *err);
    bool (*write_gguf)(const rf_model_config *config, rf_gguf_header *header, rf_error *err);

    /* Changes the spec of a plain transformer's layer, filled in from the config, into this family's. */
    void (*describe_layer)(rf_layer_spec *spec, const rf_model_config *config, int layer);

    /* The tensors. */
    bool gguf_permutes_qk;           /* GGUF interleaves the two halves of each head of q and k */
    bool gguf_post_attention_norm;   /* GGUF calls the norm before the FFN post_attention_norm, and not ffn_norm */
    bool norm_weights_add_one;       /* safetensors stores w for a norm weight of 1 + w */
    bool final_norm_is_plain;        /* except in the final norm */
    bool interleaves_experts;        /* safetensors has an expert's gate and up rows in turn, and floats as [in, out] */
    const rf_tensor_rename *renames; /* ends with {0} */

    /* Its draft heads. */
    bool has_mtp;             /* its models may come with an MTP head */
    const rf_arch *assistant; /* the descriptor of its assistants (rf_draft_head_config), if it has any */
    bool dflash_sees_ahead;   /* the sliding layers of its DFlash heads are not causal, though no key says so */

    const rf_vision_family *vision;

    /* What its makers recommend, for models whose files do not say. The second is for replies that think first. */
    const rf_sampling *sampling, *thinking_sampling;
    const char *makers_mark; /* if many makers share it: those two apply only if the chat template has this text */
};

#define RF_RECOMMENDED(temperature, top_p, top_k) (&(const rf_sampling)RF_SAMPLING_OF(temperature, top_p, top_k))

/* The family that a file names. On failure: NULL, with `err` set. */
const rf_arch *rf_arch_of_gguf(rf_str architecture, rf_error *err);
const rf_arch *rf_arch_of_json(rf_str model_type, rf_error *err);
