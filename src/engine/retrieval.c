#include "engine/retrieval.h"

#include "engine/interface.h"
#include "engine/runtime.h"

/* Embedding */

typedef struct {
    rf_task task;
    rf_embedder *embedder;
    rf_embedding_pass *pass;
    size_t n_tokens;
    rf_caller caller;
} embedding_task;

static bool begin_embedding(rf_task *task, rf_error *err)
{
    (void)task, (void)err;
    return true;
}

static bool step_embedding(rf_task *task, rf_error *err)
{
    embedding_task *t = (embedding_task *)task;
    bool ok = rf_embedding_pass_step(t->embedder, t->pass, err);
    task->share_done = (double)t->pass->n_tokens_done / (double)t->n_tokens;
    task->is_mid_batch = rf_embedding_pass_is_mid_input(t->embedder, t->pass);
    return ok;
}

static void end_embedding(rf_task *task)
{
    embedding_task *t = (embedding_task *)task;
    rf_embedding_pass_stop(t->embedder, t->pass);
}

static bool is_embedding_wanted(rf_task *task, double share_done)
{
    return rf_caller_wants(&((embedding_task *)task)->caller, share_done);
}

const rf_embedder *rf_engine_embedder(const rf_engine *engine)
{
    return engine->runtime ? engine->runtime->embedder : NULL;
}

bool rf_engine_embed(rf_engine *engine, rf_embedding_pass *pass, bool (*wanted)(void *context), void *context,
                     rf_error *err)
{
    rf_runtime *runtime = engine->runtime;
    embedding_task t = {.embedder = runtime->embedder, .pass = pass, .caller = {wanted, context}};
    for (int i = 0; i < pass->n_inputs; i++)
        t.n_tokens += pass->inputs[i].n_tokens;
    t.task = (rf_task){begin_embedding, step_embedding, end_embedding, is_embedding_wanted,
                       .expected_ms = rf_embedder_cost_ms(t.embedder, t.n_tokens)};
    rf_planning_entry entry;
    if (!rf_queue_enter_task(&runtime->queue, &entry, err))
        return false;
    bool ok = rf_task_run(rf_task_queue_executor(&runtime->queue.tasks), &t.task, err);
    rf_queue_leave_task(&runtime->queue, &entry);
    return ok;
}

/* Reranking */

rf_reranker *rf_engine_reranker(const rf_engine *engine, rf_error *err)
{
    const rf_runtime *runtime = engine->runtime;
    rf_reranker *reranker = runtime ? rf_scorer_reranker(runtime->scorer) : NULL;
    if (reranker)
        return reranker;
    if (runtime && (runtime->missing[RF_RERANKER].code || rf_scorer_problem(runtime->scorer, RF_RERANKER)))
        rf_error_set(err, RF_ERR_UNSUPPORTED, "this server could not load its reranker; its log says why");
    else
        rf_error_set(err, RF_ERR_UNSUPPORTED, "this server has no reranker; start it with --reranker MODEL");
    return NULL;
}

bool rf_engine_rerank(rf_engine *engine, rf_rerank_pass *pass, size_t n_tokens, bool (*wanted)(void *context),
                      void *context, rf_error *err)
{
    rf_runtime *runtime = engine->runtime;
    rf_score_job job = {.progress = rf_caller_wants,
                        .context = &(rf_caller){wanted, context},
                        .executor = rf_task_queue_executor(&runtime->queue.tasks)};
    rf_planning_entry entry;
    if (!rf_queue_enter_task(&runtime->queue, &entry, err))
        return false;
    bool ok = rf_scorer_rerank(runtime->scorer, pass, n_tokens, &job, err);
    rf_queue_leave_task(&runtime->queue, &entry);
    return ok;
}

rf_str rf_retrieval_model_name(const char *named)
{
    rf_str name = rf_cstr(named);
    if (!rf_is_file(named) && !rf_is_folder(named))
        return name;
    while (name.n && rf_is_path_separator(name.p[name.n - 1]))
        name.n--;
    if (rf_str_ends(name, ".gguf"))
        name.n -= strlen(".gguf");
    size_t start = name.n;
    while (start && !rf_is_path_separator(name.p[start - 1]))
        start--;
    return rf_str_from(name, start);
}
