#include "model/tools/selftest.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/macros.h"
#include "model/tools/perplexity.h"

#define OPENING                                                                                                        \
    "A river is never the same from one bend to the next. Where the valley is steep, the water runs fast over stones " \
    "and gravel, and it picks up oxygen from the air as it goes."
#define PARAGRAPH                                                                                                   \
    OPENING " Where the land is flat, the river slows down and drops the sand and mud that it has been carrying. "  \
            "Fish rest in the deep pools during the day and move into the shallow water in the evening to feed on " \
            "insects. In the spring, when the snow melts in the mountains, the river rises and floods the fields "  \
            "on both sides, leaving behind a layer of rich soil that farmers have relied on for thousands of years."

/* A check fails above these limits, which every healthy English chat model meets. Losses are in bits per byte. */
#define MAX_PARAGRAPH_BITS 1.3
#define MAX_REPETITION_BITS 0.35
#define MAX_MEAN_GAP 0.15 /* between log probabilities that differ only by rounding */

/* A failure is gross above these limits, which also leave room for weak, heavily quantised and foreign models. They
 * were set on SmolLM2-135M, whose paragraph and repetition cost 0.79 and 0.02. Rounded to 6 levels a weight it gives
 * 1.99 and 1.56, a warning. With RoPE's pairs in the wrong order (1.39 and 1.60) or its embeddings shifted by a token
 * (3.02 and 0.14) it is refused. */
#define GROSS_PARAGRAPH_BITS 2.5
#define GROSS_REPETITION_SHARE 0.9 /* of the paragraph's loss: the model gains almost nothing from its context */
#define GROSS_MEAN_GAP 1.0

enum {
    STEP_TOKENS = 64,
    COMPARED_TOKENS = 24,
    CUE_TOKENS = 6, /* the start of the repetition, which the model cannot yet recognise as one */
};

static RF_PRINTF(4, 5) void report(rf_selftest *test, rf_selftest_verdict verdict, const char *subject,
                                   const char *format, ...)
{
    char finding[sizeof(rf_error)];
    va_list args;
    va_start(args, format);
    vsnprintf(finding, sizeof finding, format, args);
    va_end(args);
    test->report(test->context, verdict, subject, finding);
    test->n_failed += verdict == RF_SELFTEST_FAIL;
}

static bool check_tokenizer(rf_selftest *test, rf_error *err)
{
    const rf_str text =
        RF_STR(OPENING "\n\n\tif (x[12] != 3.50) { return \"don't\"; }  \r\n"
                       "Größe, naïve, Привет, 你好, こんにちは, مرحبا 🙂 <|im_end|>");
    rf_tokens tokens = {0};
    rf_buf decoded = {0};
    bool ok = rf_tokenize(test->model->tokenizer, text, RF_PLAIN, &tokens, err);
    for (size_t i = 0; ok && i < tokens.n; i++)
        rf_buf_put(&decoded, rf_token_text(test->model->tokenizer, tokens.items[i]));
    ok = ok && rf_buf_check(&decoded, err);
    if (ok && rf_tokenizer_adds_space(test->model->tokenizer))
        rf_buf_consume(&decoded, 1);
    bool same = rf_str_equal(rf_buf_str(&decoded), text);
    if (ok)
        report(test, same ? RF_SELFTEST_PASS : RF_SELFTEST_FAIL, "tokenizer",
               "prose, code and other scripts come back %s from %zu tokens", same ? "unchanged" : "changed", tokens.n);
    rf_buf_free(&decoded);
    free(tokens.items);
    return ok;
}

/* Says what is wrong with a rendered chat. NULL if nothing is. */
static const char *prompt_problem(const rf_model *model, const rf_chat *chat, const rf_prompt *prompt)
{
    size_t at = 0;
    for (int i = 0; i < chat->n_messages; i++) {
        at = rf_str_find(rf_buf_str(&prompt->text), chat->messages[i].content, at);
        if (at == RF_NOT_FOUND)
            return "it drops a message; give another with --chat-template-file";
    }
    for (size_t i = 0; i < prompt->tokens.n; i++)
        for (int j = 0; j < model->n_stop_tokens; j++)
            if (prompt->tokens.items[i] == model->stop_tokens[j])
                return NULL;
    return "no turn ends with a stop token, so replies would run on; give another with --chat-template-file";
}

