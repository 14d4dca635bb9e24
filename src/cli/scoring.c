#include "cli/scoring.h"

bool rf_scoring_open(rf_scoring *scoring, const rf_config *config, bool many_texts, rf_error *err)
{
    const rf_engine_config *engine = &config->engine;
    scoring->be = rf_backend_open(engine->device, engine->n_threads, err);
    if (!scoring->be)
        return false;
    scoring->scorer = rf_engine_open_scorer(engine, scoring->be, NULL, false, scoring->missing, err);
    if (!scoring->scorer)
        return false;

    rf_scorer_start(scoring->scorer, many_texts ? rf_scorer_memory_alone(scoring->be) : (rf_scorer_memory){0});
    for (rf_signal signal = 0; signal < RF_N_SIGNALS; signal++)
        if (rf_scorer_problem(scoring->scorer, signal))
            scoring->missing[signal] = *rf_scorer_problem(scoring->scorer, signal);
    return true;
}

void rf_scoring_close(rf_scoring *scoring)
{
    rf_scorer_close(scoring->scorer);
    if (scoring->be)
        scoring->be->close(scoring->be);
}
