"""Bundles in programs that fork, outlive a rebuild, or have a CPU quota."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import opforge
from opforge.loader import Bundle
from tests.support.building import needs_cc, values
from workers.cores import within_cgroups

SIZE = 2**20
PRELUDE = f"""
#define _GNU_SOURCE
#include <assert.h>
#include <dirent.h>
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#include "flip.h"
enum {{ SIZE = {SIZE} }};
static int thread_count(void) {{
    int count = -2;
    for (DIR *tasks = opendir("/proc/self/task"); readdir(tasks);) count++;
    return count;
}}
static int succeeds(int child) {{
    int status;
    return waitpid(child, &status, 0) == child && status == 0;
}}
"""
FORKS = """
static float x[SIZE], y[SIZE];
static void *context;
static int flips(float value) {
    x[0] = x[SIZE - 1] = value;
    return !flip_run(context, (const void *[]){x}, (void *[]){y}) && y[0] == -value && y[SIZE - 1] == -value;
}
static void *keep_running(void *unused) { for (;;) assert(flips(1)); }
static void try_child(int generations) {
    int child = fork();
    if (child) return assert(succeeds(child));
    alarm(60);
    if (generations) {
        assert(flips(2) && flips(3) && thread_count() == 3);
        try_child(generations - 1);
    }
    flip_destroy(context);
    exit(0);
}
int main(void) {
    context = flip_create(3);
    assert(flips(1));
    usleep(200000); /* The workers fall asleep. */
    try_child(0), try_child(2);
    assert(flips(4) && thread_count() == 3);
    pthread_create(&(pthread_t){0}, NULL, keep_running, NULL);
    for (int turn = 0; turn < 20; turn++) try_child(turn % 2);
    _exit(0);
}
"""
UNLOADS = """
int main(void) {
    void *library = dlopen("./libflip.so", RTLD_NOW);
    ((void (*)(void *))dlsym(library, "flip_destroy"))(((void *(*)(int))dlsym(library, "flip_create"))(2));
    assert(!dlclose(library) && !dlopen("./libflip.so", RTLD_NOW | RTLD_NOLOAD));
    int child = fork();
    return child && !succeeds(child);
}
"""
# As if on 8 cores, with the files of /proc/self in the current folder.
COUNTS_THREADS = """
FILE *__real_fopen(const char *, const char *);
FILE *__wrap_fopen(const char *path, const char *mode) {
    return __real_fopen(strncmp(path, "/proc/self/", 11) ? path : path + 11, mode);
}
int __wrap_sched_getaffinity(pid_t pid, size_t size, cpu_set_t *cores) {
    CPU_ZERO(cores);
    for (int core = 0; core < 8; core++) CPU_SET(core, cores);
    return 0;
}
int main(void) { return flip_create(0) ? thread_count() : 0; }
"""


@pytest.fixture(scope="module")
def flip(forge):
    return forge.op("negative", values(SIZE), name="flip", verify=False).folder


def compiled(folder, source, *options):
    command = ["cc", "-x", "c", "-", "-x", "none", *options, "-lm", "-pthread", "-o", "program"]
    subprocess.run(command, input=PRELUDE + source, text=True, cwd=folder, check=True)
    return folder / "program"


@needs_cc
@pytest.mark.parametrize(
    ("source", "link"),
    [(FORKS, "libflip.a"), (FORKS, "libflip.a -static"), (FORKS, "libflip.so -Wl,-rpath,."), (UNLOADS, "-ldl")],
    ids=["static library", "static program", "shared library", "unloaded library"],
)
def test_a_forked_child_runs_on_threads_of_its_own_and_exits(flip, source, link):
    assert subprocess.run([compiled(flip, source, *link.split())], cwd=flip, timeout=200).returncode == 0


def test_a_forked_python_can_call_and_exit_though_another_thread_was_in_a_call(flip):
    script = f"""if True:
        import os, signal, sys, numpy as np
        from opforge_bundle import Bundle
        bundle, x = Bundle(threads=2), np.ones({SIZE}, "float32")
        bundle(x)
        bundle._turn.acquire()
        for calls in (False, True):
            if os.fork() == 0:
                signal.alarm(60)
                if calls:
                    before = len(os.listdir("/proc/self/task"))
                    print(bundle(x)[0].mean(), len(os.listdir("/proc/self/task")) - before)
                sys.exit()
            print(os.wait()[1], flush=True)"""
    done = subprocess.run([sys.executable, "-c", script], cwd=flip, capture_output=True, text=True, timeout=200)
    assert done.stdout == "0\n-1.0 1\n0\n", done.stderr


@pytest.fixture(scope="module")
def versions(forge):
    """Two builds that differ only in a weight."""
    inputs = ([{"shape": [2]}, {"value": [weight, 0.5]}] for weight in (10.0, 20.0))
    return [forge.spec(op="subtract", inputs=each, name="net", verify=False).folder for each in inputs]


def open_files():
    return len(list(Path("/proc/self/fd").iterdir()))


def write_over(source, folder):
    shutil.copytree(source, folder, dirs_exist_ok=True)


def replace(source, folder):
    shutil.rmtree(folder, ignore_errors=True)
    write_over(source, folder)


@pytest.mark.parametrize(
    ("load", "rebuild"),
    [
        (Bundle, write_over),
        (Bundle, replace),
        (opforge.load, write_over),
        (lambda folder: Bundle(folder, copy=False), replace),
    ],
)
def test_each_bundle_runs_the_library_that_its_folder_held_when_it_was_made(versions, tmp_path, load, rebuild):
    folder, bundles, before = tmp_path / "net", [], open_files()
    for version in (*versions, *versions):
        rebuild(version, folder)
        bundles += [load(folder), load(folder)]
    bundles.pop(0).close()
    assert [-bundle(np.zeros(2, "float32"))[0][0] for bundle in bundles] == [10, 20, 20, 10, 10, 20, 20]
    assert not list(folder.glob(".*"))
    assert open_files() <= before + 4
    for bundle in bundles:
        bundle.close()
    assert str(folder) not in Path("/proc/self/maps").read_text()


V2 = "30 23 0:26 {root} {top}/v\\0402 rw shared:4 - cgroup2 cgroup2 rw\n"
V1 = "31 23 0:27 / {top}/set rw - cgroup cgroup rw,cpuset\n"
V1 += "32 23 0:28 {root} {top}/v1 rw - cgroup cgroup rw,cpuacct,cpu\n"


def v1_quota(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


# The process's groups, the mounts and their root, the groups' files, and how many of 8 cores that leaves.
QUOTAS = [
    ("0::/", V2, "/", {"v 2/cpu.max": "max 100000"}, 8),
    ("0::/", V2, "/", {"v 2/cpu.max": "200000 100000", "cpu.max": "1 1"}, 2),
    ("0::/", V2, "/", {"v 2/cpu.max": "5000 100000"}, 1),
    ("0::/", V2, "/", {"v 2/cpu.max": "6400000 100000"}, 8),
    ("0::/a/b:c", V2, "/", {"v 2/a/cpu.max": "125000 50000", "v 2/a/b:c/cpu.max": "max 100000"}, 3),
    ("0::/a/b", V2, "/", {"v 2/a/cpu.max": "5 1", "v 2/a/b/cpu.max": "4 1", "v 2/a/other/cpu.max": "1 1"}, 4),
    ("0::/ab", V2, "/a", {"v 2/cpu.max": "1 1"}, 8),
    ("3:cpuset:/\n2:cpuacct,cpu:/a/b\n0::/", V1 + V2, "/", v1_quota("v1/a", 300000) | v1_quota("v1/a/b", -1), 3),
    ("3:cpuset:/x\n2:cpuacct,cpu:/", V1, "/", v1_quota("v1/x", 100000) | v1_quota("set", 100000), 8),
    ("2:cpuacct,cpu:/pod\\x2d1/inner", V1, "/pod\\134x2d1", v1_quota("v1", 500000) | v1_quota("v1/inner", 200000), 2),
    ("", "", "/", {}, 8),
]


@needs_cc
def test_no_more_cores_are_counted_than_the_cgroups_allow(flip, tmp_path):
    program = compiled(flip, COUNTS_THREADS, "libflip.a", "-Wl,--wrap=fopen,--wrap=sched_getaffinity")
    for number, (groups, mounts, root, files, cores) in enumerate(QUOTAS):
        top = tmp_path / str(number)
        tables = {"cgroup": groups, "mountinfo": mounts.format(root=root, top=top).strip()} if groups else {"a": ""}
        for name, text in (files | tables).items():
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            (top / name).write_text(f"{text}\n")
        assert (subprocess.run([program], cwd=top).returncode, within_cgroups(8, top)) == (cores, cores), groups
