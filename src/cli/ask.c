/* ask.c: `riffle ask` answers one question, about files or a pipe. */
#include <stdio.h>

#include "cli/choose.h"
#include "cli/commands.h"
#include "cli/input.h"
#include "cli/turn.h"

static bool print_json(const rf_cli_turn *turn, rf_error *err)
{
    json_t *object = json_pack("{s:o, s:o*, s:s, s:o}", "text", rf_json_string(rf_buf_str(&turn->text)), "reasoning",
                               turn->reasoning.n ? rf_json_string(rf_buf_str(&turn->reasoning)) : NULL, "finish_reason",
                               turn->is_cut_short ? "length" : "stop", "riffle", rf_report_json(&turn->report));
    return rf_print_json(object, err);
}

static void adjust_engine(rf_engine_config *engine)
{
    engine->n_parallel = 1;
    engine->background_prefill = RF_BACKGROUND_OFF;
    engine->cache_ram_bytes = engine->cache_disk_bytes = 0;
}

bool rf_command_ask(const rf_config *config, rf_error *err)
{
    rf_config chosen;
    rf_buf document = {.max_bytes = RF_MAX_DOCUMENT_BYTES}, question = {0};
    rf_input_images images = {0};
    bool ok = rf_input_question(config, &question, err) && rf_input_read(config, &document, &images, err);
    rf_engine *engine = ok ? rf_open_chosen_model(config, adjust_engine, &chosen, err) : NULL;
    rf_cli_turn turn = {.document = rf_buf_str(&document),
                        .question = rf_buf_str(&question),
                        .images = &images,
                        .silent = config->json};
    ok = engine && rf_input_images_admit(&images, rf_engine_status_get(engine).model, err) &&
         rf_cli_turn_run(&turn, engine, &chosen, err);
    if (ok && config->json)
        ok = print_json(&turn, err);

    rf_engine_close(engine);
    rf_cli_turn_free(&turn);
    rf_input_images_free(&images);
    rf_buf_free(&document);
    rf_buf_free(&question);
    return ok;
}
