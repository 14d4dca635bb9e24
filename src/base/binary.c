#include "base/binary.h"

#include "base/macros.h"

#define UNPACK "unpack it, and give the text that it contains"
#define CONVERT_GIF "convert this GIF to PNG for a model that can see, or extract its text with an OCR program"
#define USE_OCR "give a model that can see a PNG, JPEG or WebP file, or extract its text with an OCR program"

static const struct {
    const char *magic, *description, *remedy;
    const char *start; /* what the file begins with, if `magic` does not come first */
    size_t offset;
} signatures[] = {
    {"%PDF-", "a PDF", "attach it as a file, or extract its text with `pdftotext FILE -`", "", 0},
    {"PK\3\4", "an office document or a ZIP archive", "save it as text or CSV, use `pandoc -t plain FILE`, or unzip it",
     "", 0},
    {"\xD0\xCF\x11\xE0", "an office document", "save it as text or CSV", "", 0},
    {"{\\rtf", "an RTF document", "save it as text, or use `pandoc -t plain FILE`", "", 0},
    {"SQLite format 3", "a database", "export its tables as CSV", "", 0},
    {"\x1F\x8B", "compressed with gzip", "unpack it, as with `zcat FILE`", "", 0},
    {"\3757zXZ", "a compressed file", UNPACK, "", 0},
    {"\x28\xB5\x2F\xFD", "a compressed file", UNPACK, "", 0},
    {"1AY&SY", "a compressed file", UNPACK, "BZh", 4},
    {"7z\xBC\xAF", "a compressed file", UNPACK, "", 0},
    {"Rar!\x1A", "a compressed file", UNPACK, "", 0},
    {"\x89PNG", "an image", USE_OCR, "", 0},
    {"\xFF\xD8\xFF", "an image", USE_OCR, "", 0},
    {"GIF87a", "an image", CONVERT_GIF, "", 0},
    {"GIF89a", "an image", CONVERT_GIF, "", 0},
    {"WEBPVP8", "an image", USE_OCR, "RIFF", 8},
    {"\177ELF", "a compiled program", "give its source code", "", 0},
    {"!<arch>\n", "a library or a package", UNPACK, "", 0},
};

/* A tar file of text files would pass for text with runs of NULs. */
static bool is_tar(rf_str head)
{
    enum { MAGIC_OFFSET = 257, HEADER_BYTES = 512 };
    if (head.n < HEADER_BYTES || head.p[MAGIC_OFFSET - 1] != '\0')
        return false;
    return rf_str_starts(rf_str_from(head, MAGIC_OFFSET), "ustar");
}

bool rf_check_file_signature(rf_str head, const char *name, rf_error *err)
{
    for (size_t i = 0; i < RF_COUNT(signatures); i++) {
        size_t offset = signatures[i].offset;
        if (head.n > offset && rf_str_starts(head, signatures[i].start) &&
            rf_str_starts(rf_str_from(head, offset), signatures[i].magic))
            return rf_fail(err, RF_ERR_INPUT, "%s is %s, and riffle reads only text; %s", name,
                           signatures[i].description, signatures[i].remedy);
    }
    if (is_tar(head))
        return rf_fail(err, RF_ERR_INPUT, "%s is a tar archive, and riffle reads only text; " UNPACK, name);
    return true;
}

/* Logs contain colour codes and backspaces, so those do not count. */
static bool is_control(unsigned char byte)
{
    return byte < ' ' && !rf_is_space((char)byte) && byte != '\b' && byte != '\033';
}

bool rf_is_binary(rf_str bytes)
{
    size_t n_counted = 0, n_controls = 0;
    for (size_t i = 0; i < bytes.n; i++) {
        bool continues_nul_run = i > 0 && !bytes.p[i] && !bytes.p[i - 1];
        if (continues_nul_run)
            continue;
        n_counted++;
        n_controls += is_control(bytes.p[i]);
    }
    bool has_only_controls = bytes.n > 1 && n_controls == n_counted;
    return has_only_controls || n_controls > 2 + n_counted / 50;
}

bool rf_check_is_text(rf_str bytes, const char *name, rf_error *err)
{
    if (!rf_check_file_signature(bytes, name, err))
        return false;
    if (rf_is_binary(bytes))
        return rf_fail(err, RF_ERR_INPUT,
                       "%s is not text, and riffle reads only text; convert or export it to UTF-8 text", name);
    return true;
}
