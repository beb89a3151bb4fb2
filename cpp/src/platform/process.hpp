// Facts about this process and its machine.
#pragma once

#include <cstdint>
#include <string>

namespace tensoracle::core {

// A variable's value; "" if it is not set.
std::string environment(const char* name);
// As tensoracle_read_flag reads it.
bool environment_flag(const char* name);

// A user's entry in the password database, else "". For the current user, named by "", HOME comes first.
std::string home_folder(const std::string& user = "");
std::string host_name();
int64_t process_id();
std::string operating_system();
std::string cpu_architecture();

// Nanoseconds since 1970.
int64_t wall_clock();
// Seconds since an arbitrary moment.
double steady_clock();

// Hands freed heap memory back to the system.
void trim_heap() noexcept;

// Runs `handler` in the child after each later fork.
void on_fork_in_child(void (*handler)());

// Opens a shared library for the life of the process. On failure, returns null and sets `problem`.
void* open_library(const char* name, std::string& problem);
void* find_symbol(void* library, const char* name);

}  // namespace tensoracle::core
