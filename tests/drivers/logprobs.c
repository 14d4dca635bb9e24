/* logprobs MODEL [device=cpu|ref|cuda|vulkan] [threads=1] [k=f16] [v=f16] [step=512] [quantise=0]
 *                [precision=f16|auto|int8] [sparse=0] [geforce=0]
 *                [host_layers=0] [host_experts=0] [host_ffn=0] [first_stage=0]
 *
 * `first_stage` is how many layers a second back end of the same device runs.
 * Each line of input is token ids. A line of output has the log probability of each after the first. */
#include <stdio.h>

#include "backend/kv_codec.h"
#include "base/buf.h"
#include "model/tools/perplexity.h"
#include "support/rig.h"

static const char *setting(char **words, const char *prefix, const char *initial)
{
    for (; *words; words++)
        if (rf_str_starts(rf_cstr(*words), prefix))
            return *words + strlen(prefix);
    return initial;
}

static int number(const char *text)
{
    return (int)strtol(text, NULL, 10);
}

static bool find_kv_type(rf_kv_type *type, const char *name, rf_error *err)
{
    for (*type = RF_KV_F16; *type < RF_KV_TYPE_LIMIT; ++*type)
        if (strcmp(rf_kv_type_name(*type), name) == 0)
            return true;
    return rf_fail(err, RF_ERR_INPUT, "%s is not a type of cache", name);
}

static rf_precision precision_of(const char *name)
{
    if (strcmp(name, "auto") == 0)
        return RF_PRECISION_AUTO;
    return strcmp(name, "int8") == 0 ? RF_PRECISION_INT8 : RF_PRECISION_F16;
}

static rf_backend *open_backend(const char *name, int n_threads, rf_error *err)
{
    if (strcmp(name, "ref") == 0)
        return rf_ref_open(err);
    if (strcmp(name, "vulkan") == 0)
        return rf_backend_open(RF_DEVICE_VULKAN, n_threads, err);
    return rf_backend_open(strcmp(name, "cuda") == 0 ? RF_DEVICE_CUDA : RF_DEVICE_CPU, n_threads, err);
}

static bool answer(const rf_model *model, rf_eval_options reading, char *line, rf_error *err)
{
    rf_tokens tokens = {0};
    bool ok = true;
    for (char *word = strtok(line, " \n"); ok && word; word = strtok(NULL, " \n"))
        ok = number(word) >= 0 && number(word) < model->config.n_vocab
                 ? rf_array_push(&tokens, number(word), err)
                 : rf_fail(err, RF_ERR_INPUT, "%s is not a token", word);
    float *log_probs = ok ? rf_alloc(tokens.n + 1, sizeof *log_probs, err) : NULL;
    ok = log_probs && rf_text_log_probs(model, tokens.items, (int)tokens.n, reading, log_probs, err);
    for (size_t i = 0; ok && i + 1 < tokens.n; i++)
        printf("%.9g ", log_probs[i]);
    putchar('\n');
    free(log_probs);
    free(tokens.items);
    return ok;
}

/* Opens the back ends that the placement needs besides `be`. */
static bool split_model(rf_placement *placement, rf_backend *be, const rf_model *model, char **words, rf_error *err)
{
    int n_threads = number(setting(words, "threads=", "1")), n_first = number(setting(words, "first_stage=", "0"));
    placement->n_host_layers = number(setting(words, "host_layers=", "0"));
    placement->n_host_experts = number(setting(words, "host_experts=", "0"));
    placement->n_host_ffn_parts = number(setting(words, "host_ffn=", "0"));
    if (n_first) {
        placement->stages[0] = (rf_stage){open_backend(setting(words, "device=", "cpu"), n_threads, err), n_first};
        placement->stages[1] = (rf_stage){be, model->config.n_layers};
        placement->n_stages = 2;
        if (!placement->stages[0].be)
            return false;
    }
    if (!n_first && !rf_has_host_matrices(placement))
        return true;
    placement->host = rf_cpu_open(n_threads, NULL, err);
    return placement->host != NULL;
}

int main(int argc, char **argv)
{
    if (argc < 2)
        return 2;
    rf_error err;
    char **words = argv + 2, *line = NULL;
    rf_eval_options reading = {.step_tokens = number(setting(words, "step=", "512"))};
    rf_placement placement = {.quantise = number(setting(words, "quantise=", "0"))};
    rf_backend *be = open_backend(setting(words, "device=", "cpu"), number(setting(words, "threads=", "1")), &err);
    if (be) {
        rf_approximations approximations = {precision_of(setting(words, "precision=", "f16")),
                                            strtod(setting(words, "sparse=", "0"), NULL)};
        rf_backend_enable_approximations(be, approximations);
        rf_act_as_small_gpu(be, number(setting(words, "geforce=", "0")));
    }
    rf_model *model = be ? rf_model_open(argv[1], &err) : NULL;
    bool ok = model && find_kv_type(&reading.k_type, setting(words, "k=", "f16"), &err) &&
              find_kv_type(&reading.v_type, setting(words, "v=", "f16"), &err) &&
              split_model(&placement, be, model, words, &err) && rf_model_place(model, be, placement, &err);
    for (size_t capacity = 0; ok && getline(&line, &capacity, stdin) > 0;)
        ok = answer(model, reading, line, &err);
    if (!ok)
        fprintf(stderr, "%s\n", err.message);
    free(line);
    rf_model_close(model);
    rf_backend *opened[] = {be, placement.stages[0].be, placement.host};
    for (size_t i = 0; i < sizeof opened / sizeof *opened; i++)
        if (opened[i])
            opened[i]->close(opened[i]);
    return !ok;
}
