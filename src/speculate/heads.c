#include "speculate/heads.h"

#include "base/macros.h"
#include "model/draft/head.h"

enum { RECENT_TOKENS = 256 };

/* A short vocabulary saves about a tenth of a round, and each token outside it ends a draft. */
static const double MAX_SHARE_OUTSIDE = 0.06;

typedef struct {
    rf_proposer base;
    rf_runner *runner;
    rf_draft_head_kind kind;
} head_proposer;

static bool add_token(void *draft, rf_token token, float probability)
{
    return rf_draft_add(draft, token, probability);
}

bool rf_text_suits_short_vocab(const rf_token *text, int n_text, int n_ids)
{
    int n_recent = 0, n_outside = 0;
    for (int i = n_text - 1; i >= 0 && n_recent < RECENT_TOKENS; i--) {
        n_recent += !rf_is_image_token(text[i]);
        n_outside += text[i] >= n_ids;
    }
    return n_outside <= MAX_SHARE_OUTSIDE * n_recent;
}

/* DFlash never does: its one pass for a whole block would save less than its longer drafts would lose. */
static bool uses_short_vocab(const head_proposer *head, const rf_draft *draft)
{
    int n_ids = rf_short_vocab_size(rf_runner_model(head->runner)->draft_heads[head->kind]);
    return head->kind == RF_HEAD_MTP && rf_text_suits_short_vocab(draft->text, draft->seq->n_tokens + 1, n_ids);
}

static bool propose(rf_proposer *proposer, rf_draft *const *drafts, int n_drafts, rf_error *err)
{
    const head_proposer *head = (head_proposer *)proposer;
    rf_draft_request requests[RF_EXACT_ROWS];
    for (int i = 0; i < n_drafts; i++) {
        rf_draft *draft = drafts[i];
        requests[i] = (rf_draft_request){draft->seq,      draft->text[draft->seq->n_tokens],
                                         draft->n_wanted, add_token,
                                         draft,           .uses_short_vocab = uses_short_vocab(head, draft)};
    }
    return rf_draft_head_propose(head->runner, head->kind, requests, n_drafts, err);
}

static void set_paused(rf_proposer *proposer, bool is_paused)
{
    const head_proposer *head = (head_proposer *)proposer;
    rf_runner_pause_head(head->runner, head->kind, is_paused);
}

static void close_proposer(rf_proposer *proposer)
{
    free(proposer);
}

rf_method rf_head_method(const rf_model *head)
{
    const rf_draft_head_config *c = &head->config.head;
    if (c->kind == RF_HEAD_MTP)
        return RF_MTP;
    return c->n_lags || c->selector_rank ? RF_DFLASH2 : RF_DFLASH;
}

rf_proposer *rf_head_proposer_open(rf_runner *runner, rf_draft_head_kind kind, rf_error *err)
{
    const rf_model *head = rf_runner_model(runner)->draft_heads[kind];
    head_proposer *proposer = rf_alloc(1, sizeof *proposer, err);
    if (!proposer)
        return NULL;
    *proposer = (head_proposer){.runner = runner, .kind = kind};
    proposer->base = (rf_proposer){
        .method = rf_head_method(head),
        .max_draft_tokens = head->config.head.reach - 1,
        .is_parallel = kind == RF_HEAD_DFLASH,
        .reach = head->config.head.reach,
        .close = close_proposer,
        .propose = propose,
        .set_paused = set_paused,
    };
    return &proposer->base;
}
