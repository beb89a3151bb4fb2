// The test harness: no test framework can be had from a Python build environment.
#pragma once

#include <stdexcept>
#include <string>

#include "abi/error.hpp"

namespace tensoracle::test {

bool add(const char* name, void (*body)());

inline void check(bool passed, const char* text, const char* file, int line) {
  if (!passed) throw std::logic_error(std::string(file) + ":" + std::to_string(line) + ": " + text);
}

// The message of the core error that `body` throws, or "" if it throws none.
template <class Body>
std::string failure_of(Body&& body) {
  try {
    body();
  } catch (const core::Error& error) {
    return error.what();
  }
  return "";
}

// A new folder that is removed with the object.
struct TemporaryFolder {
  TemporaryFolder();
  ~TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  std::string path;
};

}  // namespace tensoracle::test

#define TEST(name)                                                     \
  static void name();                                                  \
  static const bool name##_added = tensoracle::test::add(#name, name); \
  static void name()

#define CHECK(...) tensoracle::test::check(static_cast<bool>(__VA_ARGS__), #__VA_ARGS__, __FILE__, __LINE__)

#define CHECK_FAILS(expression, fragment) \
  CHECK(tensoracle::test::failure_of([&] { (void)(expression); }).find(fragment) != std::string::npos)