static bool check_template(rf_selftest *test, rf_error *err)
{
    const rf_model *model = test->model;
    const rf_message messages[] = {
        {.role = RF_USER, .content = RF_STR("Where does a river begin?")},
        {.role = RF_ASSISTANT, .content = RF_STR("At its source.")},
        {.role = RF_USER, .content = RF_STR("And where does it end?")},
    };
    rf_chat chat = {.messages = messages, .n_messages = RF_COUNT(messages)};
    rf_prompt prompt = {0};
    rf_error failure = model->template_problem;
    bool is_rendered = model->tpl && rf_template_apply(model->tpl, &chat, &prompt, &failure);
    const char *problem = is_rendered ? prompt_problem(model, &chat, &prompt) : failure.message;
    size_t n_tokens = prompt.tokens.n;
    rf_prompt_free(&prompt);
    if (failure.code == RF_ERR_MEMORY)
        return rf_fail_memory(err);

    if (problem)
        report(test, model->template_source.n ? RF_SELFTEST_FAIL : RF_SELFTEST_SKIP, "template", "%s", problem);
    else
        report(test, RF_SELFTEST_PASS, "template", "a chat of three turns renders as %zu tokens", n_tokens);
    return true;
}

bool rf_selftest_text(rf_selftest *test, rf_error *err)
{
    return check_tokenizer(test, err) && check_template(test, err);
}

/* Appends the paragraph and its repetition to the tokens, and computes their log probabilities. Those stay NULL if the
 * tokenizer gives too few tokens. */
static bool read_paragraph(rf_selftest *test, rf_error *err)
{
    const rf_tokenizer *tokenizer = test->model->tokenizer;
    test->first_scored = RF_MAX((int)test->tokens.n + 1, 2);
    if (!rf_tokenize(tokenizer, RF_STR(PARAGRAPH), RF_PLAIN, &test->tokens, err))
        return false;
    test->paragraph_end = (int)test->tokens.n;
    if (!rf_tokenize(tokenizer, RF_STR("\n\n" OPENING), RF_PLAIN, &test->tokens, err))
        return false;
    int n_tokens = (int)test->tokens.n;
    if (test->paragraph_end - test->first_scored < COMPARED_TOKENS || n_tokens <= test->paragraph_end + CUE_TOKENS)
        return true;
    rf_eval_options options = {.step_tokens = STEP_TOKENS};
    test->log_probs = rf_alloc(n_tokens, sizeof *test->log_probs, err);
    return test->log_probs &&
           rf_text_log_probs(test->model, test->tokens.items, n_tokens, options, test->log_probs, err);
}

typedef struct {
    double perplexity, bits; /* for each token, and for each byte */
} loss;

/* On tokens [first, end). */
static loss loss_on(const rf_selftest *test, int first, int end)
{
    double nats = 0, n_bytes = 0;
    for (int i = first; i < end; i++) {
        nats -= test->log_probs[i - 1];
        n_bytes += (double)rf_token_text(test->model->tokenizer, test->tokens.items[i]).n;
    }
    return (loss){exp(nats / (end - first)), nats / M_LN2 / n_bytes};
}

static loss paragraph_loss(const rf_selftest *test)
{
    return loss_on(test, test->first_scored, test->paragraph_end);
}

/* Starts the tokens with a chat whose reply the paragraph continues. They stay empty if there is no usable template. */
static bool begin_reply(rf_selftest *test, rf_error *err)
{
    const rf_message messages[] = {
        {.role = RF_USER, .content = RF_STR("Write a paragraph about rivers.")},
        {.role = RF_ASSISTANT, .content = RF_STR("Here it is.")},
    };
    rf_chat chat = {.messages = messages, .n_messages = RF_COUNT(messages), .continue_last = true};
    rf_prompt prompt = {0};
    rf_error failure = {0};
    bool is_rendered = test->model->tpl && rf_template_apply(test->model->tpl, &chat, &prompt, &failure);
    if (is_rendered)
        RF_SWAP(rf_tokens, test->tokens, prompt.tokens);
    rf_prompt_free(&prompt);
    if (!is_rendered)
        return failure.code != RF_ERR_MEMORY || rf_fail_memory(err);
    return rf_tokenize(test->model->tokenizer, RF_STR("\n\n"), RF_PLAIN, &test->tokens, err);
}

