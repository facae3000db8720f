/* What a program with no Python must know of its machine: features.py and hidet_core's cores.py, in C. */
#ifndef HIDET_MACHINE_H
#define HIDET_MACHINE_H

#include <limits.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#if defined(__x86_64__)
#include <cpuid.h>
static inline bool hidet_cpuid(unsigned leaf, unsigned subleaf, int which, int bit, unsigned state) {
    unsigned r[4], enabled = 0;
    __cpuid(1, r[0], r[1], r[2], r[3]);
    if (r[2] & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(enabled) : "c"(0) : "edx");
    return __get_cpuid_count(leaf, subleaf, r, r + 1, r + 2, r + 3) && r[which] >> bit & 1 && (enabled & state) == state;
}
#elif defined(__aarch64__)
#include <sys/auxv.h>
static inline bool hidet_hwcap(unsigned long entry, int bit) { return getauxval(entry) >> bit & 1; }
#endif

static bool names_cpu(char *list) {
    for (char *name; (name = strsep(&list, ","));)
        if (!strcmp(name, "cpu")) return true;
    return false;
}

/* The number at `position`, 0 or 1, of a file; 0 if there is none, as where it says "max". */
static long number_in(const char *folder, const char *name, int position) {
    char path[2 * PATH_MAX + 32];
    long numbers[2] = {0, 0};
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file) return 0;
    int count = fscanf(file, "%ld %ld", numbers, numbers + 1);
    fclose(file);
    return count > position ? numbers[position] : 0;
}

/* `cores`, capped by the quotas of `group` and of those above it, as far up as a mount shows them. */
static long within_quotas(long cores, const char *mountinfo, bool version_1, const char *group) {
    char *line = NULL, top[PATH_MAX], point[PATH_MAX], kind[16], options[256], folder[2 * PATH_MAX];
    size_t capacity;
    FILE *mounts = fopen(mountinfo, "re");
    while (mounts && getline(&line, &capacity, mounts) > 0) {
        const char *rest = strstr(line, " - ");
        if (!rest || sscanf(line, "%*s %*s %*s %4095s %4095s", top, point) != 2) continue;
        if (sscanf(rest, " - %15s %*s %255s", kind, options) != 2) continue;
        if (version_1 ? strcmp(kind, "cgroup") || !names_cpu(options) : strcmp(kind, "cgroup2")) continue;
        size_t hidden = strcmp(top, "/") ? strlen(top) : 0;
        bool is_below = !strncmp(group, top, hidden) && group[hidden] == '/';
        snprintf(folder, sizeof folder, "%s%s", point, is_below ? group + hidden : "");
        for (char *slash;; *slash = 0) {
            long quota = number_in(folder, version_1 ? "cpu.cfs_quota_us" : "cpu.max", 0);
            long period = number_in(folder, version_1 ? "cpu.cfs_period_us" : "cpu.max", !version_1);
            if (quota > 0 && period > 0 && quota / period < cores) cores = quota / period;
            if (!(slash = strrchr(folder + strlen(point), '/'))) break;
        }
    }
    free(line);
    if (mounts) fclose(mounts);
    return cores;
}

/* `cores`, capped by the CPU quota that these two files of /proc/self lead to. */
static long hidet_within_quota(long cores, const char *membership, const char *mountinfo) {
    char line[PATH_MAX];
    FILE *groups = fopen(membership, "re");
    while (groups && fgets(line, sizeof line, groups)) {
        char *rest = line;
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":"), *group = strsep(&rest, "\n");
        bool version_1 = group && *controllers;
        if (group && (!version_1 || names_cpu(controllers))) cores = within_quotas(cores, mountinfo, version_1, group);
    }
    if (groups) fclose(groups);
    return cores < 1 ? 1 : cores;
}

static inline long hidet_usable_cores(void) {
    cpu_set_t allowed;
    long cores = sched_getaffinity(0, sizeof allowed, &allowed) ? sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&allowed);
    return hidet_within_quota(cores, "/proc/self/cgroup", "/proc/self/mountinfo");
}

#endif
