/* internal.h: the encoder's state, shared by the files of this folder. */
#pragma once

#include "format/tensor_file.h"
#include "model/encoder/encoder.h"
#include "os/thread.h"
#include "tokenizer/unigram.h"

enum { MAX_PAIR_TOKENS = 512 };

enum { WORDS, POSITIONS, TOKEN_TYPES, N_EMBEDDINGS };

/* How XLM-R differs from BERT. The layers are the same.
 *
 *   BERT    [CLS] question [SEP] passage [SEP]     the passage has token type 1
 *   XLM-R   <s> question </s> </s> passage </s>    one token type; positions start after the padding token's id
 *
 * Some multilingual models are a BERT with XLM-R's tokenizer. GGUF calls both BERT, and drops the unused positions. */
typedef struct {
    const char *model_type; /* in config.json */
    const char *prefix;     /* of the embeddings' and layers' tensors; a base model may have none */
    const char *pooler, *classifier;
    int first_position;
    bool is_xlm_roberta;
} rf_encoder_family;

typedef struct {
    rf_norm norm;
    const float *bias;
} rf_encoder_norm;

typedef struct {
    rf_linear q, k, v, out, up, down;
    rf_encoder_norm attention_norm, ffn_norm;
} rf_encoder_layer;

/* T tokens in the batch, D hidden size, F FFN size. */
typedef struct {
    rf_tensor x, q, k, v, attn_out; /* [T, D] */
    rf_tensor ffn_act;              /* [T, F] */
} rf_encoder_scratch;

/* What is on the back end while the encoder is placed. */
typedef struct {
    const rf_weight *embeddings[N_EMBEDDINGS]; /* [WORDS] is NULL if that table stays in its file */
    rf_encoder_norm embedding_norm;
    rf_encoder_layer *layers;
    rf_linear pooler;
    rf_encoder_scratch scratch;
    rf_kv kv; /* room for one layer, which every layer reuses */
} rf_encoder_weights;

struct rf_encoder {
    rf_backend *be;
    const rf_encoder_family *family;
    bool is_base; /* it has no classifier */
    bool in_gguf;
    const char *prefix; /* the family's, or empty */
    rf_tensor_file tensor_file;
    int n_layers, hidden_size, ffn_size, n_heads, n_labels;
    int n_embedding_rows[N_EMBEDDINGS];
    float norm_eps;
    int max_tokens;          /* of a text or a pair */
    int max_rows, max_pages; /* of a batch */

    rf_token cls, sep;
    rf_wordpiece *wordpiece;      /* BERT's */
    rf_path tokenizer_path;       /* XLM-R's is read from here on first use, unless it is in a GGUF */
    pthread_mutex_t unigram_lock; /* guards the next two fields */
    rf_unigram *unigram;
    rf_error unigram_error;

    /* XLM-R's word table is 80% of its weights, and a batch needs few of its rows. So a large table stays in the mapped
     * file, and each batch uploads its own rows. NULL if the table is placed on the back end. */
    const rf_file_tensor *mapped_words;

    rf_arena arena;             /* owns the arrays below, which are in host memory */
    float *word_rows;           /* [max_rows, D], with mapped_words */
    float *classifier;          /* [D + 1], with the bias last */
    float *outputs;             /* [max_pages, D] from the pooler, or a base model's [max_rows, D] */
    int32_t *ids[N_EMBEDDINGS]; /* [max_rows] */
    int32_t *pages;             /* 0, 1, 2, ... */
    rf_batch_span *spans;       /* one for each text or pair */

    rf_encoder_weights placed;
    RF_ARRAY(rf_weight *) matrices; /* everything that placing has allocated, to be freed by parking */
    RF_ARRAY(void *) buffers;
};

/* config.c. These map the tensors too. `metadata` is for the caller to free. */
bool rf_encoder_read_folder(rf_encoder *encoder, const char *folder, rf_error *err);
bool rf_encoder_read_gguf(rf_encoder *encoder, const char *path, rf_gguf_metadata *metadata, rf_error *err);

/* text.c */
bool rf_encoder_open_tokenizer(rf_encoder *encoder, const char *folder, rf_error *err);
bool rf_encoder_open_gguf_tokenizer(rf_encoder *encoder, const rf_gguf_metadata *metadata, rf_error *err);

/* Checks that every tensor is there with the right shape, and reads what stays in host memory. */
bool rf_encoder_check_weights(rf_encoder *encoder, rf_error *err);
