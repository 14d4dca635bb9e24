/* policy.c: the table in docs/compression.md, row for row.
 *
 * Compression loses text. So `auto` compresses only a prompt that does not fit or that would cause a noticeable wait,
 * and only on positive evidence that a few places answer the question. */
#include "plan/policy.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/macros.h"
#include "compress/evidence/evidence.h"
#include "plan/cost.h"

enum { MAX_TOKENS_WITHOUT_QUESTION = 262144 };

/* What a rule looks at, and where it writes its reason. */
typedef struct {
    const rf_planning *p;
    const rf_plan_config *config;
    const rf_pass *pass;
    rf_decision *decision;
} facts;

static RF_PRINTF(2, 3) void explain(const facts *f, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(f->decision->why, sizeof f->decision->why, format, arguments);
    va_end(arguments);
}

static bool is_not_a_chat(const facts *f)
{
    explain(f, "only chat messages are compressed");
    return f->p->request->input != RF_INPUT_CHAT;
}

static bool compression_is_off(const facts *f)
{
    explain(f, "compression is off");
    return f->p->is_off;
}

/* An agent acts on the exact text of its results, and its next need is unknown when they are scored. */
static bool uses_tools(const facts *f)
{
    explain(f, "conversations with tools are read whole");
    return !f->config->tool_results && rf_chat_uses_tools(f->p->chat);
}

static bool asks_about_whole_text(const facts *f)
{
    if (!f->p->question || !f->p->question->whole)
        return false;
    /* A chat that has outgrown the context can still be asked to write or rewrite something. */
    if (f->p->question->self_contained && !rf_planning_fits(f->p, f->p->sent))
        return false;
    explain(
        f, "the request asks for %s, which needs the whole text (\"compress\": \"on\" or --compress on overrides that)",
        rf_whole_task_name(f->p->question->whole));
    return true;
}

/* With nothing to choose by, what fitted would be a small and arbitrary part. */
static bool is_huge_without_question(const facts *f)
{
    explain(f, "no question was found to choose the text by");
    return f->p->question && !f->p->question->found && rf_prompt_length(f->p->sent) > MAX_TOKENS_WITHOUT_QUESTION &&
           !rf_planning_fits(f->p, f->p->sent);
}

/* A screenshot of an error may be what says where to look, and no signal can read it. */
static bool user_sent_an_image(const facts *f)
{
    explain(f, "an image may be part of the question (\"compress\": \"on\" or --compress on overrides that)");
    const rf_chat *chat = f->p->chat;
    for (int i = 0; i < chat->n_messages && !f->p->request->compress.query.n; i++)
        if (chat->messages[i].role == RF_USER && chat->messages[i].n_images)
            return true;
    return false;
}

static bool has_little_new_text(const facts *f)
{
    explain(f, "%d new tokens could be dropped, under the threshold of %d", f->pass->n_droppable,
            f->config->min_tokens);
    return !f->pass->recalls && f->pass->n_droppable < f->config->min_tokens;
}

static bool saves_little_time(const facts *f)
{
    const rf_pass *pass = f->pass;
    if (pass->recalls || pass->scores) /* the time to score is spent by now */
        return false;
    double seconds =
        rf_cost_saving(f->p->planner, f->p->host->prefill_tok_s, pass->signals, pass->n_droppable, pass->share);
    explain(f, "compressing would save about %.1f s, less than %g s", RF_MAX(seconds, 0), f->config->min_saving);
    return f->config->min_saving > 0 && seconds < f->config->min_saving;
}

static bool has_no_question(const facts *f)
{
    explain(f, "no question was found to score the text against");
    return !f->p->question->found;
}

static bool is_unkeyed_records(const facts *f)
{
    explain(f, "%s", rf_verdict_objection(RF_VERDICT_RECORDS));
    return f->pass->needs_all_records;
}

static bool scoring_failed(const facts *f)
{
    const rf_error *failure = &f->pass->failure;
    explain(f, "%s", failure->message);
    if (failure->code == RF_ERR_MEMORY)
        f->decision->fallback = RF_FALLBACK_MEMORY;
    if (failure->code == RF_ERR_DEVICE)
        f->decision->fallback = RF_FALLBACK_NONFINITE;
    return failure->code != RF_OK;
}

static bool scores_are_flat(const facts *f)
{
    const rf_scores *scores = f->pass->scores;
    explain(f, "%s", rf_verdict_objection(RF_VERDICT_FLAT));
    return scores->verdict == RF_VERDICT_FLAT || (scores->verdict == RF_VERDICT_UNKNOWN && scores->flat);
}

