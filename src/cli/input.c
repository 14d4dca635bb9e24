#include "cli/input.h"

#include "base/document.h"
#include "base/log.h"
#include "base/macros.h"
#include "base/utf8.h"
#include "os/file.h"
#include "os/io.h"
#include "os/pdf.h"
#include "os/walk.h"

enum {
    SKIPPED_BINARY = RF_N_ENTRY_KINDS,
    N_SKIP_REASONS,
    MAX_NAMES_LOGGED = 8, /* for each reason */
    MAX_IMAGES_MIB = 512,
    PROBE_BYTES = 1 << 16,
};

static const char *const skip_reasons[N_SKIP_REASONS] = {
    [RF_ENTRY_HIDDEN] = "hidden",         [RF_ENTRY_IGNORED] = "ignored by .gitignore",
    [RF_ENTRY_LINK] = "a symbolic link",  [RF_ENTRY_SPECIAL] = "a pipe, socket or device",
    [RF_ENTRY_UNREADABLE] = "unreadable", [SKIPPED_BINARY] = "not text",
};

typedef struct {
    const rf_input_files *files;
    rf_buf *document;
    rf_str folder_prefix;    /* goes before the relative paths of the folder that is being read */
    size_t n_read, n_images; /* the first includes the second */
    struct {
        size_t n;
        rf_buf names;
    } skipped[N_SKIP_REASONS];
} input_reader;

void rf_input_log_encoding(const char *name, const rf_encoding *encoding)
{
    if (!rf_encoding_is_utf8(encoding->name))
        rf_log("reading %s as %s; if that is wrong, give --encoding", name, encoding->name);
}

/* A file's name may contain line ends and escape codes, which must not reach a heading or a terminal. */
static void put_name(rf_buf *out, rf_str name)
{
    for (size_t at = 0; at < name.n;) {
        int32_t c = rf_utf8_next(name, &at);
        bool is_control = c < ' ' || (c >= 0x7F && c < 0xA0);
        rf_utf8_put(out, is_control ? '?' : c);
    }
}

static void note_skipped(input_reader *r, int reason, const char *name)
{
    size_t n = ++r->skipped[reason].n;
    if (n <= MAX_NAMES_LOGGED)
        rf_buf_printf(&r->skipped[reason].names, "%s%s", n > 1 ? ", " : "", name);
}

static void log_skipped(input_reader *r)
{
    for (int reason = 0; reason < N_SKIP_REASONS; reason++) {
        rf_buf *names = &r->skipped[reason].names;
        if (r->skipped[reason].n > MAX_NAMES_LOGGED)
            rf_buf_printf(names, " and %zu more", r->skipped[reason].n - MAX_NAMES_LOGGED);
        if (r->skipped[reason].n)
            rf_log("skipped as %s: %s", skip_reasons[reason], rf_buf_str(names).p);
        rf_buf_free(names);
    }
}

static bool decode_pdf(rf_buf *text, rf_str bytes, const char *name, rf_error *err)
{
    rf_pdf_warning warning;
    bool ok = rf_pdf_read(text, bytes, name, &(rf_pdf_usage){0}, &warning, err);
    if (warning.text[0])
        rf_warn("%s", warning.text);
    return ok;
}

static bool decode(const input_reader *r, rf_buf *text, rf_str bytes, const char *name, rf_error *err)
{
    if (rf_is_pdf(bytes))
        return decode_pdf(text, bytes, name, err);
    if (r->files->encoding)
        return rf_document_decode_as(text, bytes, r->files->encoding, name, err);
    rf_encoding detected;
    if (!rf_encoding_detect(bytes, name, &detected, err) ||
        !rf_document_decode_as(text, bytes, detected.name, name, err))
        return false;
    rf_input_log_encoding(name, &detected);
    if (rf_encoding_is_utf8(detected.name) && rf_utf8_valid_prefix(bytes) < bytes.n)
        rf_log("%s has bytes that are not UTF-8, which become U+FFFD; if it is not damaged, give --encoding", name);
    return true;
}

