/* env.h: the environment, which riffle reads only to follow other programs' conventions. */
#pragma once

#include <stdlib.h>

/* The variable's value, or NULL if it is unset or empty. */
static inline const char *rf_env(const char *name)
{
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

/* The user's home folder, or NULL. Python, and so huggingface_hub, reads the same variables. */
static inline const char *rf_home_folder(void)
{
#ifdef _WIN32
    return rf_env("USERPROFILE");
#else
    return rf_env("HOME");
#endif
}

static inline const char *rf_temporary_folder(void)
{
#ifdef _WIN32
    return rf_env("TEMP") ? rf_env("TEMP") : ".";
#else
    return rf_env("TMPDIR") ? rf_env("TMPDIR") : "/tmp";
#endif
}
