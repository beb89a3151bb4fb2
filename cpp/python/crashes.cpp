// Last words for a command whose process a library ends with a signal.
#include <nanobind/stl/string.h>
#include <signal.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <string>
#include <utility>
#include <vector>

#include "binding.hpp"

namespace tensoracle::python {
namespace {

struct FatalSignal {
  int number;
  const char* name;
};

constexpr std::array<FatalSignal, 5> kFatalSignals{
    {{SIGSEGV, "SIGSEGV"}, {SIGBUS, "SIGBUS"}, {SIGILL, "SIGILL"}, {SIGFPE, "SIGFPE"}, {SIGABRT, "SIGABRT"}}};
constexpr size_t kCrashStackBytes = 1 << 16;

struct CrashReport {
  std::string before, after;
  int status = 0;
  std::array<struct sigaction, kFatalSignals.size()> earlier_actions{};
  // The handler needs a stack of its own if the crash is an overflow of the thread's.
  std::vector<char> stack = std::vector<char>(kCrashStackBytes);
  stack_t earlier_stack{};
};

CrashReport* crash_report = nullptr;

void write_to_stderr(const char* text) {
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, text, std::strlen(text));
}

// The heap and the interpreter may be damaged, so it calls only what is safe in a signal handler.
void report_crash(int number) {
  write_to_stderr(crash_report->before.c_str());
  for (const FatalSignal& own : kFatalSignals) {
    if (own.number == number) write_to_stderr(own.name);
  }
  write_to_stderr(crash_report->after.c_str());
  _exit(crash_report->status);
}

void stop_reporting_crashes() {
  if (!crash_report) return;
  for (size_t index = 0; index < kFatalSignals.size(); ++index)
    sigaction(kFatalSignals[index].number, &crash_report->earlier_actions[index], nullptr);
  sigaltstack(&crash_report->earlier_stack, nullptr);
  delete std::exchange(crash_report, nullptr);
}

void report_crashes(std::string before, std::string after, int status) {
  stop_reporting_crashes();
  crash_report = new CrashReport{std::move(before), std::move(after), status};
  stack_t stack{};
  stack.ss_sp = crash_report->stack.data();
  stack.ss_size = crash_report->stack.size();
  sigaltstack(&stack, &crash_report->earlier_stack);
  struct sigaction action{};
  action.sa_handler = report_crash;
  action.sa_flags = SA_ONSTACK;
  for (size_t index = 0; index < kFatalSignals.size(); ++index)
    sigaction(kFatalSignals[index].number, &action, &crash_report->earlier_actions[index]);
}

const part crashes([](nb::module_& m) {
  m.def("report_crashes", &report_crashes, "before"_a, "after"_a, "status"_a,
        "From now on a fatal signal prints its name between the two texts, and exits with the status.");
  m.def("stop_reporting_crashes", &stop_reporting_crashes, "Call it on the thread that began the reports.");
});

}  // namespace
}  // namespace tensoracle::python
