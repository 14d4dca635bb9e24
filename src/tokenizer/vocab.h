/* vocab.h: a BPE vocabulary in the form that GGUF stores, and the readers of its files. */
#pragma once

#include <stdint.h>

#include "base/buf.h"
#include "base/memory.h"

typedef int32_t rf_token;
typedef RF_ARRAY(rf_token) rf_tokens;

#define RF_NO_TOKEN (-1)

/* A prompt may also have ids that are in no vocabulary; see chat/images.h. */
static inline bool rf_is_image_token(rf_token token)
{
    return token < RF_NO_TOKEN;
}

enum { RF_MAX_VOCAB = 1 << 22 }; /* tokens, and also merges */

/* The values are GGUF's. */
typedef enum {
    RF_TOKEN_NORMAL = 1,
    RF_TOKEN_CONTROL = 3, /* chat markup: never printed */
    RF_TOKEN_ADDED = 4,   /* matched whole, and printed: <think>, <tool_call> */
    RF_TOKEN_UNUSED = 5,
    RF_TOKEN_BYTE = 6, /* <0x00> to <0xFF>: SentencePiece's fallback for a character that has no token */
} rf_token_kind;

/* Where SentencePiece puts a space before the text. Special tokens split a text into segments. GGUF files store these
 * values. */
typedef enum {
    RF_PREFIX_NONE = 0,
    RF_PREFIX_ALWAYS = 1,     /* before each segment */
    RF_PREFIX_IF_MISSING = 2, /* before each segment that does not begin with one */
    RF_PREFIX_FIRST = 3,      /* the same, but only at the start of the text */
} rf_space_prefix;

typedef struct {
    int n_tokens, n_merges;
    rf_str *tokens;       /* normal tokens in one of the spellings in alphabet.h; the others as plain text */
    rf_token_kind *kinds; /* [n_tokens] */
    rf_str *merges;       /* "left right", in order of rank */
    const char *pre;      /* the pre-tokenizer, by its GGUF name. SentencePiece has none. */
    bool nfc;             /* text is normalised first */
    bool add_bos;
    rf_token bos, eos; /* or RF_NO_TOKEN */
    bool add_end;      /* the post-processor of a tokenizer.json appends `end`, as in an embedding model */
    rf_token end;

    bool is_sentencepiece; /* BPE starts from characters, not from bytes */
    rf_space_prefix space_prefix;
    float *scores; /* [n_tokens] or NULL. If there are no merges, the pair whose result scores highest is merged. */
} rf_vocab;

/* Reads a tokenizer.json into `arena`. A step of its pipeline that riffle does not support is refused by name. `eos` is
 * left unset, and so is `bos` unless the file's post-processor adds one. */
bool rf_vocab_read(rf_vocab *vocab, const char *path, rf_arena *arena, rf_error *err);

/* The same for Mistral's tekken.json, which gives both `bos` and `eos`. */
bool rf_vocab_read_tekken(rf_vocab *vocab, const char *path, rf_arena *arena, rf_error *err);

/* Sets scores[n_tokens] so that they order the tokens as the merges do, for readers that know only scores. */
bool rf_vocab_score_merges(const rf_vocab *vocab, float *scores, rf_error *err);
