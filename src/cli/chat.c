/* chat.c: `riffle chat`, a conversation in the terminal. */
#include <stdio.h>

#include "base/log.h"
#include "cli/choose.h"
#include "cli/commands.h"
#include "cli/editor.h"
#include "cli/input.h"
#include "cli/turn.h"
#include "os/file.h"
#include "os/io.h"
#include "os/signals.h"

static const char help[] =
    "  /file PATH...  send files, images or folders with the next message" RF_COMPLETION_HINT "\n"
    "  /new           forget the conversation\n"
    "  /quit          leave, as Ctrl-D does\n"
    "  Ctrl-C         stop a reply, or clear the line\n";

typedef struct {
    const rf_config *config;
    rf_engine *engine;
    RF_ARRAY(rf_message) messages;
    rf_arena arena;         /* the messages' text and images */
    rf_buf files;           /* for the next message */
    rf_input_images images; /* likewise */
    bool is_over;
} conversation;

static atomic_bool interrupted; /* by Ctrl-C */

static void clear_conversation(conversation *c)
{
    c->messages.n = 0;
    rf_arena_free(&c->arena);
    rf_buf_free(&c->files);
    rf_input_images_free(&c->images);
}

static bool admit_images(conversation *c, rf_error *err)
{
    return rf_input_images_admit(&c->images, rf_engine_status_get(c->engine).model, err);
}

/* Adds files to the next message. On failure, none of them is added. */
static bool attach(conversation *c, rf_input_files files, rf_error *err)
{
    size_t n_before = c->files.n, n_images_before = c->images.list.n, image_bytes_before = c->images.n_file_bytes;
    files.always_headed = true;
    files.images = &c->images;
    if (!rf_input_read_files(&files, &c->files, err) || (c->engine && !admit_images(c, err))) {
        c->images.list.n = n_images_before;
        c->images.n_file_bytes = image_bytes_before;
        c->files.failure = RF_OK;
        rf_buf_truncate(&c->files, n_before);
        return false;
    }
    if (files.n_paths == 1)
        rf_log("%s goes with your next message", files.paths[0]);
    else if (files.n_paths)
        rf_log("the files go with your next message");
    return true;
}

/* The argument of /file is one existing path, or else paths as a shell would read them: with quotes, ~ and patterns. */
static bool attach_typed(conversation *c, const char *typed, rf_error *err)
{
    if (!*typed)
        return rf_fail(err, RF_ERR_INPUT, "/file needs a path; write it like /file notes.txt");
    rf_input_files files = {&typed, 1, .encoding = c->config->encoding};
    rf_names words = {0};
    if (!rf_is_file(typed) && !rf_is_folder(typed) && rf_expand_words(&words, typed)) {
        files.paths = words.items;
        files.n_paths = words.n;
        files.skips_binaries = files.n_paths > 1;
    }
    bool ok = attach(c, files, err);
    rf_names_free(&words);
    return ok;
}

static bool append_turn(conversation *c, const rf_cli_turn *turn, rf_error *err)
{
    rf_message asked = {RF_USER, .content = rf_arena_copy(&c->arena, rf_buf_str(&turn->message), err)};
    rf_message answered = {RF_ASSISTANT, .content = rf_arena_copy(&c->arena, rf_buf_str(&turn->text), err),
                           .reasoning = rf_arena_copy(&c->arena, rf_buf_str(&turn->reasoning), err)};
    if (!asked.content.p || !answered.content.p || !answered.reasoning.p || !rf_array_reserve(&c->messages, 2, err))
        return false;
    if (!rf_message_take_images(&asked, &c->images, &c->arena, err))
        return false;
    c->messages.items[c->messages.n++] = asked;
    c->messages.items[c->messages.n++] = answered;
    rf_buf_free(&c->files);
    rf_input_images_free(&c->images);
    return true;
}

