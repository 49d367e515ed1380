/* How many cores Linux's control groups allow. A container sees all of its host's, and is held to a quota of time. */

#include <limits.h>
#include <stdio.h>
#include <string.h>

static int has_word(const char *list, const char *word) {
    size_t length = strlen(word);
    for (const char *at = list; (at = strstr(at, word)); at++)
        if ((at == list || at[-1] == ',') && (!at[length] || at[length] == ',')) return 1;
    return 0;
}

/* The table of mounts writes a space or a backslash in octal. */
static char *unescaped(char *text) {
    char *to = text;
    for (const char *from = text; *from; from++) {
        int is_octal = *from == '\\' && from[1] && from[2] && from[3];
        *to++ = is_octal ? (from[1] & 7) << 6 | (from[2] & 7) << 3 | (from[3] & 7) : *from;
        from += 3 * is_octal;
    }
    *to = 0;
    return text;
}

/* Where the file has no number, as for "max", they stay as they are. */
static void read_numbers(const char *folder, const char *name, long long *first, long long *second) {
    char path[PATH_MAX];
    FILE *file = snprintf(path, sizeof path, "%s/%s", folder, name) < PATH_MAX ? fopen(path, "re") : NULL;
    if (!file) return;
    fscanf(file, "%lld %lld", first, second);
    fclose(file);
}

/* A group is held to each quota from its own up to the mount's. A part of a core counts as one. */
static int within_quotas(int cores, const char *mount, const char *group) {
    char folder[PATH_MAX];
    if (snprintf(folder, sizeof folder, "%s%s", mount, group) >= PATH_MAX) return cores;
    for (char *end = strchr(folder, 0); end && end >= folder + strlen(mount); end = strrchr(folder, '/')) {
        *end = 0;
        long long quota = 0, period = 0, unused;
        read_numbers(folder, "cpu.max", &quota, &period);
        read_numbers(folder, "cpu.cfs_quota_us", &quota, &unused);
        read_numbers(folder, "cpu.cfs_period_us", &period, &unused);
        /* Counted, since a 32-bit CPU would need the compiler's runtime to divide these. */
        while (quota > 0 && period > 0 && (cores - 1) * period >= quota) cores--;
    }
    return cores;
}

/* A mount shows its hierarchy from some root, which in a container is often the container's own group. */
static int within_group(int cores, const char *group, int is_v2) {
    FILE *mounts = fopen("/proc/self/mountinfo", "re");
    if (!mounts) return cores;
    char *line = NULL;
    for (size_t room = 0; getline(&line, &room, mounts) > 0;) {
        enum { ROOT = 3, MOUNT = 4, TYPE = 0, OPTIONS = 2 };
        char *place[MOUNT + 1], *kind[OPTIONS + 1], *start = line, *rest = strstr(line, " - ");
        if (!rest) continue;
        rest += strlen(" - ");
        for (int n = 0; n <= MOUNT; n++) place[n] = strsep(&start, " ");
        for (int n = 0; n <= OPTIONS; n++) kind[n] = strsep(&rest, " \n");
        if (!place[MOUNT] || !kind[OPTIONS] || strcmp(kind[TYPE], is_v2 ? "cgroup2" : "cgroup")) continue;
        if (!is_v2 && !has_word(kind[OPTIONS], "cpu")) continue;
        size_t length = strcmp(unescaped(place[ROOT]), "/") ? strlen(place[ROOT]) : 0;
        if (!strncmp(group, place[ROOT], length) && (!group[length] || group[length] == '/'))
            cores = within_quotas(cores, unescaped(place[MOUNT]), group + length);
    }
    free(line);
    fclose(mounts);
    return cores;
}

static int within_cgroups(int cores) {
    FILE *groups = fopen("/proc/self/cgroup", "re");
    if (!groups) return cores;
    char *line = NULL;
    for (size_t room = 0; getline(&line, &room, groups) > 0;) {
        char *rest = line;
        strsep(&rest, ":");
        /* Version 2 has one hierarchy, and names no controllers. */
        const char *controllers = strsep(&rest, ":"), *group = strsep(&rest, "\n");
        if (group && (!*controllers || has_word(controllers, "cpu"))) cores = within_group(cores, group, !*controllers);
    }
    free(line);
    fclose(groups);
    return cores;
}
