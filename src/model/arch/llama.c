/* llama.c: Llama and the many models that share its architecture, such as SmolLM2. It is the plain transformer. */
#include "model/arch/arch.h"

const rf_arch rf_arch_llama = {
    .name = "llama",
    .model_types = {"llama"},
    .settings = {rf_dense_settings},
    .has_rope_table = true,
    .gguf_permutes_qk = true,
    /* SmolLM2's settings are only on its model card. */
    .sampling = RF_RECOMMENDED(0.2, 0.9, RF_UNSET),
    .makers_mark = "named SmolLM",
};
