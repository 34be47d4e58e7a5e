/* A stand-in for the driver's libnvidia-ml.so.1, for the real pynvml binding.
 *
 * NVML_STUB names a file with a line for each device, read afresh on every call:
 *   UUID NAME TOTAL_MB USED_MB UTILIZATION WATTS PARENT THROTTLE_BITS OTHER_PID
 * -1 is a reading that is not supported, and -2 a GPU that is lost. PARENT is the board of a MIG instance, or -1.
 * OTHER_PID is a process that computes on the device, or 0.
 * NVML_STUB_RESERVED_MB is the part of USED_MB that is the driver's reserve.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, GPU_IS_LOST = 15 };
typedef struct { char uuid[96], name[96]; long total, used, utilization, watts, parent, throttle, pid; } Device;
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } Memory2;
typedef struct { unsigned gpu, memory; } Utilization;
typedef struct { unsigned pid; unsigned long long memory; unsigned instance, compute_instance; } Process;

static int read_device(long index, Device *d) {
    FILE *file = fopen(getenv("NVML_STUB"), "r");
    int found = 0;
    for (long line = 0; file && !found; line++) {
        if (fscanf(file, "%95s %95s %ld %ld %ld %ld %ld %ld %ld", d->uuid, d->name, &d->total, &d->used,
                   &d->utilization, &d->watts, &d->parent, &d->throttle, &d->pid) != 9) break;
        found = line == index;
    }
    if (file) fclose(file);
    return found;
}

/* A handle is the device's line number, from 1. This finds the wanted one among a parent's devices. */
static int find(long parent, unsigned wanted, long *handle) {
    Device d;
    for (long index = 0; read_device(index, &d); index++)
        if (d.parent == parent && wanted-- == 0) return *handle = index + 1, OK;
    return NOT_FOUND;
}

static int status(long value) { return value == -1 ? NOT_SUPPORTED : value == -2 ? GPU_IS_LOST : OK; }
#define DEVICE Device d; if (!read_device(handle - 1, &d)) return NOT_FOUND

int nvmlInitWithFlags(unsigned flags) { return OK; }
int nvmlShutdown(void) { return OK; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return snprintf(text, size, "999.1"), OK; }
int nvmlDeviceGetCount_v2(unsigned *count) {
    long handle;
    for (*count = 0; find(-1, *count, &handle) == OK;) ++*count;
    return OK;
}
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) { return find(-1, index, handle); }
int nvmlDeviceGetUUID(long handle, char *text, unsigned size) { DEVICE; return snprintf(text, size, "%s", d.uuid), OK; }
int nvmlDeviceGetName(long handle, char *text, unsigned size) { DEVICE; return snprintf(text, size, "%s", d.name), OK; }
int nvmlDeviceGetMemoryInfo(long handle, Memory *memory) {
    DEVICE;
    *memory = (Memory){d.total * 1000000, (d.total - d.used) * 1000000, d.used * 1000000};
    return status(d.used);
}
int nvmlDeviceGetUtilizationRates(long handle, Utilization *rates) {
    DEVICE;
    return *rates = (Utilization){d.utilization, 0}, status(d.utilization);
}
int nvmlDeviceGetPowerUsage(long handle, unsigned *milliwatts) { DEVICE; return *milliwatts = d.watts * 1000, status(d.watts); }
#ifndef WITHOUT_MIG /* As an old driver, which lacks the rest too. */
int nvmlDeviceGetMemoryInfo_v2(long handle, Memory2 *memory) {
    DEVICE;
    long reserved = atol(getenv("NVML_STUB_RESERVED_MB") ?: "0") * 1000000, used = d.used * 1000000;
    *memory = (Memory2){memory->version, d.total * 1000000, reserved, d.total * 1000000 - used, used - reserved};
    return status(d.used);
}
int nvmlDeviceGetCurrentClocksThrottleReasons(long handle, unsigned long long *bits) { DEVICE; return *bits = d.throttle, OK; }
int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned *count, Process *found) {
    DEVICE;
    unsigned room = *count;
    *count = d.pid != 0;
    if (*count > room) return INSUFFICIENT_SIZE;
    if (*count) *found = (Process){d.pid, 700000000, 0, 0};
    return OK;
}
int nvmlDeviceGetMigMode(long handle, unsigned *current, unsigned *pending) {
    long child;
    return *current = *pending = find(handle - 1, 0, &child) == OK, OK;
}
int nvmlDeviceGetMaxMigDeviceCount(long handle, unsigned *count) { return *count = 7, OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(long handle, unsigned index, long *child) { return find(handle - 1, index, child); }
#endif
