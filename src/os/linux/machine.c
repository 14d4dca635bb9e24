#include "os/machine.h"

#include <errno.h>
#include <limits.h>
#include <math.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "base/log.h"

static FILE *open_in(const char *folder, const char *name)
{
    char path[PATH_MAX];
    int length = snprintf(path, sizeof path, "%s/%s", folder, name);
    if (length <= 0 || length >= (int)sizeof path)
        return NULL;
    FILE *file = fopen(path, "re");
    if (!file && (errno == EMFILE || errno == ENFILE || errno == ENOMEM)) /* most of these files are often absent */
        rf_warn("cannot read %s (%s), so riffle may misjudge this machine", path, strerror(errno));
    return file;
}

/* Finds the first line that starts with `key`. */
static bool read_line(const char *folder, const char *name, const char *key, char *line, int max_bytes)
{
    FILE *file = open_in(folder, name);
    bool found = false;
    while (file && !found && fgets(line, max_bytes, file))
        found = strncmp(line, key, strlen(key)) == 0;
    if (file)
        fclose(file);
    return found;
}

/* The number at position `index` after `key`, on the line that starts with `key`. NaN if there is none, or it is
 * negative. */
static double read_number(const char *folder, const char *name, const char *key, int index)
{
    char line[256];
    bool found = read_line(folder, name, key, line, sizeof line);
    double number = NAN;
    char *end = line + strlen(key);
    for (int i = 0; found && i <= index; i++) {
        const char *start = end;
        number = strtod(start, &end);
        found = end != start;
    }
    return found && number >= 0 ? number : NAN;
}

/* Reads a limit from one cgroup's folder, in cgroup v1 or v2. NaN if that cgroup sets none. */
typedef double group_limit(const char *folder);

static double cpu_limit(const char *folder)
{
    return fmin(read_number(folder, "cpu.max", "", 0) / read_number(folder, "cpu.max", "", 1),
                read_number(folder, "cpu.cfs_quota_us", "", 0) / read_number(folder, "cpu.cfs_period_us", "", 0));
}

static double memory_headroom(const char *folder, const char *limit, const char *usage, const char *const cached[2])
{
    double n_bytes = read_number(folder, limit, "", 0) - read_number(folder, usage, "", 0);
    for (int i = 0; i < 2; i++)
        n_bytes += fmax(0, read_number(folder, "memory.stat", cached[i], 0));
    return n_bytes;
}

static double memory_limit(const char *folder)
{
    static const char *const v2[] = {"active_file ", "inactive_file "};
    static const char *const v1[] = {"total_active_file ", "total_inactive_file "};
    return fmin(memory_headroom(folder, "memory.max", "memory.current", v2),
                memory_headroom(folder, "memory.limit_in_bytes", "memory.usage_in_bytes", v1));
}

/* The tightest limit among the process's cgroups and their ancestors. Each line is ID:CONTROLLERS:PATH. */
static double tightest_limit(const char *root, group_limit *limit)
{
    FILE *list = open_in(root, "proc/self/cgroup");
    if (!list)
        return NAN;
    double least = NAN;
    char line[PATH_MAX], folder[2 * PATH_MAX];
    while (fgets(line, sizeof line, list)) {
        char *rest = line;
        strsep(&rest, ":");
        const char *controllers = strsep(&rest, ":");
        char *path = strsep(&rest, "\n");
        for (char *slash = path; slash;) {
            snprintf(folder, sizeof folder, "%s/sys/fs/cgroup/%s%s", root, controllers, path);
            least = fmin(least, limit(folder));
            slash = strrchr(path, '/');
            if (slash)
                *slash = '\0';
        }
    }
    fclose(list);
    return least;
}

/* Counts physical cores in the affinity mask. A core is identified by its first hardware thread. */
static int allowed_cores(const char *root)
{
    cpu_set_t allowed, cores;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return (int)sysconf(_SC_NPROCESSORS_ONLN);
    CPU_ZERO(&cores);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, &allowed))
            continue;
        char name[96];
        snprintf(name, sizeof name, "sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu);
        double first = read_number(root, name, "", 0);
        CPU_SET(first < CPU_SETSIZE ? (int)first : cpu, &cores);
    }
    return CPU_COUNT(&cores);
}

int rf_machine_cores_at(const char *root)
{
    double quota = round(tightest_limit(root, cpu_limit)); /* NaN if there is none, which fmin ignores */
    return (int)fmax(1, fmin(allowed_cores(root), quota));
}

size_t rf_machine_free_bytes_at(const char *root)
{
    double bytes = read_number(root, "proc/meminfo", "MemAvailable:", 0) * 1024;
    if (isnan(bytes))
        bytes = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    return (size_t)fmax(0, fmin(bytes, tightest_limit(root, memory_limit)));
}

rf_processor_name rf_machine_processor(void)
{
    rf_processor_name name = {""};
    struct utsname system;
    char line[256];
    bool is_named = read_line("/proc", "cpuinfo", "model name", line, sizeof line) &&
                    sscanf(line, "%*[^:]: %127[^\n]", name.text) == 1;
    if (!is_named && uname(&system) == 0)
        snprintf(name.text, sizeof name.text, "%s", system.machine);
    return name;
}

int rf_machine_cores(void)
{
    return rf_machine_cores_at("");
}

int rf_machine_threads(void)
{
    return (int)sysconf(_SC_NPROCESSORS_ONLN);
}

double rf_machine_load(void)
{
    double load = NAN;
    getloadavg(&load, 1);
    return load;
}

bool rf_machine_has_arm_dot(void)
{
#ifdef __aarch64__
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
    return false;
#endif
}

size_t rf_machine_free_bytes(void)
{
    return rf_machine_free_bytes_at("");
}

size_t rf_machine_resident_bytes(void)
{
    return (size_t)fmax(0, read_number("", "proc/self/status", "VmRSS:", 0) * 1024);
}
