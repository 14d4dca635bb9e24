/* draft_tokens MODEL cpu|cuda [HEAD]      without HEAD, the model's MTP head
 *
 * Each line of input is a round: N_KEPT N_WANTED NEXT TOKEN... The model reads the tokens, and keeps the first N_KEPT.
 * Then the head drafts what follows NEXT. A line of output has each token and its probability, and then the logits. */
#include <stdio.h>

#include "model/draft/head.h"

enum { MAX_TOKENS = 4096 };

static bool print_guess(void *context, rf_token guess, float probability)
{
    (void)context;
    return printf("%d %g ", guess, probability) > 0;
}

static bool play_round(rf_runner *runner, rf_draft_head_kind kind, rf_seq *seq, char *line, rf_error *err)
{
    static rf_token numbers[MAX_TOKENS];
    int n = 0;
    for (char *word = strtok(line, " \n"); word && n < MAX_TOKENS; word = strtok(NULL, " \n"))
        numbers[n++] = (rf_token)strtol(word, NULL, 10);
    size_t n_logits = (size_t)numbers[1] * rf_runner_model(runner)->config.n_vocab;
    rf_draft_request order = {seq, numbers[2], numbers[1], print_guess,
                              .logits = rf_alloc(n_logits, sizeof(float), err)};
    if (!order.logits)
        return false;
    rf_batch_item item = {seq, numbers + 3, .n_tokens = n - 3, .n_logits = 1, .logits = order.logits};
    bool ok = item.n_tokens > RF_EXACT_ROWS ? rf_forward(runner, &item, 1, NULL, err)
                                            : rf_forward_speculative(runner, &item, 1, err) &&
                                                  rf_forward_commit(runner, &item, &numbers[0], 1, err);
    ok = ok && rf_draft_head_propose(runner, kind, &order, 1, err);
    for (size_t i = 0; ok && i < n_logits; i++)
        printf("%.7g ", order.logits[i]);
    putchar('\n');
    free(order.logits);
    return ok;
}

static bool play(const rf_model *model, rf_error *err)
{
    rf_draft_head_kind kind = model->draft_heads[RF_HEAD_MTP] ? RF_HEAD_MTP : RF_HEAD_DFLASH;
    rf_kv_pool_layout layout;
    if (!model->draft_heads[kind])
        return rf_fail(err, RF_ERR_INPUT, "there is no head");
    if (!rf_kv_pool_layout_get(&layout, model->weights.be, model, 0, RF_KV_F16, RF_KV_F16, err))
        return false;
    rf_kv_pool *kv_pool = rf_kv_pool_new(model->weights.be, &layout, MAX_TOKENS / RF_PAGE_TOKENS, 1, err);
    rf_seq *seq = kv_pool ? rf_seq_new(kv_pool, err) : NULL;
    rf_runner *runner = seq ? rf_runner_new(model, err) : NULL;
    bool ok = runner != NULL;
    char *line = NULL;
    for (size_t capacity = 0; ok && getline(&line, &capacity, stdin) > 0;)
        ok = play_round(runner, kind, seq, line, err);
    free(line);
    rf_runner_free(runner);
    rf_seq_free(seq);
    rf_kv_pool_free(kv_pool);
    return ok;
}

int main(int argc, char **argv)
{
    if (argc < 3)
        return 2;
    rf_error err;
    rf_backend *be = rf_backend_open(strcmp(argv[2], "cuda") == 0 ? RF_DEVICE_CUDA : RF_DEVICE_CPU, 1, &err);
    rf_model *model = be ? rf_model_open(argv[1], &err) : NULL;
    bool ok = model && rf_model_attach(model, argv[3], &err) && rf_model_place(model, be, (rf_placement){0}, &err) &&
              play(model, &err);
    if (!ok)
        fprintf(stderr, "%s\n", err.message);
    rf_model_close(model);
    if (be)
        be->close(be);
    return !ok;
}