/* Looks at the start of a large file, so that a video or a model in a folder is skipped without being read. */
static bool skip_large_binary(input_reader *r, const char *path, const char *name)
{
    rf_mapping file;
    rf_error problem = {0};
    if (!rf_is_file(path) || !rf_file_map(path, &file, &problem))
        return false;
    bool is_binary = false;
    if (file.n_bytes > RF_MAX_DOCUMENT_BYTES) {
        rf_str head = {(const char *)file.bytes, PROBE_BYTES};
        rf_buf text = {0};
        is_binary = rf_is_pdf(head) || !decode(r, &text, head, path, &problem);
        if (rf_is_pdf(head))
            rf_warn("skipped: %s is a PDF of over %d MiB; convert it with `pdftotext -layout FILE`", name,
                    RF_MAX_DOCUMENT_BYTES >> 20);
        else if (is_binary)
            note_skipped(r, SKIPPED_BINARY, name);
        rf_buf_free(&text);
    }
    rf_file_unmap(&file);
    return is_binary;
}

/* The text always ends in a newline, so that it makes no difference whether the file did. */
static bool append_text(input_reader *r, rf_str text, const char *heading, rf_error *err)
{
    if (heading)
        rf_buf_printf(r->document, "%s==> %s <==\n", r->document->n ? "\n" : "", heading);
    rf_buf_put(r->document, text);
    if (text.n && !rf_str_ends(text, "\n"))
        rf_buf_putc(r->document, '\n');
    r->n_read++;
    if (r->document->failure == RF_ERR_INPUT)
        return rf_fail(err, RF_ERR_INPUT, "the files together are over the limit of %zu MiB; name fewer of them",
                       r->document->max_bytes / RF_MIB);
    return rf_buf_check(r->document, err);
}

typedef struct {
    const char *path, *name;
    bool is_headed, may_skip, warns_if_empty, may_be_image;
} input_file;

/* An image stands in the document as an empty text does. */
static bool append_image(input_reader *r, rf_str bytes, input_file file, rf_error *err)
{
    size_t n_before = r->document->n;
    if (r->files->images->n_file_bytes + bytes.n > MAX_IMAGES_MIB * RF_MIB)
        return rf_fail(err, RF_ERR_INPUT, "the images together are over the limit of %d MiB; name fewer of them",
                       MAX_IMAGES_MIB);
    if (!append_text(r, RF_STR(""), file.is_headed ? file.name : NULL, err))
        return false;
    if (rf_input_images_add(r->files->images, bytes, file.name, r->document->n, file.may_skip, err)) {
        rf_buf_puts(r->document, file.is_headed ? "\n" : "");
        r->n_images++;
        return rf_buf_check(r->document, err);
    }
    if (!file.may_skip || err->code != RF_ERR_INPUT)
        return false;
    rf_buf_truncate(r->document, n_before);
    r->n_read--;
    note_skipped(r, SKIPPED_BINARY, file.name);
    return true;
}

static bool read_file(input_reader *r, input_file file, rf_error *err)
{
    if (file.may_skip && skip_large_binary(r, file.path, file.name))
        return true;
    rf_buf bytes = {.max_bytes = RF_MAX_DOCUMENT_BYTES}, text = {0};
    bool ok = rf_file_read(file.path, &bytes, err);
    if (ok && file.may_be_image && rf_is_image(rf_buf_str(&bytes))) {
        ok = append_image(r, rf_buf_str(&bytes), file, err);
    } else if (ok && decode(r, &text, rf_buf_str(&bytes), file.name, err)) {
        if (!text.n && file.warns_if_empty)
            rf_warn("%s is empty", file.name);
        ok = append_text(r, rf_buf_str(&text), file.is_headed ? file.name : NULL, err);
    } else if (ok && file.may_skip && rf_is_pdf(rf_buf_str(&bytes)) && err->code != RF_ERR_MEMORY) {
        rf_warn("skipped: %s", err->message);
    } else if (ok && file.may_skip && err->code == RF_ERR_INPUT) {
        note_skipped(r, SKIPPED_BINARY, file.name);
    } else {
        ok = false;
    }
    rf_buf_free(&bytes);
    rf_buf_free(&text);
    return ok;
}

