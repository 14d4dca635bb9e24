#include "os/exec.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

bool rf_env_set(const char *name, const char *value, rf_error *err)
{
    return (value ? setenv(name, value, 1) : unsetenv(name)) == 0 || rf_fail_memory(err);
}

bool rf_exec(const char *const *arguments, rf_error *err)
{
    signal(SIGXFSZ, SIG_DFL); /* main ignores it, and that would be inherited */
    execvp(arguments[0], (char *const *)arguments);
    if (errno == ENOENT)
        return rf_fail(err, RF_ERR_UNSUPPORTED, "%s is not on the PATH", arguments[0]);
    return rf_fail(err, RF_ERR_IO, "cannot run %s: %s; check its installation", arguments[0], strerror(errno));
}
