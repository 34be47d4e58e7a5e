/* A stand-in for the driver's libnvidia-ml.so.1, for the real pynvml binding.
 *
 * NVML_STUB names a file with a line for each device, read afresh on every call:
 *   UUID NAME TOTAL_MB USED_MB UTILIZATION WATTS PARENT THROTTLE_BITS OTHER_PID
 * -1 is a reading that is not supported, and -2 a GPU that is lost. PARENT is the board of a MIG instance, or -1.
 * OTHER_PID is a process that computes on the device, or 0.
 * NVML_STUB_RESERVED_MB is the part of USED_MB that is the driver's reserve.
 *
 * Where NVML_STUB_WORK names a file, utilisation and power follow the work that is logged in it, and lag as the
 * driver's do. It holds pairs of doubles: when a piece of work began and ended, on the monotonic clock.
 * - Utilisation is that of the last whole period of NVML_STUB_PERIOD_MS. Boards have periods from 167 to 1000.
 * - Power is WATTS and 2 more for each percent. The usual call gives a mean over 1 s, and the instant field over 0.1 s.
 * - With NVML_STUB_ONLY_POLLS there is no buffer of samples and no instant field, as on an old driver.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { OK = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, GPU_IS_LOST = 15 };
typedef struct { char uuid[96], name[96]; long total, used, utilization, watts, parent, throttle, pid; } Device;
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } Memory2;
typedef struct { unsigned gpu, memory; } Utilization;
typedef struct { unsigned long long microseconds, value; } Sample;
typedef struct { unsigned id, scope; long long timestamp, latency; int type, status; unsigned long long value; } Field;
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
static double period_s(void) { return atof(getenv("NVML_STUB_PERIOD_MS") ?: "167") / 1000; }
static int has_only_polls(void) { return !getenv("NVML_STUB_WORK") || getenv("NVML_STUB_ONLY_POLLS"); }

/* The number of the last whole step of that length. */
static long last_step(double step_s) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (now.tv_sec + now.tv_nsec / 1e9) / step_s;
}

static double percent_busy(double end, double seconds) {
    enum { MOST = 2048 };
    double work[MOST][2], busy = 0;
    FILE *file = fopen(getenv("NVML_STUB_WORK"), "r");
    if (!file) return 0;
    fseek(file, -(long)sizeof work, SEEK_END); /* A shorter file is read from its start. */
    for (long index = fread(work, sizeof *work, MOST, file); index--;) {
        double from = work[index][0] > end - seconds ? work[index][0] : end - seconds;
        double to = work[index][1] < end ? work[index][1] : end;
        busy += to > from ? to - from : 0;
    }
    return fclose(file), 100 * busy / seconds;
}

static unsigned utilization(long step) { return percent_busy(step * period_s(), period_s()) + 0.5; }

static unsigned milliwatts(const Device *d, double seconds) {
    return 1000 * (d->watts + (getenv("NVML_STUB_WORK") ? 2 * percent_busy(last_step(0.1) * 0.1, seconds) : 0));
}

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
    unsigned percent = getenv("NVML_STUB_WORK") ? utilization(last_step(period_s())) : d.utilization;
    return *rates = (Utilization){percent, 0}, status(d.utilization);
}
int nvmlDeviceGetPowerUsage(long handle, unsigned *power) { DEVICE; return *power = milliwatts(&d, 1), status(d.watts); }
#ifndef WITHOUT_MIG /* As an old driver, which lacks the rest too. */
int nvmlDeviceGetMemoryInfo_v2(long handle, Memory2 *memory) {
    DEVICE;
    long reserved = atol(getenv("NVML_STUB_RESERVED_MB") ?: "0") * 1000000, used = d.used * 1000000;
    *memory = (Memory2){memory->version, d.total * 1000000, reserved, d.total * 1000000 - used, used - reserved};
    return status(d.used);
}
int nvmlDeviceGetFieldValues(long handle, int count, Field *fields) {
    DEVICE;
    fields->status = has_only_polls() || fields->id != 186 ? NOT_SUPPORTED : status(d.watts);
    return fields->type = 1, fields->value = milliwatts(&d, 0.1), OK;
}

int nvmlDeviceGetSamples(long handle, int kind, unsigned long long after, int *type, unsigned *count, Sample *samples) {
    if (has_only_polls() || kind != 1) return NOT_SUPPORTED;
    if (!samples) return *count = 8, OK;
    unsigned room = *count;
    *count = 0, *type = 1;
    for (long last = last_step(period_s()), step = last - room + 1; step <= last; step++) {
        unsigned long long stamp = (1700000000 + step * period_s()) * 1e6; /* Its clock is not the reader's. */
        if (stamp > after) samples[(*count)++] = (Sample){stamp, utilization(step)};
    }
    return *count ? OK : NOT_FOUND;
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
