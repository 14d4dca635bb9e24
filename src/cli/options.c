#include "cli/options.h"

#include "base/macros.h"
#include "os/pool.h"

#define AT(field) offsetof(rf_config, field)
#define SAMPLING(field) AT(server.defaults.sampling.field)

/* Sets of commands that share options. */
enum {
    TALK = RF_ASK | RF_CHAT,
    ANSWER = RF_SERVE | TALK,
    LOAD = ANSWER | RF_TUNE,
    FIT = LOAD | RF_MODELS,
    PLACE = FIT | RF_BENCH | RF_CHECK,
    SCORE = ANSWER | RF_COMPRESS | RF_TUNE,
    RUN = SCORE | RF_BENCH | RF_CHECK | RF_MODELS,
    CLIENT = RF_LAUNCH | RF_PS,
    MAX_TOKENS = 1 << 24,
};

static const rf_option_choice devices[] = {
    {"auto", RF_DEVICE_AUTO},  {"cpu", RF_DEVICE_CPU},       {"none", RF_DEVICE_CPU},       {"cuda", RF_DEVICE_CUDA},
    {"cuda0", RF_DEVICE_CUDA}, {"vulkan", RF_DEVICE_VULKAN}, {"vulkan0", RF_DEVICE_VULKAN}, {0}};
static const rf_option_choice kv_types[] = {{"auto", RF_KV_AUTO},
                                            {"f16", RF_KV_F16},
                                            {"q8_0", RF_KV_Q8_0},
                                            {"q4_0", RF_KV_Q4_0},
                                            {"tq3", RF_KV_TQ3},
                                            {"tq3_0", RF_KV_TQ3},
                                            {0}};
static const rf_option_choice precisions[] = {
    {"auto", RF_PRECISION_AUTO}, {"f16", RF_PRECISION_F16}, {"int8", RF_PRECISION_INT8}, {0}};
static const rf_option_choice modes[] = {
    {"auto", RF_COMPRESS_AUTO}, {"on", RF_COMPRESS_ON}, {"always", RF_COMPRESS_ON}, {"off", RF_COMPRESS_OFF}, {0}};
static const rf_option_choice background_modes[] = {
    {"auto", RF_BACKGROUND_AUTO}, {"on", RF_BACKGROUND_ON}, {"off", RF_BACKGROUND_OFF}, {0}};
static const rf_option_choice methods[] = {{"auto", RF_SPECULATE_AUTO},
                                           {"off", RF_SPECULATE_OFF},
                                           {"lookup", RF_SPECULATE_ONLY + RF_LOOKUP},
                                           {"draft", RF_SPECULATE_ONLY + RF_DRAFT_MODEL},
                                           {"mtp", RF_SPECULATE_ONLY + RF_MTP},
                                           {"dflash", RF_SPECULATE_ONLY + RF_DFLASH},
                                           {"dflash2", RF_SPECULATE_ONLY + RF_DFLASH2},
                                           {0}};
static const rf_option_choice file_types[] = {{"f16", RF_F16},   {"bf16", RF_BF16}, {"q8_0", RF_Q8_0},
                                              {"q4_0", RF_Q4_0}, {"q4_k", RF_Q4_K}, {0}};
static const rf_option_choice thinking_modes[] = {
    {"auto", RF_THINKING_AUTO}, {"on", RF_THINKING_ON}, {"off", RF_THINKING_OFF}, {0}};
static const rf_option_choice poolings[] = {
    {"auto", RF_POOLING_AUTO}, {"mean", RF_POOLING_MEAN}, {"cls", RF_POOLING_CLS},   {"last", RF_POOLING_LAST},
    {"max", RF_POOLING_MAX},   {"none", RF_POOLING_NONE}, {"rank", RF_POOLING_RANK}, {0}};
static const rf_option_choice llama_words[] = {{"on", 0}, {"off", 0}, {"auto", 0}, {"all", 0}, {0}};
static const rf_option_choice reasoning_formats[] = {
    {"deepseek", RF_REASONING_APART}, {"auto", RF_REASONING_APART}, {"none", RF_REASONING_INLINE}, {0}};
static const rf_option_choice split_modes[] = {
    {"layer", RF_SPLIT_LAYERS}, {"none", RF_SPLIT_NONE}, {"row", RF_SPLIT_LAYERS}, {"tensor", RF_SPLIT_LAYERS}, {0}};
static const rf_option_choice zero[] = {{"0", 0}, {0}}, one[] = {{"1", 0}, {0}}, minus_one[] = {{"-1", 0}, {0}};

