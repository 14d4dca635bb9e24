#include "os/random.h"

#ifdef _WIN32
#include "os/windows/win32.h"

#include <bcrypt.h>
#else
#include <sys/random.h>
#include <unistd.h>
#endif

#include "os/clock.h"

uint64_t rf_system_random(void)
{
    uint64_t bits;
#ifdef _WIN32
    if (BCryptGenRandom(NULL, (UCHAR *)&bits, sizeof bits, BCRYPT_USE_SYSTEM_PREFERRED_RNG) == 0)
        return bits;
#else
    if (getentropy(&bits, sizeof bits) == 0)
        return bits;
#endif
    return (uint64_t)(rf_now_ms() * 1e6);
}
