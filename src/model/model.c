#include "model/model.h"

#include "model/arch/arch.h"
#include "model/load/fingerprint.h"
#include "model/vision/vision.h"

bool rf_model_set_template(rf_model *model, rf_str source, rf_error *err)
{
    if (!rf_str_trim(source).n)
        return rf_fail(err, RF_ERR_INPUT, "the chat template is empty; give one in Jinja");
    rf_str copy = rf_arena_copy(&model->checkpoint->tensor_file.arena, source, err);
    rf_template *tpl = copy.p ? rf_template_new(copy, model->tokenizer, model->bos, model->eos, err) : NULL;
    if (!tpl)
        return false;
    rf_template_free(model->tpl);
    model->tpl = tpl;
    model->template_source = copy;
    model->template_problem = (rf_error){0};
    return true;
}

void rf_model_resolve_sampling(const rf_model *model, bool thinks, rf_sampling *sampling, rf_sampling_source *sources)
{
    const rf_arch *arch = model->config.arch;
    const rf_sampling *family = thinks && arch->thinking_sampling ? arch->thinking_sampling : arch->sampling;
    if (arch->makers_mark && rf_str_find(model->template_source, rf_cstr(arch->makers_mark), 0) == RF_NOT_FOUND)
        family = NULL;
    rf_sampling_resolve(sampling, &model->sampling, family, sources);
}

/* A model whose template is missing or broken can still complete text and score prompts. */
static bool load_template(rf_model *model, rf_str source, rf_error *err)
{
    if (!source.n)
        rf_error_set(&model->template_problem, RF_ERR_UNSUPPORTED,
                     "%s has no chat template; use its instruct version, or give one with --chat-template-file",
                     model->name);
    else if (!rf_model_set_template(model, source, &model->template_problem))
        rf_error_prefix(&model->template_problem, "the chat template of %s", model->name);
    if (model->template_problem.code == RF_ERR_MEMORY)
        return rf_fail_memory(err);
    return true;
}

static bool open_into(rf_model *model, const char *path, bool is_base, rf_arena *arena, rf_error *err)
{
    rf_tokenizer_config tokenizer_config;
    if (!(model->checkpoint = rf_checkpoint_open(path, is_base, &tokenizer_config, arena, err)))
        return false;
    if (!(model->tokenizer = rf_tokenizer_new(&tokenizer_config.vocab, err)))
        return rf_fail_in(err, "%s", path);
    memcpy(model->name, model->checkpoint->name, sizeof model->name);
    model->config = model->checkpoint->config;
    model->fingerprint = rf_checkpoint_fingerprint(model->checkpoint);
    model->bos = tokenizer_config.vocab.bos;
    model->eos = tokenizer_config.vocab.eos;
    memcpy(model->stop_tokens, tokenizer_config.stop_tokens, sizeof model->stop_tokens);
    model->n_stop_tokens = tokenizer_config.n_stop_tokens;
    model->sampling = tokenizer_config.sampling;
    bool ok = load_template(model, tokenizer_config.template_source, err);
    rf_checkpoint_release(model->checkpoint);
    return ok;
}

static rf_model *open_model(const char *path, bool is_base, rf_error *err)
{
    rf_arena arena = {0};
    rf_model *model = rf_alloc(1, sizeof *model, err);
    if (model && !open_into(model, path, is_base, &arena, err)) {
        rf_model_close(model);
        model = NULL;
    }
    rf_arena_free(&arena);
    return model;
}

rf_model *rf_model_open(const char *path, rf_error *err)
{
    return open_model(path, false, err);
}

rf_model *rf_model_open_base(const char *path, rf_error *err)
{
    return open_model(path, true, err);
}

void rf_model_close(rf_model *model)
{
    if (!model)
        return;
    rf_model_park(model);
    for (int kind = 0; kind < RF_N_HEAD_KINDS; kind++)
        rf_model_close(model->draft_heads[kind]);
    rf_vision_free(model->vision);
    rf_template_free(model->tpl);
    rf_tokenizer_free(model->tokenizer);
    rf_checkpoint_close(model->checkpoint);
    free(model);
}
