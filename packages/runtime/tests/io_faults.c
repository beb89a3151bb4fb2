/* Preloaded into a test process. FAULT is "<function> <call number> <errno, or 0 for SIGKILL>", and applies
 * to the calls that touch a file under FAULT_UNDER. A call number of 0 means every call. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int strikes(const char* function, const char* path) {
  static int calls;
  const char *fault = getenv("FAULT"), *under = getenv("FAULT_UNDER");
  char name[32];
  int number, code;
  if (!fault || !under || sscanf(fault, "%31s %d %d", name, &number, &code) != 3) return 0;
  if (strcmp(name, function) != 0 || !strstr(path, under) || (++calls != number && number != 0)) return 0;
  if (code == 0) raise(SIGKILL);
  errno = code;
  return 1;
}

static int strikes_descriptor(const char* function, int descriptor) {
  char link[64], path[4096] = {0};
  snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
  return readlink(link, path, sizeof path - 1) > 0 && strikes(function, path);
}

#define REAL(function) ((__typeof__(&function))dlsym(RTLD_NEXT, #function))

ssize_t write(int descriptor, const void* data, size_t size) {
  return strikes_descriptor("write", descriptor) ? -1 : REAL(write)(descriptor, data, size);
}

ssize_t pread(int descriptor, void* data, size_t size, off_t offset) {
  return strikes_descriptor("pread", descriptor) ? -1 : REAL(pread)(descriptor, data, size, offset);
}

int fsync(int descriptor) { return strikes_descriptor("fsync", descriptor) ? -1 : REAL(fsync)(descriptor); }

int rename(const char* from, const char* to) { return strikes("rename", to) ? -1 : REAL(rename)(from, to); }

int unlink(const char* path) { return strikes("unlink", path) ? -1 : REAL(unlink)(path); }

/* An errno of -1 stands for a file system whose locks succeed and exclude nobody. */
int flock(int descriptor, int operation) {
  if (strikes_descriptor("flock", descriptor)) return errno == -1 ? 0 : -1;
  return REAL(flock)(descriptor, operation);
}
