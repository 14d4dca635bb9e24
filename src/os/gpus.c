#include "os/gpus.h"

#include <stdlib.h>

#include "base/macros.h"
#include "os/file.h"
#include "os/folder.h"
#include "os/library.h"

enum { VENDOR_NVIDIA = 0x10de, VENDOR_AMD = 0x1002, VENDOR_INTEL = 0x8086, CLASS_DISPLAY = 0x03 };

/* A number in hexadecimal with 0x, or in decimal; 0 if it cannot be read. */
static long long read_attribute(const char *device, const char *name)
{
    rf_path path;
    rf_error ignored;
    rf_buf text = {.max_bytes = 64};
    bool ok = rf_path_format(&path, &ignored, "%s/%s", device, name) && rf_file_read(path.text, &text, &ignored);
    long long value = ok ? strtoll(rf_buf_str(&text).p, NULL, 0) : 0;
    rf_buf_free(&text);
    return value;
}

rf_gpu_hardware rf_gpu_hardware_at(const char *root)
{
    rf_gpu_hardware found = {0};
    rf_names devices = {0};
    rf_folder_glob(&devices, root, "sys/bus/pci/devices/*", &(rf_error){0});
    for (size_t i = 0; i < devices.n; i++) {
        const char *device = devices.items[i];
        if (read_attribute(device, "class") >> 16 != CLASS_DISPLAY)
            continue;
        long long vendor = read_attribute(device, "vendor");
        bool is_on_root_bus = rf_str_starts(rf_cstr(rf_path_name(device)), "0000:00:");
        if (vendor == VENDOR_NVIDIA)
            found.has_nvidia = true;
        else if (vendor == VENDOR_AMD)
            found.other_vendor = "AMD";
        else if (vendor == VENDOR_INTEL && !is_on_root_bus)
            found.other_vendor = "Intel";
    }
    rf_names_free(&devices);
    return found;
}

bool rf_amd_free_vram_at(const char *root, unsigned device_id, size_t *free_bytes)
{
    bool found = false;
    rf_names devices = {0};
    rf_folder_glob(&devices, root, "sys/bus/pci/devices/*", &(rf_error){0});
    for (size_t i = 0; i < devices.n && !found; i++) {
        const char *device = devices.items[i];
        long long total = read_attribute(device, "mem_info_vram_total");
        found = total > 0 && read_attribute(device, "device") == device_id;
        long long used = found ? read_attribute(device, "mem_info_vram_used") : total;
        *free_bytes = (size_t)RF_MAX(total - used, 0);
    }
    rf_names_free(&devices);
    return found;
}

static bool has_match(const char *root, const char *pattern)
{
    rf_names matches = {0};
    rf_folder_glob(&matches, root, pattern, &(rf_error){0});
    bool found = matches.n > 0;
    rf_names_free(&matches);
    return found;
}

bool rf_may_have_gpu_at(const char *root)
{
    static const char *const devices[] = {"dev/dri/renderD*", "dev/nvidia*", "dev/dxg*", "dev/mali*", "dev/kgsl*"};
    for (size_t i = 0; i < RF_COUNT(devices); i++)
        if (has_match(root, devices[i]))
            return true;
    return !has_match(root, "proc/self*");
}

bool rf_has_nvidia_driver(void)
{
    return rf_library_open("libcuda.so.1") != NULL;
}
