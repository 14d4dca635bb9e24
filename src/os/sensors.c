#include "os/sensors.h"

#include <math.h>
#include <stdlib.h>

#include "base/macros.h"
#include "os/file.h"
#include "os/folder.h"
#include "os/library.h"

static double read_number(const char *path)
{
    rf_buf text = {.max_bytes = 64};
    rf_error ignored;
    double number = NAN;
    if (rf_file_read(path, &text, &ignored) && text.n) {
        char *end;
        double parsed = strtod(text.p, &end);
        if (end != text.p)
            number = parsed;
    }
    rf_buf_free(&text);
    return number;
}

/* NaN counts as absent. */
static double add(double a, double b)
{
    if (isnan(a))
        return b;
    return isnan(b) ? a : a + b;
}

/* Combines the numbers in the files that match `pattern` under `folder`. */
static double fold(const char *folder, const char *pattern, double (*combine)(double, double))
{
    rf_names found = {0};
    double result = NAN;
    rf_folder_glob(&found, folder, pattern, &(rf_error){0});
    for (size_t i = 0; i < found.n; i++)
        result = combine(result, read_number(found.items[i]));
    rf_names_free(&found);
    return result;
}

/* Disks and network cards have hwmon sensors too. */
static bool is_cpu_sensor(const char *monitor)
{
    static const char *const drivers[] = {"coretemp", "k10temp", "zenpower", "cpu_thermal"};
    rf_path path;
    rf_error ignored;
    rf_buf name = {.max_bytes = 64};
    bool is_cpu = false;
    if (rf_path_format(&path, &ignored, "%s/name", monitor) && rf_file_read(path.text, &name, &ignored))
        for (size_t i = 0; i < RF_COUNT(drivers); i++)
            is_cpu = is_cpu || rf_str_is(rf_str_trim(rf_buf_str(&name)), drivers[i]);
    rf_buf_free(&name);
    return is_cpu;
}

rf_heat rf_processor_heat(const char *root)
{
    rf_heat heat = {NAN, fold(root, "sys/devices/system/cpu/cpu*/thermal_throttle/*_throttle_count", add)};
    rf_names monitors = {0};
    rf_folder_glob(&monitors, root, "sys/class/hwmon/*", &(rf_error){0});
    for (size_t i = 0; i < monitors.n; i++)
        if (is_cpu_sensor(monitors.items[i]))
            heat.celsius = fmax(heat.celsius, fold(monitors.items[i], "temp*_input", fmax) / 1000);
    rf_names_free(&monitors);
    return heat;
}

/* The driver's libraries are loaded by name, since a build with CUDA must also run where there are none. */
#define CALL(library, name, parameters, ...) \
    (rf_library_find((library), name) && ((int(*) parameters)rf_library_find((library), name))(__VA_ARGS__) == 0)

/* Calls `read` with the management library and its handle for CUDA's first GPU, if there are both. */
static void query_gpu(void (*read)(void *nvml, void *gpu, void *result), void *result)
{
    void *cuda = rf_library_open("libcuda.so.1"), *nvml = rf_library_open("libnvidia-ml.so.1");
    if (cuda && nvml && CALL(nvml, "nvmlInit_v2", (void), )) {
        char bus[32];
        void *gpu;
        /* The two libraries number the GPUs differently. */
        if (CALL(cuda, "cuDeviceGetPCIBusId", (char *, int, int), bus, sizeof bus, 0) &&
            CALL(nvml, "nvmlDeviceGetHandleByPciBusId_v2", (const char *, void **), bus, &gpu))
            read(nvml, gpu, result);
        (void)CALL(nvml, "nvmlShutdown", (void), );
    }
}

static void read_heat(void *nvml, void *gpu, void *result)
{
    enum { CORE_SENSOR = 0, POWER_POLICY = 0, THERMAL_POLICY = 1 };
    rf_heat *heat = result;
    unsigned celsius;
    if (CALL(nvml, "nvmlDeviceGetTemperature", (void *, int, unsigned *), gpu, CORE_SENSOR, &celsius))
        heat->celsius = celsius;
    for (int policy = POWER_POLICY; policy <= THERMAL_POLICY; policy++) {
        struct {
            unsigned long long reference, throttled_ns;
        } times;
        if (CALL(nvml, "nvmlDeviceGetViolationStatus", (void *, int, void *), gpu, policy, &times))
            heat->throttling = add(heat->throttling, (double)times.throttled_ns);
    }
}

rf_heat rf_gpu_heat(void)
{
    rf_heat heat = {NAN, NAN};
    query_gpu(read_heat, &heat);
    return heat;
}

static void read_display(void *nvml, void *gpu, void *result)
{
    int is_active;
    if (CALL(nvml, "nvmlDeviceGetDisplayActive", (void *, int *), gpu, &is_active))
        *(bool *)result = is_active;
}

bool rf_gpu_drives_display(void)
{
    bool drives_display = false;
    query_gpu(read_display, &drives_display);
    return drives_display;
}