static bool read_folder_entry(void *context, rf_entry_kind kind, const char *path, const char *relative_path,
                              rf_error *err)
{
    input_reader *r = context;
    rf_buf name = {0};
    put_name(&name, r->folder_prefix);
    if (name.n && !rf_str_ends(r->folder_prefix, "/"))
        rf_buf_putc(&name, '/');
    put_name(&name, rf_cstr(relative_path));
    bool ok = rf_buf_check(&name, err);
    if (ok && kind == RF_ENTRY_FILE)
        ok = read_file(r, (input_file){path, name.p, .is_headed = true, .may_skip = true}, err);
    else if (ok)
        note_skipped(r, kind, name.p);
    rf_buf_free(&name);
    return ok;
}

static bool read_folder(input_reader *r, const char *path, rf_error *err)
{
    /* Beside other files, the folder's own name tells its files from theirs. */
    bool is_alone = r->files->n_paths == 1 && !r->document->n;
    r->folder_prefix = is_alone ? RF_STR("") : rf_cstr(path);
    size_t n_before = r->n_read;
    if (!rf_folder_walk(path, read_folder_entry, r, err))
        return false;
    size_t n_files = r->n_read - n_before;
    if (n_files)
        rf_log("read %zu file%s in %s", n_files, n_files == 1 ? "" : "s", path);
    return true;
}

static bool read_path(input_reader *r, const char *path, rf_error *err)
{
    bool is_piped = strcmp(path, "-") == 0;
    if (!is_piped && rf_is_folder(path))
        return read_folder(r, path, err);
    rf_buf name = {0};
    put_name(&name, rf_cstr(is_piped ? "standard input" : path));
    input_file file = {path,
                       rf_buf_str(&name).p,
                       .is_headed = r->files->always_headed || r->files->n_paths > 1,
                       .may_skip = r->files->skips_binaries,
                       .warns_if_empty = !is_piped,
                       .may_be_image = r->files->images != NULL};
    bool ok = rf_buf_check(&name, err) && read_file(r, file, err);
    rf_buf_free(&name);
    return ok;
}

bool rf_input_read_files(const rf_input_files *files, rf_buf *document, rf_error *err)
{
    input_reader r = {.files = files, .document = document};
    bool ok = true;
    for (size_t i = 0; ok && i < files->n_paths; i++)
        ok = read_path(&r, files->paths[i], err);
    log_skipped(&r);
    for (size_t i = 1; r.n_images == r.n_read && i <= r.n_images; i++) /* without them nothing would be left */
        files->images->list.items[files->images->list.n - i].may_skip = false;
    if (ok && files->n_paths && !r.n_read)
        return rf_fail(
            err, RF_ERR_INPUT,
            "there is no text to read in %s%s; name a file on its own to read it, or to see how to convert it",
            files->paths[0], files->n_paths > 1 ? " or the other paths" : "");
    return ok;
}

rf_input_files rf_input_files_of(const rf_config *config)
{
    return (rf_input_files){config->files.items, config->files.n, config->encoding,
                            .skips_binaries = config->has_file_list};
}

bool rf_input_read(const rf_config *config, rf_buf *document, rf_input_images *images, rf_error *err)
{
    static const char *const standard_input[] = {"-"};
    rf_input_files files = rf_input_files_of(config);
    files.images = images;
    if (!files.n_paths && !rf_io_is_terminal(RF_STDIN)) {
        files.paths = standard_input;
        files.n_paths = 1;
    }
    return rf_input_read_files(&files, document, err);
}

bool rf_input_question(const rf_config *config, rf_buf *question, rf_error *err)
{
    for (size_t i = 0; i < config->arguments.n; i++) {
        if (i)
            rf_buf_putc(question, ' ');
        rf_utf8_repair(question, rf_cstr(config->arguments.items[i]));
    }
    if (!rf_buf_check(question, err))
        return false;
    if (!rf_str_trim(rf_buf_str(question)).n)
        return rf_fail(err, RF_ERR_INPUT, "the question is empty; put it after the options, in quotes");
    return true;
}
