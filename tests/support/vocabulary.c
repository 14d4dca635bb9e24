#include "support/vocabulary.h"

#include <assert.h>

#include "base/macros.h"
#include "base/utf8.h"

rf_tokenizer *rf_small_tokenizer(const char *pre, bool nfc)
{
    static const char *const words[] = {"aa", "aaaa", "ĠĠ", "\":",  "\"}",          "\",\"",
                                        "[]", "10",   "Ã©", "null", "<|im_start|>", "<|im_end|>"};
    rf_str merges[] = {RF_STR("a a"), RF_STR("aa aa"), RF_STR("Ġ Ġ")}, tokens[256 + RF_COUNT(words)];
    rf_token_kind kinds[RF_COUNT(tokens)];
    rf_buf printed[256] = {0};
    for (int byte = 0, n_moved = 0; byte < 256; byte++) {
        bool is_moved = byte <= ' ' || (byte >= 127 && byte <= 160) || byte == 173;
        rf_utf8_put(&printed[byte], is_moved ? 256 + n_moved++ : byte);
    }
    for (size_t i = 0; i < RF_COUNT(tokens); i++) {
        tokens[i] = i < 256 ? rf_buf_str(&printed[i]) : rf_cstr(words[i - 256]);
        kinds[i] = rf_str_starts(tokens[i], "<|") ? RF_TOKEN_CONTROL : RF_TOKEN_NORMAL;
    }
    rf_vocab vocab = {RF_COUNT(tokens), RF_COUNT(merges), tokens, kinds, merges, pre, .nfc = nfc};
    rf_tokenizer *tokenizer = rf_tokenizer_new(&vocab, &(rf_error){0});
    assert(tokenizer);
    for (int byte = 0; byte < 256; byte++)
        rf_buf_free(&printed[byte]);
    return tokenizer;
}
