#include "server/parse/attachment.h"

#include <openssl/evp.h>

#include "base/binary.h"
#include "base/document.h"
#include "base/log.h"
#include "base/macros.h"
#include "base/memory.h"

rf_str rf_base64_of(rf_str data)
{
    enum { MAX_PREFIX_BYTES = 1024 };
    const rf_str end = RF_STR(";base64,");
    rf_str head = rf_str_slice(data, 0, RF_MIN(data.n, MAX_PREFIX_BYTES));
    size_t at = rf_str_starts(head, "data:") ? rf_str_find(head, end, 0) : RF_NOT_FOUND;
    return at == RF_NOT_FOUND ? data : rf_str_from(data, at + end.n);
}

/* A hyphen is refused here because OpenSSL would silently stop at it. */
int rf_base64_decode(char *out, rf_str base64, rf_error *err)
{
    if (!base64.n)
        return 0;
    EVP_ENCODE_CTX *decoder = EVP_ENCODE_CTX_new();
    if (!decoder) {
        (void)rf_fail_memory(err);
        return -1;
    }
    unsigned char *bytes = (unsigned char *)out;
    int n = 0, n_last = 0;
    EVP_DecodeInit(decoder);
    bool ok = !memchr(base64.p, '-', base64.n) &&
              EVP_DecodeUpdate(decoder, bytes, &n, (const unsigned char *)base64.p, (int)base64.n) >= 0 &&
              EVP_DecodeFinal(decoder, bytes + n, &n_last) >= 0;
    EVP_ENCODE_CTX_free(decoder);
    return ok ? n + n_last : -1;
}

rf_pdf_warning rf_attachment_decode(rf_buf *out, rf_field data, rf_pdf_usage *usage)
{
    rf_pdf_warning warning = {0};
    rf_str base64 = rf_base64_of(rf_field_text(data));
    if (data.err->code)
        return warning;
    char *bytes = rf_alloc(base64.n + 1, 1, data.err);
    int n = bytes ? rf_base64_decode(bytes, base64, data.err) : -1;
    rf_str file = {bytes, n < 0 ? 0 : n};
    if (n < 0)
        rf_field_fail(data, RF_ERR_INPUT, "is not base64; encode the file so, or send its text as a text part");
    else if (rf_is_pdf(file))
        rf_pdf_read(out, file, rf_field_label_of(data).text, usage, &warning, data.err);
    else
        rf_document_decode(out, file, rf_field_label_of(data).text, data.err);
    if (warning.text[0])
        rf_warn("%s", warning.text);
    free(bytes);
    return warning;
}

void rf_attachment_check(rf_field document)
{
    rf_str text = rf_field_text(document);
    if (text.n && !document.err->code)
        rf_check_is_text(text, rf_field_label_of(document).text, document.err);
}

void rf_attachment_check_pasted(rf_field text)
{
    rf_str bytes = rf_json_str(text.value);
    if (bytes.n && !text.err->code && memchr(bytes.p, '\0', bytes.n))
        rf_check_file_signature(bytes, rf_field_label_of(text).text, text.err);
}
