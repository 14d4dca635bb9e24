#include "os/machine.h"

#include <math.h>

#include "base/macros.h"
#include "os/windows/win32.h"

#include <psapi.h>

static int count_cores(void)
{
    DWORD n_bytes = 0;
    GetLogicalProcessorInformationEx(RelationProcessorCore, NULL, &n_bytes);
    char *records = malloc(n_bytes);
    int n_cores = 0;
    if (records && GetLogicalProcessorInformationEx(RelationProcessorCore, (void *)records, &n_bytes))
        for (DWORD at = 0; at < n_bytes; at += ((SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX *)(records + at))->Size)
            n_cores++;
    free(records);
    return n_cores ? n_cores : rf_machine_threads();
}

int rf_machine_cores(void)
{
    int n_cores = count_cores();
    DWORD_PTR allowed, all;
    if (GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all) && allowed && allowed != all)
        n_cores = RF_MIN(n_cores, __builtin_popcountll(allowed));
    return RF_MAX(n_cores, 1);
}

int rf_machine_threads(void)
{
    return (int)GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
}

double rf_machine_load(void)
{
    return NAN;
}

bool rf_machine_has_arm_dot(void)
{
    enum { ARM_DOT_PRODUCT = 43 };
    return IsProcessorFeaturePresent(ARM_DOT_PRODUCT);
}

/* Windows refuses an allocation that passes the commit limit, even if RAM is free. */
size_t rf_machine_free_bytes(void)
{
    MEMORYSTATUSEX memory = {.dwLength = sizeof memory};
    GlobalMemoryStatusEx(&memory);
    return RF_MIN(memory.ullAvailPhys, memory.ullAvailPageFile);
}

size_t rf_machine_resident_bytes(void)
{
    PROCESS_MEMORY_COUNTERS counters;
    return GetProcessMemoryInfo(GetCurrentProcess(), &counters, sizeof counters) ? counters.WorkingSetSize : 0;
}

rf_processor_name rf_machine_processor(void)
{
    rf_processor_name name;
    char stated[sizeof name.text];
    bool is_named =
        RegGetValueA(HKEY_LOCAL_MACHINE, "HARDWARE\\DESCRIPTION\\System\\CentralProcessor\\0", "ProcessorNameString",
                     RRF_RT_REG_SZ, NULL, stated, &(DWORD){sizeof stated}) == ERROR_SUCCESS;
    rf_str text = rf_str_trim(rf_cstr(is_named ? stated : "PC"));
    snprintf(name.text, sizeof name.text, "%.*s", RF_STR_ARG(text));
    return name;
}