#define IGNORED(spellings_, value_, why)                                            \
    {                                                                               \
        spellings_, value_, RF_SERVE, RF_OPT_IGNORED, .help = "Has no effect: " why \
    }
#define REFUSED(spellings_, neutral, remedy_)                                                    \
    {                                                                                            \
        spellings_, "VALUE", RF_SERVE, RF_OPT_IGNORED, .choices = (neutral), .remedy = (remedy_) \
    }
#define USE_FILTERS "use --temperature with --min-p, --top-p or --top-n-sigma"

/* clang-format off */
const rf_option rf_options[] = {
    {"--model -m -hf -hfr --hf-repo", "MODEL", LOAD | RF_BENCH, RF_OPT_TEXT, AT(engine.model), .required = RF_BENCH,
     .heading = "Models and settings",
     .help = "The model that answers: a name from `riffle models`, a GGUF file, a folder of safetensors, or "
             "OWNER/REPO[:QUANT] on huggingface.co. serve takes several, and the first is its default."},
    {"--hf-file -hff", "FILE", LOAD | RF_BENCH, RF_OPT_TEXT, AT(hf_file),
     .help = "The GGUF file to use in the first model's repository."},
    {"--hf-token -hft", "TOKEN", RF_SERVE, RF_OPT_TEXT, AT(hf_token), .is_secret = true,
     .help = "The token for huggingface.co, in place of $HF_TOKEN."},
    {"--offline", NULL, ANSWER, RF_OPT_SWITCH, AT(is_offline), .help = "Use only what is downloaded."},
    {"--yes -y", NULL, LOAD, RF_OPT_SWITCH, AT(yes), .help = "With no --model, download the best one without asking."},
    {"--yes -y", NULL, RF_RM, RF_OPT_SWITCH, AT(yes), .help = "Delete without asking."},
    {"--models-dir", "FOLDER", RF_SERVE, RF_OPT_TEXT, AT(models_dir), .help = "Serve the chat models in this folder."},
    {"--models-max", "N", RF_SERVE, RF_OPT_INT, AT(max_loaded), .initial = "4", .max = 1024,
     .help = "The most models loaded at once; 0 is as many as fit."},
    {"--keep-alive --sleep-idle-seconds", "TIME", RF_SERVE, RF_OPT_SECONDS, AT(keep_alive_s),
     .help = "Unload a model after this idle time, such as 90s or 2h; -1 is never. The default is 5m, but never for "
             "the only model or one that riffle chose."},
    {"--chat-template", "TEMPLATE", ANSWER, RF_OPT_TEXT, AT(engine.template_source),
     .help = "A Jinja template in place of the model's own, or chatml, llama3, gemma, granite, phi3, phi4, zephyr or "
             "command-r."},
    {"--chat-template-file", "FILE", ANSWER, RF_OPT_TEXT, AT(engine.template_file),
     .help = "The same, read from a file."},
    {"--ignore-self-test", NULL, ANSWER, RF_OPT_SWITCH, AT(engine.ignore_self_test),
     .help = "Use a model that fails its self-test."},
    {"--config", "FILE", FIT | SCORE | CLIENT | RF_CLEAR_CACHE, RF_OPT_TEXT, AT(config_path),
     .help = "A file of settings, or none. The default is $XDG_CONFIG_HOME/riffle/config.ini or "
             "~/.config/riffle/config.ini."},

    {"--file -f", "PATH...", TALK | RF_COMPRESS | RF_TUNE, RF_OPT_LIST, AT(files), .heading = "Input and output",
     .help = "Text files, PDFs, folders or images to read; may be repeated. With none, a pipe is read."},
    {"--encoding", "NAME", TALK | RF_COMPRESS | RF_TUNE, RF_OPT_TEXT, AT(encoding),
     .help = "The files' encoding, such as gbk. By default it is detected."},
    {"--system", "TEXT", TALK, RF_OPT_TEXT, AT(system), .help = "A system prompt."},
    {"--stop", "TEXT", TALK, RF_OPT_LIST, AT(stops), .help = "A stop string; may be repeated."},
    {"--json", NULL, RF_ASK | RF_BENCH | RF_MODELS | RF_TUNE | RF_PS, RF_OPT_SWITCH, AT(json),
     .help = "Print one JSON object."},

    {"--host", "ADDRESS", RF_SERVE | CLIENT, RF_OPT_TEXT, AT(server.host), .initial = "127.0.0.1", .heading = "Server",
     .help = "The server's address."},
    {"--port", "N", RF_SERVE | CLIENT, RF_OPT_INT, AT(server.port), .initial = "8080", .max = 65535,
     .help = "The server's port; 0 takes a free one."},
    {"--url", "URL", CLIENT, RF_OPT_TEXT, AT(url), .help = "The server's URL, in place of --host and --port."},
    {"--model -m", "NAME", RF_LAUNCH, RF_OPT_TEXT, AT(remote_model), .help = "Which of the server's models to use."},
    {"--alias -a", "NAME", RF_SERVE, RF_OPT_TEXT, AT(server.alias),
     .help = "The default model's names, separated by commas."},
    {"--tags", "TAGS", RF_SERVE, RF_OPT_TEXT, AT(server.tags),
     .help = "The default model's labels, separated by commas."},
    {"--api-key", "KEY", RF_SERVE | CLIENT, RF_OPT_LIST, AT(api_keys), .is_secret = true,
     .help = "A key that clients must send; may be repeated."},
    {"--api-key-file", "FILE", RF_SERVE, RF_OPT_TEXT, AT(api_key_file),
     .help = "A file of keys, one on each line; # begins a comment line."},
    {"--require-api-key", NULL, RF_SERVE, RF_OPT_SWITCH, AT(requires_api_key),
     .help = "Refuse to start without a key."},
    {"--no-api-key", NULL, RF_SERVE, RF_OPT_SWITCH, AT(waives_api_key),
     .help = "Override --require-api-key, which the container image sets."},
    {"--allow-origin", "ORIGIN", RF_SERVE, RF_OPT_LIST, AT(origins),
     .help = "A web origin, besides localhost, whose pages may call the API; may be repeated."},
    {"--cors-origins", "LIST", RF_SERVE, RF_OPT_TEXT, AT(cors_origins), .help = "Such origins, separated by commas."},
    {"--no-webui --no-ui", NULL, RF_SERVE, RF_OPT_SWITCH, AT(server.hides_dashboard),
     .help = "Do not serve the dashboard."},
    {"--no-slots", NULL, RF_SERVE, RF_OPT_SWITCH, AT(server.hides_slots), .help = "Do not serve /slots."},
    {"--log-prompts", NULL, RF_SERVE, RF_OPT_SWITCH, AT(server.log_prompts), .help = "Write requests to the log."},
    {"--verbose -v --log-verbose", NULL, RF_SERVE, RF_OPT_SWITCH, AT(server.is_verbose),
     .help = "Add __verbose.prompt to each chat reply that is not streamed."},
    {"--parallel -np", "N", RF_SERVE, RF_OPT_INT, AT(engine.n_parallel), .initial = "8", .min = 1, .max = 256,
     .has_auto = true, .help = "Requests that run at once."},
    {"--queue", "N", RF_SERVE, RF_OPT_INT, AT(engine.n_queued), .initial = "64", .max = 4096,
     .help = "Requests that may wait; more get a 429."},
    {"--request-ram", "SIZE", RF_SERVE, RF_OPT_BYTES, AT(server.request_ram_bytes), .initial = "768MiB",
     .help = "Host memory for all requests; further ones wait."},

    {"--upstream --prefill-upstream-base", "URL", RF_SERVE, RF_OPT_LIST, AT(upstreams), .heading = "Upstream",
     .help = "The /v1 URL of a server that answers instead of a local model. Repeat it for replicas."},
    {"--upstream-key --prefill-upstream-key", "KEY", RF_SERVE, RF_OPT_TEXT, AT(engine.upstream.key), .is_secret = true,
     .help = "The upstream's API key. The default is $RIFFLE_UPSTREAM_KEY."},
    {"--upstream-key-file", "FILE", RF_SERVE, RF_OPT_TEXT, AT(upstream_key_file),
     .help = "The same, read from a file."},
    {"--upstream-model --prefill-upstream-model", "NAME", RF_SERVE, RF_OPT_TEXT, AT(engine.upstream.model),
     .help = "The model to request, whichever one the client names."},
    {"--upstream-timeout", "SECONDS", RF_SERVE, RF_OPT_REAL, AT(engine.upstream.idle_timeout_s), .initial = "600",
     .min = 0.1, .max = 1e6, .help = "How long the upstream may be silent."},

    {"--max-tokens -n --predict --n-predict", "N", ANSWER, RF_OPT_INT, AT(server.defaults.max_tokens), .min = 1,
     .max = MAX_TOKENS, .has_auto = true, .heading = "Replies, unless a request says otherwise",
     .help = "The most tokens in a reply. By default, only the context limits it."},
    {"--reasoning -rea", "WHEN", ANSWER, RF_OPT_CHOICE, AT(server.defaults.thinking), .initial = "auto",
     .choices = thinking_modes, .help = "Whether the model thinks first; auto leaves it to the template."},
    {"--reasoning-budget", "N", ANSWER, RF_OPT_INT, AT(server.defaults.max_reasoning), .initial = "-1", .min = -1,
     .max = MAX_TOKENS, .help = "Close the reasoning after N tokens; -1 is never."},
    {"--reasoning-format", "FORMAT", RF_SERVE, RF_OPT_CHOICE, AT(server.defaults.reasoning_format),
     .initial = "deepseek", .choices = reasoning_formats,
     .help = "Where OpenAI's chat API has reasoning: in reasoning_content, or with none between <think> tags."},
    {"--chat-template-kwargs", "JSON", ANSWER, RF_OPT_TEXT, AT(server.defaults.template_kwargs),
     .help = "An object of variables for the chat template."},
    {"--grammar", "GBNF", ANSWER, RF_OPT_TEXT, AT(server.defaults.grammar),
     .help = "A grammar for replies to requests that have no format or tools."},
    {"--grammar-file", "FILE", ANSWER, RF_OPT_TEXT, AT(grammar_file), .help = "The same, read from a file."},
    {"--json-schema -j", "JSON", ANSWER, RF_OPT_TEXT, AT(server.defaults.schema),
     .help = "A JSON schema for such replies."},
    {"--json-schema-file -jf", "FILE", ANSWER, RF_OPT_TEXT, AT(schema_file), .help = "The same, read from a file."},
    {"--prefill-assistant", NULL, RF_SERVE, RF_OPT_SWITCH, AT(server.defaults.continues_assistant),
     .help = "In OpenAI's chat API, continue a final assistant message."},
    {"--ignore-eos", NULL, RF_SERVE, RF_OPT_SWITCH, AT(server.defaults.ignore_eos),
     .help = "Go on past the end token."},

    {"--temperature --temp", "T", ANSWER, RF_OPT_REAL, SAMPLING(temperature), .max = 100,
     .heading = "Sampling, in place of the model's own defaults", .help = "The temperature; 0 is greedy."},
    {"--top-k", "N", ANSWER, RF_OPT_INT, SAMPLING(top_k), .min = -1, .max = MAX_TOKENS,
     .help = "Keep the N likeliest tokens; 0 is all."},
    {"--top-p", "P", ANSWER, RF_OPT_REAL, SAMPLING(top_p), .max = 1,
     .help = "Keep the likeliest tokens that add up to P."},
    {"--min-p", "P", ANSWER, RF_OPT_REAL, SAMPLING(min_p), .max = 1,
     .help = "Keep tokens at least P times as likely as the best."},
    {"--top-n-sigma --top-nsigma", "X", ANSWER, RF_OPT_REAL, SAMPLING(top_n_sigma), .min = -1, .max = 100,
     .help = "Keep logits within X standard deviations of the best; -1 is all."},
    {"--repeat-penalty", "X", ANSWER, RF_OPT_REAL, SAMPLING(repeat_penalty), .min = 0.01, .max = 100,
     .help = "Above 1, discourages recent tokens."},
    {"--repeat-last-n", "N", ANSWER, RF_OPT_INT, SAMPLING(repeat_window), .min = -1, .max = MAX_TOKENS,
     .help = "Tokens that count as recent; -1 is all."},
    {"--presence-penalty", "X", ANSWER, RF_OPT_REAL, SAMPLING(presence_penalty), .min = -2, .max = 2,
     .help = "Subtracted from the logit of each token in the reply so far."},
    {"--frequency-penalty", "X", ANSWER, RF_OPT_REAL, SAMPLING(frequency_penalty), .min = -2, .max = 2,
     .help = "The same, for each occurrence."},
    {"--xtc-probability", "P", ANSWER, RF_OPT_REAL, SAMPLING(xtc_probability), .max = 1,
     .help = "How often XTC excludes the likeliest tokens."},
    {"--xtc-threshold", "P", ANSWER, RF_OPT_REAL, SAMPLING(xtc_threshold), .max = 1,
     .help = "Of the tokens this likely, XTC keeps only the least likely."},
    {"--dry-multiplier", "X", ANSWER, RF_OPT_REAL, SAMPLING(dry_multiplier), .max = 1000,
     .help = "DRY's penalty on continuing a repetition; 0 is off."},
    {"--dry-base", "X", ANSWER, RF_OPT_REAL, SAMPLING(dry_base), .max = 1000,
     .help = "DRY's growth with each further token."},
    {"--dry-allowed-length", "N", ANSWER, RF_OPT_INT, SAMPLING(dry_allowed_length), .max = MAX_TOKENS,
     .help = "Tokens that may repeat before DRY applies."},
    {"--dry-penalty-last-n", "N", ANSWER, RF_OPT_INT, SAMPLING(dry_window), .min = -1, .max = MAX_TOKENS,
     .help = "Tokens that DRY searches; -1 is all."},
    {"--dry-sequence-breaker", "TEXT", ANSWER, RF_OPT_LIST, AT(dry_breakers),
     .help = "Text that ends a repetition, in place of newline, colon, double quote and asterisk; may be repeated, "
             "or be none."},
    {"--seed -s", "N", ANSWER, RF_OPT_SEED, AT(server.defaults.sampling), .max = 1e15, .has_auto = true,
     .help = "Makes sampling repeatable."},

    {"--compress --prefill-compression", "WHEN", ANSWER, RF_OPT_CHOICE, AT(engine.plan.mode), .initial = "auto",
     .choices = modes, .heading = "Compression", .help = "Whether long prompts are compressed."},
    {"--keep --prefill-keep-ratio", "SHARE", ANSWER | RF_COMPRESS, RF_OPT_REAL, AT(engine.plan.keep), .min = 0.001,
     .max = 1, .help = "Keep this share of a long text. Without it, the evidence decides."},
    {"--prefill-curve", "TOKENS:KEEP...", ANSWER, RF_OPT_CURVE, AT(engine.plan.curve),
     .help = "Keep a share that depends on the text's length."},
    {"--prefill-threshold", "N", ANSWER, RF_OPT_INT, AT(engine.plan.min_tokens), .initial = "3000", .max = MAX_TOKENS,
     .help = "The fewest new tokens that auto compresses."},
    {"--min-saving", "SECONDS", ANSWER, RF_OPT_REAL, AT(engine.plan.min_saving), .initial = "2", .max = 1e6,
     .help = "The least time that auto must save on a prompt that fits."},
    {"--max-prompt", "N", ANSWER, RF_OPT_INT, AT(engine.plan.max_prompt), .initial = "4194304", .min = 1,
     .max = MAX_TOKENS, .help = "The most tokens in a prompt before it is compressed."},
    {"--compress-tools", NULL, RF_SERVE, RF_OPT_SWITCH, AT(engine.plan.tool_results),
     .help = "Let auto compress conversations with tools."},
    {"--fail-closed", NULL, ANSWER, RF_OPT_SWITCH, AT(engine.plan.strict),
     .help = "When scoring fails, give an error instead of a full prefill."},
    {"--drafter -md --model-draft --spec-draft-model -hfd --prefill-drafter", "MODEL", SCORE | RF_BENCH, RF_OPT_MODEL,
     AT(engine.drafter), .initial = "HuggingFaceTB/SmolLM2-135M-Instruct",
     .help = "The scoring model for long prompts: a small model, another riffle's URL, or none. With the main "
             "model's vocabulary, it also drafts for speculation. A catalog model brings its own, and the default is "
             "used only when it saves time."},
    {"--reranker", "MODEL", SCORE, RF_OPT_MODEL, AT(engine.reranker), .initial = "cross-encoder/ms-marco-MiniLM-L6-v2",
     .help = "The cross-encoder that also scores long prompts, or none."},
    {"--multilingual-reranker", "MODEL", SCORE, RF_OPT_MODEL, AT(engine.multilingual_reranker),
     .initial = "cross-encoder/mmarco-mMiniLMv2-L12-H384-v1",
     .help = "The reranker for text that is not English, or none."},
    {"--prefill-skip-park", NULL, ANSWER, RF_OPT_SWITCH, AT(engine.skip_park),
     .help = "Keep the scoring model on the GPU even when memory is short."},
    {"--background-prefill", "MODE", RF_SERVE | RF_CHAT, RF_OPT_CHOICE, AT(engine.background_prefill),
     .choices = background_modes, .initial = "auto",
     .help = "While idle, prefill a compressed conversation whole; auto is on for a GPU."},
    {"--trace", "FILE", ANSWER | RF_COMPRESS, RF_OPT_TEXT, AT(engine.plan.trace),
     .help = "Append each scoring, text included, to this file."},
    {"--replay", "FILE", RF_COMPRESS, RF_OPT_TEXT, AT(replay), .help = "Select again from a trace, with no model."},
    {"--jsonl", NULL, RF_COMPRESS, RF_OPT_SWITCH, AT(jsonl),
     .help = "Read lines of {id, document, question, keep} and write lines of {id, kept}."},
    {"--explain", NULL, RF_COMPRESS, RF_OPT_SWITCH, AT(explain), .help = "Show what is dropped too, with the scores."},
    {"--html", "FILE", RF_COMPRESS, RF_OPT_TEXT, AT(html), .help = "Write the explanation as a web page."},

    {"--speculate", "METHOD", ANSWER | RF_BENCH | RF_TUNE, RF_OPT_CHOICE, AT(engine.speculation.mode),
     .choices = methods, .heading = "Speculative decoding",
     .help = "The method of drafting. The default is auto, or off for bench."},
    {"--draft-head", "MODEL", ANSWER | RF_BENCH | RF_TUNE, RF_OPT_TEXT, AT(engine.speculation.head),
     .help = "A DFlash, DFlash2 or MTP checkpoint. A built-in MTP head needs no flag."},
    {"--draft-width", "N", ANSWER | RF_BENCH, RF_OPT_INT, AT(engine.speculation.draft_length), .initial = "0",
     .max = RF_MAX_DRAFT_TOKENS, .help = "Draft tokens in a step; 0 chooses at each step."},

    {"--embedding-model", "MODEL", RF_SERVE, RF_OPT_MODEL, AT(engine.embedding.model),
     .heading = "Embeddings and reranking",
     .help = "The model for /v1/embeddings. Without --model or --upstream, it is the only one."},
    {"--embedding-context", "N", RF_SERVE, RF_OPT_INT, AT(engine.embedding.embedder.n_context), .min = 4,
     .max = 1 << 17, .help = "The most tokens in an input. By default the model's own length, up to 4096."},
    {"--pooling", "TYPE", RF_SERVE, RF_OPT_CHOICE, AT(engine.embedding.embedder.pooling), .initial = "auto",
     .choices = poolings, .help = "How token states become an embedding."},
    {"--auto-truncate", NULL, RF_SERVE, RF_OPT_SWITCH, AT(engine.embedding.truncates),
     .help = "Truncate a long input and mark it, rather than refuse it."},
    {"--embeddings --embedding", NULL, RF_SERVE, RF_OPT_SWITCH, AT(model_embeds),
     .help = "Use --model and --context for the embedding model."},
    {"--reranking --rerank", NULL, RF_SERVE, RF_OPT_SWITCH, AT(model_reranks), .help = "Use --model as the reranker."},

    {"--mmproj -mm", "FILE", LOAD, RF_OPT_TEXT, AT(engine.vision.mmproj), .heading = "Images",
     .help = "A GGUF model's vision encoder, if not its repository's own."},
    {"--no-mmproj", NULL, LOAD, RF_OPT_SWITCH, AT(engine.vision.is_off),
     .help = "Refuse images, and keep no memory for them."},
    {"--image-max-tokens", "N", LOAD, RF_OPT_INT, AT(engine.vision.max_tokens), .initial = "2048", .min = 1,
     .max = 16384, .help = "Scale a larger image down to this many tokens of 32 x 32 pixels."},
    {"--image-min-tokens", "N", LOAD, RF_OPT_INT, AT(engine.vision.min_tokens), .min = 1, .max = 16384,
     .help = "Scale a smaller image up. The default is the model's own, or 64."},

    {"--device -dev", "DEVICE", RUN, RF_OPT_CHOICE, AT(engine.device), .initial = "auto", .choices = devices,
     .heading = "Devices and memory",
     .help = "Where models run: auto tries CUDA, a Vulkan GPU, then the CPU. riffle --list-devices shows them."},
    {"--threads -t", "N", RUN | RF_CONVERT, RF_OPT_INT, AT(engine.n_threads), .initial = "0", .max = RF_MAX_THREADS,
     .has_auto = true, .help = "CPU threads; 0 is one for each core."},
    {"--context -c --ctx-size --max-ctx", "N", FIT, RF_OPT_INT, AT(engine.n_context), .initial = "0", .max = MAX_TOKENS,
     .help = "Tokens of prompt and reply together; 0 is the most that fit."},
    {"--cache-type-k -ctk", "TYPE", FIT | RF_BENCH, RF_OPT_CHOICE, AT(engine.k_type), .initial = "auto",
     .choices = kv_types,
     .help = "The type of keys in the KV cache. If both types are auto, they are q8_0 where f16 would shorten the "
             "context."},
    {"--cache-type-v -ctv", "TYPE", FIT | RF_BENCH, RF_OPT_CHOICE, AT(engine.v_type), .initial = "auto",
     .choices = kv_types, .help = "The type of values in the KV cache."},
    {"--vram", "SIZE", PLACE, RF_OPT_BYTES, AT(engine.vram_bytes),
     .help = "The most memory to use on each GPU, such as 22GiB."},
    {"--gpu-layers -ngl --n-gpu-layers", "N", PLACE, RF_OPT_TEXT, AT(gpu_layers),
     .help = "Layers with their weights on a GPU, counting the output head; or all. By default, as many as fit."},
    {"--n-cpu-moe -ncmoe", "N", PLACE, RF_OPT_INT, AT(engine.placement.n_cpu_moe_layers), .max = RF_MAX_LAYERS,
     .help = "Keep the experts of the first N layers in host memory."},
    {"--cpu-moe -cmoe", NULL, PLACE, RF_OPT_SWITCH, AT(engine.placement.has_cpu_moe),
     .help = "The same for all layers."},
    {"--tensor-split -ts", "SHARES", PLACE, RF_OPT_TEXT, AT(tensor_split),
     .help = "Each GPU's share of the layers, such as 3,1. By default, further GPUs are used only if needed."},
    {"--main-gpu -mg", "N", PLACE, RF_OPT_TEXT, AT(main_gpu),
     .help = "The first GPU to use, from 0. By default, the one with the most free memory."},
    {"--split-mode -sm", "MODE", PLACE, RF_OPT_CHOICE, AT(engine.split_mode), .initial = "layer",
     .choices = split_modes, .help = "With none, only the main GPU is used; the others split by layers."},
    {"--prefill-precision", "TYPE", LOAD | RF_BENCH, RF_OPT_CHOICE, AT(engine.approximations.precision),
     .initial = "auto", .choices = precisions,
     .help = "The type of an NVIDIA GPU's prefill; auto is int8, except for small models."},
    {"--prefill-fp8", NULL, LOAD | RF_BENCH, RF_OPT_SWITCH, AT(prefill_fp8),
     .help = "The same as --prefill-precision int8."},
    {"--prefill-sparse", "ALPHA", LOAD | RF_BENCH, RF_OPT_REAL, AT(engine.approximations.sparse), .initial = "0",
     .max = 1,
     .help = "In long prefills on a GPU, skip blocks whose attention is below this share of the largest block's."},

    {"--cache-dir", "FOLDER", SCORE | RF_CLEAR_CACHE | RF_MODELS, RF_OPT_TEXT, AT(engine.cache_dir), .heading = "Cache",
     .help = "Where all but downloads is stored. The default is $XDG_CACHE_HOME/riffle or ~/.cache/riffle."},
    {"--cache-ram", "SIZE", RF_SERVE, RF_OPT_BYTES, AT(engine.cache_ram_bytes), .initial = "4GiB",
     .help = "Host memory for the prompt cache."},
    {"--cache-disk", "SIZE", RF_SERVE, RF_OPT_BYTES, AT(engine.cache_disk_bytes), .initial = "16GiB",
     .help = "Disk space for the prompt cache, which survives a restart and contains prompts; 0 turns it off."},

    {"--type", "TYPE", RF_CONVERT, RF_OPT_CHOICE, AT(type), .initial = "q8_0", .choices = file_types,
     .heading = "Converting and measuring", .help = "The type of the weights."},
    {"--prompt", "N", RF_BENCH, RF_OPT_INT, AT(n_prompt), .initial = "512", .max = MAX_TOKENS,
     .help = "Tokens to prefill."},
    {"--generate", "N", RF_BENCH, RF_OPT_INT, AT(n_generate), .initial = "64", .max = MAX_TOKENS,
     .help = "Tokens to decode."},
    {"--repeat", "N", RF_BENCH, RF_OPT_INT, AT(n_repeats), .initial = "1", .min = 1, .max = 100,
     .help = "Runs to take the median of."},

    {"-ngld --gpu-layers-draft --spec-draft-ngl "
     "-fit --fit -fitc --fit-ctx -kvo --kv-offload -nkvo --no-kv-offload --no-op-offload --no-host", NULL, RF_SERVE, RF_OPT_IGNORED,
     .choices = llama_words, .heading = "llama-server's flags that cannot change a reply",
     .help = "Has no effect: riffle fits the model to the memory, and keeps the KV cache on the GPU."},
    IGNORED("-ot --override-tensor -fitt --fit-target -devd --device-draft", "VALUE",
            "--device and --vram decide where the model is."),
    {"-fa --flash-attn", NULL, RF_SERVE, RF_OPT_IGNORED, .choices = llama_words,
     .help = "Has no effect: flash attention is always on."},
    IGNORED("--jinja --no-jinja", NULL, "the model's Jinja template is always used."),
    IGNORED("--metrics --slots --props --webui --ui -cb --cont-batching --cache-prompt -kvu --kv-unified --no-context-shift "
            "--no-prefill-assistant --models-autoload", NULL, "that is how riffle works by default."),
    IGNORED("--batch-size -b --ubatch-size -ub -tb --threads-batch --threads-http -td --threads-draft -C --cpu-mask -Cr --cpu-range "
            "--cpu-strict --prio --poll --numa", "VALUE", "riffle sizes its own batches and places its own threads."),
    IGNORED("--mmap --no-mmap --mlock -dio --direct-io --no-direct-io --repack --no-repack --warmup --no-warmup --check-tensors -nocb "
            "--no-cont-batching -bs --backend-sampling --swa-full --no-kv-unified --no-cache-prompt --no-cache-idle-slots", NULL,
            "riffle chooses how to load, batch and cache."),
    IGNORED("-cram --cache-reuse -ctxcp --ctx-checkpoints --swa-checkpoints --checkpoint-min-step -dt --defrag-thold -sps "
            "--slot-prompt-similarity --slot-save-path -lm --load-mode", "VALUE", "--cache-ram and --cache-disk size riffle's cache."),
    IGNORED("--spec-type --spec-draft-n-max --spec-draft-n-min --spec-draft-p-min --draft --draft-max --draft-min --draft-p-min -cd "
            "--ctx-size-draft -ctkd -ctvd", "VALUE", "--speculate and --draft-width control speculation."),
    IGNORED("--mirostat-lr --mirostat-ent --dynatemp-exp --adaptive-decay", "X", "riffle lacks that sampler."),
    IGNORED("--timeout -to --sse-ping-interval", "SECONDS", "a reply has no time limit, and a stream has heartbeats."),
    {"-lv --verbosity --log-verbosity --log-disable --log-colors --log-prefix --log-timestamps --perf "
     "--no-perf", NULL, RF_SERVE, RF_OPT_IGNORED, .choices = llama_words,
     .help = "Has no effect: the log has one form, to which --log-prompts adds requests."},
    IGNORED("--log-file", "FILE", "the log goes to standard error."),
    IGNORED("--path --webui-config --webui-config-file", "VALUE", "riffle has its own dashboard."),

    /* Those that would change a reply, or who can reach the server */
    REFUSED("--lora --lora-scaled --control-vector --control-vector-scaled", NULL, "merge it into the model's weights"),
    REFUSED("--rope-scaling --rope-scale --rope-freq-base --rope-freq-scale --yarn-orig-ctx --yarn-ext-factor --yarn-attn-factor "
            "--yarn-beta-slow --yarn-beta-fast --override-kv", NULL, "riffle follows the model's files, so change it there"),
    REFUSED("--mirostat --dynatemp-range", zero, USE_FILTERS),
    REFUSED("--typical --typical-p", one, USE_FILTERS),
    REFUSED("--adaptive-target", minus_one, USE_FILTERS),
    REFUSED("--samplers --sampler-seq --sampling-seq", NULL, "the samplers' order is fixed, so leave it out, and turn each off by its own flag"),
    REFUSED("-l --logit-bias -r --reverse-prompt", NULL, "send logit_bias or stop in the request"),
    REFUSED("--context-shift", NULL, "leave it out: a reply ends when the context is full, and a long chat is compressed"),
    REFUSED("-sp --special --spm-infill --skip-chat-parsing --reasoning-budget-message", NULL, "leave it out"),
    REFUSED("--reasoning-preserve --no-reasoning-preserve", NULL, "set the template's own variable with --chat-template-kwargs"),
    REFUSED("-mmu --mmproj-url", NULL, "download the file, and give its path to --mmproj"),
    REFUSED("--media-path", NULL, "riffle opens no file that a request names, so send images in base64"),
    REFUSED("-mu --model-url -dr --docker-repo", NULL, "download the file, and give its path to --model"),
    REFUSED("--ssl-key-file --ssl-cert-file --api-prefix", NULL, "put a reverse proxy in front of riffle"),
    REFUSED("--models-preset --no-models-autoload", NULL, "list the models and their settings in the --config file"),
    REFUSED("--rpc", NULL, "run llama-server, and put riffle in front of it with --upstream"),
    REFUSED("--tools -ag --agent --mcp-servers-config --mcp-servers-json --ui-mcp-proxy --webui-mcp-proxy", NULL,
            "riffle runs no tools, so run them in the client"),
};
/* clang-format on */

const size_t rf_n_options = RF_COUNT(rf_options);