/* A share that the user fixed is kept however much evidence there is. */
static bool evidence_is_spread(const facts *f)
{
    rf_verdict verdict = f->pass->scores->verdict;
    explain(f, "%s", rf_verdict_objection(RF_VERDICT_SPREAD));
    return verdict == RF_VERDICT_RECORDS || (verdict == RF_VERDICT_SPREAD && !f->pass->share);
}

typedef enum { REQUEST, PASS, SCORES } knowledge;
typedef enum { ALWAYS, IN_AUTO } when; /* "compress": "on" skips the rules that are IN_AUTO */

/* The first rule that applies decides. A prompt that fits is then served whole. */
static const struct {
    bool (*applies)(const facts *f);
    knowledge needs;
    when when;
    rf_outcome if_too_long; /* with RF_OUTCOME_COMPRESS, the later rules decide */
    rf_fallback counted_as;
} rules[] = {
    /* clang-format off */
    {is_not_a_chat,            REQUEST, ALWAYS,  RF_OUTCOME_OVERFLOW,       RF_NOT_COUNTED},
    {compression_is_off,       REQUEST, ALWAYS,  RF_OUTCOME_OVERFLOW,       RF_NOT_COUNTED},
    {uses_tools,               REQUEST, IN_AUTO, RF_OUTCOME_OVERFLOW,       RF_FALLBACK_TOOLS},
    {asks_about_whole_text,    REQUEST, IN_AUTO, RF_OUTCOME_NEEDS_ALL_TEXT, RF_FALLBACK_WHOLE_TASK},
    {is_huge_without_question, REQUEST, IN_AUTO, RF_OUTCOME_OVERFLOW,       RF_NOT_COUNTED},
    {user_sent_an_image,       REQUEST, IN_AUTO, RF_OUTCOME_COMPRESS,       RF_NOT_COUNTED},
    {has_little_new_text,      PASS,    IN_AUTO, RF_OUTCOME_COMPRESS,       RF_NOT_COUNTED},
    {saves_little_time,        PASS,    IN_AUTO, RF_OUTCOME_COMPRESS,       RF_NOT_COUNTED},
    {has_no_question,          PASS,    IN_AUTO, RF_OUTCOME_KEEP_MOST,      RF_FALLBACK_NO_QUESTION},
    {is_unkeyed_records,       PASS,    IN_AUTO, RF_OUTCOME_NEEDS_ALL_TEXT, RF_FALLBACK_RECORDS},
    {scoring_failed,           PASS,    ALWAYS,  RF_OUTCOME_COMPRESS,       RF_FALLBACK_SCORER},
    {scores_are_flat,          SCORES,  IN_AUTO, RF_OUTCOME_NEEDS_ALL_TEXT, RF_FALLBACK_FLAT},
    {evidence_is_spread,       SCORES,  IN_AUTO, RF_OUTCOME_NEEDS_ALL_TEXT, RF_FALLBACK_SPREAD},
    /* clang-format on */
};

rf_decision rf_policy_decide(const rf_planning *p, const rf_pass *pass, bool fits)
{
    knowledge known = REQUEST;
    if (pass)
        known = pass->scores ? SCORES : PASS;
    for (size_t i = 0; i < RF_COUNT(rules) && rules[i].needs <= known; i++) {
        rf_decision decision = {fits ? RF_OUTCOME_WHOLE : rules[i].if_too_long, .fallback = rules[i].counted_as};
        bool is_overridden = rules[i].when == IN_AUTO && p->is_forced;
        if (is_overridden || decision.outcome == RF_OUTCOME_COMPRESS)
            continue;
        if (rules[i].applies(&(facts){p, &p->planner->config, pass, &decision}))
            return decision;
    }
    return (rf_decision){RF_OUTCOME_COMPRESS, .fallback = RF_NOT_COUNTED};
}

void rf_policy_report_whole(rf_planning *p, const rf_decision *decision)
{
    bool is_long = p->is_forced || rf_prompt_length(p->sent) >= p->planner->config.min_tokens;
    if (decision->fallback != RF_NOT_COUNTED && is_long)
        p->planner->fallbacks[decision->fallback]++;
    rf_report_note(&p->report, "%s", decision->why);
}

void rf_policy_warn_of_missing_text(rf_planning *p, const rf_decision *decision)
{
    if (decision->outcome == RF_OUTCOME_NEEDS_ALL_TEXT)
        rf_report_note(&p->report, "%s, so the answer may be poor", decision->why);
}
