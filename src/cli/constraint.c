#include "cli/constraint.h"

#include "base/document.h"
#include "base/macros.h"
#include "chat/grammar/grammar.h"
#include "os/file.h"

enum { MAX_OPTION_FILE_MIB = 16 };

bool rf_config_read_text(rf_config *config, const char *path, const char **text, rf_error *err)
{
    if (!path)
        return true;
    rf_buf bytes = {.max_bytes = MAX_OPTION_FILE_MIB * RF_MIB}, file = {0};
    bool ok = rf_file_read(path, &bytes, err) && rf_document_decode(&file, rf_buf_str(&bytes), path, err);
    *text = ok ? rf_arena_copy(&config->arena, rf_buf_str(&file), err).p : NULL;
    rf_buf_free(&bytes);
    rf_buf_free(&file);
    return *text != NULL;
}

static bool compiles(const rf_reply_rules *rules, rf_error *err)
{
    rf_grammar *grammar = rf_grammar_new(rules, err);
    bool ok = grammar != NULL;
    rf_grammar_free(grammar);
    return ok;
}

bool rf_config_load_constraint(rf_config *config, rf_error *err)
{
    rf_request_defaults *defaults = &config->server.defaults;
    if (!!defaults->grammar + !!defaults->schema + !!config->grammar_file + !!config->schema_file > 1)
        return rf_fail(err, RF_ERR_INPUT,
                       "give only one of --grammar, --grammar-file, --json-schema and --json-schema-file");
    if (!rf_config_read_text(config, config->grammar_file, &defaults->grammar, err) ||
        !rf_config_read_text(config, config->schema_file, &defaults->schema, err))
        return false;
    if (config->grammar_file && !*defaults->grammar)
        return rf_fail(err, RF_ERR_INPUT, "%s is empty; write a grammar in it, such as root ::= \"yes\" | \"no\"",
                       config->grammar_file);
    rf_reply_rules rules = {.gbnf = rf_cstr(defaults->grammar)};
    if (defaults->schema) {
        rules.schema = rf_defaults_schema(defaults, err);
        if (!rules.schema)
            return rf_fail_in(err, "%s", config->schema_file ? config->schema_file : "--json-schema");
    }
    /* An upstream has its own limits. */
    bool ok = !rf_grammar_needed(&rules) || config->upstreams.n || compiles(&rules, err);
    json_decref(rules.schema);
    return ok;
}
