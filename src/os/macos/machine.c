#include "os/machine.h"

#include <mach/mach.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/sysctl.h>

#include "base/macros.h"

/* 0 if there is no such value. The system writes four or eight bytes, and Macs are little-endian. */
static int64_t read_number(const char *name)
{
    int64_t number = 0;
    size_t n_bytes = sizeof number;
    return sysctlbyname(name, &number, &n_bytes, NULL, 0) == 0 ? number : 0;
}

/* Only the performance cores count: a step would wait for the share that an efficiency core took. */
int rf_machine_cores(void)
{
    int64_t n_fast = read_number("hw.perflevel0.physicalcpu");
    return (int)(n_fast ? n_fast : RF_MAX(read_number("hw.physicalcpu"), 1));
}

int rf_machine_threads(void)
{
    return (int)read_number("hw.logicalcpu");
}

double rf_machine_load(void)
{
    double load = NAN;
    getloadavg(&load, 1);
    return load;
}

bool rf_machine_has_arm_dot(void)
{
    return read_number("hw.optional.arm.FEAT_DotProd");
}

/* All that programs, the kernel and the compressor do not hold, as Activity Monitor counts it. */
size_t rf_machine_free_bytes(void)
{
    int64_t total_bytes = read_number("hw.memsize");
    vm_statistics64_data_t pages;
    mach_msg_type_number_t n_fields = HOST_VM_INFO64_COUNT;
    if (host_statistics64(mach_host_self(), HOST_VM_INFO64, (host_info64_t)&pages, &n_fields) != KERN_SUCCESS)
        return total_bytes;
    int64_t n_used =
        (int64_t)pages.internal_page_count - pages.purgeable_count + pages.wire_count + pages.compressor_page_count;
    return RF_MAX(total_bytes - n_used * (int64_t)vm_kernel_page_size, 0);
}

size_t rf_machine_resident_bytes(void)
{
    mach_task_basic_info_data_t task;
    mach_msg_type_number_t n_fields = MACH_TASK_BASIC_INFO_COUNT;
    bool ok = task_info(mach_task_self(), MACH_TASK_BASIC_INFO, (task_info_t)&task, &n_fields) == KERN_SUCCESS;
    return ok ? task.resident_size : 0;
}

rf_processor_name rf_machine_processor(void)
{
    rf_processor_name name = {""};
    size_t n_bytes = sizeof name.text - 1;
    if (sysctlbyname("machdep.cpu.brand_string", name.text, &n_bytes, NULL, 0) != 0)
        snprintf(name.text, sizeof name.text, "Mac");
    return name;
}