/* A turn that fails, or is stopped before any answer, is not added to the history, and its files stay attached. */
static bool send_message(conversation *c, rf_str question, rf_error *err)
{
    rf_cli_turn turn = {c->messages.items, (int)c->messages.n, rf_buf_str(&c->files),
                        question,          &c->images,         .stop = &interrupted};
    interrupted = false;
    bool ok = rf_cli_turn_run(&turn, c->engine, c->config, err);
    bool has_answer = turn.is_done || turn.text.n;
    if (ok && !turn.is_done)
        rf_log("stopped%s", has_answer ? "" : "; that message is withdrawn");
    if (ok && has_answer)
        ok = append_turn(c, &turn, err);
    rf_cli_turn_free(&turn);
    return ok;
}

/* A command is a slash and a word, so a message may begin with a path such as /etc/hosts. */
static bool handle_line(conversation *c, rf_str line, rf_error *err)
{
    size_t n = line.p[0] == '/' ? 1 + strspn(line.p + 1, "abcdefghijklmnopqrstuvwxyz?") : 0;
    rf_str command = {line.p, n};
    if (n < 2 || (n < line.n && !rf_is_space(line.p[n])))
        return send_message(c, line, err);
    if (rf_str_is(command, "/file"))
        return attach_typed(c, line.p + n + strspn(line.p + n, " \t"), err);
    if (rf_str_is(command, "/new")) {
        clear_conversation(c);
        rf_log("this is a new conversation");
    } else if (rf_str_is(command, "/quit")) {
        c->is_over = true;
    } else if (rf_str_is(command, "/help")) {
        fputs(help, stderr);
    } else {
        return rf_fail(err, RF_ERR_INPUT, "there is no command %.*s; use /file, /new, /help or /quit",
                       RF_STR_ARG(command));
    }
    return true;
}

/* An interactive chat logs a failure and continues. A piped one stops, since its later lines depend on the failed one.
 */
static bool run_chat(conversation *c, rf_editor *editor, rf_error *err)
{
    bool ok = true;
    bool is_interactive = rf_io_is_terminal(RF_STDIN);
    if (is_interactive) {
        rf_catch_interrupt(&interrupted);
        fprintf(stderr, "\nTalking with %s.\n%s", rf_engine_status_get(c->engine).name, help);
    }
    rf_buf line = {0};
    while (ok && !c->is_over) {
        if (is_interactive)
            fputc('\n', stderr);
        rf_typed typed = rf_editor_read(editor, &line, err);
        if (typed == RF_TYPED_FAILURE) {
            ok = false;
            break;
        }
        c->is_over = typed == RF_TYPED_END;
        if (typed == RF_TYPED_INTERRUPT)
            rf_log("Ctrl-D or /quit leaves");
        ok = rf_buf_check(&line, err);
        if (ok && typed == RF_TYPED_LINE && line.n)
            ok = handle_line(c, rf_buf_str(&line), err);
        if (!ok && is_interactive && !ferror(stdout)) {
            rf_log("%s%s", err->message, err->code == RF_ERR_OVERFLOW ? "; /new starts again" : "");
            rf_buf_free(&line);
            ok = true;
        }
    }
    rf_catch_interrupt(NULL);
    rf_buf_free(&line);
    return ok;
}

static void adjust_engine(rf_engine_config *engine)
{
    engine->n_parallel = 2; /* it then prefills in short chunks, so that progress shows and Ctrl-C acts at once */
    engine->cache_disk_bytes = 0;
}

bool rf_command_chat(const rf_config *config, rf_error *err)
{
    rf_config chosen;
    conversation c = {config, .files = {.max_bytes = RF_MAX_DOCUMENT_BYTES}};
    if (attach(&c, rf_input_files_of(config), err))
        c.engine = rf_open_chosen_model(config, adjust_engine, &chosen, err);
    if (c.engine)
        c.config = &chosen;
    rf_editor *editor = c.engine && admit_images(&c, err) ? rf_editor_open(config->encoding, err) : NULL;
    bool ok = editor && run_chat(&c, editor, err);

    rf_editor_close(editor);
    rf_engine_close(c.engine);
    clear_conversation(&c);
    free(c.messages.items);
    return ok;
}