/* Reads the paragraph as a reply, and keeps that reading if it is the better one and no gross failure. */
static bool retry_as_reply(rf_selftest *test, rf_error *err)
{
    rf_selftest reply = *test;
    reply.tokens = (rf_tokens){0};
    reply.log_probs = NULL;
    bool ok = begin_reply(&reply, err);
    if (ok && reply.tokens.n)
        ok = read_paragraph(&reply, err);
    if (ok && reply.log_probs && paragraph_loss(&reply).bits < fmin(paragraph_loss(test).bits, GROSS_PARAGRAPH_BITS))
        RF_SWAP(rf_selftest, *test, reply);
    rf_selftest_free(&reply);
    return ok;
}

static void check_loss(rf_selftest *test, const char *subject, const char *what, loss found, double max_bits)
{
    report(test, found.bits <= max_bits ? RF_SELFTEST_PASS : RF_SELFTEST_FAIL, subject,
           "perplexity %.2f on %s: %.2f bits a byte, of at most %.2f", found.perplexity, what, found.bits, max_bits);
}

/* Runs the first tokens again, on whichever back end the model is now placed, and compares the log probabilities. */
static bool compare(rf_selftest *test, const char *subject, const char *what, int step_tokens, rf_error *err)
{
    float again[COMPARED_TOKENS];
    if (!rf_text_log_probs(test->model, test->tokens.items, COMPARED_TOKENS,
                           (rf_eval_options){.step_tokens = step_tokens}, again, err))
        return false;
    double gap = 0;
    for (int i = 0; i < COMPARED_TOKENS - 1; i++)
        gap += fabsf(again[i] - test->log_probs[i]) / (COMPARED_TOKENS - 1.0);
    report(test, gap <= MAX_MEAN_GAP ? RF_SELFTEST_PASS : RF_SELFTEST_FAIL, subject,
           "%s, log probabilities differ by %.3f, of at most %.2f", what, gap, MAX_MEAN_GAP);
    if (isnan(gap) || gap > GROSS_MEAN_GAP)
        test->is_gross = true;
    return true;
}

bool rf_selftest_weights(rf_selftest *test, rf_error *err)
{
    rf_token bos = rf_tokenizer_bos(test->model->tokenizer);
    if (bos != RF_NO_TOKEN && !rf_array_push(&test->tokens, bos, err))
        return false;
    if (!read_paragraph(test, err))
        return false;
    if (!test->log_probs) {
        report(test, RF_SELFTEST_FAIL, "language", "the tokenizer cannot encode plain English");
        test->is_gross = true;
        return true;
    }
    if (paragraph_loss(test).bits > MAX_PARAGRAPH_BITS && !retry_as_reply(test, err))
        return false;

    loss paragraph = paragraph_loss(test);
    loss repetition = loss_on(test, test->paragraph_end + CUE_TOKENS, (int)test->tokens.n);
    check_loss(test, "language", "a paragraph", paragraph, MAX_PARAGRAPH_BITS);
    check_loss(test, "copying", "its repetition", repetition, MAX_REPETITION_BITS);
    bool knows_language = paragraph.bits <= GROSS_PARAGRAPH_BITS; /* false for NaN */
    bool uses_context = repetition.bits <= RF_MAX(MAX_REPETITION_BITS, GROSS_REPETITION_SHARE * paragraph.bits);
    if (!knows_language || !uses_context)
        test->is_gross = true;
    return compare(test, "decoding", "a token at a time", 1, err);
}

bool rf_selftest_gpu(rf_selftest *test, int n_threads, rf_error *err)
{
    const char *subject = "card"; /* scripts know the line by this name */
    if (!test->log_probs)
        return true;
    if (!test->model->weights.be->on_gpu) {
        report(test, RF_SELFTEST_SKIP, subject, "none is in use");
        return true;
    }
    rf_backend *cpu = rf_backend_open(RF_DEVICE_CPU, n_threads, err);
    if (!cpu)
        return false;
    bool ok = true;
    if (rf_model_bytes(test->model, cpu, (rf_placement){0}) < cpu->available_bytes(cpu))
        ok = rf_model_place(test->model, cpu, (rf_placement){0}, err) &&
             compare(test, subject, "against the CPU", STEP_TOKENS, err);
    else
        report(test, RF_SELFTEST_SKIP, subject, "there is too little memory to compare it with the CPU");
    rf_model_park(test->model);
    cpu->close(cpu);
    return ok;
}

void rf_selftest_free(rf_selftest *test)
{
    free(test->tokens.items);
    free(test->log_probs);
}
