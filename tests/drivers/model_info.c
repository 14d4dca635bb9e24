/* model_info MODEL: resolves and opens a model as the commands do, and prints what was read as JSON. */
#include <stdio.h>

#include "hub/hub.h"
#include "model/model.h"

static json_t *describe(const rf_model *model, const char *path)
{
    char fingerprint[20];
    snprintf(fingerprint, sizeof fingerprint, "%016llx", (unsigned long long)model->fingerprint);
    json_t *stops = json_array();
    for (int i = 0; i < model->n_stop_tokens; i++)
        json_array_append_new(stops, rf_json_string(rf_token_text(model->tokenizer, model->stop_tokens[i])));
    return json_pack("{ss ss ss ss si si so so ss}", "path", path, "name", model->name, "fingerprint", fingerprint,
                     "arch", rf_arch_name(model->config.arch), "n_layers", model->config.n_layers, "bos",
                     rf_tokenizer_bos(model->tokenizer), "stops", stops, "template",
                     rf_json_string(model->template_source), "template_problem", model->template_problem.message);
}

int main(int argc, char **argv)
{
    if (argc != 2)
        return 2;
    rf_error err;
    rf_path path;
    rf_model *model = rf_hub_resolve(argv[1], &path, &err) ? rf_model_open(path.text, &err) : NULL;
    if (!model) {
        fprintf(stderr, "%s\n", err.message);
        return 1;
    }
    json_t *description = describe(model, path.text);
    json_dumpf(description, stdout, 0);
    json_decref(description);
    rf_model_close(model);
    return 0;
}
