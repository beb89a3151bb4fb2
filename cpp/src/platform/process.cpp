#include "platform/process.hpp"

#include <dlfcn.h>
#include <malloc.h>
#include <pthread.h>
#include <pwd.h>
#include <strings.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>

#include "abi/error.hpp"
#include "tensoracle/c/setting.h"

namespace tensoracle::core {
namespace {

utsname machine() {
  utsname names{};
  ::uname(&names);
  return names;
}

bool read_flag(const char* name, const std::string& value) {
  for (const char* yes : {"1", "true", "yes", "on"}) {
    if (::strcasecmp(value.c_str(), yes) == 0) return true;
  }
  for (const char* no : {"", "0", "false", "no", "off"}) {
    if (::strcasecmp(value.c_str(), no) == 0) return false;
  }
  fail(TENSORACLE_INVALID_ARGUMENT, name, " is ", quote(value), "; set it to 1 or 0");
}

}  // namespace

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

bool environment_flag(const char* name) { return read_flag(name, environment(name)); }

std::string home_folder(const std::string& user) {
  if (std::string home = environment("HOME"); user.empty() && !home.empty()) return home;
  passwd record, *found = nullptr;
  char buffer[4096];
  if (user.empty()) {
    ::getpwuid_r(::geteuid(), &record, buffer, sizeof buffer, &found);
  } else {
    ::getpwnam_r(user.c_str(), &record, buffer, sizeof buffer, &found);
  }
  return found && found->pw_dir ? found->pw_dir : "";
}

std::string host_name() { return machine().nodename; }
int64_t process_id() { return ::getpid(); }
std::string operating_system() { return "linux"; }
std::string cpu_architecture() { return machine().machine; }

int64_t wall_clock() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

double steady_clock() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void trim_heap() noexcept {
#ifdef __GLIBC__
  ::malloc_trim(0);
#endif
}

void on_fork_in_child(void (*handler)()) { ::pthread_atfork(nullptr, nullptr, handler); }

void* open_library(const char* name, std::string& problem) {
  void* library = ::dlopen(name, RTLD_NOW | RTLD_LOCAL);
  if (!library) problem = ::dlerror();
  return library;
}

void* find_symbol(void* library, const char* name) { return ::dlsym(library, name); }

}  // namespace tensoracle::core

tensoracle_status tensoracle_read_flag(const char* name, const char* text, int32_t* value,
                                       tensoracle_error** error) {
  namespace core = tensoracle::core;
  return core::guard(error, [&] {
    core::required(value, "value");
    *value = core::read_flag(core::required(name, "name"), core::required(text, "text"));
  });
}
